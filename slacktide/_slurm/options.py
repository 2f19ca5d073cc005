"""Command lines as Slurm's getopt_long reads them, which Python's getopt does only from 3.14."""

import os
import sys
import textwrap
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from slacktide._slurm import SLURM_VERSION
from slacktide._text import printable, quoted
from slacktide._version import __version__
from slacktide.errors import InvalidInput

# Values by long name, in the order given. That of a flag is empty.
Given = dict[str, str]


class Answer(Exception):
    """The text for --help or --version."""


class _Option(NamedTuple):
    name: str
    letter: str
    needs_value: bool
    allows_value: bool


def _option(word: str) -> _Option:
    letter, _, name = word.rstrip("=?").rpartition("|")
    return _Option(name, letter, word.endswith("="), word.endswith(("=", "?")))


def names(table: str) -> list[str]:
    return [_option(word).name for word in table.split()]


class Options:
    """Tables have a word for each option: `J|job-name=` needs a value, `nice?` may have one."""

    def __init__(self, usage: str, honoured: str, others: str = "") -> None:
        self._usage, self._honoured = usage, honoured
        options = [_option(word) for word in f"{honoured} {others} help usage V|version".split()]
        self._by_name = {option.name: option for option in options}
        self._by_letter = {option.letter: option for option in options if option.letter}

    def parse(self, arguments: Iterable[str], *, mixed: bool = False) -> tuple[Given, list[str]]:
        """Options end at the first other word, unless they may be `mixed` with such words."""
        given: Given = {}
        rest, words = deque(arguments), []
        while rest and (word := rest.popleft()) != "--":
            if word.startswith("--"):
                self._read_long(word, rest, given)
            elif word.startswith("-") and word != "-":
                self._read_letters(word, rest, given)
            else:
                words.append(word)
                if not mixed:
                    break
        if "version" in given:
            raise Answer(f"slurm {SLURM_VERSION} (slacktide {__version__})")
        if "help" in given or "usage" in given:
            raise Answer(self._help())
        return given, [*words, *rest]

    def parse_all(self, arguments: Iterable[str]) -> Given:
        given, words = self.parse(arguments)
        if words:
            raise InvalidInput(f"{quoted(words[0])} is not an option, nor the value of one")
        return given

    def _read_long(self, word: str, rest: deque[str], given: Given) -> None:
        start, equals, value = word[2:].partition("=")
        option = self._by_name.get(start) or self._completed(start)
        if equals and not option.allows_value:
            raise InvalidInput(f"--{option.name} takes no value")
        _store(given, option, value if equals else None, rest)

    def _completed(self, start: str) -> _Option:
        found = [name for name in self._by_name if name.startswith(start)]
        if len(found) == 1:
            return self._by_name[found[0]]
        if found:
            raise InvalidInput(f"--{start} could be --{found[0]} or --{found[1]}: spell it out")
        from slacktide._validation import suggestion

        hint = suggestion(f"--{start}", (f"--{name}" for name in self._by_name))
        raise InvalidInput(f"unrecognized option {quoted('--' + start)}{hint or ': see --help'}")

    def _read_letters(self, word: str, rest: deque[str], given: Given) -> None:
        for place, letter in enumerate(word[1:], 2):
            if not (option := self._by_letter.get(letter)):
                raise InvalidInput(f"unrecognized option {quoted('-' + letter)}: see --help")
            if option.allows_value:
                _store(given, option, word[place:] or None, rest)
                return
            _store(given, option, None, rest)

    def _help(self) -> str:
        shown = (
            f"{f'-{o.letter}/' if o.letter else ''}--{o.name}{'=X' if o.needs_value else ''}"
            for o in map(_option, self._honoured.split())
        )
        listed = textwrap.fill("  ".join(shown), 80, break_on_hyphens=False)
        return f"Usage: {self._usage}\n\nSlacktide honours these options of Slurm's:\n\n{listed}"


def _store(given: Given, option: _Option, value: str | None, rest: deque[str]) -> None:
    if value is None and option.needs_value:
        if not rest:
            raise InvalidInput(f"--{option.name} needs a value")
        value = rest.popleft()
    given.pop(option.name, None)
    given[option.name] = value or ""


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def launchers_folder() -> str:
    return os.path.dirname(os.path.abspath(sys.argv[0]))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"{Path(sys.argv[0]).name}: warning: {printable(warning)}", file=sys.stderr)
