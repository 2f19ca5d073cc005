"""This is the `[agent]` table of the configuration file, with the flags that override it.

`make reference` copies the docstrings of the keys into the manual.
"""

import os
import re
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from slacktide._formats.gpu_models import GPU
from slacktide._formats.names import check_address, check_name, check_offers
from slacktide._formats.toml import Cores, Duration, Size, convert, plain_key, read_toml
from slacktide._formats.units import parse_cores, parse_duration, parse_size
from slacktide.errors import InvalidInput

_CORE_SOURCES = ("cores", "cores_file", "cores_command")
_WARNINGS = ("SIGURG", "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGXCPU")
_BASE_URL = re.compile(
    r"http://(\[[0-9a-f:]+\]|[a-z0-9.-]+)(:(?P<port>[0-9]{1,5}))?(/[\w./-]*)?", re.I | re.A
)
_ABOVE_ZERO = (
    "memory",
    "log_limit",
    "logs_total",
    "fetch_timeout",
    "save_timeout",
    "lifetime",
    "network_bandwidth",
)


class AgentSettings(msgspec.Struct, frozen=True, kw_only=True):
    """A flag of `slacktide agent` overrides the key of its name. A relative path starts from the
    file's folder."""

    name: str = msgspec.field(default_factory=lambda: socket.gethostname().partition(".")[0])
    """The node's name. Default: the host's."""
    cores: Cores | None = None
    """Offer this many cores. Give at most one of this and the next two. Default: measured."""
    cores_file: str | None = None
    """Follow the number of cores in this file."""
    cores_command: str | None = None
    """Follow the number that this shell command prints."""
    memory: Size | None = None
    """The memory to offer. Default: measured."""
    resources: dict[str, int] = msgspec.field(name="resource", default_factory=dict)
    """Named resources to offer, such as `{ licence = 2 }`. Default: the GPUs that it finds,
    unless `gpu` is 0."""
    labels: dict[str, str] = msgspec.field(name="label", default_factory=dict)
    """Labels for `--require`, such as `{ disk = "ssd" }`."""
    address: str = ""
    """The IP address or host name at which the other nodes of a task reach this one. Default: the
    node's address on its way to the server."""
    rack: str = ""
    """Nodes in one rack count as near each other."""
    data: tuple[str, ...] = ()
    """Folders whose files are local to this node."""
    work_dir: str | None = None
    """Holds the token, logs, scratch folders and cache. Keep it on local disk. Default:
    /var/tmp/slacktide-UID/NAME-HASH."""
    isolation: Literal["auto", "cgroups", "none"] = "auto"
    """`auto` gives each task a cgroup where it may, `cgroups` refuses to start without the `cpu`
    and `memory` controllers, and `none` makes no cgroup."""
    run_as: str | None = None
    """Run the tasks of every user as this account. An agent that is not root can name only its own,
    and without this runs only its owner's tasks."""
    allow_root: bool = False
    """Run root's tasks as root."""
    allow_images: tuple[str, ...] | None = None
    """Images that tasks may use, named as submitters type them. A name with no tag covers every tag
    and digest, and `/*` everything below. Default: none, but all if the agent shares the server's
    home."""
    container_runtime: Literal["docker", "apptainer"] | None = None
    """What runs the images of registries. Default: Docker if the agent may use it, or else
    Apptainer. A `.sif` file always needs Apptainer."""
    allow_mounts: tuple[str, ...] = ()
    """Folders that containers may read, beside those in `data`."""
    kill_grace: Duration = Duration(5)
    """The time from SIGTERM to SIGKILL. A frozen task is killed outright. A task's own `--grace`
    counts instead when it is requeued."""
    save_timeout: Duration = Duration(600)
    """How long saving one checkpoint may take, and how long a leaving agent waits for all."""
    log_limit: Size = Size(16 * 2**20)
    """The most that is kept of each stream of each attempt."""
    logs_total: Size = Size(2**30)
    """The room for the logs of ended attempts. The oldest go first."""
    uncollected_total: Size = Size(10 * 2**30)
    """The room for the folders of tasks whose files could not be collected. The oldest go first,
    and the newest stays whatever its size."""
    cache_size: Size = Size(10 * 2**30)
    """The room for fetched inputs."""
    fetch_timeout: Duration = Duration(60)
    """How long the source of an input may be silent."""
    network_bandwidth: Size | None = None
    """Bytes a second, such as `"100M"`. Default: the link's speed, or else 1 Gbit/s."""
    network_interfaces: tuple[str, ...] = ()
    """The network load is that of the busiest of these. Default: all but `lo`."""
    idle_only: bool = False
    """Offer only what the machine's owner leaves idle."""
    idle_after: Duration = Duration(30)
    """How long the owner must leave a core before it is offered again."""
    lifetime: Duration | None = None
    """Leave the cluster this long after starting, and until then take only tasks that will finish
    or can move. A restart with the same value keeps the same end."""
    eviction_notices: Literal["azure", "aws", "google"] | None = None
    """The cloud whose notices to follow: `"azure"`, `"aws"` or `"google"`."""
    eviction_url: str | None = None
    """Its metadata service. On all three clouds that is `"http://169.254.169.254"`."""
    preemption_notice_duration: Duration = Duration(0)
    """On Google, what the VM was created with: the time from the notice to the shutdown."""
    eviction_signal: str = "SIGURG"
    """Warns tasks of an eviction. A process with no handler ignores SIGURG, and is ended by the
    other choices: `USR1`, `USR2`, `TERM`, `INT`, `HUP`, `QUIT` and `XCPU`."""

    @property
    def eviction_signal_number(self) -> int:
        return signal.Signals[self.eviction_signal]


def check(path: Path) -> None:
    """Raise InvalidInput if the file's `[agent]` table would be wrong on any machine."""
    load(path)


def load(path: Path | None) -> AgentSettings:
    if path is None:
        return AgentSettings()
    tables = [table for key, table in read_toml(path).items() if plain_key(key) == "agent"]
    if len(tables) > 1:
        raise InvalidInput(f"{path}: [agent] is there twice")
    settings = convert(tables[0] if tables else {}, AgentSettings, path, under="agent")
    try:
        return _checked(settings, path.parent)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: in [agent], {error}") from None


def with_flags(
    settings: AgentSettings,
    flags: Mapping[str, str | bool | None],
    resources: Sequence[str] = (),
    labels: Sequence[str] = (),
    data: Sequence[str] = (),
) -> AgentSettings:
    given: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    parsers: dict[str, Callable[[str], float]] = {
        "cores": parse_cores,
        "memory": parse_size,
        "lifetime": parse_duration,
    }
    for key in parsers.keys() & given.keys():
        try:
            given[key] = parsers[key](given[key])
        except InvalidInput as error:
            raise InvalidInput(f"--{key}: {error}") from None
    if given.keys() & _CORE_SOURCES:
        given = dict.fromkeys(_CORE_SOURCES) | given
    given["labels"] = settings.labels | _pairs(labels, "--label", "arch=arm")
    given["resources"] = dict(settings.resources)
    for name, amount in _pairs(resources, "--resource", "gpu=2").items():
        if not amount.isdecimal() or len(amount) > 20:
            raise InvalidInput(f"--resource {name} needs a whole number, like {name}=2")
        given["resources"][name] = int(amount)
    given["data"] = tuple(data) or settings.data
    return _checked(replace(settings, **given), Path())


def _pairs(texts: Sequence[str], flag: str, example: str) -> dict[str, str]:
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise InvalidInput(f"{flag} {text!r} has no =: write one like {flag} {example}")
        pairs[key.strip()] = value.strip()
    return pairs


def _check_eviction_source(settings: AgentSettings) -> None:
    if (settings.eviction_notices is None) != (settings.eviction_url is None):
        raise InvalidInput(
            "eviction_notices and eviction_url go together: name the cloud, and give the address "
            "of its metadata service"
        )
    if settings.eviction_url is not None:
        url = _BASE_URL.fullmatch(settings.eviction_url)
        if not url or int(url["port"] or 0) > 65535:
            raise InvalidInput("eviction_url must be like http://HOST or http://HOST:PORT")


def _warning_signal(text: str) -> str:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    if name not in _WARNINGS:
        raise InvalidInput(f"eviction_signal must be one of {', '.join(_WARNINGS)}")
    return name


def _checked(settings: AgentSettings, base: Path) -> AgentSettings:
    """The same settings, with each relative path taken from `base`."""
    check_name(settings.name, "node")
    if settings.address:
        check_address(settings.address)
    if settings.rack:
        check_name(settings.rack, "rack")
    # With gpu=0 the node offers none of those that it finds.
    check_offers(dict(settings.resources.items() - {(GPU, 0)}), settings.labels)
    _check_eviction_source(settings)
    sources = [key for key in _CORE_SOURCES if getattr(settings, key) is not None]
    if len(sources) > 1:
        named = " and ".join(source.replace("_", "-") for source in sources)
        raise InvalidInput(f"{named} each set the node's cores: give only one")
    for key in _ABOVE_ZERO:
        if getattr(settings, key) == 0:
            raise InvalidInput(f"{key} must be above 0")

    for pattern in settings.allow_images or ():
        if not re.fullmatch(r"\*|[^*\s]+(/\*)?", pattern):
            raise InvalidInput(
                f'allow_images cannot hold {pattern[:100]!r}: write "*", an image like "python" or '
                '"python:3.12", or a prefix like "ghcr.io/lab/*"'
            )

    def absolute(path: str) -> str:
        if not path or "\0" in path:
            raise InvalidInput(f"{path!r} is not a path")
        return os.path.abspath(base / os.path.expanduser(path))

    if "/" in (mounts := tuple(map(absolute, settings.allow_mounts))):
        raise InvalidInput("allow_mounts cannot hold /, which would hide the image: name folders")
    return replace(
        settings,
        allow_mounts=mounts,
        eviction_signal=_warning_signal(settings.eviction_signal),
        cores_file=None if settings.cores_file is None else absolute(settings.cores_file),
        work_dir=None if settings.work_dir is None else absolute(settings.work_dir),
        data=tuple(map(absolute, settings.data)),
    )
