"""Writes the generated part of docs/reference.md: python -m tests.compatibility.reference"""

import ast
import inspect
import json
import re
import textwrap
from itertools import pairwise
from pathlib import Path

import click
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from slacktide._cli.main import cli
from slacktide._formats.toml import Duration, Size
from slacktide._submit import jobfile
from slacktide_acquirer import config as acquirer_config
from slacktide_nodeagent.config import AgentSettings
from slacktide_rm.config import keys, writing
from tests.compatibility import areas, describe

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
MARKER = "<!-- `make reference` writes the rest of this page from the code. -->\n"
TABLES = {
    "Server keys": keys.FileTable,
    "`[tls]`": keys.TlsTable,
    "`[notify]`": keys.NotifyTable,
    "`[scheduling]`": keys.SchedulingTable,
    "`[queue.NAME]`": keys.QueueTable,
    "`[[mapping]]`": keys.MappingTable,
    "`[agent]`": AgentSettings,
    "`[acquirer]`": acquirer_config.Settings,
    "`[acquirer.node]`": acquirer_config.NodeSettings,
    "`[acquirer.docker]`": acquirer_config.DockerTable,
    "`[acquirer.process]`": acquirer_config.ProcessTable,
    "`[acquirer.command]`": acquirer_config.CommandTable,
}
# Keys that hold a table with a section of its own.
_SECTIONS = {
    keys.FileTable: {"tls", "notify", "scheduling", "queue", "mapping", "agent", "acquirer"},
    acquirer_config.Settings: {"node", "docker", "process", "command"},
}
# The keys of a job file that mean something other than a flag does.
_JOB_KEYS = {
    "command": "A list of words, or a string for bash.",
    "stage": "`[stage.NAME]` begins a stage.",
    "after": "At the top, the jobs that must succeed first. In a stage, the stages.",
    "after_each": "Each task waits for the task of the same index in these stages.",
}


def page():
    written = PAGE.read_text().partition(MARKER)[0]
    generated = "\n\n".join([*_commands(), *_job_files(), *_configuration(), *_metrics()])
    return f"{written}{MARKER}\n{generated}\n"


def key_rows(struct):
    """Each key with its default and meaning. Where the default is worked out later, the key's
    docstring may end in `Default: ...`."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(struct))).body
    docstrings = {
        line.target.id: " ".join(below.value.value.split())
        for line, below in pairwise(definition.body)
        if isinstance(line, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
    for field in msgspec.structs.fields(struct):
        if field.name not in _SECTIONS.get(struct, ()):
            assert field.name in docstrings, f"{struct.__name__}.{field.name} needs a docstring"
            meaning, _, stated = docstrings[field.name].partition(" Default: ")
            yield f"`{field.encode_name}`", _default(field) or stated.removesuffix("."), meaning


def _default(field):
    value = field.default
    if field.required:
        return "required"
    if value == "" or not isinstance(value, str | int | float):
        return ""
    write = {Duration: writing._duration, Size: writing._size}.get(type(value), json.dumps)
    return f"`{write(value)}`"


def _configuration():
    yield "## Configuration"
    yield "One TOML file can serve the server, the agents and the acquirer."
    for heading, struct in TABLES.items():
        yield f"### {heading}"
        if struct.__doc__:
            yield inspect.cleandoc(struct.__doc__)
        yield _table(["Key", "Default", "Meaning"], key_rows(struct))


def _job_files():
    submit = cli.get_command(click.Context(cli), "submit")
    flags = {flag for option in submit.params for flag in option.opts}
    top, stage = jobfile._TOP_KEYS, jobfile._STAGE_KEYS
    places = {
        "At the top, or in a stage": [key for key in top if key in stage],
        "At the top only": [key for key in top if key not in stage],
        "In a stage only": [key for key in stage if key not in top],
    }
    for key in {*top, *stage} - _JOB_KEYS.keys():
        assert f"--{key.replace('_', '-')}" in flags, f"say what the job file's {key} means"
    yield "## Job file keys"
    yield _table(
        ["Where", "Keys"],
        ((place, ", ".join(f"`{key}`" for key in names)) for place, names in places.items()),
    )
    yield "A key means what the flag of [`slacktide run`](#slacktide-run) does, except for these:"
    yield _table(["Key", "Meaning"], ((f"`{key}`", words) for key, words in _JOB_KEYS.items()))


def _metrics():
    yield "## Metrics"
    rows = (
        (f"`{family.name}{'_total' * (family.type == 'counter')}`", family.type, *_about(family))
        for family in text_string_to_metric_families(areas.exposition())
        if family.name.startswith("slacktide_")
    )
    yield _table(["Name", "Type", "Labels", "Meaning"], rows)


def _about(family):
    labels = []
    for label in (label for label in family.samples[0].labels if label != "le"):
        values = ", ".join(dict.fromkeys(sample.labels[label] for sample in family.samples))
        labels.append(f"`{label}`" if label in ("queue", "version") else f"`{label}` ({values})")
    return ", ".join(labels), family.documentation


def _commands():
    yield "## Commands"
    first_with = {}
    for context in list(describe.subcommands(cli))[1:]:
        command, name = context.command, describe.command_name(context)
        usage = " ".join([name, *command.collect_usage_pieces(context)])
        words, _, examples = inspect.cleandoc(command.help).partition("\b\nExamples:\n")
        yield f"### {name}"
        yield f"`{usage if command.params else name}`"
        yield from map(_paragraph, words.strip().split("\n\n"))
        options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
        rows = [_option(option, context) for option in options]
        # `submit` has all that `run` has, and `compare` all that `simulate` has.
        for other, theirs in first_with.items():
            if len(theirs) > 5 and set(theirs) <= set(rows):
                rows = [row for row in rows if row not in theirs]
                link = f"[`{other}`](#{other.replace(' ', '-')})"
                yield f"It takes the options of {link}{', and:' if rows else '.'}"
        first_with[name] = rows
        if rows:
            yield _table(["Option", "Meaning"], rows)
        if examples:
            yield _paragraph(f"\b\n{examples}")


def _option(option, context):
    spelling, meaning = option.get_help_record(context)
    return f"`{spelling}`", _escaped(meaning.replace("  [", " ["))


def _paragraph(text):
    """One that click would not wrap is code."""
    if text.startswith("\b\n"):
        return f"```\n{textwrap.dedent(text[2:])}\n```"
    return _escaped(text)


def _escaped(text):
    """Outside backticks, Markdown would take these for its own."""
    return re.sub(r"`.*?`|([<*\\])", lambda found: "\\" * bool(found[1]) + found[0], text)


def _table(titles, rows):
    lines = ("|".join(f" {cell} ".replace("|", r"\|") for cell in row) for row in (titles, *rows))
    heading, *body = (f"|{line}|".replace("|  ", "| ") for line in lines)
    return "\n".join([heading, "|---" * len(titles) + "|", *body])


if __name__ == "__main__":
    PAGE.write_text(page())
