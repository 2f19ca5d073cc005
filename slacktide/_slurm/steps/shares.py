"""Gives a step cores and GPUs that no other step of its job has.

Each is a byte of one file in the job's spool, which srun locks until it ends. Such locks last
through an exec, and what the step leaves running does not inherit them.
"""

import contextlib
import fcntl
import itertools
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from slacktide._slurm.options import warn
from slacktide._slurm.steps.messages import Share
from slacktide._slurm.steps.plan import StepPlan
from slacktide.errors import InvalidInput

_POLL_SECONDS = 0.1
# Gets a range of bytes and how many of them are needed, and returns those that it got.
_Take = Callable[[range, int], Sequence[int]]


def take_shares(plan: StepPlan, spool: Path) -> list[Share]:
    """Waits until they are free."""
    given = plan.request.given
    if not (if_all_free := _pick(plan, lambda places, count: places[:count], lambda _: None)):
        raise InvalidInput("too few of the job's nodes have the cores that the step needs on each")
    # A step within a step would wait for its parent.
    if given.keys() & {"overlap", "overcommit"} or "SLURM_STEP_ID" in os.environ:
        return if_all_free
    try:
        file = os.open(spool / "shares", os.O_WRONLY | os.O_CREAT, 0o600)
    except FileNotFoundError:
        # A job that is not from sbatch or srun has no spool.
        return if_all_free
    os.set_inheritable(file, True)

    def lock(place: int) -> bool:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
            return True
        return False

    def take(places: range, count: int) -> Sequence[int]:
        return list(itertools.islice(filter(lock, places), count))

    def release(places: range) -> None:
        fcntl.lockf(file, fcntl.LOCK_UN, len(places), places.start)

    # The first byte is the turn to collect, so that small steps cannot starve a large one.
    fcntl.lockf(file, fcntl.LOCK_EX, 1, 0)
    quiet = "quiet" in given
    while not (shares := _pick(plan, take, release)):
        release(range(1, 1 + sum(map(sum, plan.rooms.values()))))
        if not quiet:
            warn(["other steps have the job's cores or GPUs, so this one waits: see --overlap"])
        quiet = True
        time.sleep(_POLL_SECONDS)
    release(range(1))
    return shares


def _pick(plan: StepPlan, take: _Take, release: Callable[[range], None]) -> list[Share]:
    """Empty if too few nodes have room."""
    none_named = plan.request.given.get("gres", "").lower() in ("none", "gpu:0")
    candidates = set(plan.candidates)
    shares: list[Share] = []
    end = 1
    for node, room in plan.rooms.items():
        places = range(end, end := end + sum(room))
        if node not in candidates:
            continue
        need = plan.needs[len(shares)]
        cores = take(places[: room.cores], need.cores)
        gpus = [places.index(gpu) - room.cores for gpu in take(places[room.cores :], need.gpus)]
        if (len(cores), len(gpus)) != need:
            release(places)
            continue
        shares.append(Share(node, plan.ranks[len(shares)], gpus if gpus or none_named else None))
        if len(shares) == len(plan.needs):
            return shares
    return []
