"""What the command does with no server to talk to."""

import socket
import subprocess
import sys

import click
import pytest

from slacktide._cli.main import cli
from slacktide._host.home import Credentials, make_private_folder, save_credentials


def modules_loaded_by(cluster, *arguments):
    done = subprocess.run(
        [sys.executable, "-P", "-X", "importtime", "-m", "slacktide", *arguments],
        env=cluster.env,
        capture_output=True,
        text=True,
    )
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy(cluster):
    loaded = modules_loaded_by(cluster, "--help")
    assert "click" in loaded
    assert loaded.isdisjoint({"grpc", "numpy", "structlog", "docker", "rich", "slacktide_rm"})


def test_run_imports_little_beyond_grpc(cluster):
    loaded = modules_loaded_by(cluster, "run", "--", "true")
    assert "grpc" in loaded
    assert loaded.isdisjoint({"numpy", "structlog", "rich", "msgspec", "psutil"})
    assert loaded.isdisjoint({"hashlib", "shutil", "tempfile", "slacktide_scheduler"})


@pytest.mark.parametrize("name", cli.list_commands(None))
def test_every_command_has_an_example_in_its_help(name):
    context = click.Context(cli)
    command = cli.get_command(context, name)
    assert f"slacktide {name}" in command.help


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sumbit"], "did you mean 'submit'"),
        (["submit", "--core", "2", "--", "true"], "--cores"),
        (["submit"], "give a command after --"),
        (["submit", "--memory", "lots", "--", "true"], "'lots' is not a size"),
        (["run", "--time-limit", "1:30", "--", "true"], "write 1h30m or 1m30s"),
        (["submit", "--array", "9-1", "--", "true"], "runs backwards"),
        (["submit", "absent.toml"], "cannot read absent.toml"),
        (["submit", "slacktide.toml", "--", "true"], "a job file has its own commands"),
        (["submit", "notes.txt"], "neither a program on PATH nor a job file"),
        (["submit", "--each-input", "notes.txt", "notes.txt", "--", "wc"], "put it in quotes"),
        (["submit", "--", "echo", "caf\udce9"], "argument 4 is not UTF-8"),
        (["status", "seven"], "'seven' is not a job's id"),
        (["why"], "either a job's id, or --node"),
        (["login", "slacktide1_AAAA"], "cut short or mistyped"),
        (["up", "--cores", "many"], "not a number of cores"),
    ],
)
def test_bad_usage_exits_2_with_a_line_or_two(cluster, arguments, cause):
    (cluster.folder / "notes.txt").touch()
    done = cluster.cli(*arguments, status=2)
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert done.stdout == ""


def test_with_no_cluster_the_next_step_is_named(cluster):
    assert "slacktide up" in cluster.cli("jobs", status=1).stderr


def test_an_unreachable_server_is_named_with_the_next_step(cluster):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        credentials = Credentials(address, "token", "")
        save_credentials(make_private_folder(cluster.home) / "client.json", credentials)
        (line,) = cluster.cli("wait", 1, status=1).stderr.splitlines()
    assert f"no server answers at {address} (connection refused)" in line
    assert "slacktide up" in line
