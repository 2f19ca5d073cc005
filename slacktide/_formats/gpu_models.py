"""This module reads the names of GPU models, as vendors and job scripts spell them."""

import re
from collections.abc import Mapping

# The resource, and the label that states its model.
GPU = "gpu"
MEMORY_LABEL = "gpu_memory"
VENDOR_LABEL = "gpu_vendor"

_SLICE = re.compile(r"([0-9]+c\.)?[0-9]+g\.[0-9]+gb\S*")
_SIZE = re.compile(r"(?<![a-z0-9])([0-9]{1,4})gb?(?![a-z0-9])")
# Makers, brands and ways of mounting a chip, which job scripts mostly leave out.
_NOISE = re.compile(
    "nvidia|tesla|geforce|quadro|amd|instinct|radeon|generation|gpu|pcie|nvl|oam|sxm[0-9]?|hbm.*"
)
# A card reports less than it is sold with: 45 GiB for an A40 of 48.
_LEAST_PART_REPORTED = 0.9


def short_model(name: str) -> str:
    """`NVIDIA A100-SXM4-80GB` is `a100`, and a MIG slice of it is `a100_1g.10gb`."""
    name = name.lower().partition("/")[0]
    words = re.findall("[a-z0-9]+", _SIZE.sub("", _SLICE.sub("", name)))
    chip = "".join(word for word in words if not _NOISE.fullmatch(word))
    part = _SLICE.search(name)
    return "_".join(filter(None, (chip, part and part[0])))


def labels_meant(spelling: str, labels: Mapping[str, str]) -> dict[str, str]:
    """Those of a node's labels that a name like `A100_80GB` asks for. Empty if it has another."""
    model, wanted = labels.get(GPU, ""), _bare(spelling)
    if not wanted or wanted not in (_bare(model), _bare(model).partition("_")[2]):
        return {}
    size = _SIZE.search(_SLICE.sub("", spelling.lower()))
    if not size or _SLICE.search(model):
        return {GPU: model}
    stated = _SIZE.search(labels.get(MEMORY_LABEL, "").lower())
    if stated and _LEAST_PART_REPORTED <= int(stated[1]) / max(int(size[1]), 1) <= 1:
        return {GPU: model, MEMORY_LABEL: labels[MEMORY_LABEL]}
    return {}


def counting(count: int) -> str:
    """The list that names each of so many visible GPUs."""
    return ",".join(map(str, range(count)))


def _bare(name: str) -> str:
    return re.sub("^(rtx|gtx)(?=.)", "", short_model(name))
