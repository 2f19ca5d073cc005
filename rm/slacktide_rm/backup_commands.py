"""These are the commands `slacktide backup` and `slacktide restore`."""

import contextlib
import time
from pathlib import Path

import click

from slacktide._cli.output import remark
from slacktide._formats.units import counted, format_duration, format_size
from slacktide.errors import InvalidInput, NotFound
from slacktide_rm.command import config_option, state_dir_option


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@config_option
@state_dir_option
def backup(file: Path, config: Path | None, state_dir: Path | None) -> None:
    """Copy the journal to a new FILE. The server may be running, and is not held up.

    Run it on a head node, with the server's --config and --state-dir. FILE has all that a new head
    node needs, the cluster's key and the jobs' environments included, so keep it safe.

    \b
    Examples:
      slacktide backup /mnt/safe/slacktide-$(date +%F).backup
    """
    from slacktide_rm import statedir
    from slacktide_rm.config import load
    from slacktide_rm.journal.copying import back_up

    settings = load(config)
    source = settings.journal or statedir.journal_file(statedir.chosen(state_dir))
    if isinstance(source, Path) and not source.exists():
        raise NotFound(
            f"there is no journal at {source}: run this on the head node, as the server's account "
            "and with its --config and --state-dir"
        )
    if not file.parent.is_dir():
        raise InvalidInput(f"there is no folder {file.parent}: make it first")
    back_up(source, file, settings.checkpoint_store)
    remark(f"Copied {source} to {file} ({format_size(file.stat().st_size)}).")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--move",
    is_flag=True,
    help="FILE is the journal of a stopped server, and no backup. Running tasks go on, and no "
    "server can use FILE again.",
)
@config_option
@state_dir_option
def restore(file: Path, move: bool, config: Path | None, state_dir: Path | None) -> None:
    """Make a journal from a backup, where a server with the same options would look for it.

    It overwrites nothing. Make sure first that the old server has stopped for good. Nodes stop the
    tasks that they hold, and those of the backup start over when a node lease has passed.

    \b
    Examples:
      slacktide restore slacktide-2026-05-04.backup
      slacktide restore --move ~/.slacktide/state/journal.sqlite3 --config postgresql.toml
    """
    from slacktide_rm import statedir
    from slacktide_rm.config import load
    from slacktide_rm.journal import copying

    settings, state = load(config), statedir.chosen(state_dir)
    destination = settings.journal or statedir.journal_file(state)
    with contextlib.ExitStack() as stack:
        if not settings.journal:
            stack.enter_context(statedir.occupied(state))
        if settings.journal or file.resolve().parent != state.resolve():
            stack.enter_context(statedir.stopped(file))
        if move:
            copying.move(file, destination, state, settings.checkpoint_store)
            remark(f"Moved the journal to {destination}. Start the server with the same options.")
            return
        restored = copying.restore(file, destination, settings, time.time())
    wait = format_duration(max(restored.not_before - time.time(), 0))
    remark(
        f"Restored {destination}, with {counted(restored.unfinished_jobs, 'unfinished job')}"
        f"{f', whose tasks can start in {wait}' if restored.unfinished_jobs else ''}. "
        f"New jobs are numbered from {restored.changes.next_job}."
    )
    if restored.at_most_once_tasks:
        remark(
            f"warning: {counted(restored.at_most_once_tasks, 'at-most-once task')} may have run "
            "since the backup, and will not start: `slacktide retry` runs them."
        )
    remark("Start the server with the same options, and repeat any `revoke` since the backup.")
