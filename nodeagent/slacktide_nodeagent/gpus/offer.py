"""This module decides which of the host's GPUs the node offers, and how it describes them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slacktide._formats.gpu_models import GPU, MEMORY_LABEL, VENDOR_LABEL
from slacktide._formats.units import counted
from slacktide.errors import InvalidInput, Refused
from slacktide_nodeagent.gpus.vendors import (
    AMD,
    CUDA,
    CUDA_ORDER,
    HIP,
    NVIDIA,
    ROCR,
    Gpu,
    amd_gpus,
    nvidia_gpus,
)


@dataclass(slots=True)
class GpuOffer:
    """This is what a look at the host's GPUs found."""

    offered: list[Gpu] = field(default_factory=list)
    # All that the tools list, whether or not the agent may use them.
    found: list[Gpu] = field(default_factory=list)
    # Each says what is amiss, and the step that would mend it.
    problems: list[str] = field(default_factory=list)

    @property
    def resources(self) -> dict[str, int]:
        return {GPU: len(self.offered)} if self.offered else {}

    @property
    def labels(self) -> dict[str, str]:
        """Only what is true of every one, since a task may get any."""
        each = [_labels(gpu).items() for gpu in self.offered]
        return dict(pair for one in each for pair in one if all(pair in other for other in each))


def find_gpus(count: int | None, env: Mapping[str, str]) -> GpuOffer:
    """`count` is the operator's, and `env` the agent's. It changes nothing, but may block."""
    offer, usable = GpuOffer(), list[Gpu]()
    for vendor, look in ((NVIDIA, nvidia_gpus), (AMD, amd_gpus)):
        try:
            offer.found += (gpus := look(env))
            # ROCm applies two lists, the second to what the first has left.
            for variable in (CUDA,) if vendor == NVIDIA else (ROCR, HIP if env.get(HIP) else CUDA):
                gpus = _listed(gpus, variable, env)
            usable += gpus
        except Refused as refusal:
            offer.problems.append(str(refusal))
    # An agent that was given only a list of AMD's cards leaves NVIDIA's to another.
    if CUDA not in env and (env.get(ROCR) or env.get(HIP)):
        usable = [gpu for gpu in usable if gpu.vendor == AMD] or usable
    # The best kind comes first, so that a card for the display goes last.
    kinds = [_labels(gpu) for gpu in usable]
    usable.sort(key=lambda gpu: (-_gibibytes(gpu), kinds.index(_labels(gpu))))
    usable = [gpu for gpu in usable if gpu.vendor == usable[0].vendor]
    if count is None:
        offer.offered = [gpu for gpu in usable if _labels(gpu) == _labels(usable[0])]
        if left := len(kinds) - len(offer.offered):
            offer.problems.append(
                f"a node offers one model of GPU, which leaves {left} unused: start another agent "
                f"with their UUIDs in {CUDA} or {ROCR}"
            )
    elif count <= len(usable):
        offer.offered = usable[:count]
    else:
        offer.offered = [Gpu("", name) for name in plain_names(count, env)]
        if offer.found:
            offer.problems.append(
                f"the node offers gpu={count} but found {len(usable)} to use, so tasks get them by "
                "number: leave out --resource gpu"
            )
    return offer


def plain_names(count: int, env: Mapping[str, str]) -> list[str]:
    """What GPUs are called where no tool describes them."""
    variable = HIP if env.get(HIP) else CUDA
    if variable not in env:
        return [str(unit) for unit in range(count)]
    if len(names := _names(env[variable])) < count:
        raise InvalidInput(
            f"the node offers gpu={count}, but the agent's {variable} lists only "
            f"{counted(len(names), 'device')}: change one of the two"
        )
    return names[:count]


def named(name: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """By its place among these, or by the start of its UUID. Raises Refused if in doubt."""
    if not name.isdecimal():
        fitting = [gpu for gpu in gpus if gpu.id.lower().startswith(name.lower())]
        return fitting[0] if len(fitting) == 1 else None
    if any(gpu.number is None for gpu in gpus):
        raise Refused(
            f"CUDA's GPU {name} could be any of this host's unlike GPUs: give the agent UUIDs from "
            f"`nvidia-smi -L` in {CUDA}, or without MIG set {CUDA_ORDER}=PCI_BUS_ID"
        )
    return gpus[int(name)] if int(name) < len(gpus) else None


def _listed(gpus: list[Gpu], variable: str, env: Mapping[str, str]) -> list[Gpu]:
    if variable not in env:
        return gpus
    listed: list[Gpu] = []
    for name in _names(env[variable]):
        # Both runtimes stop at the first name that they cannot use.
        if (gpu := named(name, gpus)) is None or gpu in listed:
            break
        listed.append(gpu)
    return listed


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _gibibytes(gpu: Gpu) -> int:
    return math.ceil(gpu.memory_bytes / 2**30)


def _labels(gpu: Gpu) -> dict[str, str]:
    memory = f"{_gibibytes(gpu)}G" if gpu.memory_bytes else ""
    labels = {GPU: gpu.model, MEMORY_LABEL: memory, VENDOR_LABEL: gpu.vendor}
    return {name: value for name, value in labels.items() if value}
