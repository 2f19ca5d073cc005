"""Writes the generated parts of the manual: python -m tests.compatibility.reference"""

import inspect
import json
import re
import textwrap
from pathlib import Path

import click
import msgspec

from acquirer import config as acquirer_config
from nodeagent.config import AgentSettings
from rm.config import keys, writing
from slacktide._cli.main import cli
from slacktide._tomlfile import Duration, Size
from tests.compatibility import describe

DOCS = Path(__file__).parents[2] / "docs"
MARKER = "<!-- `make reference` writes the rest of this page from the code. -->\n"
# The page and the heading under which each table of the configuration file has its keys.
TABLES = {
    "The top of the file": ("configuration.md", "The server", keys.FileTable),
    "`[tls]`": ("configuration.md", "`[tls]`", keys.TlsTable),
    "`[scheduling]`": ("configuration.md", "`[scheduling]`", keys.SchedulingTable),
    "`[queue.NAME]`": ("configuration.md", "Queues", keys.QueueTable),
    "`[[mapping]]`": ("configuration.md", "Mappings", keys.MappingTable),
    "`[agent]`": ("nodes.md", "Settings", AgentSettings),
    "`[acquirer]`": ("acquirer.md", "Settings", acquirer_config.Settings),
}
# Keys that hold a table with a section of its own.
_SECTIONS = {
    keys.FileTable: {"tls", "scheduling", "queue", "mapping", "agent", "acquirer"},
    acquirer_config.Settings: {"node", "docker", "process", "command"},
}
UNEXPLAINED = "(say what it means)"


def pages():
    """What each page should hold."""
    written = (DOCS / "reference.md").read_text().partition(MARKER)[0]
    generated = "\n\n".join([*_configuration(), *_commands()])
    texts = {"reference.md": f"{written}{MARKER}\n{generated}\n"}
    for page, heading, struct in TABLES.values():
        texts[page] = with_keys(texts.get(page) or (DOCS / page).read_text(), heading, struct)
    return texts


def with_keys(page, heading, struct):
    """The table under a heading gets the code's keys and defaults, and keeps its own words."""
    table = re.search(rf"# {re.escape(heading)}\n.*?^(\| Key .*?\n)(?!\|)", page, re.S | re.M)
    titles, rule, *lines = table[1].splitlines()
    columns = _cells(titles)
    fields = {field.encode_name: field for field in msgspec.structs.fields(struct)}
    rows = [dict(zip(columns, _cells(line), strict=True)) for line in lines]
    named = {key for row in rows for key in _keys(row)} | _SECTIONS.get(struct, set())
    rows += ({"Key": f"`{key}`", "Meaning": UNEXPLAINED} for key in fields if key not in named)
    lines = [titles, rule]
    for row in rows:
        if known := [key for key in _keys(row) if key in fields]:
            row["Key"] = ", ".join(f"`{key}`" for key in known)
            row["Default"] = _default(fields[known[0]].default) or row.get("Default", "")
            lines.append(_row(row.get(column, "") for column in columns))
    return page[: table.start(1)] + "\n".join(lines) + "\n" + page[table.end(1) :]


def _keys(row):
    return re.findall(r"`(\w+)`", row["Key"])


def _cells(line):
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]


def _row(cells):
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def _default(value):
    """Nothing where the code works it out, or leaves it to the scheduler's settings."""
    if value == "" or not isinstance(value, str | int | float):
        return ""
    write = {Duration: writing._duration, Size: writing._size}.get(type(value), json.dumps)
    return f"`{write(value)}`"


def _configuration():
    yield "## Configuration"
    rows = [
        _row([table, f"[{page}]({page}#{re.sub(r'[^a-z-]', '', '-'.join(title.lower().split()))})"])
        for table, (page, title, _) in TABLES.items()
    ]
    yield "\n".join(["| Table | Its keys and defaults |", "|---|---|", *rows])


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
            yield "\n".join(["| Option | Meaning |", "|---|---|", *rows])
        if examples:
            yield _paragraph(f"\b\n{examples}")


def _option(option, context):
    spelling, meaning = option.get_help_record(context)
    cells = f"`{spelling}`", _escaped(meaning.replace("  [", " ["))
    return _row(cell.replace("|", r"\|") for cell in cells)


def _paragraph(text):
    """One that click would not wrap is code."""
    if text.startswith("\b\n"):
        return f"```\n{textwrap.dedent(text[2:])}\n```"
    return _escaped(text)


def _escaped(text):
    """Outside backticks, Markdown would take these for its own."""
    return re.sub(r"`.*?`|([<*\\])", lambda found: "\\" * bool(found[1]) + found[0], text)


if __name__ == "__main__":
    for page, text in pages().items():
        (DOCS / page).write_text(text)
