"""This module reads a Hadoop configuration file, and tracks what became of each key."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from slacktide._formats.located import located
from slacktide._formats.toml import read_at_most
from slacktide.errors import InvalidInput
from slacktide_rm.config.values import shown

PREFIX = "yarn.scheduler.capacity."
MAX_XML_BYTES = 8 * 2**20
# Hadoop's own limit for one value.
MAX_SUBSTITUTIONS = 20

_REFERENCE = re.compile(r"\$\{([^}$ ]+)\}")
_INCLUDE = "{http://www.w3.org/2001/XInclude}include"

T = TypeVar("T")
D = TypeVar("D")


@dataclass(frozen=True, slots=True)
class Remark:
    key: str
    text: str
    # If not, the key was carried over, and the remark is about what it turned out to mean.
    lost: bool


class Properties:
    """These are the file's values, by keys without PREFIX. One never read was not carried over."""

    def __init__(self, root: Element) -> None:
        self.remarks: list[Remark] = []
        self.values: dict[str, str] = {}
        self._read: set[str] = set()
        self._bytes_left = MAX_XML_BYTES
        final: set[str] = set()
        for element in root.iter("property"):
            name, value = _field(element, "name").strip(), _field(element, "value")
            # Only a value of no characters is no value. One space is an access list.
            if not name or not value:
                continue
            if self.values.get(name, value) != value:
                winner = "the one marked final" if name in final else "the last"
                text = f"is set more than once, and {winner} counts, as in YARN"
                self.remarks.append(Remark(name, text, lost=False))
            if name not in final:
                self.values[name] = value
            if _field(element, "final").strip() == "true":
                final.add(name)

    def __contains__(self, key: str) -> bool:
        return PREFIX + key in self.values

    def get(self, key: str, parse: Callable[[str], T], default: D) -> T | D:
        """`parse` is given the value trimmed. A blank value is none."""
        text = (self.untrimmed(key) or "").strip()
        with located(PREFIX + key):
            return parse(text) if text else default

    def untrimmed(self, key: str) -> str | None:
        if key not in self:
            return None
        self._read.add(PREFIX + key)
        with located(PREFIX + key):
            return self._expanded(self.values[PREFIX + key])

    def lose(self, key: str, why: str) -> None:
        self._read.add(PREFIX + key)
        self.remarks.append(Remark(PREFIX + key, why, lost=True))

    def note(self, key: str, text: str) -> None:
        self.remarks.append(Remark(PREFIX + key, text, lost=False))

    def unread(self) -> Iterator[str]:
        """Full names."""
        return (n for n, value in self.values.items() if n not in self._read and value.strip())

    def _expanded(self, value: str) -> str:
        for _ in range(MAX_SUBSTITUTIONS + 1):
            reference = _REFERENCE.search(value)
            if not reference:
                return value
            name = reference[1]
            if name not in self.values:
                raise InvalidInput(
                    f"{shown(reference[0])} is not set in this file: put its value in its place"
                )
            if not name.startswith(PREFIX):
                self._read.add(name)
            self._bytes_left -= len(self.values[name])
            if self._bytes_left < 0:
                raise InvalidInput("${...} references expand to more than the limit of 8 MiB")
            value = value[: reference.start()] + self.values[name] + value[reference.end() :]
        raise InvalidInput(
            f"it takes more than {MAX_SUBSTITUTIONS} substitutions of ${{...}}: look for a cycle"
        )


def read_properties(path: Path) -> Properties:
    root = _parse(path)
    if root.tag == "allocations":
        raise InvalidInput(
            f"{path} is for YARN's Fair Scheduler: convert it with `yarn fs2cs`, and import that"
        )
    if root.tag != "configuration":
        raise InvalidInput(
            f"{path} is not a capacity-scheduler.xml: its top element is {shown(root.tag)}, "
            "not 'configuration'"
        )
    if (include := next(root.iter(_INCLUDE), None)) is not None:
        raise InvalidInput(
            f"{path} includes {shown(include.get('href'))}, and no other file is read: "
            "paste its properties in, or run the file through `xmllint --xinclude`"
        )
    return Properties(root)


def _parse(path: Path) -> Element:
    content = read_at_most(path, MAX_XML_BYTES)
    try:
        return ElementTree.fromstring(content)
    except DefusedXmlException:
        raise InvalidInput(
            f"{path} declares XML entities, which are not read: write their values in place"
        ) from None
    except ElementTree.ParseError as error:
        line, column = error.position
        cause = str(error).rpartition(": line")[0]
        if cause == "no element found" and content.strip():
            cause = "the file ends with an element still open"
        raise InvalidInput(
            f"{path} is not well-formed XML at line {line}, column {column + 1}: {cause}. "
            "Mend that, and import it again"
        ) from None
    except (ValueError, LookupError):
        raise InvalidInput(f"{path} declares an unknown encoding: save it as UTF-8") from None


def _field(element: Element, name: str) -> str:
    return element.findtext(name) or element.get(name, "")
