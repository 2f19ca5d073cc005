"""This module finds what each task works on: its row of a sheet, and its input."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slacktide.spec import Sheet, StageSpec

_NAME_CHARACTERS = 100


@dataclass(frozen=True, slots=True)
class Items:
    """These are the rows and inputs of one stage's tasks."""

    sheet: Sheet | None = None
    # The column that tells its rows apart.
    key: int = 0
    inputs: Sequence[str] = ()
    # They are an earlier stage's, so tasks are told their names, and nothing is fetched.
    inputs_inherited: bool = False

    @classmethod
    def of(cls, spec: StageSpec, partners: Sequence["Items"]) -> "Items":
        """What the stage lacks, it takes from the first of its partners that has it."""
        if sheet := spec.each_row:
            key = _key_column(sheet)
        else:
            sheet, key = next(((p.sheet, p.key) for p in partners if p.sheet), (None, 0))
        inputs = spec.each_input or next((p.inputs for p in partners if p.inputs), ())
        return cls(sheet, key, inputs, bool(inputs) and not spec.each_input)

    def name(self, index: int) -> str:
        if self.sheet:
            return self.sheet.rows[index - 1][self.key][:_NAME_CHARACTERS]
        if self.inputs:
            # A URL's query may hold a secret.
            path = self.inputs[index - 1].partition("?")[0]
            return path.rstrip("/").rpartition("/")[2][:_NAME_CHARACTERS]
        return ""

    def variables(self, index: int) -> dict[str, str]:
        variables = {}
        if self.sheet:
            row = zip(self.sheet.columns, self.sheet.rows[index - 1], strict=True)
            variables = {f"SLACKTIDE_ROW_{column}": value for column, value in row}
        if self.inputs_inherited:
            variables["SLACKTIDE_INPUT"] = self.inputs[index - 1]
        return variables


def names_by_stage(stages: Iterable[StageSpec]) -> list[Sequence[str]]:
    """What each stage's tasks are called, in order, if anything. Partners share one list."""
    items: dict[str, Items] = {}
    by_source: dict[int, Sequence[str]] = {}
    names = []
    for spec in stages:
        own = items[spec.name] = Items.of(spec, [items[name] for name in spec.after_each])
        source = own.sheet.rows if own.sheet else own.inputs
        if id(source) not in by_source:
            by_source[id(source)] = [own.name(index) for index in range(1, len(source) + 1)]
        names.append(by_source[id(source)])
    return names


def _key_column(sheet: Sheet) -> int:
    """The first that has another value in each row, or else the first."""
    for column in range(len(sheet.columns)):
        if len({row[column] for row in sheet.rows} - {""}) == len(sheet.rows):
            return column
    return 0
