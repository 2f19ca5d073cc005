"""Finds the command that was asked for, and turns its errors into a line and an exit code."""

import gc
import importlib
import io
import os
import signal
import sys
from types import ModuleType
from typing import NoReturn, cast

import click

from slacktide._formats.text import is_utf8, printable
from slacktide._host.log_options import chosen
from slacktide._version import __version__
from slacktide.errors import InvalidInput, NotFound, SlacktideError

# Name, "module:attribute" and summary. A module is imported only when its command is called.
_SECTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "Try it": {
        "demo": ("slacktide._demo.command:demo", "Watch a real job survive shrinking nodes."),
        "up": ("slacktide._cli.local:up", "Start a cluster on this machine, in the background."),
        "down": ("slacktide._cli.local:down", "Stop that cluster."),
    },
    "Run jobs": {
        "run": ("slacktide._cli.submit:run", "Run a command and stream its output."),
        "submit": ("slacktide._cli.submit:submit", "Queue a command or a job file."),
        "wait": ("slacktide._cli.follow:wait", "Wait for jobs to end."),
        "jobs": ("slacktide._cli.inspect:jobs", "List jobs."),
        "status": ("slacktide._cli.inspect:status", "Show a job and its tasks."),
        "logs": ("slacktide._cli.follow:logs", "Print the output of a job's tasks."),
        "download": ("slacktide._cli.download:download", "Get the files that a job collected."),
        "why": ("slacktide._cli.why:why", "Explain why a job waits or a node is idle."),
        "cancel": ("slacktide._cli.control:cancel", "Stop jobs, or some of their tasks."),
        "retry": ("slacktide._cli.control:retry", "Rerun what did not succeed."),
        "hold": ("slacktide._cli.control:hold", "Start no more tasks of a job."),
        "release": ("slacktide._cli.control:release", "Let a held job go on."),
        "priority": ("slacktide._cli.control:priority", "Change a job's priority."),
        "storage": ("slacktide._cli.storage:storage", "Show what you keep on the server."),
        "delete": ("slacktide._cli.storage:delete", "Delete ended jobs, with their files."),
        "slurm-path": ("slacktide._slurm.path:slurm_path", "Print a folder with sbatch and more."),
    },
    "Run a cluster": {
        "server": ("slacktide_rm.command:server", "Run the resource manager."),
        "agent": ("slacktide_nodeagent.command:agent", "Offer this machine's cores to a cluster."),
        "acquirer": (
            "slacktide_acquirer.command:acquirer",
            "Keep a stable pool of nodes from a provider.",
        ),
        "invite": ("slacktide._cli.access:invite", "Let a node or a user in."),
        "login": ("slacktide._cli.access:login", "Join a cluster with an invite."),
        "revoke": ("slacktide._cli.access:revoke", "Shut a user or a node out."),
        "dashboard": ("slacktide._cli.dashboard:dashboard", "Print a link to the dashboard."),
        "nodes": ("slacktide._cli.cluster:nodes", "List nodes, with their cores and stability."),
        "queues": ("slacktide._cli.cluster:queues", "Show the queues, their shares and backlogs."),
        "top": ("slacktide._cli.top:top", "Watch nodes, queues and jobs, live."),
        "usage": ("slacktide._cli.usage:usage", "Show core-hours by user and queue."),
        "drain": ("slacktide._cli.cluster:drain", "Start no more tasks on a node."),
        "undrain": ("slacktide._cli.cluster:undrain", "Put a drained node back to work."),
        "config": ("slacktide._cli.config:config", "Check a configuration, or import YARN's."),
        "reload": ("slacktide._cli.cluster:reload", "Apply a changed configuration."),
        "backup": (
            "slacktide_rm.backup_commands:backup",
            "Copy the journal to a file, while it is in use.",
        ),
        "restore": (
            "slacktide_rm.backup_commands:restore",
            "Start again from a backup, or move a journal.",
        ),
    },
    "Simulate": {
        "simulate": (
            "slacktide_simulator.commands:simulate",
            "Replay a workload on a capacity trace.",
        ),
        "compare": (
            "slacktide_simulator.commands:compare",
            "Tabulate every policy on the same traces.",
        ),
        "export": (
            "slacktide_simulator.commands:export",
            "Write this cluster's history as traces.",
        ),
    },
}
_COMMANDS = {name: row[0] for section in _SECTIONS.values() for name, row in section.items()}


def _import_for_good(module: str) -> ModuleType:
    """Imports make no garbage, so spare the collector their objects, now and at exit."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing:
                return None
            from slacktide._formats.job_rules import suggestion

            ctx.fail(f"there is no command {cmd_name[:60]!r}{suggestion(cmd_name, _COMMANDS)}")
        module, _, attribute = _COMMANDS[cmd_name].partition(":")
        return cast(click.Command, getattr(_import_for_good(module), attribute))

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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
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
        _drop_output()
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        _drop_output()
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


def _drop_output() -> None:
    """Or the interpreter would try the failed write again as it exits, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
