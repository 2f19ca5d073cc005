"""This is `slacktide agent`. Anything slow to import waits until the command runs."""

import os
import signal
import sys
from itertools import pairwise
from pathlib import Path

import click

from slacktide._host.log_options import log_options

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP}


@click.command()
@click.option("--name", metavar="NAME", help="The node's name. Default: the host's.")
@click.option("--join", metavar="INVITE", help="A node invite. Default: $SLACKTIDE_JOIN.")
@click.option("--cores", metavar="N", help="Offer this many cores, whatever the host has.")
@click.option("--cores-file", metavar="PATH", help="Follow the number of cores in this file.")
@click.option("--cores-command", metavar="COMMAND", help="Follow the number that this prints.")
@click.option("--idle-only", is_flag=True, default=None, help="Offer only what others leave idle.")
@click.option("--memory", metavar="SIZE", help="Offer this much memory, like 64G.")
@click.option("--resource", multiple=True, metavar="NAME=N", help="Offer a resource, like gpu=2.")
@click.option("--label", multiple=True, metavar="KEY=VALUE", help="A label for --require.")
@click.option("--address", metavar="HOST", help="Where a task's other nodes reach this one.")
@click.option("--rack", metavar="NAME", help="Nodes in one rack count as near each other.")
@click.option("--data", multiple=True, metavar="DIR", help="A folder of inputs on local disk.")
@click.option("--work-dir", metavar="DIR", help="For logs and cache. Default: under /var/tmp.")
@click.option(
    "--isolation",
    type=click.Choice(["auto", "cgroups", "none"], case_sensitive=False),
    help="Whether each task gets a cgroup. Default: auto, where the agent may use them.",
)
@click.option("--run-as", metavar="ACCOUNT", help="Run the tasks of every user as this account.")
@click.option("--lifetime", metavar="TIME", help="Leave after this long, with its tasks saved.")
@click.option("--config", metavar="FILE", help="A TOML file with an [agent] table.")
@click.option("--leave-on-exit", is_flag=True, help="Treat SIGTERM and Ctrl-C as SIGQUIT.")
@log_options
@click.option("--parent-pid", type=click.IntRange(1, 2**31 - 1), hidden=True)
def agent(
    *,
    join: str | None,
    config: str | None,
    leave_on_exit: bool,
    parent_pid: int | None,
    resource: tuple[str, ...],
    label: tuple[str, ...],
    data: tuple[str, ...],
    **flags: str | bool | None,
) -> None:
    """Offer this machine's cores to a cluster, and run its tasks.

    With no flag, the agent follows the cores and memory that the host and its cgroups allow, and
    joins the server that shares its SLACKTIDE_HOME. Flags override the configuration file.

    SIGTERM or Ctrl-C ends the agent but leaves its tasks running, for the next agent to adopt.
    SIGQUIT (Ctrl-\\) hands them back to the cluster and leaves nothing behind.

    \b
    Examples:
      SLACKTIDE_JOIN=slacktide1_... slacktide agent
      slacktide agent --name n1 --cores-file /run/spare-cores --memory 64G
      slacktide agent --resource gpu=2 --label arch=hopper --data /scratch/genomes
    """
    # One that comes during the imports waits until the agent can act on it.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    if join:
        _restart_with_hidden(join)
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Taken out, so that nothing that the agent starts inherits it.
    from_environment = os.environ.pop("SLACKTIDE_JOIN", "") or None
    join = from_environment if join is None else join

    from slacktide_nodeagent.config import load, with_flags

    settings = with_flags(load(Path(config) if config else None), flags, resource, label, data)

    from slacktide_nodeagent.daemon import serve

    serve(settings, invite=join, leave_on_exit=leave_on_exit, parent_pid=parent_pid)


def _restart_with_hidden(invite: str) -> None:
    """Any task could read it from the command line, join as a node, and get others' jobs."""
    words = [
        word
        for before, word in pairwise(sys.orig_argv)
        if "--join" not in (before, word.partition("=")[0])
    ]
    if words != sys.orig_argv[1:]:
        os.execve(sys.executable, [sys.executable, *words], os.environ | {"SLACKTIDE_JOIN": invite})
