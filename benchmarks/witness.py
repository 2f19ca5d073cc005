"""Tasks that keep their own record, so that a benchmark need not take the server's word.

Every run of a task appends lines to one file: when it starts, ten times a second, when it is told
to stop, and when it ends. The kernel orders appends, so the file says who ran after whom. A run
that is moved by `process` stays one run, and its ticks are numbered, so the file shows a repeat.
"""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

# Only builtins, so a tick costs no process. Every tenth task leaves a child in another session.
_SCRIPT = r"""
exec 3>>"$1" 4<>"$1.never"
me="$SLACKTIDE_JOB $SLACKTIDE_TASK $SLACKTIDE_NODE $$@$EPOCHREALTIME"
say() { echo "$me $1 $EPOCHREALTIME" >&3; }
tick=0 saved=${SLACKTIDE_CHECKPOINT:+$SLACKTIDE_CHECKPOINT/tick}
[[ -s $saved ]] && read tick <"$saved"
trap 'say term; echo $tick >"${saved:-/dev/null}"; exit 143' TERM
say start
((SLACKTIDE_TASK % 10)) || setsid sleep 9999 &
for ((; tick < $2; tick++)); do read -t 0.1 -u 4; say $tick; done
trap - TERM
say end
"""


@dataclass(slots=True)
class Run:
    """One process of a task, which began on `node`. `first` and `last` place its lines."""

    node: str
    first: int
    started_at: float
    last: int = 0
    last_at: float = 0.0
    finished: bool = False
    # Between two of its lines. It is long if the task was frozen.
    longest_silence: float = 0.0
    ticks: list[int] = field(default_factory=list)


Runs = dict[tuple[int, int], list[Run]]


class Witness:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "witness"
        self._path.touch()
        os.mkfifo(folder / "witness.never")

    def command(self, seconds: float) -> list[str]:
        return ["bash", "-c", _SCRIPT, "witness", str(self._path), str(round(seconds * 10))]

    def runs(self) -> Runs:
        """By job and task, in the order of their starts."""
        by_task: defaultdict[tuple[int, int], dict[str, Run]] = defaultdict(dict)
        with self._path.open() as lines:
            for place, line in enumerate(lines):
                job, task, node, process, event, clock = line.split()
                # Bash writes the time with the locale's decimal mark.
                at = float(clock.replace(",", "."))
                run = by_task[int(job), int(task)].setdefault(process, Run(node, place, at))
                run.longest_silence = max(run.longest_silence, at - (run.last_at or at))
                run.last, run.last_at = place, at
                run.finished |= event == "end"
                if event.isdecimal():
                    run.ticks.append(int(event))
        return {task: list(runs.values()) for task, runs in by_task.items()}


def out_of_step(runs: Runs) -> list[tuple[int, int]]:
    """The tasks of which one run repeated a tick, or left one out."""
    return [
        task
        for task, its_runs in runs.items()
        if any(later != tick + 1 for run in its_runs for tick, later in pairwise(run.ticks))
    ]


def overlapping(runs: Runs) -> list[tuple[int, int]]:
    """The tasks of which a run wrote anything after the next had started."""
    return [
        task
        for task, its_runs in runs.items()
        if any(earlier.last > later.first for earlier, later in pairwise(its_runs))
    ]
