"""This module remembers how much of the cluster each user has held, and lets that fade."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from slacktide_scheduler.model.queues import Entitlement, Queue
from slacktide_scheduler.model.resources import CORES

# How often the tasks that still run are counted in.
_REFRESH_SECONDS = 1.0
# A user's figure is saved when it has grown by this factor, which bounds what a crash forgets.
_SAVE_GROWTH = 1.01
_MOST_HALF_LIVES = 64


class Use(NamedTuple):
    """This is an amount of use, which fades from the time `at`."""

    user: str
    core_seconds: float
    at: float


@dataclass(slots=True)
class _Holding:
    # The cores that a user's tasks count as, and since when that has not been added in.
    cores: float
    since: float


class PastUse:
    """Use is a user's largest share of any one resource, counted as that share of the cores.

    So half of the GPUs weigh as much as half of the cores. Old use is not scaled down as time
    passes. New use is scaled up instead, so users who hold nothing cost nothing.
    """

    def __init__(self, half_life_seconds: float) -> None:
        # Only the ratios between these mean anything.
        self.by_user: dict[str, float] = {}
        self._half_life = half_life_seconds
        # Use at this time counts at face value.
        self._epoch = -math.inf
        self._holding: dict[str, _Holding] = {}
        self._refresh_at = -math.inf
        # The capacity by which all of those cores were last worked out.
        self._totals: Entitlement | None = None
        # The figure from which each user is worth saving again.
        self._save_from: dict[str, float] = {}
        self._unsaved: dict[str, Use] = {}

    def set_half_life(self, seconds: float) -> None:
        """What has faded stays faded. With 0, nothing is remembered."""
        if seconds != self._half_life:
            self._rebase(self._refresh_at - _REFRESH_SECONDS)
            self._half_life = seconds
            self._holding.clear()
            self._totals = None
            self._refresh_at = -math.inf
            if not seconds:
                self.by_user.clear()

    def restore(self, uses: Iterable[Use], now: float) -> None:
        if self._half_life:
            self._rebase(now)
            for user, core_seconds, at in uses:
                left = max(core_seconds, 0.0) * 2 ** (min(at - now, 0) / self._half_life)
                self.by_user[user] = self.by_user.get(user, 0.0) + left

    def follow(self, root: Queue, now: float) -> None:
        """Add in what was held until now, and note what is held from now on."""
        users, is_due = root.changed_users, now >= self._refresh_at
        if not (users or is_due):
            return
        totals, holding, used_by_user = root.max, self._holding, root.used_by_user
        if is_due:
            self._refresh_at = now + _REFRESH_SECONDS
            if totals is not self._totals:
                self._totals = totals
                users.update(used_by_user, holding)
        if self._half_life and (users or holding):
            if now - self._epoch > _MOST_HALF_LIVES * self._half_life:
                self._rebase(now)
            self._add(holding.keys() if is_due else holding.keys() & users, now)
            cores = totals.get(CORES, 0) / 1000
            for user in users:
                if (used := used_by_user.get(user)) is None:
                    holding.pop(user, None)
                elif held := holding.get(user):
                    held.cores = used.dominant_share(totals) * cores
                else:
                    holding[user] = _Holding(used.dominant_share(totals) * cores, now)
        users.clear()

    def cores_per_unit(self, now: float) -> float:
        """Times a user's figure, this is the cores that the user has lately held on average."""
        if not self.by_user:
            return 0.0
        return 2 ** ((self._epoch - now) / self._half_life) * math.log(2) / self._half_life

    def shares(self) -> dict[str, float]:
        """Each user's part of everybody's use."""
        total = sum(self.by_user.values())
        return {user: use / total for user, use in self.by_user.items() if use}

    def take_unsaved(self) -> list[Use]:
        if not self._unsaved:
            return []
        unsaved, self._unsaved = self._unsaved, {}
        return list(unsaved.values())

    def _add(self, users: Iterable[str], now: float) -> None:
        holding, by_user, save_from = self._holding, self.by_user, self._save_from
        mean_life = self._half_life / math.log(2)
        scale = math.exp((now - self._epoch) / mean_life)
        # Most users were last counted at the same time.
        since, faded = now, 0.0
        for user in users:
            if (held := holding[user]).since >= now:
                continue
            if held.since != since:
                since, faded = held.since, -math.expm1((held.since - now) / mean_life)
            held.since = now
            use = by_user[user] = by_user.get(user, 0.0) + held.cores * mean_life * faded * scale
            if use > save_from.get(user, 0.0):
                save_from[user] = use * _SAVE_GROWTH
                self._unsaved[user] = Use(user, use / scale, now)

    def _rebase(self, now: float) -> None:
        if now > self._epoch:
            for user, use in self.by_user.items():
                self.by_user[user] = use * 2 ** ((self._epoch - now) / self._half_life)
            self._epoch = now
            self._save_from.clear()
