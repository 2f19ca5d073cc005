"""Which cgroups the keeper may use. It makes its own below them, and changes nothing in them."""

import os
from dataclasses import dataclass

from slacktide_nodeagent.keeper import cgroup_mounts, procfs
from slacktide_nodeagent.keeper.cgroup import V1, V1_CONTROLLERS, V2, V2_CONTROLLERS, Cgroup

# In v2 a cgroup that has processes can pass no controller to its children. Whoever delegates one
# to the agent therefore starts it in a leaf of this name, and enables the controllers.
LEAF = "slacktide-agent"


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
        file = f"{self.parent.folders[0]}/cgroup.subtree_control"
        return f"{file} does not enable {' or '.join(lacking)}" if lacking else ""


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
