import subprocess
import sys

import pytest

from slacktide._protocol.messages import Launch
from slacktide.errors import InvalidInput
from slacktide_nodeagent import config
from slacktide_nodeagent.accounts import own_account
from slacktide_nodeagent.environment import own_environment, shared_environment
from slacktide_nodeagent.gpus.assignments import NO_GPUS
from tests.nodeagent.launches import template


def load(folder, text):
    (folder / "c.toml").write_text(text)
    return config.load(folder / "c.toml")


def test_only_the_agent_table_is_read_and_its_paths_start_from_the_file(tmp_path):
    text = 'node_lease = "5m"\n[queue.a]\n[Agent]\ncores-file = "n.cores"\nmemory = "2 GiB"\n'
    settings = load(tmp_path, text)
    assert (settings.cores_file, settings.memory) == (str(tmp_path / "n.cores"), 2**31)


def test_flags_override_the_file(tmp_path):
    settings = load(tmp_path, '[agent]\ncores_file = "n"\nlabel = {a = "1", b = "2"}')
    settings = config.with_flags(settings, {"cores": "1.5", "name": None}, ["gpu=2"], ["b=3"])
    assert (settings.cores, settings.cores_file) == (1500, None)
    assert (settings.labels, settings.resources) == ({"a": "1", "b": "3"}, {"gpu": 2})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cache_sise = '1G'", "did you mean 'cache_size'"),
        ("memory = 5", "no unit"),
        ("log_limit = 0", "log_limit must be above 0"),
        ("cores = 2\ncores_command = 'nproc'", "give only one"),
        ("name = '../x'", "cannot be the name of a node"),
        ("resource = {fpga = 0}", "from 1 to"),
        ("work_dir = ''", "not a path"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, line, cause):
    (tmp_path / "c.toml").write_text(f"[agent]\n{line}")
    with pytest.raises(InvalidInput, match=cause):
        config.check(tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"flags": {"cores": "-1"}}, "--cores"),
        ({"flags": {"cores": "1", "cores_file": "f"}}, "give only one"),
        ({"flags": {}, "resources": ["gpu=two"]}, "whole number"),
        ({"flags": {}, "labels": ["ssd"]}, "has no ="),
    ],
)
def test_a_wrong_flag_is_named(given, cause):
    with pytest.raises(InvalidInput, match=cause):
        config.with_flags(config.AgentSettings(), **given)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "slacktide", "agent", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"grpc", "numpy", "structlog", "docker"}


def environment(env, inputs=(), gpus=NO_GPUS):
    launch = Launch(1, template(2500, job_env=env))
    shared = shared_environment(launch.template, own_account(), "n1", 2500)
    return shared.env | own_environment(launch, "/w", inputs, gpus, {})


def test_nothing_leaks_from_a_submitter_that_is_itself_a_task():
    stale = {"JOB": "3", "CORES": "8", "INPUT": "/a", "INPUT_2": "/b", "ROW_X": "y", "HOME": "/h"}
    env = environment({f"SLACKTIDE_{k}": v for k, v in stale.items()} | {"OMP_NUM_THREADS": "8"})
    assert not [name for name in env if "INPUT" in name or "ROW" in name]
    assert (env["SLACKTIDE_JOB"], env["OMP_NUM_THREADS"], env["SLACKTIDE_HOME"]) == ("7", "2", "/h")


def test_the_submitters_own_thread_count_is_kept():
    assert environment({"OMP_NUM_THREADS": "5"})["OMP_NUM_THREADS"] == "5"
