"""Checks a job against its rules and limits. The client does so early, and the server again."""

import functools
import graphlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from slacktide._formats.bundles import MAX_COLLECTED_ENTRIES, MAX_PATTERNS, check_pattern
from slacktide._formats.images import is_image_file
from slacktide._formats.indices import Indices, parse_array
from slacktide._formats.interactive import check_interactive
from slacktide._formats.limits import LIMITS, UNLIMITED
from slacktide._formats.output_files import names_a_file, placeholders
from slacktide._formats.row_paths import check_row_paths
from slacktide._formats.signals import signal_name
from slacktide._formats.units import MAX_BYTES, MAX_MILLICORES, MAX_SECONDS, counted, format_size
from slacktide.errors import InvalidInput
from slacktide.spec import Checkpoint, JobSpec, Sheet, StageSpec

MAX_JOB_BYTES = 16 * 2**20
MAX_LAUNCH_BYTES = 512 * 2**10
MAX_STAGES = 10_000
MAX_TASKS = 10_000_000
MAX_RANGES_IN_ALL = 100_000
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
MAX_PARTNERS = 100
MAX_PATH = 4_096
MAX_NAME = 200

EVERY_NEEDS_SELF = "checkpoint_every saves a task's own folder: give it with --checkpoint self"

_NAME = re.compile(r"\w[\w.@+-]{0,99}")
_ADDRESS = re.compile(r"[\w:][\w.:-]{0,199}", re.ASCII)
_COLUMN = re.compile(f"[A-Z0-9_]{{1,{MAX_COLUMN_NAME}}}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_IMAGE = re.compile(r"(?!.*[./:@]{2})[A-Za-z0-9](?:[\w./:@-]{0,398}\w)?", re.ASCII)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# A submit asks for a stage's indices several times.
_parse_array = functools.lru_cache(maxsize=16)(parse_array)
_LATEST_BEGIN = 230 * 365.25 * 86400
_ONE_TASK = Indices([range(1, 2)])


def is_url(source: str) -> bool:
    return _URL.match(source) is not None


def suggestion(word: str, known: Iterable[str]) -> str:
    """`; did you mean 'x'?` if something is near, and otherwise nothing."""
    import difflib

    nearest = difflib.get_close_matches(word[:100].lower(), list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def check_name(name: str, kind: str) -> None:
    """Names of stages, nodes, users and resources end up in paths, variables and tables."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:110]!r} cannot be the name of a {kind}: use up to 100 letters, digits and "
            "_ . - + @, starting with a letter or digit"
        )


def check_address(address: str) -> None:
    """A node's address ends up in its peers' variables and host files."""
    if not _ADDRESS.fullmatch(address):
        raise InvalidInput(f"{address[:110]!r} is not an IP address or a host name")


def check_job_name(name: str) -> None:
    if len(name) > MAX_NAME or _CONTROL.search(name):
        raise InvalidInput(f"a job's name must be one line of at most {MAX_NAME} characters")


def check_begin(at: float | None) -> None:
    if at is not None and not 0 <= at <= _LATEST_BEGIN:
        raise InvalidInput("the time to begin must be between the years 1970 and 2200")


def check_priority(priority: int) -> None:
    if priority not in range(1, 6):
        raise InvalidInput(f"the priority must be from 1 (lowest) to 5, not {priority}")


def _check_notify(spec: JobSpec) -> None:
    if len(spec.notify) > 3 or not {"begin", "end", "fail"}.issuperset(spec.notify):
        raise InvalidInput("notify takes end, fail or begin, or several with commas")
    if spec.notify_to and not spec.notify:
        raise InvalidInput("notify_to says where to send a message: say when with notify")
    if len(spec.notify_to) > 10 or any(len(address) > 254 for address in spec.notify_to):
        raise InvalidInput("notify_to takes at most 10 addresses, of up to 254 characters each")


def stage_indices(stage: StageSpec) -> tuple[Indices, int | None]:
    """A stage's task indices, which must not be changed, and how many may run at once."""
    if stage.array is not None:
        return _parse_array(stage.array)
    listed = stage.each_row.rows if stage.each_row else stage.each_input
    return (Indices([range(1, len(listed) + 1)]) if listed else _ONE_TASK), None


def check_job(spec: JobSpec, *, managed: bool = False) -> list[StageSpec]:
    """Returns its stages in running order, with the tasks that they take from their partners.

    A `managed` job starts with no stages, since its program adds them.
    """
    check_job_name(spec.name)
    check_begin(spec.begin_at)
    check_priority(spec.priority)
    _check_notify(spec)
    if awaited := (*spec.after, *spec.after_any):
        _check_at_most(len(awaited), MAX_LISTED, "jobs to wait for")
        if not all(0 < job < 2**63 for job in awaited):
            raise InvalidInput("give the jobs to wait for by their ids, which count from 1")
    _check_env(spec.env)
    if not 0 <= (spec.umask or 0) <= 0o777:
        raise InvalidInput("a umask is from 0 to 0o777")
    if not all(name in LIMITS and UNLIMITED <= n < 2**63 for name, n in spec.limits.items()):
        raise InvalidInput(f"a limit is one of {', '.join(LIMITS)}, with -1 for unlimited")
    if managed == bool(spec.stages):
        raise InvalidInput(
            "a job with its own manager is opened with no stages"
            if managed
            else "the job has nothing to run: give it a command"
        )
    _check_at_most(len(spec.stages), MAX_STAGES, "stages")
    env_bytes = _bytes_of((*spec.env, *spec.env.values()))
    tasks = ranges = collecting = 0
    checked: dict[str, StageSpec] = {}
    indices: dict[str, Indices] = {}
    for given in in_running_order(spec.stages):
        try:
            stage = _paired(given, checked, indices) if given.after_each else given
            tasks += check_stage(stage)
            check_command(stage.command, env_bytes + _stage_bytes(stage))
        except InvalidInput as error:
            if len(spec.stages) == 1:
                raise
            raise InvalidInput(f"stage {given.name[:110]!r}: {error}") from None
        checked[stage.name], indices[stage.name] = stage, stage_indices(stage)[0]
        # As it goes, since a few characters of an array can stand for thousands of ranges.
        ranges += len(indices[stage.name].runs)
        collecting += len(indices[stage.name]) if stage.collect else 0
        _check_at_most(ranges, MAX_RANGES_IN_ALL, "separate ranges of tasks")
    _check_at_most(tasks, MAX_TASKS, "tasks")
    _check_at_most(collecting, MAX_COLLECTED_ENTRIES, "tasks that collect files")
    if len(checked) > 1:
        if any(stage.interactive for stage in checked.values()):
            raise InvalidInput("an interactive job is a single task, so it cannot have stages")
        _check_own_outputs(checked.values(), indices)
    check_row_paths(checked.values())
    return list(checked.values())


def _output_files(stage: StageSpec) -> list[str]:
    return [
        path for path in dict.fromkeys((stage.stdout, stage.stderr)) if path and names_a_file(path)
    ]


def _check_own_outputs(stages: Iterable[StageSpec], indices: Mapping[str, Indices]) -> None:
    """Stages may share a path if all of them append, or if {task} keeps their files apart."""
    writers: dict[str, list[StageSpec]] = {}
    for stage in stages:
        for path in _output_files(stage):
            writers.setdefault(path.replace("{stage}", stage.name), []).append(stage)
    for path, sharing in writers.items():
        if all(stage.append for stage in sharing):
            continue
        by_task = "task" in placeholders(path)
        spans = sorted(
            (span.start, span.stop, stage.name)
            for stage in sharing
            for span in (indices[stage.name] if by_task else _ONE_TASK).spans()
        )
        for (_, stop, one), (start, _, other) in pairwise(spans):
            if start < stop and one != other:
                raise InvalidInput(
                    f"stages {one!r} and {other!r} would overwrite each other's output in "
                    f"{path!r}: put {{stage}} in the name"
                )


def _paired(
    stage: StageSpec, earlier: Mapping[str, StageSpec], indices: Mapping[str, Indices]
) -> StageSpec:
    _check_at_most(len(stage.after_each), MAX_PARTNERS, "stages in after_each")
    if both := set(stage.after).intersection(stage.after_each):
        raise InvalidInput(f"{min(both)!r} is in both after and after_each: keep one")
    if stage.array is None and not (stage.each_input or stage.each_row):
        first = earlier[stage.after_each[0]]
        array = (first.array or f"1-{len(indices[first.name])}").partition("%")[0]
        stage, whose = replace(stage, array=array), f"stage {first.name!r}"
    else:
        whose = "it"
    own = stage_indices(stage)[0]
    for name in stage.after_each:
        if not own.same_as(other := indices[name]):
            raise InvalidInput(
                f"after_each pairs task i with task i, but {whose} has {_listed(own)} and stage "
                f"{name!r} has {_listed(other)}: give both the same tasks, or use after"
            )
    return stage


def _listed(indices: Indices) -> str:
    return f"{counted(len(indices), 'task')} ({indices.describe(4)})"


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
        _check_env(stage.env)
    _check_paths(stage)
    _check_at_most(len(stage.only_nodes) + len(stage.exclude_nodes), MAX_NAMED_NODES, "nodes")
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
    _check_at_most(tasks, MAX_TASKS, "tasks")
    for path in _output_files(stage) if tasks > 1 and not stage.append else ():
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
    if _bytes_of(command) + other_bytes > MAX_LAUNCH_BYTES:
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


def launch_bytes(spec: JobSpec, stage: StageSpec) -> int:
    """About what a launch of this stage carries beside its command."""
    return _bytes_of((*spec.env, *spec.env.values())) + _stage_bytes(stage)


def check_offers(resources: Mapping[str, int], labels: Mapping[str, str]) -> None:
    """Named resources and labels, whether a task asks for them or a node has them."""
    _check_at_most(len(resources) + len(labels), 100, "resources and labels")
    for name, amount in resources.items():
        check_name(name, "resource")
        if name.lower() in ("cores", "memory"):
            raise InvalidInput(f"{name} is not a named resource: use --{name.lower()}")
        if not 0 < amount <= 1_000_000:
            raise InvalidInput(f"the amount of {name} must be from 1 to 1,000,000, not {amount}")
    for name, value in labels.items():
        check_name(name, "label")
        if len(value) > MAX_NAME or not value.isprintable():
            raise InvalidInput(f"label {name} must be one line of at most {MAX_NAME} characters")


def earlier_stages(stage: StageSpec) -> tuple[str, ...]:
    """All that it waits for, in whatever way."""
    return (*stage.after, *stage.after_each, *stage.after_any)


def in_running_order(stages: Sequence[StageSpec]) -> list[StageSpec]:
    """The stages as given, but each after those that it waits for."""
    if len(stages) == 1 and not earlier_stages(stages[0]):
        return list(stages)
    by_name: dict[str, StageSpec] = {}
    for stage in stages:
        if by_name.setdefault(stage.name, stage) is not stage:
            raise InvalidInput(f"two stages are named {stage.name!r}")
    if len(by_name) < len(stages):
        raise InvalidInput("the same stage is listed twice")
    sorter = graphlib.TopologicalSorter[str](dict.fromkeys(by_name, ()))
    for stage in stages:
        for name in earlier_stages(stage):
            if name not in by_name:
                raise InvalidInput(
                    f"stage {stage.name!r} comes after {name[:110]!r}, which is not a stage"
                    + suggestion(name, by_name)
                )
        sorter.add(stage.name, *earlier_stages(stage))
    try:
        return [by_name[name] for name in sorter.static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1][:20])
        raise InvalidInput(f"the stages wait for each other in a cycle: {cycle}") from None


def _check_paths(stage: StageSpec) -> None:
    _check_at_most(len(stage.each_input), MAX_EACH_INPUT, "files for each_input")
    _check_at_most(len(stage.inputs), MAX_LISTED, "inputs")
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
    _check_at_most(len(stage.collect), MAX_PATTERNS, "globs to collect")
    for pattern in stage.collect:
        check_pattern(pattern)
    if any(not path or "\0" in path for path in stage.files):
        raise InvalidInput("the path of a file to send is empty, or holds a NUL character")
    if stage.cwd is not None:
        raise InvalidInput("file and collect work in a scratch folder: give them or cwd, not both")


def _check_env(env: Mapping[str, str]) -> None:
    names = "".join(env)
    if not ("" in env or "=" in names or "\0" in names or "\0" in "".join(env.values())):
        return
    for name, value in env.items():
        if not name or "=" in name or "\0" in name or "\0" in value:
            # The value may be a secret, and so may what follows the = in a mistyped name.
            shown = name.partition("=")[0][:60]
            raise InvalidInput(f"the environment variable {shown!r} has a bad name or a NUL")


def _check_at_most(number: int, limit: int, what: str) -> None:
    if number > limit:
        raise InvalidInput(f"{number:,} {what} is above the limit of {limit:,}")


def _stage_bytes(stage: StageSpec) -> int:
    return _bytes_of((*stage.env, *stage.env.values(), *stage.inputs, *stage.collect))


def _bytes_of(texts: Sequence[str]) -> int:
    return len("\0".join(texts).encode(errors="replace"))
