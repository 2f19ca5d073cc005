"""Words how a job that was waited for went, and what to ask for next time."""

import math
from collections.abc import Iterator

from slacktide._formats.units import counted, format_duration, format_size
from slacktide.results import JobStatus, StageStatus

_STAGES_SHOWN = 5
# What a shorter task used says little, since a node takes only samples.
_MEASURABLE_SECONDS = 1.0
# `run` stands in for a local command, so it speaks only after one that took this long.
_WORTH_A_WORD_SECONDS = 30.0
# Tasks vary from one run to the next.
_MEMORY_MARGIN = 1.25
# Less than this is not worth changing a script for.
_SPARE_MEMORY_BYTES = 256 * 2**20
_SPARE_SECONDS = 600


def summary(job: JobStatus, *, quiet: bool = False) -> list[str]:
    """For a job that has succeeded. If `quiet`, it is empty unless there is weighty advice."""
    lines = advice(job)
    took = max((job.ended_at or 0) - (job.started_at or job.submitted_at), 0)
    raised = any(stage.raised_memory_bytes for stage in job.stages)
    if quiet and not (lines and (raised or took >= _WORTH_A_WORD_SECONDS)):
        return []
    tasks = counted(sum(job.counts.values()), "task")
    spent = format_duration(job.useful_core_seconds)
    return [
        f"job {job.id} succeeded: {tasks} in {format_duration(took)}, with {spent} of core time",
        *lines,
    ]


def advice(job: JobStatus) -> list[str]:
    """A line for each stage that asked for much more than it used, or for too little."""
    lines = []
    for stage in job.stages:
        if changes := list(_changes(stage)):
            who = f"a task of stage {stage.name}" if len(job.stages) > 1 else "a task"
            used, flags = zip(*changes, strict=True)
            lines.append(f"  {who} used at most {'; '.join(used)}. Next time: {' '.join(flags)}")
    if len(lines) > _STAGES_SHOWN:
        lines[_STAGES_SHOWN:] = [f"  `slacktide status {job.id}` shows the other stages"]
    return lines


def _changes(stage: StageStatus) -> Iterator[tuple[str, str]]:
    """What was used of what was asked, and the flag that would suit it."""
    seconds, peak, asked = stage.longest_seconds or 0, stage.peak_memory_bytes, stage.memory_bytes
    measured = seconds >= _MEASURABLE_SECONDS
    if stage.used_cores and 2 * (cores := math.ceil(stage.used_cores)) <= stage.cores:
        yield f"{stage.used_cores:.1f} of its {stage.cores:g} cores", f"--cores {cores}"
    enough = _round_size(int(_MEMORY_MARGIN * (peak or 0)))
    if raised := stage.raised_memory_bytes:
        # A sample may have missed the peak, but it is certain that half of this was too little.
        enough = enough if raised // 2 < enough < raised else raised
        used = format_size(peak if peak and peak > raised // 2 else raised)
        yield f"{used}, where {format_size(asked or 0)} was too little", _memory_flag(enough)
    elif measured and peak and asked and asked >= max(2 * enough, enough + _SPARE_MEMORY_BYTES):
        yield f"{format_size(peak)} of its {format_size(asked)}", _memory_flag(enough)
    elif measured and peak and not asked and peak >= 2**30 * stage.cores:
        yield f"{format_size(peak)}, and asked for no memory", _memory_flag(enough)
    if measured and (limit := stage.time_limit_seconds):
        ample = _round_time(2 * seconds)
        if seconds > 0.9 * limit or limit >= max(4 * ample, ample + _SPARE_SECONDS):
            used = f"{format_duration(seconds)} of its {format_duration(limit)}"
            yield used, f"--time-limit {format_duration(ample)}"


def _round_size(size: int) -> int:
    """Up to a size that people would type."""
    step = 1 << max(size.bit_length() - 3, 25)
    return max(-(-size // step), 1) * step


def _memory_flag(size: int) -> str:
    return (
        f"--memory {size >> 30}G" if size % 2**30 == 0 else f"--memory {math.ceil(size / 2**20)}M"
    )


def _round_time(seconds: float) -> int:
    step = 300 if seconds < 3600 else 3600
    return math.ceil(seconds / step) * step
