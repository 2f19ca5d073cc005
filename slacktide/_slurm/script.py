"""Reads a batch script, with its interpreter and its #SBATCH lines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from slacktide._formats.units import format_size
from slacktide.errors import InvalidInput

# Room is left for the environment, within the limit of what a task is sent.
MAX_SCRIPT_BYTES = 384 * 2**10

_PIECE = re.compile(r"""\s+|#.*|\\(.?)|"([^"]*)"|'([^']*)'|([^\s#\\"']+)|(["'])""", re.ASCII)


@dataclass(frozen=True, slots=True)
class Script:
    # Bytes that are not UTF-8 are lone surrogates.
    text: str

    @property
    def interpreter(self) -> list[str]:
        """As the kernel reads it: a program, and at most one argument."""
        return self.text.partition("\n")[0][2:].strip().split(None, 1)

    @property
    def is_login_bash(self) -> bool:
        return bool(re.search(r"\bbash\s+(--login|-[a-z]*l)", " ".join(self.interpreter)))

    def directives(self) -> Iterator[tuple[int, str]]:
        """Numbered lines."""
        for number, line in self._header():
            if line.startswith(("#SBATCH", "#SLURM")):
                yield number, line.removeprefix("#SBATCH").removeprefix("#SLURM")

    def foreign_directive(self) -> int | None:
        """The number of the first line that is meant for another scheduler."""
        return next((n for n, line in self._header() if re.match(r"#(PBS|BSUB)\s+-", line)), None)

    def _header(self) -> Iterator[tuple[int, str]]:
        """Slurm stops looking at the first command."""
        for number, line in enumerate(self.text.split("\n"), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                return
            yield number, line


def read_script(file: BinaryIO) -> Script:
    content = file.read(MAX_SCRIPT_BYTES + 1)
    script = Script(content.decode(errors="surrogateescape"))
    if not content.strip():
        raise InvalidInput("Batch script is empty!")
    if b"\0" in content:
        raise InvalidInput("the script is binary or UTF-16: save it as UTF-8, or use --wrap")
    if len(content) > MAX_SCRIPT_BYTES:
        raise InvalidInput(
            f"the script is above the limit of {format_size(MAX_SCRIPT_BYTES)}: "
            "move its data to a file"
        )
    if script.text.startswith("\ufeff"):
        raise InvalidInput("the script starts with a byte order mark: save it without one")
    if b"\r\n" in content or b"\r" in content.partition(b"\n")[0]:
        raise InvalidInput("the script has DOS or Mac line breaks: convert it with dos2unix")
    if not content.startswith(b"#!") or not script.interpreter:
        raise InvalidInput("the first line of a script must name its interpreter, as #!/bin/sh")
    return script


def split_directive(line: str) -> list[str]:
    """Into words. Quotes group, # starts a comment even within a word, and nothing is expanded."""
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer(line):
        if piece[5]:
            raise InvalidInput(f"the quote {piece[5]} is not closed")
        if piece.lastindex:
            words[-1].append(piece[piece.lastindex])
        else:
            words.append([])
    return ["".join(word) for word in words if word]
