"""The controllers of cgroup v2, and the choice between versions, on fixture files."""

from types import SimpleNamespace

import pytest

from slacktide_nodeagent.keeper import delegation
from slacktide_nodeagent.keeper.cgroup import V2
from slacktide_nodeagent.keeper.cgroup_pool import PooledCgroup
from slacktide_nodeagent.keeper.process_tree import CgroupTree

MIB = 2**20
UNIT = "system.slice/slacktide-agent.service"
V2_MOUNT = "30 1 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_NAMES = ("freezer", "memory", "cpu,cpuacct")
HYBRID = {
    "proc/self/cgroup": "".join(f"1:{name}:/lab\n" for name in V1_NAMES) + "0::/lab",
    "proc/self/mountinfo": "".join(f"3 1 0:1 / /v1/{n} rw - cgroup x rw,{n}\n" for n in V1_NAMES)
    + V2_MOUNT,
}


def lay_out(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


@pytest.mark.parametrize(
    ("own", "enabling", "parent", "whole"),
    [
        (f"{UNIT}/slacktide-agent", UNIT, UNIT, True),
        ("slacktide-agent", "", "", True),
        ("", "", "", True),
        # The parent has the controllers, but was not handed over.
        (UNIT, "system.slice", UNIT, False),
        ("user.slice/session-2.scope", "user.slice", "user.slice/session-2.scope", False),
    ],
)
def test_a_parent_is_used_only_from_the_leaf_that_says_it_was_delegated(
    tmp_path, own, enabling, parent, whole
):
    files = {"proc/self/cgroup": f"0::/{own}", "proc/self/mountinfo": V2_MOUNT}
    lay_out(tmp_path, files | {f"cg/{enabling}/cgroup.subtree_control": "cpu io memory"})
    [found] = delegation.candidates(str(tmp_path))
    assert found.parent.folders == [str(tmp_path / "cg" / parent)]
    assert found.home.folders == [str(tmp_path / "cg" / own)]
    assert found.shortfall == ("" if whole else "tasks get no cpu or memory controller")


def test_v1_with_controllers_goes_before_v2_with_none_and_a_joint_mount_counts_once(tmp_path):
    lay_out(tmp_path, HYBRID)
    first, second = delegation.candidates(str(tmp_path))
    assert first.parent.folders == [f"{tmp_path}/v1/{name}/lab" for name in V1_NAMES]
    assert second.parent.version == "cgroup-v2"


def test_a_cgroup_outside_the_namespace_is_not_looked_for_beside_the_mount(tmp_path):
    lay_out(tmp_path, {"proc/self/cgroup": "0::/../other", "proc/self/mountinfo": V2_MOUNT})
    assert delegation.candidates(str(tmp_path)) == []


def test_v2_is_given_a_weight_and_a_limit_that_ends_the_whole_task_and_allows_no_swap(tmp_path):
    expected = {
        "cgroup.subtree_control": "+cpu +memory",
        "cpu.weight": "50",
        "memory.max": str(64 * MIB),
        "memory.oom.group": "1",
        "memory.swap.max": "0",
    }
    lay_out(tmp_path, dict.fromkeys(expected, "max"))
    cgroup = V2(str(tmp_path), ["cpu", "memory"])
    cgroup.make_room_for_children()
    cgroup.weigh(2500)
    cgroup.limit_memory(64 * MIB)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == expected


@pytest.mark.parametrize(("ooms", "kills", "over"), [(1, 1, True), (1, 0, False), (0, 1, False)])
def test_v2s_counters_give_the_figures_and_tell_whose_limit_was_met(tmp_path, ooms, kills, over):
    counters = {
        "cpu.stat": "usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000",
        "memory.peak": 64 * MIB,
        "memory.events": f"low 0\nhigh 0\nmax 31\noom {ooms}\noom_kill {kills}\noom_group_kill 0",
        "memory.stat": f"anon 0\ninactive_anon 0\ninactive_file {3 * MIB}\nactive_file {MIB}",
    }
    lay_out(tmp_path, counters)
    pooled = PooledCgroup(
        V2(str(tmp_path), ["cpu", "memory"]), earlier_cpu_seconds=0.5, limited=True
    )
    tree = CgroupTree(SimpleNamespace(), "1", 0, None, pooled)
    tree.measure_last()
    assert (tree.cpu_seconds, tree.peak_bytes) == (2.0, 60 * MIB)
    assert (tree.starved, tree.exceeds(64 * MIB)) == (bool(kills), over)
