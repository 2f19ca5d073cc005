"""This module tells a workload's format from its content, since names are no guide."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path

from slacktide._formats.located import located
from slacktide._formats.table import Table, find_table
from slacktide._formats.table_rows import Content, lines
from slacktide.errors import InvalidInput
from slacktide_simulator.readers import sacct, swf, swim, tasks
from slacktide_simulator.readers.sacct_cells import piped_table
from slacktide_simulator.readers.text import read_trace
from slacktide_simulator.readers.wfformat import parse_wfformat
from slacktide_simulator.traces import Workload

_NUMBER = re.compile(r"-?[0-9][0-9.e+]*")
_SACCT_RULE = re.compile(r"^ *JobID.*\n-+ -+", re.MULTILINE)


def read_workload(path: Path) -> Workload:
    content = read_trace(path)
    if isinstance(content, str) and (parser := _published_format(content, path)):
        workload = parser(content, path)
    else:
        with located(path):
            table = _table(content)
        parse = sacct.parse_sacct if sacct.is_sacct(table.header.names) else tasks.parse_tasks
        workload = parse(table, path)
    if not workload.jobs:
        raise InvalidInput(" ".join([f"{path} has no jobs to simulate.", *workload.notes]))
    return Workload(sorted(workload.jobs, key=lambda job: job.submit), workload.notes)


def _published_format(text: str, path: Path) -> Callable[[str, object], Workload] | None:
    if re.match(r"\s*\{", text):
        return parse_wfformat
    records = (line[:1000].split() for line in lines(text) if not line.lstrip().startswith(";"))
    with located(path):
        first = next(filter(None, records), [])
    numbers = len(list(itertools.takewhile(_NUMBER.fullmatch, first[1:])))
    if numbers >= len(swf.SwfRow._fields) - 1 or (".swf" in path.name.lower() and numbers):
        return swf.parse_swf
    if numbers >= len(swim.FIELDS) - 1:
        return swim.parse_swim
    return None


def _table(content: Content) -> Table:
    if isinstance(content, str):
        if (piped := piped_table(content)) and sacct.is_sacct(piped.header.names):
            return piped
        if _SACCT_RULE.search(content[:5000]):
            raise InvalidInput(f"in this layout Slurm's sacct cuts values short: {sacct.ADVICE}")
    table = find_table(content, (*tasks.COLUMNS, *sacct.COLUMNS))
    names, header = set(table.header.names), ",".join(tasks.COLUMNS)
    if names.isdisjoint(tasks.COLUMNS) and not sacct.is_sacct(names):
        raise InvalidInput(
            f"it is not a workload: give a table with the header {header}, "
            "the output of sacct --parsable2 with its header, an SWF log, "
            "a SWIM trace or a WfFormat workflow"
        )
    return table
