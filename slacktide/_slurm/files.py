"""Names the files of --output, --error and --input, from patterns such as `%x-%4a.out`."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

from slacktide._formats.indices import parse_array
from slacktide._formats.output_files import names_a_file, placeholders
from slacktide._formats.slurm_jobs import TASK_ID_FACTOR
from slacktide._slurm.options import Given
from slacktide._slurm.request import SlurmRequest
from slacktide.errors import InvalidInput

_PLACEHOLDER = re.compile(r"%([0-9]{0,9})([%AaJjNnstux])")
_TASK_DIGITS = len(str(TASK_ID_FACTOR)) - 1
# What Slurm has for %a in a job that is no array.
_NO_TASK = "4294967294"


class Facts(NamedTuple):
    """These are what a file's name may tell about a job, but for its id, task and node."""

    name: str
    user: str
    is_array: bool
    # None for a batch script.
    step: str | None
    # Those of a step's task, and of its node among the step's.
    rank: int = 0
    node_id: int = 0


def named(given: Given, option: str, facts: Facts) -> str | None:
    """The option's pattern. To srun, `all` and the number of a task mean its own stream."""
    pattern = given.get(option, "")
    if facts.step is not None and (pattern.lower() == "all" or pattern.isdecimal()):
        return None
    return os.devnull if pattern.lower() == "none" else pattern or None


def differs_by_task(pattern: str) -> bool:
    letters = {letter for _, letter in _PLACEHOLDER.findall(pattern)}
    return "\\" not in pattern and not letters.isdisjoint("Nnt")


def outputs(
    request: SlurmRequest, facts: Facts, cwd: str, warnings: list[str]
) -> tuple[str | None, str | None, bool]:
    """The stage's `stdout`, `stderr` and `append`."""

    def path(pattern: str) -> str:
        return _fill(pattern, facts, cwd, lambda text: text.replace("{", "{{}"), _placeholder)

    given = request.given
    default = "slurm-%A_%a.out" if facts.is_array else "slurm-%j.out"
    output = named(given, "output", facts) or (default if facts.step is None else None)
    error = named(given, "error", facts) or output
    stdout, stderr = output and path(output), error and path(error)
    if request.append or not facts.is_array or len(parse_array(given["array"])[0]) == 1:
        return stdout, stderr, request.append
    files = [file for file in (stdout, stderr) if file and names_a_file(file)]
    shared = [file for file in files if "task" not in placeholders(file)]
    if shared and stdout in files and stdout not in shared:
        # Appending is for both streams, and would leave earlier output in each task's results.
        raise InvalidInput(
            "the tasks would erase each other's --error: put %a in its name, or give "
            "--open-mode=append"
        )
    if shared:
        warnings.append("the tasks share an output file, so they add to what it already holds")
    return stdout, stderr, bool(shared)


def shell_word(pattern: str, facts: Facts, cwd: str) -> str:
    """The path, for bash on the node to complete."""

    def variable(name: str, digits: int) -> str:
        value = f"$SLACKTIDE_{name.upper()}"
        return f'"$(printf %0{digits}d {value})"' if digits else f'"{value}"'

    return _fill(pattern, facts, cwd, shlex.quote, variable)


def path_in_job(pattern: str, facts: Facts, env: Mapping[str, str]) -> str:
    def variable(name: str, digits: int) -> str:
        return env.get(f"SLACKTIDE_{name.upper()}", "").zfill(digits)

    return _fill(pattern, facts, ".", str, variable)


def _placeholder(name: str, digits: int) -> str:
    return f"{{{name}:{digits}}}" if digits else f"{{{name}}}"


def _fill(
    pattern: str,
    facts: Facts,
    cwd: str,
    text: Callable[[str], str],
    variable: Callable[[str, int], str],
) -> str:
    """`variable` gets "job", "task" or "node", and the digits to pad a number to."""

    def field(letter: str, digits: int) -> str:
        match letter:
            case "J" if facts.step is not None:
                return field("j", digits) + text(f".{facts.step}")
            case "J" | "j" if facts.is_array:
                return variable("job", 0) + variable("task", _TASK_DIGITS)
            case "J" | "j" | "A":
                return variable("job", digits)
            case "a":
                return variable("task", digits) if facts.is_array else _NO_TASK
            case "N":
                return variable("node", 0)
            case "s":
                return "batch" if facts.step is None else facts.step.zfill(digits)
            case "n" | "t":
                return str(facts.rank if letter == "t" else facts.node_id).zfill(digits)
            case _:
                return text({"u": facts.user, "x": facts.name, "%": "%"}[letter])

    folder = "" if pattern.startswith("/") else text(os.path.join(cwd, ""))
    if "\\" in pattern:
        return folder + text(pattern.replace("\\", ""))
    literal, *rest = _PLACEHOLDER.split(pattern)
    parts = [folder, text(literal)]
    for width, letter, literal in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += field(letter, min(int(width or 0), 10)), text(literal)
    return "".join(parts)
