"""Defines `submit` and `run`, whose flags come from the declarations of a submit's options."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slacktide._cli.arguments import input_option, open_connection, terminal_option
from slacktide._cli.download import bring_back
from slacktide._cli.follow import wait_for
from slacktide._cli.output import remark, warn
from slacktide._client import batches
from slacktide._client.client import send
from slacktide._formats.units import counted
from slacktide._submit.options import OPTIONS, Option
from slacktide._submit.prepare import Submission, Work, prepare
from slacktide.errors import InvalidInput
from slacktide.spec import Interactive

_FLAGS = {name: option for name, option in OPTIONS.items() if option.section}


def _flag(name: str, option: Option) -> click.Option:
    flag, metavar = f"--{name.replace('_', '-')}", option.metavar.removesuffix("...")
    if not metavar:
        return click.Option([flag], help=option.help, is_flag=True, default=None)
    return click.Option(
        [flag], help=option.help, metavar=metavar, multiple=metavar != option.metavar
    )


class _Submitting(click.Command):
    """This command takes a job file among its options, or a command, with its flags, after them."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = self.make_parser(ctx).parse_args(list(args))[0].get("work")
        words = words if isinstance(words, tuple) else ()
        marked = args[: len(args) - len(words)][-1:] == ["--"]
        ctx.allow_interspersed_args = is_file = not marked and _names_a_job_file(words)
        rest = super().parse_args(ctx, args)
        words = ctx.params["work"]
        if is_file and len(words) > 1:
            ctx.fail(f"a job file has its own commands, so {words[1]!r} cannot follow it")
        if words and not marked and not is_file:
            _check_bare_command(words, ctx.params)
        ctx.params["work"] = Path(words[0]) if is_file else words or None
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (row := param.get_help_record(ctx)):
                title = _FLAGS[param.name].section if param.name in _FLAGS else "Options"
                sections.setdefault(title, []).append((row[0].ljust(27), row[1]))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def _names_a_job_file(words: tuple[str, ...]) -> bool:
    return bool(words) and words[0].lower().endswith(".toml")


def _check_bare_command(words: tuple[str, ...], options: dict[str, Any]) -> None:
    """With no -- before it, a word that is a plain file was hardly meant as the program."""
    # With the compression modules that it loads, it would slow every submit.
    import shutil

    if not os.path.isfile(words[0]) or shutil.which(words[0]):
        return
    if options["each_input"] or options["input"]:
        raise InvalidInput(
            f"{words[0]!r} is not a program: if the shell expanded a glob, put it in quotes"
        )
    raise InvalidInput(
        f"{words[0]!r} is neither a program on PATH nor a job file, whose name ends in .toml: "
        f"to run a script, write -- ./{words[0]} or -- bash {words[0]}"
    )


def _prepared(work: Work, options: dict[str, object]) -> Submission:
    if work is None and options["shell"] is None:
        click.get_current_context().fail("give a command after --, a job file, or --shell LINE")
    return prepare(work, {name: value for name, value in options.items() if value != ()})


def _submitting(function: Callable[..., None]) -> click.Command:
    work = click.Argument(["work"], metavar="(-- COMMAND... | JOB.toml)", nargs=-1)
    flags = [_flag(name, option) for name, option in _FLAGS.items()]
    return click.command(cls=_Submitting, params=[work, *flags])(function)


@_submitting
@click.option("--wait", is_flag=True, help="Wait for the job, and exit 0 only if it succeeds.")
@click.option("--dry-run", is_flag=True, help="Have the server check the job, and submit nothing.")
def submit(work: Work, wait: bool, dry_run: bool, **options: object) -> None:
    """Queue a job and print its id. Options override a job file.

    \b
    Examples:
      slacktide submit --cores 8 --estimate 2h -- ./simulate --shot 12
      slacktide submit --array 1-100 --shell './trial --seed $SLACKTIDE_TASK'
      slacktide submit --each-input 'logs/*.txt' --shell 'gzip "$SLACKTIDE_INPUT"'
      slacktide submit --each-row samples.csv --shell './align "$SLACKTIDE_ROW_SAMPLE"'
      slacktide submit --wait job.toml
    """
    submission = _prepared(work, options)
    if dry_run:
        trial = batches.dry_run(open_connection(), submission)
        remark(f"dry run: queue {trial.queue} would take {counted(trial.tasks, 'task')}")
        warn(trial.warnings)
        return
    job = send(open_connection(), submission)
    click.echo(job.id)
    warn(job.warnings)
    if wait:
        code = wait_for([job])
        bring_back(job, submission.spec)
        sys.exit(code)


@_submitting
@input_option
@terminal_option
def run(work: Work, stdin: bool, tty: bool, **options: object) -> None:
    """Run a command on the cluster as if it were local: stream its output, and exit with its code.

    Ctrl-C cancels it. Of several tasks, the output comes task after task, and the code is that of
    the first that failed. If all succeed but their output could not be passed on whole, the code
    is 1. It gets standard input only with -i or -t, and then never starts over.

    \b
    Examples:
      slacktide run -- hostname
      slacktide run --cores 4 --memory 8G -- make -j4
      slacktide run --shell 'sort big.txt | uniq -c' > counts.txt
      slacktide run -i -- sort < big.txt
      slacktide run -t --resource gpu=1 -- bash
    """
    # A submit is spared these imports.
    from slacktide._cli.foreground import run_in_foreground
    from slacktide._cli.terminal import hint_at_unread_input

    submission = _prepared(work, options)
    interactive = Interactive.TERMINAL if tty else Interactive.INPUT if stdin else None
    if not interactive:
        hint_at_unread_input()
    sys.exit(run_in_foreground(open_connection(), submission, interactive))
