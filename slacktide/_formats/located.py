"""This module says where in a file, or under which key, bad input stands."""

from dataclasses import dataclass

from slacktide.errors import InvalidInput


# Not a generator, which would slow each row of a large table.
@dataclass(slots=True)
class located:
    """This context puts a place, and a line if given, in front of any InvalidInput."""

    place: object
    line: int | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, InvalidInput):
            line = f", line {self.line}" if self.line else ""
            raise InvalidInput(f"{self.place}{line}: {error}") from None
