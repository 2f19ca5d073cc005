"""This is the command `slacktide acquirer`. Anything slow to import waits until it runs."""

import os
import signal
from pathlib import Path

import click

from slacktide._host.log_options import log_options


@click.command()
@click.option(
    "--config",
    metavar="FILE",
    required=True,
    type=click.Path(path_type=Path),
    help="A TOML file with an [acquirer] table.",
)
@click.option("--dry-run", is_flag=True, help="Say what it would do now, and change nothing.")
@click.option("--status", is_flag=True, help="Show the pool's nodes, node-hours and cost.")
@click.option("--release", is_flag=True, help="Delete every node of the pool at once, and exit.")
@click.option("--json", "as_json", is_flag=True, help="With --status or --dry-run, print JSON.")
@log_options
def acquirer(*, config: Path, dry_run: bool, status: bool, release: bool, as_json: bool) -> None:
    """Keep a pool of nodes: follow the backlog, and swap unsteady nodes for new ones.

    It acts as the admin who is logged in at SLACKTIDE_HOME. Nodes come from Docker, from local
    processes, or from any cloud through its command line. This file is enough to try it:

    \b
      [acquirer]
      max_nodes = 3
      node.cores = 2
      [acquirer.process]

    SIGTERM or Ctrl-C ends the acquirer but leaves its nodes running, for the next one to adopt.
    SIGQUIT (Ctrl-\\) deletes them first, as --release does.

    \b
    Examples:
      slacktide acquirer --config pool.toml --dry-run
      slacktide acquirer --config pool.toml
      slacktide acquirer --config pool.toml --status --json
    """
    if status and (dry_run or release):
        raise click.UsageError("--status only looks: leave out --dry-run and --release")
    if as_json and not (status or dry_run):
        raise click.UsageError("--json goes with --status or --dry-run")
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

    from slacktide_acquirer.config import load

    settings = load(config)
    if status or dry_run:
        from slacktide_acquirer import queries

        if status:
            queries.show_status(settings, as_json=as_json)
        else:
            queries.show_intent(settings, config, release=release, as_json=as_json)
    else:
        # One that comes during the imports waits, or it would leave the nodes running.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGQUIT})
        from slacktide_acquirer.daemon import serve

        serve(settings, config, release=release)
