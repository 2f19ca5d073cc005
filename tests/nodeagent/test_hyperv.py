"""Hyper-V's pool file in each state that its daemon can leave it in."""

import os
import subprocess
import sys

import pytest

from slacktide_nodeagent.capacity import hyperv
from slacktide_nodeagent.capacity.gauge import Gauge
from slacktide_nodeagent.config import AgentSettings


def record(key, value):
    return key.encode().ljust(512, b"\0") + value.encode().ljust(2048, b"\0")


def pool_with(count):
    return record("OldCurrentCoreCount", "99") + record("CurrentCoreCount", count)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv(hyperv.VARIABLE, raising=False)
    monkeypatch.setattr(hyperv, "_DEFAULT_PATH", str(tmp_path / "pool"))
    monkeypatch.setattr(hyperv, "_REWRITE_SECONDS", 3600)
    return tmp_path / "pool"


def seen(pool):
    pool.look()
    return pool.millicores, pool.trouble


@pytest.mark.parametrize(
    ("count", "millicores"),
    [("16", 16000), ("4.000000", 4000), ("2.5", 2500), ("0", 0), ("8\0006", 8000), ("3\n", 3000)],
)
def test_the_count_is_read_from_its_own_record(file, count, millicores):
    file.write_bytes(pool_with(count) + record("Later", "7"))
    assert seen(hyperv.HyperVPool()) == (millicores, "")


@pytest.mark.parametrize("content", [None, b"", record("HostName", "4")])
def test_another_kind_of_machine_has_no_count_and_no_trouble(file, content):
    if content is not None:
        file.write_bytes(content)
    assert seen(hyperv.HyperVPool()) == (None, "")


def test_no_moment_of_a_rewrite_shows_a_count_that_the_host_never_gave(file):
    file.write_bytes(pool_with("4"))
    pool, new = hyperv.HyperVPool(), pool_with("16")
    pool.look()
    for size in (0, 1, 2560, 2560 + 512, 2560 + 513, len(new) - 1):
        file.write_bytes(new[:size])
        assert seen(pool) == (4000, "")
    file.write_bytes(new)
    assert seen(pool) == (16000, "")


def test_a_locked_file_is_not_waited_for(file):
    file.write_bytes(pool_with("4"))
    pool = hyperv.HyperVPool()
    pool.look()
    file.write_bytes(pool_with("2"))
    hold = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'a'), 2); print(); input()"
    command = [sys.executable, "-ISuc", hold, file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as daemon:
        daemon.stdout.readline()
        assert seen(pool) == (4000, "")
        assert seen(hyperv.HyperVPool()) == (2000, "")
        daemon.communicate(b"\n")
    assert seen(pool) == (2000, "")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (os.remove, "does not exist"),
        (lambda file: file.write_bytes(b""), "holds no count"),
        (lambda file: file.write_bytes(pool_with("nan")), "not a number"),
        (lambda file: file.write_bytes(pool_with("-1")), "not a number"),
        (lambda file: (os.remove(file), os.mkfifo(file)), "holds no count"),
        (lambda file: (os.remove(file), os.mkdir(file)), "Is a directory"),
    ],
)
def test_a_count_that_stays_away_is_kept_and_remarked_on(file, monkeypatch, spoil, cause):
    monkeypatch.setattr(hyperv, "_REWRITE_SECONDS", -1)
    file.write_bytes(pool_with("0.1"))
    gauge = Gauge(AgentSettings())
    gauge.reading()
    spoil(file)
    assert gauge.reading()[0] == 100
    assert cause in gauge.remark


def test_the_count_lowers_what_is_measured_and_not_what_the_operator_gave(file):
    measured = Gauge(AgentSettings()).reading()[0]
    file.write_bytes(pool_with("100000"))
    assert Gauge(AgentSettings()).reading()[0] == measured
    file.write_bytes(pool_with("1"))
    assert Gauge(AgentSettings(cores=8000)).reading()[0] == 8000
