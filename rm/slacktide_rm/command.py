"""This is the command `slacktide server`."""

import gc
import os
from pathlib import Path

import click

from slacktide._host.log_options import log_options

config_option = click.option(
    "--config", type=click.Path(dir_okay=False, path_type=Path), help="A TOML configuration file."
)
state_dir_option = click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder on a local disk for the journal. By default `state` in SLACKTIDE_HOME.",
)

# A pass over the middle generation takes 20 ms or so. One over everything is rare.
GC_THRESHOLDS = 20_000, 3, 110


@click.command()
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help="Where to listen. By default loopback, on port 7450 if it is free.",
)
@config_option
@state_dir_option
@log_options
@click.option("--parent-pid", type=int, hidden=True, help="Stop when this process is gone.")
def server(
    listen: str | None, config: Path | None, state_dir: Path | None, parent_pid: int | None
) -> None:
    """Run the resource manager, in the foreground.

    Commands and agents that share its SLACKTIDE_HOME find it with no flag. Others need an invite.
    Stopping it stops no task, and a restart picks every job up. With `journal` in PostgreSQL,
    several may run: one leads, and the others stand by.

    \b
    Examples:
      slacktide server
      slacktide server --listen 0.0.0.0:7450 --config slacktide.toml
    """
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    # gRPC would log each stray connection in a format of its own.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # The scheduler's arrays are too small for a pool of threads to pay.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from slacktide._host.logging import configure_logging
    from slacktide_rm.server import ServerOptions, run

    configure_logging()
    # Nearly all that the server holds is long-lived, and each pass over it holds up every call.
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    run(ServerOptions(listen, config and config.absolute(), state_dir, parent_pid))
