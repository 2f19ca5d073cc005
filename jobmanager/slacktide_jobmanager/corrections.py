"""This module matches the rows of a corrected sheet to the tasks that are retried.

People sort a sheet, keep only the rows that failed, or correct the very cell that names a row. So a
row is matched by what is certain first, and whatever is left in doubt is refused.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from slacktide._formats.indices import Indices
from slacktide._formats.row_paths import check_row_paths
from slacktide._formats.text import quoted
from slacktide.errors import InvalidInput, Refused
from slacktide.spec import Sheet
from slacktide_jobmanager.items import items_by_stage, key_column
from slacktide_jobmanager.records import Reason, StageRecord, StoredJob, Task
from slacktide_jobmanager.stage import from_runs

Row = tuple[str, ...]


def corrected_sheets(
    job: StoredJob, stage: str, among: Indices, unsuccessful: Sequence[Task], fixed: Sheet
) -> tuple[dict[int, Sheet], list[str]]:
    """Returns the new sheets by the number of their stage, and warnings.

    A task that is not to run keeps the row that it ran with, so a stage may get a sheet of its own.
    """
    sheets = [items.sheet for items in items_by_stage(spec for spec, _ in job.stages)]
    retried = defaultdict[int, set[int]](set)
    for task in unsuccessful:
        retried[task.stage].add(task.index)
    for sheet, (_, record) in zip(sheets, job.stages, strict=True):
        if sheet and stage in ("", record.name):
            for batch in record.unstarted:
                if batch.cause.reason is not Reason.DEPENDENCY:
                    retried[record.number].update(from_runs(batch.runs).within(among.runs))
    failed = [(sheet, retried[n]) for n, sheet in enumerate(sheets) if sheet and retried[n]]
    if not failed:
        raise Refused(f"job {job.record.id} has no task with a row that can be retried")
    first = failed[0][0]
    rows = {index: row for sheet, own in failed for index in own if (row := _row(sheet, index))}
    if any(
        _columns(sheet) != _columns(first)
        or len(sheet.rows) != len(first.rows)
        or any(_row(sheet, index) != rows[index] for index in own)
        for sheet, own in failed
    ):
        raise Refused("the tasks that failed have different sheets: choose one with --stage")
    old = Sheet(
        columns=first.columns,
        rows=[rows.get(index) or tuple(row) for index, row in enumerate(first.rows, 1)],
    )
    changes = {i: row for i, row in match_rows(old, fixed, rows).items() if row != _row(old, i)}
    warnings = []
    if ignored := Indices.of(changes.keys() - rows.keys()):
        warnings.append(
            f"the rows of tasks {ignored.describe()} also differ, and were left as they are, "
            "since those tasks are not retried"
        )
    if not (changes := {index: row for index, row in changes.items() if index in rows}):
        raise InvalidInput(
            "the sheet changes no row of a task that is retried: save your corrections, "
            "or leave --each-row out"
        )
    new: dict[int, Sheet] = {}
    now: dict[str, Sheet | None] = {}
    for sheet, (spec, record) in zip(sheets, job.stages, strict=True):
        inherited = spec.each_row or next(filter(None, map(now.get, spec.after_each)), None)
        if sheet and _columns(sheet) == _columns(old) and len(sheet.rows) == len(old.rows):
            same = [index for index in changes if _row(sheet, index) == rows[index]]
            due = retried[record.number] | _never_placed(record, same)
            if stale := Indices.of(index for index in same if index not in due):
                warnings.append(
                    f"in stage {spec.name}, tasks {stale.describe()} had the old values, and "
                    "do not run again"
                )
            own = {index: changes[index] for index in same if index in due}
            listed = tuple(own.get(i) or tuple(row) for i, row in enumerate(sheet.rows, 1))
            sheet = replace(sheet, rows=listed)
            if not inherited or listed != tuple(map(tuple, inherited.rows)):
                new[record.number] = sheet
        now[spec.name] = sheet
    check_row_paths(
        replace(spec, each_row=new.get(record.number, spec.each_row)) for spec, record in job.stages
    )
    return new, warnings


def any_was_placed(before: StoredJob, now: StoredJob, sheets: Mapping[int, Sheet]) -> bool:
    """Whether a task that was to take a corrected row has been placed with its old one since."""
    for number, sheet in sheets.items():
        (spec, was), (_, record) = before.stages[number], now.stages[number]
        if (was.fresh, was.awaiting) != (record.fresh, record.awaiting):
            old = spec.each_row
            rows = enumerate(sheet.rows, 1)
            corrected = [index for index, row in rows if not old or row != _row(old, index)]
            if _never_placed(was, corrected) - _never_placed(record, corrected):
                return True
    return False


def match_rows(old: Sheet, fixed: Sheet, retried: Collection[int]) -> dict[int, Row]:
    """Returns the rows of `fixed`, in the old order of columns, by the index of their task."""
    given = _in_old_columns(old, fixed)
    found = _unchanged(old, given)
    if (key := key_column(old)) is not None:
        found |= _by_key(old, given, found, key, retried)
    taken = set(found.values())
    left = [place for place in given if place not in found]
    wanting = [index for index in retried if index not in taken]
    in_order = len(given) == len(old.rows) and all(place == i for place, i in found.items())
    if in_order and set(left) <= set(wanting):
        found.update(zip(left, left, strict=True))
    elif len(left) == len(wanting) == 1:
        found[left[0]] = wanting[0]
    elif left:
        place = next((place for place in left if place not in wanting), left[0])
        by_name = "" if key is None else f", or leave column {old.columns[key]} as it was"
        raise InvalidInput(
            f"row {place:,} of the sheet, {quoted(', '.join(given[place]))}, matches no task for "
            f"certain: give all {len(old.rows):,} rows in their first order, with only those that "
            f"failed changed{by_name}, or correct one row at a time with --task"
        )
    return {index: given[place] for place, index in found.items()}


def _by_key(
    old: Sheet, given: dict[int, Row], unchanged: dict[int, int], key: int, retried: Collection[int]
) -> dict[int, int]:
    """Task indices by place, for the changed rows that have a task's value in the key column."""
    by_key = {row[key]: index for index, row in enumerate(old.rows, 1)}
    found, taken = dict[int, int](), set(unchanged.values())
    for place, row in given.items():
        if place not in unchanged and (index := by_key.get(row[key])):
            if index in taken:
                raise InvalidInput(
                    f"two rows have {quoted(row[key])} in column {old.columns[key]}, which tells "
                    "the rows apart: keep one, or correct one row at a time with --task"
                )
            found[place] = index
            taken.add(index)

    def rest(row: Row) -> Row:
        return row[:key] + row[key + 1 :]

    # The key may be the very cell that was corrected, to a value that another row has.
    rivals = {rest(_row(old, index)): index for index in retried if index not in taken}
    for place, index in list(found.items()) if rivals else ():
        if not (rival := rivals.get(rest(given[place]))):
            continue
        if len(retried) > 1 or len(given) > 1:
            raise InvalidInput(
                f"row {place:,} of the sheet, {quoted(', '.join(given[place]))}, could be for task "
                f"{min(index, rival)} or {max(index, rival)}: give it alone, with --task"
            )
        found[place] = rival
    return found


def _in_old_columns(old: Sheet, fixed: Sheet) -> dict[int, Row]:
    places = {column: place for place, column in enumerate(fixed.columns)}
    if odd := places.keys() ^ set(old.columns):
        how = "has a new column" if min(odd) in places else "lacks the column"
        raise InvalidInput(
            f"the sheet {how} {min(odd)}: the job's columns are {', '.join(old.columns[:20])}"
        )
    order = [places[column] for column in old.columns]
    return {n: tuple(row[place] for place in order) for n, row in enumerate(fixed.rows, 1)}


def _unchanged(old: Sheet, given: dict[int, Row]) -> dict[int, int]:
    """Task indices by place in the new sheet. Of equal rows, one in its old place goes first."""
    count = len(old.rows)
    found = {n: n for n, row in given.items() if n <= count and row == _row(old, n)}
    others = defaultdict[Row, list[int]](list)
    for index in range(count, 0, -1):
        if index not in found:
            others[_row(old, index)].append(index)
    for place, row in given.items():
        if place not in found and (indices := others.get(row)):
            found[place] = indices.pop()
    return found


def _never_placed(stage: StageRecord, indices: Sequence[int]) -> set[int]:
    groups = (stage.fresh, stage.awaiting, *(batch.runs for batch in stage.unstarted))
    return {index for group in map(from_runs, groups) for index in indices if index in group}


def _row(sheet: Sheet, index: int) -> Row:
    return tuple(sheet.rows[index - 1])


def _columns(sheet: Sheet) -> Row:
    return tuple(sheet.columns)
