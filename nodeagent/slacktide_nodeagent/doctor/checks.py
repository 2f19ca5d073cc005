"""These are the doctor's checks of the host. Each asks the code that the agent itself would."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from slacktide._formats.gpu_models import GPU
from slacktide._formats.units import format_cores, format_size
from slacktide.errors import InvalidInput, Refused
from slacktide_nodeagent.capacity.gauge import Gauge
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.containers import engine
from slacktide_nodeagent.containers.runtimes import find_runtimes
from slacktide_nodeagent.disk import Disk
from slacktide_nodeagent.doctor.apptainer import check_apptainer
from slacktide_nodeagent.doctor.finding import Finding, Health, broken, from_message, limited, ok
from slacktide_nodeagent.doctor.server import check_clock, check_server
from slacktide_nodeagent.eviction import clouds
from slacktide_nodeagent.gpus.offer import find_gpus
from slacktide_nodeagent.keeper.checkpoint import movability
from slacktide_nodeagent.keeper_scope import cgroup_outlook
from slacktide_nodeagent.workdir import CREDENTIALS, STATE, chosen_path

_OTHER_FOLDER = "choose another folder with --work-dir"
_REMOTE_KINDS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.")
_MEMORY_KINDS = ("tmpfs", "ramfs")


def examine(settings: AgentSettings, invite: str | None) -> Iterator[tuple[str, Finding]]:
    """Each finding comes with its topic, as soon as it is known."""
    folder = chosen_path(settings.work_dir, settings.name)
    stored = folder / STATE / CREDENTIALS
    shares_home = invite is None and not os.path.exists(stored)
    gauge = Gauge(settings)
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "cores": lambda: _cores(settings, gauge),
        "memory": lambda: _memory(settings, gauge),
        "cgroups": lambda: _cgroups(settings),
        "CRIU": _criu,
        "GPUs": lambda: _gpus(settings),
        "containers": lambda: _containers(settings, shares_home),
        "evictions": lambda: _evictions(settings),
        "disks": lambda: _disks(settings, folder),
        "clock": lambda: check_clock(stored),
        "server": lambda: check_server(stored, invite),
    }
    for topic, check in checks.items():
        yield from ((topic, finding) for finding in check())


def _cores(settings: AgentSettings, gauge: Gauge) -> Iterator[Finding]:
    try:
        asyncio.run(gauge.first_reading())
    except InvalidInput as error:
        yield broken(str(error), "have it give one number, like 4")
        return
    fact = f"{format_cores(gauge.reading()[0])}, from {gauge.source}"
    yield ok(fact + (", less what others use" if settings.idle_only else ""))
    if gauge.pool.trouble:
        step = "run hv_kvp_daemon, or set SLACKTIDE_HYPERV_POOL to where its file is mounted"
        yield limited(gauge.pool.trouble, step)
    if "cores" in gauge.unlimited:
        step = "give the container a CPU limit, or pass its request as --cores"
        yield limited("this pod has no limit, so those are its whole host's", step)


def _memory(settings: AgentSettings, gauge: Gauge) -> Iterator[Finding]:
    source = "the configuration" if settings.memory else "the machine's size and cgroup limits"
    yield ok(f"{format_size(gauge.memory_bytes())}, from {source}")
    if "memory" in gauge.unlimited:
        step = "give the container a memory limit that equals its request"
        yield limited("this pod has no limit, so that is its whole host's", step)


def _cgroups(settings: AgentSettings) -> Iterator[Finding]:
    if settings.isolation == "none":
        yield ok("the configuration turns them off")
        return
    outlook = cgroup_outlook()
    if not (lacking := [name for name in ("cpu", "memory") if name not in outlook.controllers]):
        yield ok(f"{outlook.version}, with the cpu and memory controllers")
        return
    fact = f"{outlook.version}, with no controller for {' or '.join(lacking)}"
    fact = "tasks would get none" if outlook.version == "none" else fact
    yield (broken if settings.isolation == "cgroups" else limited)(fact, outlook.remedy)


def _criu() -> Iterator[Finding]:
    if not (obstacle := asyncio.run(movability.checkpoint_obstacle())):
        yield ok("a trial process was saved and restored")
        return
    step = "run the agent as root, outside a container, with a recent criu on its PATH"
    yield limited(f"--checkpoint process cannot work: {obstacle}", step)


def _gpus(settings: AgentSettings) -> Iterator[Finding]:
    try:
        offer = find_gpus(settings.resources.get(GPU), os.environ)
    except InvalidInput as error:
        yield from_message(Health.BROKEN, error)
        return
    kinds = Counter((gpu.model, gpu.memory_bytes) for gpu in offer.offered)
    for (model, size), count in kinds.items():
        yield ok(f"{count} of {model or 'no known model'}" + f", {format_size(size)}" * bool(size))
    yield from (from_message(Health.LIMITED, problem) for problem in offer.problems)
    if offer.found and not (offer.offered or offer.problems):
        yield ok(f"none of {len(offer.found)}, as the agent's configuration or variables say")
    elif not (offer.offered or offer.problems):
        yield ok("none was found; finding one needs nvidia-smi or rocminfo on the PATH")


def _containers(settings: AgentSettings, shares_home: bool) -> Iterator[Finding]:
    runtimes = find_runtimes(settings, os.environ, shares_home=shares_home)
    if runtimes.problem:
        yield from_message(Health.LIMITED, runtimes.problem)
        return
    if runtimes.apptainer:
        yield check_apptainer(runtimes.apptainer, settings.run_as)
    if runtimes.has_docker and not runtimes.prefers_apptainer:
        try:
            with engine.connected() as docker:
                version = docker.version().get("Version")
        except Refused as refusal:
            step = "start Docker, and let the agent's account use it"
            yield limited(str(refusal).rpartition("; ")[0], step)
        else:
            yield ok(f"Docker {version} answers")


def _evictions(settings: AgentSettings) -> Iterator[Finding]:
    if not (settings.eviction_notices and settings.eviction_url):
        yield ok("not watched for; a spot machine needs eviction_notices under [agent]")
        return
    try:
        notice = clouds.ask(settings.eviction_notices, settings.eviction_url)
    except clouds.CloudSilent as error:
        step = "check that eviction_notices names this cloud, and that eviction_url can be reached"
        yield limited(f"notices cannot be heard: {error}", step)
    else:
        news = notice.plan or notice.reason if notice else "there is no notice"
        yield ok(f"{settings.eviction_url} answers: {news}")


def _disks(settings: AgentSettings, folder: Path) -> Iterator[Finding]:
    # The agent would make what is missing.
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    (disk := Disk(nearest)).look()
    kind = _file_system_of(nearest)
    if disk.fault:
        yield broken(f"{folder}: {disk.fault}", f"make room there, or {_OTHER_FOLDER}")
    elif not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        yield broken(f"this account cannot make files in {nearest}", _OTHER_FOLDER)
    elif kind.startswith(_REMOTE_KINDS + _MEMORY_KINDS):
        yield limited(f"{folder} is on {kind}, and not on a local disk", _OTHER_FOLDER)
    else:
        yield ok(f"{folder} has {format_size(psutil.disk_usage(str(nearest)).free)} free")
    for data in settings.data:
        if not (os.path.isdir(data) and os.access(data, os.R_OK | os.X_OK)):
            yield limited(f"the data folder {data} cannot be read", "mount it, or leave it out")


def _file_system_of(folder: Path) -> str:
    real = folder.resolve()
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    return next((mounts[each] for each in (real, *real.parents) if each in mounts), "")
