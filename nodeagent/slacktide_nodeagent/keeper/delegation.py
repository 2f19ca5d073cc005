"""Which cgroups the keeper may use. It makes its own below them, and changes no other's."""

import os
import re
from dataclasses import dataclass

from slacktide_nodeagent.keeper import cgroup_mounts, procfs
from slacktide_nodeagent.keeper.cgroup import V1, V1_CONTROLLERS, V2, V2_CONTROLLERS, Cgroup, write

# In v2 a cgroup that has processes can pass no controller to its children. Whoever delegates one
# to the agent therefore starts it in a leaf of this name, and enables the controllers.
LEAF = "slacktide-agent"
# A scope that systemd has made for one keeper. See `keeper_scope.py`.
SCOPE_PREFIX = "slacktide-keeper-"
_SCOPE_NAME = re.compile(rf"{SCOPE_PREFIX}[0-9a-f]{{8}}\.scope")


@dataclass(frozen=True)
class Delegation:
    """A cgroup below which the keeper could make its own."""

    parent: Cgroup
    # Where the keeper itself is.
    home: Cgroup

    @property
    def shortfall(self) -> str:
        """Empty if it has all that tasks need."""
        lacking = [name for name in V2_CONTROLLERS if name not in self.parent.controllers]
        return f"tasks get no {' or '.join(lacking)} controller" if lacking else ""


def settle_in_own_scope() -> None:
    """In a scope of its own, the keeper makes the leaf itself. It must have no child yet."""
    for scope in cgroup_mounts.lineage(cgroup_mounts.UNIFIED)[:1]:
        if _SCOPE_NAME.fullmatch(os.path.basename(scope)):
            offered = procfs.read(f"{scope}/cgroup.controllers").decode().split()
            own = V2(scope, [name for name in V2_CONTROLLERS if name in offered])
            leaf = own.child(LEAF)
            leaf.create()
            write(leaf.entrances()[0], 0)
            own.make_room_for_children()


def candidates(root: str = "/") -> list[Delegation]:
    """The best first. Whether one can be written is still to be tried."""
    found = filter(None, (_v2(root), _v1(root)))
    return sorted(found, key=lambda delegation: bool(delegation.shortfall))


def _v1(root: str) -> Delegation | None:
    lineages = {name: cgroup_mounts.lineage(name, root) for name in V1_CONTROLLERS}
    if not all(lineages.values()):
        return None
    own = V1({name: lineage[0] for name, lineage in lineages.items()})
    return Delegation(own, own)


def _v2(root: str) -> Delegation | None:
    if not (lineage := cgroup_mounts.lineage(cgroup_mounts.UNIFIED, root)):
        return None
    in_leaf = os.path.basename(lineage[0]) == LEAF and len(lineage) > 1
    parent = lineage[1] if in_leaf else lineage[0]
    enabled = procfs.read(f"{parent}/cgroup.subtree_control").decode().split()
    controllers = [name for name in V2_CONTROLLERS if name in enabled]
    return Delegation(V2(parent, controllers), V2(lineage[0], controllers))
