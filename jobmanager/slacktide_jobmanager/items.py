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
            key = key_column(sheet) or 0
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


def items_by_stage(stages: Iterable[StageSpec]) -> list[Items]:
    """The stages are in running order."""
    items: dict[str, Items] = {}
    for spec in stages:
        items[spec.name] = Items.of(spec, [items[name] for name in spec.after_each])
    return list(items.values())


def key_column(sheet: Sheet) -> int | None:
    """The first that has another value in each row."""
    for column in range(len(sheet.columns)):
        if len({row[column] for row in sheet.rows} - {""}) == len(sheet.rows):
            return column
    return None
