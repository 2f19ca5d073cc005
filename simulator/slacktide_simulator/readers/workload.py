"""This module tells a workload's format from its content, since names are no guide."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path

from slacktide._formats.located import located
from slacktide._formats.table import Table, find_table
from slacktide._formats.table_rows import Content, lines
from slacktide.errors import InvalidInput
from slacktide_simulator.readers import swf, swim, tasks
from slacktide_simulator.readers.text import read_trace
from slacktide_simulator.readers.wfformat import parse_wfformat
from slacktide_simulator.traces import Workload

_NUMBER = re.compile(r"-?[0-9][0-9.e+]*")
_SACCT = frozenset({"jobid", "jobidraw", "alloccpus", "elapsed", "timelimit"})


def read_workload(path: Path) -> Workload:
    content = read_trace(path)
    if isinstance(content, str) and (parser := _published_format(content, path)):
        workload = parser(content, path)
    else:
        with located(path):
            table = _table(content)
        workload = tasks.parse_tasks(table, path)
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
    table = find_table(content, (*tasks.COLUMNS, *_SACCT))
    names, header = set(table.header.names), ",".join(tasks.COLUMNS)
    if len(names & _SACCT) > 1 and "duration" not in names:
        raise InvalidInput(
            f"this is the output of Slurm's sacct, which is not read: make it CSV with the header "
            f"{header}, with a row for each job and none for its steps, and submit in seconds"
        )
    if names.isdisjoint(tasks.COLUMNS):
        raise InvalidInput(
            f"it is not a workload: give a table with the header {header}, "
            "an SWF log, a SWIM trace or a WfFormat workflow"
        )
    return table
