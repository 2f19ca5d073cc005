"""Estimates how long a stage's tasks will run, from what the user says and what ran before."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Iterable

from slacktide.spec import StageSpec
from slacktide_jobmanager.records import JobRecord
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.outlook.run_times import Basis

MAX_REMEMBERED = 10_000
# sbatch sets this, since its command does not show the script. A stage's variables are private.
_SCRIPT_DIGEST = "SLACKTIDE_SLURM_DIGEST"

# Estimates divide and weigh, so none is zero.
_SHORTEST = 0.001
# Differences below this are noise, which would shuffle jobs that are all alike.
_SHORTEST_REMEMBERED = 0.01
# So many finished tasks, taking so many times as long, overrule the estimate that a user gave.
_OVERRULING_TASKS = 3
_OVERRULING_FACTOR = 2
_WEIGHT_OF_LATEST = 0.5


class Estimates:
    """Remembers the mean run time of earlier stages, for each user: by command, name and in all."""

    def __init__(self, remembered: Iterable[tuple[bytes, float]] = ()) -> None:
        self._seconds = OrderedDict(remembered)

    def of(
        self, job: JobRecord, stage: StageSpec, finished: int = 0, finished_seconds: float = 0.0
    ) -> float | None:
        """None if nothing at all is known."""
        given = stage.estimate_seconds
        if finished:
            mean = max(finished_seconds / finished, _SHORTEST)
            # The short tasks of a stage finish first, so they never talk an estimate down.
            if not given or (finished >= _OVERRULING_TASKS and mean > _OVERRULING_FACTOR * given):
                return mean
        if given:
            return given
        for key in _keys(job, stage):
            if seconds := self._seconds.get(key):
                return min(seconds, stage.time_limit_seconds or seconds)
        return stage.time_limit_seconds

    def unknown_keys(self, job: JobRecord, stage: StageSpec) -> list[bytes]:
        """Learning one of these may change the stage's estimate."""
        if stage.estimate_seconds:
            return []
        return [key for key in (*_keys(job, stage), _user_key(job)) if key not in self._seconds]

    def guess(self, job: JobRecord, default: float) -> float:
        """The estimate for a stage of which nothing is known.

        Among tasks that take seconds, the default would rank every new job behind the known ones.
        Long ones do not raise it, since a job that proves long is corrected as it runs.
        """
        return min(self._seconds.get(_user_key(job), default), default)

    def learn(self, job: JobRecord, stage: StageSpec, mean: float) -> dict[bytes, float]:
        """Returns the entries that changed."""
        learned = {}
        for key in (*_keys(job, stage), _user_key(job)):
            before = self._seconds.pop(key, mean)
            seconds = max(before + _WEIGHT_OF_LATEST * (mean - before), _SHORTEST_REMEMBERED)
            learned[key] = self._seconds[key] = seconds
        while len(self._seconds) > MAX_REMEMBERED:
            self._seconds.popitem(last=False)
        return learned


def basis_of(stage: StageSpec, request: Request, finished: int) -> Basis:
    """Where the stage's estimate comes from, once so many of its tasks have succeeded."""
    if stage.estimate_seconds:
        return Basis.GIVEN
    if finished:
        return Basis.MEASURED
    if not request.estimate_known:
        return Basis.NONE
    return Basis.TIME_LIMIT if request.estimate == stage.time_limit_seconds else Basis.REMEMBERED


def _keys(job: JobRecord, stage: StageSpec) -> list[bytes]:
    """The keys under which the stage is remembered, the more telling first."""
    script = [digest] if (digest := stage.env.get(_SCRIPT_DIGEST)) else []
    keys = [_digest(job.user, "command", *stage.command, *script)] if stage.command else []
    # A name that comes from the command, such as `wrap`, is shared by scripts of any length.
    if script and not any(word.endswith(job.name) for word in stage.command):
        script = []
    return [*keys, _digest(job.user, "name", job.name, stage.name, *script)] if job.name else keys


def _user_key(job: JobRecord) -> bytes:
    return _digest(job.user)


# A submit, or a job's end, asks for the same few several times.
@functools.lru_cache(maxsize=8)
def _digest(*words: str) -> bytes:
    """A key is a digest, since a command may be long and may hold a secret."""
    return hashlib.blake2b("\0".join(words).encode(), digest_size=16).digest()
