"""Defines `config check` and `config import-yarn`. Neither needs a server."""

from importlib import import_module
from pathlib import Path

import click

from slacktide._cli.output import warn

# Each daemon that has a table in the file, and the module that reads that table.
_DAEMON_READERS = {"agent": "slacktide_nodeagent.config", "acquirer": "slacktide_acquirer.config"}

_file_argument = click.argument("file", type=click.Path(path_type=Path))


@click.group()
def config() -> None:
    """Check a configuration file, or make one from YARN's.

    \b
    Examples:
      slacktide config check cluster.toml
      slacktide config import-yarn capacity-scheduler.xml > cluster.toml
    """


@config.command()
@_file_argument
def check(file: Path) -> None:
    """Validate FILE and show its queues.

    The tables of the server, the agents and the acquirer are all checked. Nothing is changed.

    \b
    Examples:
      slacktide config check cluster.toml
      slacktide config check cluster.toml && slacktide reload
    """
    from slacktide._formats.toml import plain_key, read_toml

    table = read_toml(file)
    server = import_module("slacktide_rm.config.server").from_table(table, file)
    for key in map(plain_key, table):
        if key in _DAEMON_READERS:
            import_module(_DAEMON_READERS[key]).check(file)
    click.echo(import_module("slacktide_rm.config.describe").describe(server.policy))
    warn(
        import_module("slacktide_rm.config.warnings").find_warnings(
            server.policy, is_empty=not table
        )
    )


@config.command("import-yarn")
@_file_argument
def import_yarn(file: Path) -> None:
    """Print a capacity-scheduler.xml as TOML.

    Each key that could not be carried over is listed on standard error, and as a comment.

    \b
    Examples:
      slacktide config import-yarn $HADOOP_CONF_DIR/capacity-scheduler.xml > cluster.toml
    """
    imported = import_module("slacktide_rm.config.yarn").import_yarn(file)
    # TOML is UTF-8 in any locale.
    click.echo(imported.toml.encode(), nl=False)
    for remark in imported.remarks:
        click.echo(remark, err=True)
    warn(imported.warnings)
