"""Reads command lines as Slurm's getopt_long does, which Python's getopt can only from 3.14."""

import os
import sys
import textwrap
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from slacktide._formats.text import printable, quoted
from slacktide._slurm import CLUSTER_NAME, SLURM_VERSION
from slacktide._version import __version__
from slacktide.errors import InvalidInput

# Values by long name, in the order given. That of a flag is empty.
Given = dict[str, str]
# The flags that a variable may also turn off.
_SWITCHES = (
    *("wait", "requeue", "no-requeue", "ignore-pbs", "overcommit", "overlap", "label"),
    *("interactive", "batch", "full"),
)


class Answer(Exception):
    """An answer is the text for --help or --version, which ends the command."""


class _Option(NamedTuple):
    name: str
    letter: str
    # One of = + ? as in a parser's table, or empty for a flag.
    takes: str
    other_names: list[str]


def _option(word: str) -> _Option:
    letter, _, spellings = (bare := word.rstrip("=?+")).rpartition("|")
    name, *other_names = spellings.split(",")
    return _Option(name, letter, word.removeprefix(bare), other_names)


def names(table: str) -> list[str]:
    return [_option(word).name for word in table.split()]


class OptionParser:
    """A parser reads the options of one command, from tables that have a word for each.

    `D|chdir,workdir=` gives an option's letter and names. With `=` it needs a value, and with `?`
    it may have one. The last value counts, except that those of an option with `+` add up to a
    list. Of a group of `rivals`, only the last option counts.
    """

    def __init__(
        self, usage: str, honoured: str, others: str = "", rivals: Sequence[Sequence[str]] = ()
    ) -> None:
        self._usage, self._honoured, self._rivals = usage, honoured, rivals
        options = [_option(word) for word in f"{honoured} {others} help usage V|version".split()]
        self._by_name = {name: o for o in options for name in (o.name, *o.other_names)}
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

    def read(self, arguments: list[str], variables: Mapping[str, str]) -> tuple[Given, list[str]]:
        """Options and other words in any order, for this cluster. Flags override `variables`."""
        given, words = self.parse(arguments, mixed=True)
        check_cluster(given)
        return from_variables(variables, os.environ) | given, words

    def takes_value(self, name: str) -> bool:
        return self._by_name[name].takes in ("=", "+")

    def parse_all(self, arguments: Iterable[str]) -> Given:
        given, words = self.parse(arguments)
        if words:
            raise InvalidInput(f"{quoted(words[0])} is not an option, nor the value of one")
        return given

    def _read_long(self, word: str, rest: deque[str], given: Given) -> None:
        start, equals, value = word[2:].partition("=")
        option = self._by_name.get(start) or self._completed(start)
        if equals and not option.takes:
            raise InvalidInput(f"--{option.name} takes no value")
        self._store(given, option, value if equals else None, rest)

    def _completed(self, start: str) -> _Option:
        found = [name for name in self._by_name if name.startswith(start)]
        if len({self._by_name[name].name for name in found}) == 1:
            return self._by_name[found[0]]
        if found:
            raise InvalidInput(f"--{start} could be --{found[0]} or --{found[-1]}: spell it out")
        from slacktide._formats.names import suggestion

        hint = suggestion(f"--{start}", (f"--{name}" for name in self._by_name))
        raise InvalidInput(f"unrecognized option {quoted('--' + start)}{hint or ': see --help'}")

    def _read_letters(self, word: str, rest: deque[str], given: Given) -> None:
        for place, letter in enumerate(word[1:], 2):
            if not (option := self._by_letter.get(letter)):
                raise InvalidInput(f"unrecognized option {quoted('-' + letter)}: see --help")
            if option.takes:
                self._store(given, option, word[place:] or None, rest)
                return
            self._store(given, option, None, rest)

    def _store(self, given: Given, option: _Option, value: str | None, rest: deque[str]) -> None:
        if value is None and option.takes in ("=", "+"):
            if not rest:
                raise InvalidInput(f"--{option.name} needs a value")
            value = rest.popleft()
        if option.takes == "+" and option.name in given:
            value = f"{given[option.name]},{value}"
        for name in next((group for group in self._rivals if option.name in group), [option.name]):
            given.pop(name, None)
        given[option.name] = value or ""

    def _help(self) -> str:
        shown = (
            f"{o.letter and f'-{o.letter}/'}--{o.name}{'=X' * (o.takes in ('=', '+'))}"
            for o in map(_option, self._honoured.split())
        )
        listed = textwrap.fill("  ".join(shown), 80, break_on_hyphens=False)
        return f"Usage: {self._usage}\n\nSlacktide honours these options of Slurm's:\n\n{listed}"


def variables_named(prefix: str, options: str) -> dict[str, str]:
    """Those that stand for options in the usual way, as SBATCH_JOB_NAME does for --job-name."""
    return {f"{prefix}_{name.upper().replace('-', '_')}": name for name in options.split()}


def from_variables(variables: Mapping[str, str], environ: Mapping[str, str]) -> Given:
    """`variables` has the option that each one stands for."""
    given = {name: environ[key] for key, name in variables.items() if environ.get(key)}
    return {
        name: value
        for name, value in given.items()
        if not (name in _SWITCHES and value.lower() in ("0", "no", "false"))
    }


def check_cluster(given: Given) -> None:
    """The same id is another job on another cluster."""
    asked = given.get("clusters", os.environ.get("SLURM_CLUSTERS"))
    if asked and not {CLUSTER_NAME, "all"}.intersection(listed(asked)):
        raise InvalidInput(f"--clusters: the only cluster here is {CLUSTER_NAME}")


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def launchers_folder() -> str:
    return os.path.dirname(os.path.abspath(sys.argv[0]))


def cause_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def warn(warnings: Iterable[str], kind: str = "warning") -> None:
    for warning in warnings:
        print(f"{Path(sys.argv[0]).name}: {kind}: {printable(warning)}", file=sys.stderr)
