"""Defines `up` and `down`, which start and stop a cluster on this machine."""

import os
import shlex
import signal
import sys
from pathlib import Path

import click

from slacktide._cli.output import remark
from slacktide._client.local_cluster import SERVER, LocalCluster, ignore_other_clusters
from slacktide._formats.units import counted, format_cores, parse_cores
from slacktide._host import home
from slacktide.errors import Refused

_MAX_NODES = 64


@click.command()
@click.option("--nodes", type=click.IntRange(1, _MAX_NODES), metavar="N", help="The default is 1.")
@click.option("--cores", metavar="C", help="For each node. By default they share this machine's.")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The configuration file of the server and the agents.",
)
@click.option(
    "--isolation",
    type=click.Choice(["auto", "cgroups", "none"], case_sensitive=False),
    help="Whether each task gets a cgroup, as for `slacktide agent`.",
)
def up(nodes: int | None, cores: str | None, config: Path | None, isolation: str | None) -> None:
    """Start a cluster on this machine, in the background, and return when it is ready.

    Each node follows the number in a file, so you can shrink it by hand. Jobs outlive `down`.

    \b
    Examples:
      slacktide up
      slacktide up --nodes 3 --cores 4
      echo 1 > ~/.slacktide/n2.cores
    """
    count = nodes or 1
    share = max(len(os.sched_getaffinity(0)) // count, 1) * 1000
    millicores = share if cores is None else parse_cores(cores)
    exit_on_termination()
    ignore_other_clusters()
    cluster = LocalCluster(home.home())
    with cluster.locked():
        _refuse_a_guest_home(cluster.home)
        if any(daemon.process.alive for daemon in cluster.daemons().values()):
            for name in cluster.revive():
                who = "The server" if name == SERVER else name
                remark(f"{who} had died, and was started again.")
            remark(f"The cluster is already up at {_address(cluster)}.")
            if nodes or cores or config or isolation:
                remark("To change its nodes or configuration, first run `slacktide down`.")
            return
        cluster.stop()
        sizes = {f"n{number + 1}": millicores for number in range(count)}
        cluster.start(sizes, config, isolation=isolation)
    size = f"{counted(count, 'node')} of {counted(format_cores(millicores), 'core')}"
    remark(f"The cluster is up at {_address(cluster)}, with {size}.")
    remark("  Run something:  slacktide run -- hostname")
    remark("  Watch it:       slacktide dashboard")
    remark(f"  Shrink a node:  echo 0 > {shlex.quote(str(cluster.cores_file('n1')))}")
    remark("  Stop:           slacktide down")


def exit_on_termination() -> None:
    """Unwind, and so clean up, as after Ctrl-C."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _frame: sys.exit(128 + number))


def _refuse_a_guest_home(folder: Path) -> None:
    if (folder / home.CLIENT_FILE).exists() and not (folder / home.NODE_FILE).exists():
        raise Refused(
            f"{folder} holds your login to another cluster, which this would replace: "
            "set SLACKTIDE_HOME to another folder"
        )


def _address(cluster: LocalCluster) -> str:
    return home.load_credentials(cluster.home / home.CLIENT_FILE).server


@click.command()
def down() -> None:
    """Stop the cluster that `up` started, and all of its tasks.

    Jobs are kept. Tasks that were cut short start again after the next `up`.

    \b
    Examples:
      slacktide down
    """
    cluster = LocalCluster(home.home())
    if not cluster.daemons():
        remark(f"No cluster is up in {cluster.home}.")
        return
    with cluster.locked():
        cluster.stop()
    remark("The cluster is down.")
