"""Tells a workload's format from its content, since names are no guide."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path

from simulator.readers import swf, swim, tasks
from simulator.readers.table import nearest_header
from simulator.readers.text import lines, read_text
from simulator.readers.wfformat import parse_wfformat
from simulator.traces import Workload
from slacktide.errors import InvalidInput

_NUMBER = re.compile(r"-?[0-9][0-9.e+]*")


def read_workload(path: Path) -> Workload:
    text = read_text(path)
    workload = _parser(text, path)(text, path)
    if not workload.jobs:
        raise InvalidInput(" ".join([f"{path} has no jobs to simulate.", *workload.notes]))
    return Workload(sorted(workload.jobs, key=lambda job: job.submit), workload.notes)


def _parser(text: str, path: Path) -> Callable[[str, object], Workload]:
    if re.match(r"\s*\{", text):
        return parse_wfformat
    records = (line[:1000].split() for line in lines(text) if not line.lstrip().startswith(";"))
    first = next(filter(None, records), [])
    numbers = len(list(itertools.takewhile(_NUMBER.fullmatch, first[1:])))
    if numbers >= len(swf.Record._fields) - 1 or (".swf" in path.name.lower() and numbers):
        return swf.parse_swf
    if numbers >= len(swim.FIELDS) - 1:
        return swim.parse_swim
    if nearest_header(text, tasks.COLUMNS):
        return tasks.parse_tasks
    raise InvalidInput(
        f"{path} is not a workload: give CSV with the header {','.join(tasks.COLUMNS)}, "
        "an SWF log, a SWIM trace or a WfFormat workflow"
    )
