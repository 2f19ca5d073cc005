import asyncio
import os

import pytest
from structlog.testing import capture_logs

from slacktide.errors import InvalidInput
from slacktide_nodeagent.capacity.gauge import Gauge
from slacktide_nodeagent.capacity.host import Host
from slacktide_nodeagent.capacity.network import NetworkMeter
from slacktide_nodeagent.config import AgentSettings

GIB = 2**30
ALL = set(range(64))
V2 = {
    "proc/self/cgroup": "0::/lab/agent",
    "proc/self/mountinfo": "30 1 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
}
V1 = {
    "proc/self/cgroup": "4:memory:/lab/agent\n3:cpuset:/lab\n2:cpu,cpuacct:/lab/agent\n0::/",
    "proc/self/mountinfo": "\n".join(
        [
            "31 1 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset",
            "32 1 0:28 / /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct",
            "33 1 0:29 / /cg/memory rw - cgroup cgroup rw,memory",
            "34 1 0:30 / /cg/unified rw - cgroup2 cgroup2 rw",
        ]
    ),
    "cg/cpu/lab/cpu.cfs_period_us": "50000",
    "cg/cpu/lab/agent/cpu.cfs_period_us": "100000",
}
# A container with no cgroup namespace: the mount shows only its own part of the tree.
V1_CONTAINER = {
    "proc/self/cgroup": "2:cpu,cpuacct:/docker/a b",
    "proc/self/mountinfo": r"32 1 0:28 /docker/a\040b /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct",
    "cg/cpu/cpu.cfs_period_us": "100000",
}


def host_with(root, files):
    machine = {"sys/devices/system/cpu/online": "0-63", "proc/meminfo": "MemTotal:  16777216 kB"}
    for name, content in (machine | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return Host(root)


@pytest.mark.parametrize(
    ("layout", "files", "cores"),
    [
        ({}, {}, 64),
        ({}, {"sys/devices/system/cpu/online": "0-3,8"}, 5),
        (V2, {"cg/lab/agent/cpu.max": "max 100000"}, 64),
        (V2, {"cg/lab/agent/cpu.max": "150000 100000"}, 1.5),
        (V2, {"cg/lab/agent/cpu.max": "9900000 100000"}, 64),
        (V2, {"cg/lab/agent/cpu.max": "800000 100000", "cg/lab/cpu.max": "100000 50000"}, 2),
        (V2, {"cg/lab/cpuset.cpus.effective": "12,52"}, 2),
        (V2, {"cg/lab/agent/cpuset.cpus.effective": "4-6", "cg/cpuset.cpus.effective": "0"}, 3),
        (V2, {"proc/self/cgroup": "0::/", "cg/cpu.max": "50000 100000"}, 0.5),
        (V1, {"cg/cpu/lab/agent/cpu.cfs_quota_us": "-1"}, 64),
        (V1, {"cg/cpu/lab/agent/cpu.cfs_quota_us": "150000"}, 1.5),
        (
            V1,
            {"cg/cpu/lab/agent/cpu.cfs_quota_us": "-1", "cg/cpu/lab/cpu.cfs_quota_us": "150000"},
            3,
        ),
        (V1, {"cg/cpuset/lab/cpuset.effective_cpus": "12,52"}, 2),
        (V1_CONTAINER, {"cg/cpu/cpu.cfs_quota_us": "250000"}, 2.5),
    ],
)
def test_cores_are_the_tightest_of_all_limits(tmp_path, layout, files, cores):
    assert host_with(tmp_path, layout | files).millicores(ALL) == cores * 1000


def test_affinity_and_cpuset_count_only_where_they_overlap(tmp_path):
    host = host_with(tmp_path, V2 | {"cg/lab/agent/cpuset.cpus.effective": "2-5"})
    assert host.millicores({0, 1, 2}) == 1000


@pytest.mark.parametrize(
    ("layout", "files", "size"),
    [
        (V2, {"cg/lab/agent/memory.max": "max"}, 16 * GIB),
        (V2, {"cg/lab/agent/memory.max": str(4 * GIB), "cg/lab/memory.max": str(GIB)}, GIB),
        (V1, {"cg/memory/lab/agent/memory.limit_in_bytes": "9223372036854771712"}, 16 * GIB),
        (V1, {"cg/memory/lab/memory.limit_in_bytes": str(2 * GIB)}, 2 * GIB),
    ],
)
def test_memory_is_the_tightest_of_all_limits(tmp_path, layout, files, size):
    assert host_with(tmp_path, layout | files).memory_bytes() == size


def test_a_new_quota_and_a_move_to_another_cgroup_are_both_seen(tmp_path):
    host = host_with(tmp_path, V2 | {"cg/lab/cpu.max": "400000 100000"})
    assert host.millicores(ALL) == 4000
    host_with(tmp_path, {"cg/lab/cpu.max": "200000 100000"})
    assert host.millicores(ALL) == 2000
    host_with(tmp_path, {"proc/self/cgroup": "0::/other", "cg/other/cpu.max": "700000 100000"})
    assert host.millicores(ALL) == 7000


def gauge_of(**settings):
    gauge = Gauge(AgentSettings(**settings))
    asyncio.run(gauge.first_reading())
    return gauge


@pytest.mark.parametrize("content", [b"1.5", b"1.5\n", b"\xef\xbb\xbf 1.50 \r\n\r\n"])
def test_a_cores_file_is_read_as_people_save_it(tmp_path, content):
    (tmp_path / "cores").write_bytes(content)
    assert gauge_of(cores_file=str(tmp_path / "cores")).reading()[0] == 1500


def test_nonsense_keeps_the_last_good_value_with_one_warning(tmp_path):
    path = tmp_path / "cores"
    path.write_text("3")
    gauge = gauge_of(cores_file=str(path))
    with capture_logs() as logs:
        for nonsense in (b"", b"-1", b"nan", b"1e400", b"2 3", b"\xff\xfe", b"9" * 10_000):
            path.write_bytes(nonsense)
            assert gauge.reading()[0] == 3000
        path.unlink()
        os.mkfifo(path)
        assert gauge.reading()[0] == 3000
        path.unlink()
        assert gauge.reading()[0] == 3000
    assert len(logs) == 1
    path.write_text("0")
    assert gauge.reading()[0] == 0


@pytest.mark.parametrize(
    ("command", "cause"),
    [("echo many", "not a number"), ("echo 2; exit 3", "exit code 3"), ("yes", "far more")],
)
def test_a_cores_command_that_is_wrong_from_the_start_is_refused(command, cause):
    with pytest.raises(InvalidInput, match=cause):
        gauge_of(cores_command=command)


def test_an_unknown_network_interface_is_refused_with_those_there_are():
    with pytest.raises(InvalidInput, match=r"'eth99'.* lo"):
        NetworkMeter(["eth99"], None)
