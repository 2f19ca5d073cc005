"""This module asks NVIDIA's and AMD's tools which GPUs the host has."""

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from slacktide._formats.gpu_models import short_model
from slacktide.errors import Refused
from slacktide_nodeagent.threads import start_thread

log = structlog.get_logger()

NVIDIA, AMD = "nvidia", "amd"
CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
CUDA_ORDER = "CUDA_DEVICE_ORDER"

# Without NVIDIA's persistence daemon, each card takes seconds to wake.
_TIMEOUT_SECONDS = 30.0
_QUIET_SECONDS = 2.0
_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_NVIDIA_FIELDS = "uuid,name,memory.total,mig.mode.current"


@dataclass(frozen=True, slots=True)
class Gpu:
    """This is a card, or a slice of one, that a task can have to itself."""

    vendor: str
    # What the vendor's runtime calls it: its UUID, or its number if it has none of its own.
    id: str
    model: str = ""
    # 0 if it shares the host's memory.
    memory_bytes: int = 0
    # Its place in the runtime's order. None if that cannot be told.
    number: int | None = None
    # The file that a container needs in order to use an AMD card.
    device: str = ""


def nvidia_gpus(env: Mapping[str, str]) -> list[Gpu]:
    """In the order of the PCI bus, with a card in MIG mode replaced by its slices."""
    if not (tool := shutil.which("nvidia-smi", path=env.get("PATH"))):
        return []
    table = _ask([tool, f"--query-gpu={_NVIDIA_FIELDS}", "--format=csv,noheader,nounits"], env)
    rows = re.findall(r"^(GPU-\S+), (.+), (.+), (.+)$", table, re.MULTILINE)
    is_sliced = any(mig == "Enabled" for *_, mig in rows)
    listing = _ask([tool, "-L"], env) if is_sliced else ""
    # By default CUDA puts first the card that it guesses to be fastest.
    is_alike = len({name for _, name, *_ in rows}) == 1
    in_order = (is_alike or env.get(CUDA_ORDER) == "PCI_BUS_ID") and not is_sliced
    gpus: list[Gpu] = []
    for number, (uuid, name, mebibytes, mig) in enumerate(rows):
        if mig == "Enabled":
            below = listing.partition(uuid)[2].partition("\nGPU ")[0]
            slices = re.findall(r"MIG (\S+?\.([0-9]+)gb\S*) .*\(UUID: (MIG-\S+)\)", below)
            gpus += (
                Gpu(NVIDIA, own, short_model(f"{name} {profile}"), int(gibibytes) * 2**30)
                for profile, gibibytes, own in slices
            )
        else:
            memory = int(mebibytes) * 2**20 if mebibytes.isdecimal() else 0
            gpus.append(Gpu(NVIDIA, uuid, short_model(name), memory, number if in_order else None))
    return gpus


def amd_gpus(env: Mapping[str, str]) -> list[Gpu]:
    """In the order of ROCm's runtime, which `rocminfo` itself uses."""
    folders = f"{env.get('PATH', '')}:{env.get('ROCM_PATH', '/opt/rocm')}/bin".lstrip(":")
    if not (tool := shutil.which("rocminfo", path=folders)):
        return []
    report = _ask([tool], {name: value for name, value in env.items() if name != ROCR})
    gpus: list[Gpu] = []
    for agent in re.split(r"^Agent [0-9]+", report, flags=re.MULTILINE)[1:]:
        fields = dict(re.findall(r"^  (\w[\w ]*): *(.*?) *$", agent, re.MULTILINE))
        if fields.get("Device Type") == "GPU":
            model = short_model(fields.get("Marketing Name", ""))
            pool = re.search(r"Segment: +GLOBAL.*\n +Size: +([0-9]+)", agent)
            # What is built into a processor reports the host's memory as its own.
            is_built_in = "APU" in fields.get("Memory Properties", "") or model == "graphics"
            memory = int(pool[1]) * 2**10 if pool and not is_built_in else 0
            model = fields.get("Name", "") if model in ("", "graphics") else model
            uuid = fields.get("Uuid", "")
            device = _render_device(uuid, fields.get("BDFID", ""))
            gpus.append(Gpu(AMD, uuid, model, memory, len(gpus), device))
    # Some cards have no UUID, and the partitions of one may share it.
    ids = [gpu.id for gpu in gpus]
    return [
        gpu if gpu.id not in ("", "GPU-XX") and ids.count(gpu.id) == 1 else replace(gpu, id=str(n))
        for n, gpu in enumerate(gpus)
    ]


def _render_device(uuid: str, location: str) -> str:
    """Empty unless just one of the driver's nodes fits."""
    found = []
    for path in _KFD_NODES.glob("*/properties"):
        try:
            facts = dict(re.findall(r"(\w+) ([0-9]+)", path.read_text()))
        except OSError:
            # It is a card that the agent's cgroup may not use.
            continue
        is_it = uuid in ("GPU-XX", f"GPU-{int(facts.get('unique_id', 0)):016x}")
        if is_it and facts.get("location_id") == location and facts.get("simd_count") != "0":
            found.append(f"/dev/dri/renderD{facts.get('drm_render_minor')}")
    return found[0] if len(found) == 1 else ""


def _ask(command: Sequence[str], env: Mapping[str, str]) -> str:
    name = Path(command[0]).name
    try:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        try:
            output, _ = process.communicate(timeout=_QUIET_SECONDS)
        except subprocess.TimeoutExpired:
            log.warning(f"waiting for {name} to list the GPUs", up_to_seconds=_TIMEOUT_SECONDS)
            output, _ = process.communicate(timeout=_TIMEOUT_SECONDS - _QUIET_SECONDS)
    except OSError as error:
        raise Refused(f"{name} cannot be run ({error.strerror}): install it again") from None
    except subprocess.TimeoutExpired:
        process.kill()
        # One that is stuck in the driver does not die.
        start_thread(process.communicate)
        raise Refused(
            f"{name} gave no answer in {_TIMEOUT_SECONDS:g} s: repair the GPU driver, and restart "
            "the agent"
        ) from None
    if process.returncode:
        said = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", output).split())[:200]
        raise Refused(f"{name} failed ({said}): repair the GPU driver, and restart the agent")
    return output
