"""Checks one stage of a job against its rules and limits."""

import functools
import re
from collections.abc import Mapping, Sequence

from slacktide._formats.bundles import MAX_PATTERNS, check_pattern
from slacktide._formats.images import is_image_file
from slacktide._formats.indices import Indices, parse_array
from slacktide._formats.interactive import check_interactive
from slacktide._formats.names import check_at_most, check_name, check_offers
from slacktide._formats.output_files import names_a_file, placeholders
from slacktide._formats.signals import signal_name
from slacktide._formats.units import MAX_BYTES, MAX_MILLICORES, MAX_SECONDS, format_size
from slacktide.errors import InvalidInput
from slacktide.spec import Checkpoint, Sheet, StageSpec

MAX_LAUNCH_BYTES = 512 * 2**10
MAX_TASKS = 10_000_000
MAX_EACH_INPUT = 100_000
MAX_ROWS = 100_000
MAX_COLUMNS = 1_000
MAX_COLUMN_NAME = 100
MAX_CELLS = 1_000_000
MAX_ROW_BYTES = 64 * 2**10
MAX_RETRIES = 1_000
MAX_NAMED_NODES = 10_000
MAX_NODES_PER_TASK = 1_000
MAX_LISTED = 1_000
MAX_PATH = 4_096

EVERY_NEEDS_SELF = "checkpoint_every saves a task's own folder: give it with --checkpoint self"
_COLUMN = re.compile(f"[A-Z0-9_]{{1,{MAX_COLUMN_NAME}}}")
_IMAGE = re.compile(r"(?!.*[./:@]{2})[A-Za-z0-9](?:[\w./:@-]{0,398}\w)?", re.ASCII)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# A submit asks for a stage's indices several times.
_parse_array = functools.lru_cache(maxsize=16)(parse_array)
ONE_TASK = Indices([range(1, 2)])


def may_copy(sources: Sequence[str], *, cache: bool) -> bool:
    """Whether a node may have to fetch any of these inputs. It uses the others in place."""
    return bool(sources) and (cache or any(map(is_url, sources)))


def is_url(source: str) -> bool:
    return _URL.match(source) is not None


def stage_indices(stage: StageSpec) -> tuple[Indices, int | None]:
    """A stage's task indices, which must not be changed, and how many may run at once."""
    if stage.array is not None:
        return _parse_array(stage.array)
    listed = stage.each_row.rows if stage.each_row else stage.each_input
    return (Indices([range(1, len(listed) + 1)]) if listed else ONE_TASK), None


def output_files_of(stage: StageSpec) -> list[str]:
    return [
        path for path in dict.fromkeys((stage.stdout, stage.stderr)) if path and names_a_file(path)
    ]


def check_stage(stage: StageSpec) -> int:
    """Check all but the command, and return the number of tasks."""
    check_name(stage.name, "stage")
    if not 0 < stage.millicores <= MAX_MILLICORES:
        raise InvalidInput(f"cores must be from 0.001 to {MAX_MILLICORES // 1000:,}")
    if stage.memory_bytes is not None and not 0 < stage.memory_bytes <= MAX_BYTES:
        raise InvalidInput(f"memory must be above 0 and at most {format_size(MAX_BYTES)}")
    for what, seconds in (
        ("estimate", stage.estimate_seconds),
        ("time limit", stage.time_limit_seconds),
    ):
        if seconds is not None and not 0 < seconds <= MAX_SECONDS:
            raise InvalidInput(f"the {what} must be above 0 and at most 100 years")
    if not 0 <= stage.retries <= MAX_RETRIES:
        raise InvalidInput(f"retries must be from 0 to {MAX_RETRIES:,}, not {stage.retries}")
    if stage.at_most_once and stage.retries:
        raise InvalidInput("a task that runs at most once cannot have retries: drop one of the two")
    if stage.nodes != 1:
        _check_span(stage)
    _check_mending(stage)
    _check_saving(stage)
    if stage.resources or stage.require:
        check_offers(stage.resources, stage.require)
    if stage.env:
        check_env(stage.env)
    _check_paths(stage)
    check_at_most(len(stage.only_nodes) + len(stage.exclude_nodes), MAX_NAMED_NODES, "nodes")
    for node in (*stage.only_nodes, *stage.exclude_nodes):
        check_name(node, "node")
    if stage.image is not None:
        _check_image(stage.image, stage.cwd)
    if stage.files or stage.bundle or stage.collect:
        _check_files(stage)
    if stage.array is not None and stage.each_input:
        raise InvalidInput("give either an array or each_input, not both")
    if stage.each_row:
        if stage.array is not None or stage.each_input:
            raise InvalidInput("give either each_row, or an array or each_input, not both")
        check_sheet(stage.each_row)
    tasks = len(stage_indices(stage)[0])
    check_at_most(tasks, MAX_TASKS, "tasks")
    for path in output_files_of(stage) if tasks > 1 and not stage.append else ():
        if placeholders(path).isdisjoint(("task", "row")):
            raise InvalidInput(
                f"{tasks:,} tasks would overwrite each other's output in {path!r}: "
                "put {task} in the name"
            )
    if stage.interactive or stage.terminal_size:
        check_interactive(stage, tasks)
    return tasks


def checkpoint_conflict(stage: StageSpec, checkpoint: Checkpoint | None) -> str:
    """Why the stage's tasks cannot be saved in this way. Empty if they can."""
    if checkpoint is Checkpoint.PROCESS and stage.image is not None:
        return "the processes of a container cannot be saved: use --checkpoint self, or no image"
    if checkpoint is Checkpoint.PROCESS and stage.nodes > 1:
        return "processes on several nodes cannot be saved: use --checkpoint self, or one node"
    if checkpoint is Checkpoint.SELF and stage.at_most_once:
        return (
            "--checkpoint self starts the command again, which a task that runs at most once "
            "must not do: use --checkpoint process, or drop one of the two"
        )
    return ""


def _check_span(stage: StageSpec) -> None:
    if not 1 <= stage.nodes <= MAX_NODES_PER_TASK:
        raise InvalidInput(f"nodes must be from 1 to {MAX_NODES_PER_TASK:,}, not {stage.nodes}")
    if stage.image is not None:
        raise InvalidInput("containers on different nodes cannot meet: give an image or --nodes")
    allowed = len(set(stage.only_nodes) - set(stage.exclude_nodes))
    if stage.only_nodes and allowed < stage.nodes:
        raise InvalidInput(
            f"a task cannot span {stage.nodes:,} nodes if it may use only {allowed:,}: name more"
        )


def _check_mending(stage: StageSpec) -> None:
    if (most := stage.max_memory_bytes) is not None:
        if not (stage.memory_bytes or 1) <= most <= MAX_BYTES:
            raise InvalidInput(
                f"max_memory must be at least the memory, and at most {format_size(MAX_BYTES)}"
            )
        if stage.at_most_once:
            raise InvalidInput("max_memory reruns a task, so it cannot go with at_most_once")
    if stage.max_failures is not None and not 1 <= stage.max_failures <= MAX_TASKS:
        raise InvalidInput(f"max_failures must be from 1 to {MAX_TASKS:,}")
    if stage.after_any and (both := {*stage.after, *stage.after_each} & {*stage.after_any}):
        raise InvalidInput(f"{min(both)!r} is in after_any and in after or after_each: keep one")


def _check_saving(stage: StageSpec) -> None:
    if stage.checkpoint and (conflict := checkpoint_conflict(stage, stage.checkpoint)):
        raise InvalidInput(conflict)
    if (every := stage.checkpoint_every_seconds) is not None:
        # With none given, the queue may yet say `self`.
        if stage.checkpoint not in (None, Checkpoint.SELF):
            raise InvalidInput(EVERY_NEEDS_SELF)
        if not 1 <= every <= MAX_SECONDS:
            raise InvalidInput("checkpoint_every must be from 1 second to 100 years")
    if stage.grace_seconds is not None and not 0 <= stage.grace_seconds <= MAX_SECONDS:
        raise InvalidInput("the grace must be from 0 to 100 years")
    if stage.signal is not None:
        if (name := signal_name(stage.signal)) != stage.signal:
            raise InvalidInput(f"give the signal by its short name in capitals, such as {name}")
        if name in ("KILL", "STOP"):
            raise InvalidInput(f"a task cannot catch {name}: choose a signal such as USR1 or TERM")


def check_command(command: Sequence[str], other_bytes: int) -> None:
    if isinstance(command, str):
        raise InvalidInput("a command is a list of arguments, not one string")
    if not command or not command[0]:
        raise InvalidInput("the command is empty")
    if "\0" in "".join(command):
        raise InvalidInput("a command cannot hold a NUL character")
    if bytes_of(command) + other_bytes > MAX_LAUNCH_BYTES:
        raise InvalidInput(
            "the command, environment and inputs of a task are above the limit of "
            f"{format_size(MAX_LAUNCH_BYTES)}: put the data in a file"
        )


def check_sheet_size(rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InvalidInput(
            f"the sheet is above the limit of {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns or "
            f"{MAX_CELLS:,} cells: split it"
        )


def check_sheet(sheet: Sheet) -> None:
    width = len(sheet.columns)
    check_sheet_size(len(sheet.rows), width)
    if not (width and sheet.rows):
        raise InvalidInput("a sheet needs at least one column and one row")
    if len(set(sheet.columns)) < width or not all(map(_COLUMN.fullmatch, sheet.columns)):
        raise InvalidInput("a sheet's columns need different names, of up to 100 of A-Z, 0-9 and _")
    for number, row in enumerate(sheet.rows, 1):
        if isinstance(row, str) or len(row) != width:
            raise InvalidInput(f"row {number:,} of the sheet must have one cell for each column")
        if "\0" in (cells := "".join(row)):
            raise InvalidInput(f"row {number:,} of the sheet holds a NUL character")
        if len(cells.encode(errors="replace")) > MAX_ROW_BYTES:
            raise InvalidInput(
                f"row {number:,} of the sheet is above the limit of {format_size(MAX_ROW_BYTES)}: "
                "put the data in a file, and its path in the sheet"
            )


def _check_paths(stage: StageSpec) -> None:
    check_at_most(len(stage.each_input), MAX_EACH_INPUT, "files for each_input")
    check_at_most(len(stage.inputs), MAX_LISTED, "inputs")
    for source in (*stage.each_input, *stage.inputs):
        _check_path(source, may_be_url=True)
    for path in (stage.cwd, stage.stdout, stage.stderr):
        if path is not None:
            _check_path(path, may_be_url=False)


def _check_path(path: str, *, may_be_url: bool) -> None:
    if len(path) > MAX_PATH or "\0" in path:
        raise InvalidInput(f"{path[:60]!r} is too long for a path, or holds a NUL character")
    if not (path.startswith("/") or (may_be_url and is_url(path))):
        raise InvalidInput(f"the path {path!r} must be absolute")


def _check_image(image: str, cwd: str | None) -> None:
    if is_image_file(image):
        # A node compares it with the folders that it allows, so it must have no detour.
        is_direct = {"", ".", ".."}.isdisjoint(image.split("/")[1:])
        is_valid = is_direct and image.isprintable() and len(image) < 4096
    else:
        is_valid = bool(_IMAGE.fullmatch(image))
    if not is_valid:
        raise InvalidInput(
            f"{image[:110]!r} is not the name of an image: write one like python:3.12-slim, "
            "or the path of a .sif file"
        )
    if cwd is not None:
        raise InvalidInput("a container works in a scratch folder: give an image or cwd, not both")


def _check_files(stage: StageSpec) -> None:
    if isinstance(stage.files, str) or isinstance(stage.collect, str):
        raise InvalidInput("files and collect are lists, not one string each")
    check_at_most(len(stage.collect), MAX_PATTERNS, "globs to collect")
    for pattern in stage.collect:
        check_pattern(pattern)
    if any(not path or "\0" in path for path in stage.files):
        raise InvalidInput("the path of a file to send is empty, or holds a NUL character")
    if stage.cwd is not None:
        raise InvalidInput("file and collect work in a scratch folder: give them or cwd, not both")


def check_env(env: Mapping[str, str]) -> None:
    names = "".join(env)
    if not ("" in env or "=" in names or "\0" in names or "\0" in "".join(env.values())):
        return
    for name, value in env.items():
        if not name or "=" in name or "\0" in name or "\0" in value:
            # The value may be a secret, and so may what follows the = in a mistyped name.
            shown = name.partition("=")[0][:60]
            raise InvalidInput(f"the environment variable {shown!r} has a bad name or a NUL")


def stage_bytes(stage: StageSpec) -> int:
    return bytes_of((*stage.env, *stage.env.values(), *stage.inputs, *stage.collect))


def bytes_of(texts: Sequence[str]) -> int:
    return len("\0".join(texts).encode(errors="replace"))
