"""`submit` and `run`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slacktide._cli.arguments import Command, open_connection
from slacktide._cli.download import bring_back
from slacktide._cli.follow import wait_for
from slacktide._cli.foreground import run_in_foreground
from slacktide._cli.output import warn
from slacktide._client.client import send
from slacktide._submit.prepare import Submission, Work, prepare
from slacktide.errors import InvalidInput

# Flag, the name of its value, and help. A flag with no value is a switch, and "..." may repeat.
_FLAGS = {
    "What each task needs": [
        ("--cores", "N", "Cores, like 4 or 0.5. The default is 1."),
        ("--memory", "SIZE", "Memory, like 2G. A task that uses more is stopped."),
        ("--resource", "NAME=N...", "A named resource, like gpu=1."),
        ("--require", "LABEL=VALUE...", "Run only on nodes with this label."),
        ("--estimate", "TIME", "How long it should take, like 10m. Helps to place it."),
        ("--time-limit", "TIME", "Stop it after running this long, like 1h30m."),
    ],
    "The job": [
        ("--name", "NAME", "Shown to all users. The default is the program's name."),
        ("--queue", "QUEUE", "The default is the server's choice."),
        ("--priority", "1..5", "5 is the most urgent. The default is 3."),
        ("--array", "RANGE", "A task for each index: 1-100, 1,3,5-9, 0-99:10, 1-100%8."),
        ("--each-input", "GLOB...", "A task for each file, named in SLACKTIDE_INPUT."),
        ("--each-row", "SHEET", "A task for each row of a CSV or .xlsx: SLACKTIDE_ROW_<COLUMN>."),
        ("--after", "ID...", "Start once this job has succeeded."),
        ("--after-any", "ID...", "Start once this job has ended, in any way."),
        ("--singleton", "", "Start once your earlier jobs of this name have ended."),
        ("--request-id", "KEY", "A second submit with this key returns the first job."),
    ],
    "When things go wrong": [
        ("--retries", "N", "Run a failed task again, up to N times. The default is 0."),
        ("--on-shrink", "suspend|restart", "What happens to a task whose node loses its cores."),
        ("--at-most-once", "", "Never rerun a task, even if its node is lost or faulty."),
    ],
    "Where and how it runs": [
        ("--shell", "LINE", "Run this with bash, instead of a command after --."),
        ("--cwd", "DIR", "The working folder. The default is the current one."),
        ("--scratch", "", "Work in a fresh folder on the node."),
        ("--image", "IMAGE", "Run in a Docker container, with a fresh folder and only --env."),
        ("--env", "KEY=VALUE...", "Set a variable."),
        ("--no-env", "", "Pass on none of your variables but PATH."),
        ("--input", "PATH_OR_URL...", "What every task reads. A URL is fetched to the node."),
        ("--cache", "", "Copy inputs to the node even if it can open them by path."),
        ("--file", "PATH...", "Send a file or folder along, to a fresh folder on the node."),
        ("--collect", "GLOB...", "Work in a fresh folder, and bring back what matches."),
        ("--stdout", "PATH", "Write output here. It may hold {job}, {stage}, {task}, {attempt}."),
        ("--stderr", "PATH", "The same, for errors."),
    ],
}


def _job_options(command: Command) -> Command:
    for flag, value, summary in reversed([row for rows in _FLAGS.values() for row in rows]):
        kind: dict[str, Any] = {"metavar": value} if value else {"is_flag": True, "default": None}
        if value.endswith("..."):
            kind = {"metavar": value.removesuffix("..."), "multiple": True}
        command = click.option(flag, help=summary, **kind)(command)
    return command


class _Submitting(click.Command):
    """Takes a job file among its options, or a command after them. A command keeps its flags."""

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
        options = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        records = {option.opts[-1]: option.get_help_record(ctx) for option in options}
        sections = {title: [records.pop(row[0]) for row in rows] for title, rows in _FLAGS.items()}
        for title, rows in {**sections, "Options": list(records.values())}.items():
            with formatter.section(title):
                formatter.write_dl([(row[0].ljust(27), row[1]) for row in rows if row])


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
    work = click.argument("work", metavar="(-- COMMAND... | JOB.toml)", nargs=-1)
    return click.command(cls=_Submitting)(work(_job_options(function)))


@_submitting
@click.option("--wait", is_flag=True, help="Wait for the job, and exit 0 only if it succeeds.")
def submit(work: Work, wait: bool, **options: object) -> None:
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
    job = send(open_connection(), submission)
    click.echo(job.id)
    warn(job.warnings)
    if wait:
        code = wait_for([job])
        bring_back(job, submission.spec)
        sys.exit(code)


@_submitting
def run(work: Work, **options: object) -> None:
    """Run a command on the cluster as if it were local: stream its output, and exit with its code.

    Ctrl-C cancels it. It gets no standard input. Of several tasks, the output comes task after
    task, and the code is that of the first that failed. If all succeed but their output could not
    be passed on whole, the code is 1.

    \b
    Examples:
      slacktide run -- hostname
      slacktide run --cores 4 --memory 8G -- make -j4
      slacktide run --shell 'sort big.txt | uniq -c' > counts.txt
    """
    submission = _prepared(work, options)
    sys.exit(run_in_foreground(open_connection(), submission))
