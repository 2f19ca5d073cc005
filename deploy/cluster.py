"""`make cluster`, `make cluster-replay` and `make cluster-down`."""

import getpass
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

from deploy import engine, login
from slacktide import Client
from slacktide._host.home import home
from slacktide.errors import InvalidInput, Refused, SlacktideError

_AGENTS = {"n1", "n2", "n3"}
_START_SECONDS = 120
_FAILOVER_CONFIG = str(Path(__file__).with_name("compose-failover.toml"))
_ALL_PROFILES = ("--profile", "acquirer", "--profile", "failover")

T = TypeVar("T")


@click.group()
def cluster() -> None:
    """A cluster of containers on this machine's Docker engine."""


@cluster.command()
@click.option("--acquirer", is_flag=True, help="Also keep a pool of further containers.")
@click.option("--failover", is_flag=True, help="Run two servers, on PostgreSQL.")
def up(acquirer: bool, failover: bool) -> None:
    """Build the image, start the cluster, and log in as its admin."""
    if acquirer and failover:
        raise InvalidInput("give --acquirer or --failover, not both")
    overridden = os.environ.pop("SLACKTIDE_SERVER", None)
    os.environ.setdefault("SLACKTIDE_AGENT_CPUS", str(min(2, engine.cpus())))
    if config := os.environ.get("SLACKTIDE_CONFIG"):
        # Docker would make a folder of a path that is missing.
        if not os.path.isfile(config):
            raise InvalidInput(f"SLACKTIDE_CONFIG names {config}, which is not a file")
        os.environ["SLACKTIDE_CONFIG"] = os.path.abspath(config)
    if not os.environ.get("SLACKTIDE_IMAGE"):
        engine.build("slacktide", show=True)
    servers = _start(acquirer=acquirer, failover=failover)
    invite = _retry(lambda: _invite(servers), *servers)
    folder = login.log_in(invite, engine.project())
    with Client(home=folder) as client:
        _retry(lambda: _check_agents(client), *sorted(_AGENTS))

    steps = ["unset SLACKTIDE_SERVER"] if overridden else []
    if folder != home():
        click.echo(f"{home()} belongs to another cluster, and is left as it was.", err=True)
        steps.append(f"export SLACKTIDE_HOME={shlex.quote(str(folder))}")
    program = shlex.quote(os.path.relpath(Path(sys.executable).with_name("slacktide")))
    steps += [f"{program} run --scratch -- hostname", "make cluster-down"]
    click.echo("The cluster is ready, and you are logged in. Next:", err=True)
    click.echo("\n".join(f"  {step}" for step in steps), err=True)


@cluster.command()
@click.option("--volumes", is_flag=True, help="Also delete the jobs, logs and tokens.")
def down(volumes: bool) -> None:
    """Stop the cluster, and log out of it."""
    engine.compose(*_ALL_PROFILES, "stop", show=True)
    # An acquirer that was killed has left its nodes.
    ours = ("--filter", "label=slacktide.pool", "--filter", f"network={engine.project()}_default")
    if left := engine.docker("ps", "--all", "--quiet", *ours).split():
        engine.docker("rm", "--force", *left)
    engine.compose(*_ALL_PROFILES, "down", *(["--volumes"] if volumes else []), show=True)
    login.log_out(engine.project())


@cluster.command()
@click.argument("trace", type=click.Path(path_type=Path))
@click.option("--speed", type=float, default=1.0, help="How many times faster than it happened.")
def replay(trace: Path, speed: float) -> None:
    """Set the agents' CPU limits as TRACE says, which is CSV: time,node,cores."""
    from deploy.replay import replay
    from slacktide_simulator.readers.capacity import read_capacity

    if not 0 < speed < math.inf:
        raise InvalidInput("--speed must be a number above 0, like 60")
    # So that the limits are put back.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    replay(read_capacity(trace), speed)


def _start(*, acquirer: bool, failover: bool) -> list[str]:
    """Returns the servers' services."""
    profile = ["--profile", "acquirer"] if acquirer else []
    servers = ["rm", "standby"] if failover else ["rm"]
    if failover:
        profile = ["--profile", "failover"]
        os.environ["SLACKTIDE_HEADS"] = ",".join(f"{server}:7450" for server in servers)
        os.environ["SLACKTIDE_CONFIG"] = os.environ.get("SLACKTIDE_CONFIG") or _FAILOVER_CONFIG
        engine.compose(*profile, "up", "--detach", "--wait", "postgres", show=True)
        # Or the standby would wait for ever for a server that cannot start.
        engine.compose("up", "--detach", "rm", show=True)
        _retry(lambda: engine.compose("exec", "-T", "rm", "slacktide", "nodes"), "rm")
    engine.compose(*profile, "up", "--detach", show=True)
    return servers


def _published(server: str) -> str:
    published = engine.compose(*_ALL_PROFILES, "port", server, "7450").split()
    if not published:
        raise Refused("the server is not running")
    return published[0].replace("0.0.0.0:", "127.0.0.1:")


def _invite(servers: list[str]) -> str:
    address = ",".join(map(_published, servers))
    command = ("invite", "user", getpass.getuser(), "--role=admin", "--expires=10m")
    return engine.compose("exec", "-T", "rm", "slacktide", *command, f"--address={address}")


def _check_agents(client: Client) -> None:
    joined = {node.name for node in client.nodes() if node.state not in ("silent", "lost")}
    if missing := _AGENTS - joined:
        raise Refused(f"{', '.join(sorted(missing))} did not join")


def _retry(step: Callable[[], T], *services: str) -> T:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            return step()
        except Refused:
            if time.monotonic() > deadline or engine.crashing() & set(services):
                engine.compose("logs", "--tail=5", *services, show=True)
                raise Refused(f"{', '.join(services)} did not start: see above") from None
        time.sleep(0.5)


if __name__ == "__main__":
    try:
        cluster(prog_name="python -m deploy.cluster")
    except SlacktideError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
