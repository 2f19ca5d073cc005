"""Finds the command that was asked for, and turns its errors into a line and an exit code."""

import os
import signal
import sys
from typing import NoReturn, cast

import click

from slacktide._formats.text import is_utf8, printable
from slacktide._host.log_options import chosen
from slacktide._host.startup import (
    drop_output,
    import_for_good,
    keep_freed_memory,
    prepare_standard_streams,
)
from slacktide._version import __version__
from slacktide.errors import InvalidInput, NotFound, SlacktideError

# Each command's name, the module that defines it, and its summary.
_SECTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "Try it": {
        "demo": ("slacktide._demo.command", "Watch a real job survive nodes that shrink and go."),
        "up": ("slacktide._cli.local", "Start a cluster on this machine, in the background."),
        "down": ("slacktide._cli.local", "Stop that cluster."),
    },
    "Run jobs": {
        "run": ("slacktide._cli.submit", "Run a command and stream its output."),
        "submit": ("slacktide._cli.submit", "Queue a command or a job file."),
        "exec": ("slacktide._cli.attached", "Run a command inside a running task."),
        "wait": ("slacktide._cli.follow", "Wait for jobs to end."),
        "jobs": ("slacktide._cli.inspect", "List jobs."),
        "status": ("slacktide._cli.inspect", "Show a job and its tasks."),
        "logs": ("slacktide._cli.follow", "Print the output of a job's tasks."),
        "download": ("slacktide._cli.download", "Get the files that a job collected."),
        "why": ("slacktide._cli.why", "Explain why a job waits or a node is idle."),
        "cancel": ("slacktide._cli.control", "Stop jobs, or some of their tasks."),
        "signal": ("slacktide._cli.control", "Send a signal to a job's tasks."),
        "retry": ("slacktide._cli.control", "Rerun what did not succeed."),
        "update": ("slacktide._cli.control", "Change a job's size, queue, name or time limit."),
        "hold": ("slacktide._cli.control", "Start no more tasks of a job."),
        "release": ("slacktide._cli.control", "Let a held job go on."),
        "priority": ("slacktide._cli.control", "Change a job's priority."),
        "storage": ("slacktide._cli.storage", "Show what you keep on the server."),
        "delete": ("slacktide._cli.storage", "Delete ended jobs, with their files."),
        "slurm-path": ("slacktide._slurm.path", "Print a folder with sbatch and more."),
    },
    "Run a cluster": {
        "server": ("slacktide_rm.command", "Run the resource manager."),
        "agent": ("slacktide_nodeagent.command", "Offer this machine's cores to a cluster."),
        "doctor": ("slacktide_nodeagent.doctor.command", "Say what this host can do as a node."),
        "acquirer": ("slacktide_acquirer.command", "Keep a stable pool of nodes from a provider."),
        "invite": ("slacktide._cli.access", "Let a node or a user in."),
        "login": ("slacktide._cli.access", "Join a cluster with an invite."),
        "revoke": ("slacktide._cli.access", "Shut a user or a node out."),
        "dashboard": ("slacktide._cli.dashboard", "Print a link to the dashboard."),
        "nodes": ("slacktide._cli.cluster", "List nodes, with their cores and stability."),
        "queues": ("slacktide._cli.cluster", "Show the queues, their shares and backlogs."),
        "top": ("slacktide._cli.top", "Watch nodes, queues and jobs, live."),
        "usage": ("slacktide._cli.usage", "Show core-hours by user and queue."),
        "drain": ("slacktide._cli.cluster", "Start no more tasks on a node."),
        "undrain": ("slacktide._cli.cluster", "Put a drained node back to work."),
        "config": ("slacktide._cli.config", "Check a configuration, or import YARN's."),
        "reload": ("slacktide._cli.cluster", "Apply a changed configuration."),
        "backup": (
            "slacktide_rm.backup_commands",
            "Copy the journal to a file, while it is in use.",
        ),
        "restore": (
            "slacktide_rm.backup_commands",
            "Start again from a backup, or move a journal.",
        ),
    },
    "Simulate": {
        "simulate": ("slacktide_simulator.commands", "Replay a workload on a capacity trace."),
        "compare": ("slacktide_simulator.commands", "Tabulate every policy on the same traces."),
        "export": ("slacktide_simulator.commands", "Write this cluster's history as traces."),
    },
}
_COMMANDS = {name: row[0] for section in _SECTIONS.values() for name, row in section.items()}


class _LazyGroup(click.Group):
    """This group imports a command's module only when that command is called."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing:
                return None
            from slacktide._formats.names import suggestion

            ctx.fail(f"there is no command {cmd_name[:60]!r}{suggestion(cmd_name, _COMMANDS)}")
        module = import_for_good(_COMMANDS[cmd_name])
        return cast(click.Command, getattr(module, cmd_name.replace("-", "_")))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), row[1]) for name, row in section.items()])


@click.group(
    "slacktide",
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """A batch scheduler for cores that come and go.

    \b
    Examples:
      slacktide demo
      slacktide up && slacktide run -- echo hello
      slacktide submit --help
    """


def main() -> NoReturn:
    prepare_standard_streams()
    keep_freed_memory()
    if instruction := os.environ.get("_SLACKTIDE_COMPLETE"):
        from slacktide._cli.completion import complete

        summaries = {name: row[1] for rows in _SECTIONS.values() for name, row in rows.items()}
        complete(cli, summaries, instruction)
    # Not cli.main(), which makes exit code 1 of both Ctrl-C and a closed pipe.
    try:
        try:
            _check_encoding(sys.argv[1:])
            with cli.make_context("slacktide", sys.argv[1:] or ["--help"]) as context:
                cli.invoke(context)
        finally:
            sys.stdout.flush()
    except click.exceptions.Exit as end:
        sys.exit(end.exit_code)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "slacktide"
        _fail(2, " ".join(error.format_message().split()), f"See: {command} --help")
    except click.ClickException as error:
        _fail(error.exit_code, error.format_message())
    except SlacktideError as error:
        _fail(2 if isinstance(error, InvalidInput | NotFound) else 1, *str(error).split("\n"))
    except (KeyboardInterrupt, click.Abort):
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        drop_output()
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        drop_output()
        cause = error.strerror or str(error)
        _fail(1, f"{error.filename}: {cause}" if error.filename else cause)
    sys.exit(0)


def _check_encoding(arguments: list[str]) -> None:
    for place, argument in enumerate(arguments, 1):
        if not is_utf8(argument):
            raise InvalidInput(f"argument {place} is not UTF-8 text: rename or convert it")


def _fail(code: int, *lines: str) -> NoReturn:
    if chosen.log_format == "json":
        from slacktide._host.logging import log_fatal

        log_fatal(" ".join(lines))
    else:
        click.echo("error: " + "\n".join(map(printable, lines)), err=True)
    sys.exit(code)
