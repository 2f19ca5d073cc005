"""This module gives GPUs to attempts, and says in their variables which they have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slacktide._formats.gpu_models import GPU, counting
from slacktide.errors import InvalidInput, Refused
from slacktide_nodeagent.gpus.offer import GpuOffer, named, plain_names
from slacktide_nodeagent.gpus.vendors import AMD, CUDA, CUDA_ORDER, HIP, NVIDIA, ROCR, Gpu

# Each of these would take the place of the node's choice, or cut it down.
_OVERRIDING = (HIP, "GPU_DEVICE_ORDINAL")


@dataclass(frozen=True, slots=True)
class GpuShare:
    """These are the GPUs of one attempt, and the variables that hide all others from it."""

    gpus: Sequence[Gpu]
    env: Mapping[str, str]

    @property
    def ids(self) -> list[str]:
        return [gpu.id for gpu in self.gpus]

    @property
    def vendor(self) -> str:
        """GPUs that no tool has described are taken for NVIDIA's."""
        return (self.gpus[0].vendor or NVIDIA) if self.gpus else ""


NO_GPUS = GpuShare((), {})


class GpuAssignments:
    """This knows which attempt has which GPU, by names that outlast the agent."""

    def __init__(self, offer: GpuOffer, env: Mapping[str, str]) -> None:
        self._offer = offer
        self._env = env
        self._held: dict[int, list[str]] = {}
        may_have_any = offer.offered or offer.found or offer.problems or env.keys() & {CUDA, ROCR}
        self._none = GpuShare((), {CUDA: "", ROCR: ""}) if may_have_any else NO_GPUS

    def take(self, attempt: int, count: int) -> GpuShare:
        if not count:
            return self._none
        free = list(self._offer.offered)
        for name in (name for names in self._held.values() for name in names):
            for gpu in self._may_be(name, free):
                free.remove(gpu)
        if len(free) < count:
            raise Refused(
                "the node cannot tell which GPUs are free, as they were named otherwise before its "
                "agent restarted; submit again when its older tasks have ended"
            )
        share = GpuShare(free[:count], self._variables(free[:count]))
        self._held[attempt] = share.ids
        return share

    def release(self, attempt: int) -> None:
        self._held.pop(attempt, None)

    def adopt(self, notes: Mapping[int, Mapping[str, Any]]) -> None:
        self._held = {
            attempt: note.get("gpus") or [self._name_of(unit) for unit in units]
            for attempt, note in notes.items()
            if (units := note.get("devices", {}).get(GPU))
        }

    def _name_of(self, unit: int) -> str:
        """Release 0.1.0 noted only the places of a task's GPUs in the agent's list."""
        try:
            return plain_names(unit + 1, self._env)[unit]
        except InvalidInput:
            return str(unit)

    def _may_be(self, name: str, free: Sequence[Gpu]) -> list[Gpu]:
        """Those that a task which was given this name may be using."""
        if same := [gpu for gpu in free if gpu.id == name]:
            return same[:1]
        if not free or not free[0].vendor:
            # A number cannot be compared with a UUID.
            return [gpu for gpu in free if gpu.id.isdecimal() != name.isdecimal()]
        try:
            meant = named(name, [gpu for gpu in self._offer.found if gpu.vendor == free[0].vendor])
        except Refused:
            return list(free)
        return [gpu for gpu in free if gpu == meant]

    def _variables(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        ids = ",".join(gpu.id for gpu in gpus)
        if gpus[0].vendor == NVIDIA:
            return {CUDA: ids, ROCR: ""}
        if gpus[0].vendor == AMD:
            # HIP reads CUDA's variable too, and counts within what ROCm's has left.
            return {ROCR: ids, CUDA: counting(len(gpus))}
        # A number means the same to every task only if these do.
        shared = {name: self._env[name] for name in (CUDA_ORDER, ROCR) if name in self._env}
        return {CUDA: ids, CUDA_ORDER: "FASTEST_FIRST"} | shared


def without_gpu_choices(env: Mapping[str, str], explicit: Mapping[str, str]) -> dict[str, str]:
    """What a submitter's shell says of GPUs is about those of another machine."""
    dropped = {*_OVERRIDING, *({CUDA, ROCR} - explicit.keys())}
    return {name: value for name, value in env.items() if name not in dropped}
