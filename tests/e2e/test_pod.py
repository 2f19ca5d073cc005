"""Stand-ins for a Kubernetes pod. Its cgroup is fixture files, over a real count of memory."""

import psutil
import pytest

from slacktide_nodeagent.capacity import gauge
from slacktide_nodeagent.capacity.host import group_kill_cgroups
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.keeper import cgroup_mounts, delegation
from tests import cgroups
from tests.e2e.test_memory_kills import MIB, holding
from tests.harness import eventually
from tests.nodeagent.probes import finished, task_of
from tests.nodeagent.test_capacity import V2, host_with


@pytest.fixture
def pod(cluster):
    """The agent is the first process of its namespace, and no kernel would kill at its limit."""
    cgroups.require("cgroup-v1")
    if not (unified := cgroup_mounts.lineage(cgroup_mounts.UNIFIED)):
        pytest.skip("needs a tree of cgroup v2 to mount over")
    with cgroups.node_of_its_own() as (node, enter):
        below = cgroup_mounts.lineage("memory")[0]
        [real] = [each for each in node.child(delegation.LEAF).folders if each.startswith(below)]
        (shown := cluster.folder / "cgroup").mkdir()
        (shown / "memory.oom.group").write_text("1\n")
        (shown / "memory.max").write_text(f"{400 * MIB}\n")
        (shown / "memory.current").symlink_to(f"{real}/memory.usage_in_bytes")
        (shown / "memory.stat").symlink_to(f"{real}/memory.stat")
        mount = f'mount --bind {shown} {unified[0]} && exec "$@"'
        unshare = ["unshare", "--mount", "--pid", "--fork", "--mount-proc"]
        cluster.launchers["pod"] = [*enter, *unshare, "sh", "-c", mount, "-"]
        cluster.start('node_lease = "1h"\n[scheduling]\nmemory_per_core = "10M"')
        launcher = cluster.start_agent("pod", 2, "--isolation", "none")
        yield psutil.Process(launcher.pid).children()[0]


def test_tasks_are_stopped_before_their_pod_is(cluster, pod):
    honest = cluster.submit(None, shell=holding(170), memory="190M")
    eventually((cluster.folder / "pids").exists)
    greedy = finished(cluster.submit(None, shell=holding(190)))
    assert (greedy.reason, greedy.attempts) == ("out_of_memory", 1)
    assert "with 10 MiB reserved" in greedy.detail
    assert (task_of(honest).state, task_of(honest).attempts) == ("running", 1)

    # As when the pod is deleted. The task need not wait for the lease to end.
    pod.terminate()
    eventually(lambda: task_of(honest).state == "pending")


@pytest.mark.parametrize(
    ("flagged", "watched"),
    [("cg/lab/agent", ["cg/lab/agent", "cg/lab", "cg"]), ("cg/lab", ["cg/lab", "cg"]), ("x", [])],
)
def test_each_limit_from_the_group_upward_would_kill_the_whole_node(tmp_path, flagged, watched):
    files = {"cg/lab/agent/memory.oom.group": "0"} | {f"{flagged}/memory.oom.group": "1"}
    host_with(tmp_path, V2 | files)
    assert group_kill_cgroups(str(tmp_path)) == [str(tmp_path / each) for each in watched]


@pytest.mark.parametrize(
    ("files", "settings", "unlimited"),
    [
        ({"cg/lab/agent/cpu.max": "max 100000"}, {}, "cores and memory"),
        ({"cg/lab/agent/cpu.max": "6400000 100000"}, {}, "memory"),
        ({"cg/lab/agent/cpuset.cpus.effective": "4-5"}, {"memory": MIB}, ""),
        ({"cg/lab/agent/memory.max": str(MIB)}, {}, "cores"),
        ({}, {"cores": 2000, "memory": MIB}, ""),
    ],
)
def test_a_pod_that_offers_its_whole_host_says_so(
    tmp_path, monkeypatch, files, settings, unlimited
):
    monkeypatch.setattr(gauge, "Host", lambda: host_with(tmp_path, V2 | files))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert gauge.Gauge(AgentSettings(**settings)).remark == ""
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert gauge.Gauge(AgentSettings(**settings)).remark.partition("host's ")[2] == unlimited
