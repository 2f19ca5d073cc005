"""Checks the output paths that are made from the columns of a sheet."""

from collections.abc import Iterable

from slacktide._formats.output_files import columns_in, output_path
from slacktide.errors import InvalidInput
from slacktide.spec import Sheet, StageSpec

_MAX_COLUMNS = 10
# Of a file's name, in bytes, on the usual file systems.
_MAX_NAME = 255


def check_row_paths(stages: Iterable[StageSpec]) -> None:
    """The stages are in running order, since one with no sheet takes that of a partner."""
    sheets: dict[str, Sheet | None] = {}
    for stage in stages:
        inherited = next(filter(None, map(sheets.get, stage.after_each)), None)
        sheet = sheets[stage.name] = stage.each_row or inherited
        for path in dict.fromkeys((stage.stdout, stage.stderr)):
            if path and (columns := columns_in(path)):
                _check_path(stage, path, columns, sheet)


def _check_path(stage: StageSpec, path: str, columns: list[str], sheet: Sheet | None) -> None:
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
    writers: dict[str, int] = {}
    for task, row in enumerate(sheet.rows, 1):
        cells = {name: row[place] for name, place in places.items()}
        if any(len(cell.encode(errors="replace")) > _MAX_NAME for cell in cells.values()):
            raise InvalidInput(f"row {task:,} has a cell that is too long for a name in {path!r}")
        own = output_path(
            path, job=0, stage=stage.name, task=task, attempt=1, node="", variables=cells
        )
        if (first := writers.setdefault(own, task)) != task and not stage.append:
            raise InvalidInput(
                f"rows {first:,} and {task:,} would overwrite each other's output in {path!r}: "
                "put another column or {task} in the name"
            )
