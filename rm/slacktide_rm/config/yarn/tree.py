"""This module works out what YARN would make of each queue, its defaults included."""

from dataclasses import dataclass, replace

from slacktide._formats.located import located
from slacktide._formats.units import MAX_SECONDS
from slacktide.errors import InvalidInput
from slacktide_rm.config.queues import check_queue_name, check_tree_size, united
from slacktide_rm.config.shares import ROUNDING, parts_of_parent, percent, times
from slacktide_rm.config.yarn import amounts
from slacktide_rm.config.yarn.access import ADMINISTER, SUBMIT, access_list
from slacktide_rm.config.yarn.properties import PREFIX, Properties
from slacktide_scheduler.settings import Absolute, AccessList, Fraction, QueueSettings, Weight

ROOT = "root"

_EVERYBODY = AccessList(everybody=True)
_NOBODY = AccessList()
_MOST_JOBS = 1_000_000_000


@dataclass(frozen=True, slots=True)
class _Place:
    """This is a queue on the way down the tree. `settings` holds what it passes on, too."""

    path: str
    settings: QueueSettings
    # A number is a part of the cluster. None is an amount that the cluster's size decides.
    guarantee: float | Absolute | None = 1.0
    most: float | None = 1.0
    max_active_jobs: int = _MOST_JOBS


class TreeReader:
    def __init__(self, properties: Properties) -> None:
        self._properties = properties
        self._queues = 0
        get = properties.get
        self.cluster_max_jobs = get("maximum-applications", amounts.whole_number, 10_000)
        self._queue_max_jobs = get("global-queue-max-application", amounts.whole_number, -1)
        self._max_active_jobs = get("max-parallel-apps", amounts.whole_number, None)
        self._user_factor = get("user-limit-factor", amounts.user_limit_factor, 1.0)
        self._user_min = get("minimum-user-limit-percent", amounts.percentage, 1.0)
        self._sums_to_100 = get("legacy-queue-mode.enabled", amounts.boolean, True)

    def read(self) -> tuple[QueueSettings, ...]:
        """Each queue has its effective values, as it would after loading the result."""
        for key, parse in (
            (f"{ROOT}.capacity", amounts.capacity),
            (f"{ROOT}.maximum-capacity", amounts.maximum_capacity),
        ):
            if self._properties.get(key, parse, Fraction(1)) not in (Fraction(1), Weight(1)):
                self._properties.lose(key, "the root is always the whole cluster")
        above = QueueSettings(name="", submitters=_NOBODY, admins=_NOBODY)
        return self._queue(_Place(ROOT, self._inherited(ROOT, above))).children

    def _queue(self, place: _Place) -> QueueSettings:
        paths = self._child_paths(place.path)
        if not paths:
            return self._leaf(place)
        key = f"{place.path}.max-parallel-apps"
        if (total := self._properties.get(key, amounts.whole_number, None)) is not None:
            self._properties.lose(key, "it limits each queue below, but not their sum")
            place = replace(place, max_active_jobs=min(place.max_active_jobs, total))
        shares = self._shares(place.path, paths)
        children = tuple(
            self._queue(self._place(path, share, part, place))
            for path, share, part in zip(paths, shares, parts_of_parent(shares), strict=True)
        )
        return replace(place.settings, children=children)

    def _child_paths(self, path: str) -> list[str]:
        listed = self._properties.get(f"{path}.queues", str, "")
        names = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
        if not names and path == ROOT:
            raise InvalidInput(f"{PREFIX}{ROOT}.queues names no queue: list the top queues in it")
        self._queues += len(names)
        with located(f"{PREFIX}{path}.queues"):
            check_tree_size(self._queues, path.count(".") + bool(names))
            for name in names:
                check_queue_name(name)
        return [f"{path}.{name}" for name in names]

    def _shares(self, parent: str, paths: list[str]) -> list[Fraction | Weight | Absolute]:
        get = self._properties.get
        shares = [get(f"{path}.capacity", amounts.capacity, Fraction(0)) for path in paths]
        fractions = [share.value for share in shares if isinstance(share, Fraction)]
        total = sum(fractions)
        must_fill = self._sums_to_100 and len(fractions) == len(shares)
        if total > 1 + ROUNDING or (must_fill and ROUNDING < total < 1 - ROUNDING):
            unset = [path for path in paths if f"{path}.capacity" not in self._properties]
            raise InvalidInput(
                f"the capacities of the queues in {parent} add up to {percent(total)}, which YARN "
                "refuses too: make that 100%" + (f" ({unset[0]} has none)" if unset else "")
            )
        if total and any(isinstance(share, Absolute) for share in shares):
            self._properties.lose(
                f"{parent}.queues",
                "percentages beside absolute amounts become parts of the whole parent, "
                "not of what those amounts leave",
            )
        return shares

    def _place(
        self, path: str, share: Fraction | Weight | Absolute, part: float | None, parent: _Place
    ) -> _Place:
        properties = self._properties
        most = properties.get(f"{path}.maximum-capacity", amounts.maximum_capacity, Fraction(1))
        for key in (f"{path}.capacity", f"{path}.maximum-capacity"):
            if properties.get(key, amounts.is_uneven, False):
                properties.lose(key, "its first percentage or weight now stands for every resource")
        guarantee: float | Absolute | None
        if isinstance(share, Absolute):
            guarantee = share
        elif isinstance(parent.guarantee, Absolute):
            guarantee = part and amounts.scaled(parent.guarantee, part)
        else:
            guarantee = times(parent.guarantee, part)
        return _Place(
            path,
            replace(self._inherited(path, parent.settings), share=share, max=most),
            guarantee,
            times(parent.most, most.value if isinstance(most, Fraction) else None),
            parent.max_active_jobs,
        )

    def _inherited(self, path: str, above: QueueSettings) -> QueueSettings:
        get = self._properties.get
        lifetime = get(f"{path}.maximum-application-lifetime", amounts.whole_number, -1)
        usual = get(f"{path}.default-application-lifetime", amounts.whole_number, -1)
        if usual > 0:
            self._properties.lose(
                f"{path}.default-application-lifetime",
                "it became default_time_limit, which counts each task's run and not the job's life",
            )
        millicores, memory_bytes = self._largest_task(path)
        disabled = get(f"{path}.disable_preemption", amounts.boolean, not above.preemptible)
        return QueueSettings(
            name=path.partition(".")[2],
            max_task_millicores=millicores or above.max_task_millicores,
            max_task_memory_bytes=memory_bytes or above.max_task_memory_bytes,
            max_job_seconds=(
                above.max_job_seconds if lifetime < 0 else min(lifetime, MAX_SECONDS) or None
            ),
            default_time_limit_seconds=(
                above.default_time_limit_seconds if usual < 0 else min(usual, MAX_SECONDS) or None
            ),
            submitters=self._access(path, SUBMIT, above.submitters),
            admins=self._access(path, ADMINISTER, above.admins),
            preemptible=not disabled,
            stopped=get(f"{path}.state", amounts.is_stopped, False) or above.stopped,
        )

    def _largest_task(self, path: str) -> tuple[int | None, int | None]:
        get = self._properties.get
        key = f"{path}.maximum-allocation"
        if largest := get(key, amounts.resources, None):
            if largest.named:
                self._properties.lose(key, "of one task, only cores and memory can be limited")
            return largest.millicores, largest.memory_bytes
        return (
            max(0, get(f"{key}-vcores", amounts.whole_number, -1)) * 1000,
            max(0, get(f"{key}-mb", amounts.whole_number, -1)) * 2**20,
        )

    def _access(self, path: str, kind: str, above: AccessList) -> AccessList:
        key = f"{path}.{kind}"
        own = access_list(self._properties, key, _EVERYBODY if path == ROOT else _NOBODY)
        if above.everybody and key in self._properties and not own.everybody:
            self._properties.note(
                key,
                "keeps nobody out, in YARN either, since a queue above grants * (the root does by "
                'default); to enforce it, delete the "*"',
            )
        return united(above, own)

    def _leaf(self, place: _Place) -> QueueSettings:
        get, path = self._properties.get, place.path
        factor = get(f"{path}.user-limit-factor", amounts.user_limit_factor, self._user_factor)
        user_min = get(f"{path}.minimum-user-limit-percent", amounts.percentage, self._user_min)
        max_jobs = self._max_jobs(place)
        if factor is not None and (per_user := int(max_jobs * user_min * factor)) < max_jobs:
            self._properties.lose(
                f"{path}.{'minimum-user-limit-percent' if user_min < 1 else 'user-limit-factor'}",
                f"it limits a user's resources as before, but YARN also held each user to "
                f"{per_user:,} jobs here",
            )
        active = get(f"{path}.max-parallel-apps", amounts.whole_number, self._max_active_jobs)
        active = min(place.max_active_jobs, _MOST_JOBS if active is None else active)
        leaf = replace(
            place.settings,
            user_max=self._user_max(place, factor),
            user_min=user_min,
            max_jobs=max_jobs or None,
            stopped=place.settings.stopped or not max_jobs or active <= 0,
        )
        return replace(leaf, max_active_jobs=active) if 0 < active < _MOST_JOBS else leaf

    def _user_max(self, place: _Place, factor: float | None) -> Fraction | Absolute:
        """YARN's limit is a multiple of the guarantee, and ours a part of the maximum."""
        if factor is None or place.guarantee == 0 or place.most == 0:
            return Fraction(1)
        if isinstance(place.guarantee, Absolute):
            return amounts.scaled(place.guarantee, factor) or Fraction(1)
        if place.guarantee is None or place.most is None:
            self._properties.lose(
                f"{place.path}.user-limit-factor",
                "the limit that it sets, 1 by default, depends on the cluster's size; set user_max",
            )
            return Fraction(1)
        return Fraction(min(1.0, factor * place.guarantee / place.most))

    def _max_jobs(self, place: _Place) -> int:
        key = f"{place.path}.maximum-applications"
        if (own := self._properties.get(key, amounts.whole_number, -1)) >= 0:
            return min(own, _MOST_JOBS)
        base = max(0, min(self.cluster_max_jobs, _MOST_JOBS))
        if self._queue_max_jobs > 0:
            base = min(base, self._queue_max_jobs)
            if not isinstance(place.guarantee, Absolute):
                return base
        if place.guarantee is None or isinstance(place.guarantee, Absolute):
            self._properties.lose(
                key, f"YARN's default depends on the cluster's size, so max_jobs is all {base:,}"
            )
            return base
        if (derived := int(round(base * place.guarantee, 6))) or not base:
            return derived
        self._properties.lose(
            key,
            f"YARN's default, {percent(place.guarantee)} of {base:,}, rounds down to 0 and refuses "
            "every job, so max_jobs is 1",
        )
        return 1
