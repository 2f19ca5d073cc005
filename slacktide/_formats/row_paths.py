"""Checks the output paths that are made from the columns of a sheet."""

import posixpath
from collections.abc import Iterable, Iterator

from slacktide._formats.output_files import columns_in, output_path
from slacktide.errors import InvalidInput
from slacktide.spec import Sheet, StageSpec

_MAX_COLUMNS = 10
# Of a file's name, in bytes, on the usual file systems.
_MAX_NAME = 255


def check_row_paths(stages: Iterable[StageSpec]) -> None:
    """The stages are in running order, since one with no sheet takes that of a partner."""
    sheets: dict[str, Sheet | None] = {}
    writers: dict[str, tuple[StageSpec, int]] = {}
    for stage in stages:
        inherited = next(filter(None, map(sheets.get, stage.after_each)), None)
        sheet = sheets[stage.name] = stage.each_row or inherited
        for path in dict.fromkeys((stage.stdout, stage.stderr)):
            if path and (columns := columns_in(path)):
                for task, file in _files(stage, path, columns, sheet):
                    other, first = writers.setdefault(file, (stage, task))
                    if (other is stage and first == task) or (stage.append and other.append):
                        continue
                    who = f"rows {first:,} and {task:,}"
                    who = who if other is stage else f"stages {other.name!r} and {stage.name!r}"
                    raise InvalidInput(
                        f"{who} would overwrite each other's output in {path!r}: "
                        "put another column, {stage} or {task} in the name"
                    )


def _files(
    stage: StageSpec, path: str, columns: list[str], sheet: Sheet | None
) -> Iterator[tuple[int, str]]:
    """Each task, and the file that the path stands for in it."""
    if sheet is None:
        raise InvalidInput(
            f"{path!r} names a column, but stage {stage.name} has no rows: give it each_row"
        )
    if len(columns) > _MAX_COLUMNS:
        raise InvalidInput(f"a path may name at most {_MAX_COLUMNS} columns")
    if unknown := [column for column in columns if column not in sheet.columns]:
        raise InvalidInput(
            f"{path!r} names the column {unknown[0]}, but the sheet's columns are "
            + ", ".join(sheet.columns[:20])
        )
    places = {f"SLACKTIDE_ROW_{column}": sheet.columns.index(column) for column in columns}
    for task, row in enumerate(sheet.rows, 1):
        cells = {name: row[place] for name, place in places.items()}
        if any(len(cell.encode(errors="replace")) > _MAX_NAME for cell in cells.values()):
            raise InvalidInput(f"row {task:,} has a cell that is too long for a name in {path!r}")
        own = output_path(
            path, job=0, stage=stage.name, task=task, attempt=1, node="", variables=cells
        )
        yield task, posixpath.join(stage.cwd or "", own)
