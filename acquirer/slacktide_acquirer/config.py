"""This module reads the `[acquirer]` table of the configuration file.

`make reference` copies the docstrings of the keys into the manual.
"""

import math
import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from slacktide._formats.names import check_offers
from slacktide._formats.toml import Cores, Duration, Size, convert, plain_key, read_toml
from slacktide._host.home import home, split_addresses
from slacktide.errors import InvalidInput
from slacktide_acquirer.policy import PoolSettings, Rule

MAX_NODES = 10_000

# What every cloud, Docker and DNS accept as the start of a machine's name.
_POOL_NAME = re.compile(r"[a-z][a-z0-9-]{0,19}")
_PROVIDERS = ("docker", "process", "command")
_ABOVE_ZERO = (
    "poll_every",
    "list_every",
    "review_every",
    "report_every",
    "join_timeout",
    "provider_timeout",
    "retry_after",
)
_LONGEST_SECONDS = 365 * 86400


class NodeSettings(Struct, frozen=True, kw_only=True):
    """What a new node offers."""

    cores: Cores | None = None
    """The cores of a node. Local processes need it."""
    memory: Size | None = None
    """The memory of a node."""
    resources: dict[str, int] = field(name="resource", default_factory=dict)
    """Named resources, such as `{ gpu = 2 }`."""
    labels: dict[str, str] = field(name="label", default_factory=dict)
    """Labels for `--require`."""


class DockerTable(Struct, frozen=True, kw_only=True):
    image: str
    """An image that is on the engine already, with `slacktide` as its entry point."""
    network: str | None = None
    """The network to join. Unless it is `"host"`, set `advertise` to the server's address there."""
    volumes: tuple[str, ...] = ()
    """Mounts, written as for `docker run`."""
    agent_args: tuple[str, ...] = ()
    """More flags for each agent."""


class ProcessTable(Struct, frozen=True, kw_only=True):
    work_dir: str | None = None
    """Holds a folder for each node. Default: `nodes` in the state folder."""
    agent_args: tuple[str, ...] = ()
    """More flags for each agent."""


class CommandTable(Struct, frozen=True, kw_only=True):
    """Each is a list of words, run in the file's folder with no shell."""

    create: tuple[str, ...]
    """Starts a machine that runs an agent."""
    delete: tuple[str, ...]
    """Deletes a machine."""
    list: tuple[str, ...]
    """Prints the names of the machines that exist, and fails if it cannot tell."""


class Settings(Struct, frozen=True, kw_only=True):
    """It needs `size` or `max_nodes`, and the table of one provider: docker, process or command."""

    name: str = "pool"
    """Begins the name of each node."""
    size: int | None = None
    """The nodes in service in a steady pool. Without it, the pool follows the backlog."""
    min_nodes: int | None = None
    """The fewest in a pool that follows the backlog. Default: 0."""
    max_nodes: int | None = None
    """The most that exist at once. Default: `size`, and room for one review's swaps."""
    spare_nodes: int | None = None
    """Places that the backlog may not fill, kept for swaps. Default: `swap_fraction` of
    `max_nodes`, rounded down."""
    rule: Rule = Rule.MEASURED
    """Which nodes are swapped: those `measured` to shrink most, those with the most `recent`
    change, or none if `fixed`."""
    swap_fraction: float = 0.1
    """The part of the pool that one review may replace. Fractions of a node carry over."""
    price_per_node_hour: float | None = None
    """The price from which the pool's cost is worked out."""
    advertise: str | None = None
    """The `HOST:PORT` that nodes dial. Default: as in the server's invites."""
    state_dir: str | None = None
    """Holds the record of the pool's nodes. Default: `acquirer/NAME` in the home."""

    poll_every: Duration = Duration(5)
    """The time between looks at the cluster."""
    list_every: Duration = Duration(60)
    """The time between listings. While a node is not connected, there is one at each look."""
    review_every: Duration = Duration(3600)
    """The time between reviews, which swap nodes."""
    report_every: Duration = Duration(3600)
    """The time between log lines of the cost."""
    judge_after: Duration = Duration(2 * 3600)
    """How long a node serves before `measured` judges it."""
    grow_after: Duration = Duration(15)
    """How long a backlog must last before the pool grows."""
    release_idle_after: Duration = Duration(600)
    """How long a node must be idle before it is given up."""
    drain_deadline: Duration = Duration(6 * 3600)
    """How long the tasks of a node that is given up may go on. Those that are `--at-most-once`
    may finish."""
    join_timeout: Duration = Duration(600)
    """How long a new node has to join."""
    provider_timeout: Duration = Duration(300)
    """The limit on one command, or one request to Docker."""
    retry_after: Duration = Duration(10)
    """The first wait after a call to the provider fails."""

    node: NodeSettings = field(default_factory=NodeSettings)
    docker: DockerTable | None = None
    process: ProcessTable | None = None
    command: CommandTable | None = None

    @property
    def provider(self) -> str:
        return next(name for name in _PROVIDERS if getattr(self, name) is not None)

    @property
    def state_folder(self) -> Path:
        return Path(self.state_dir) if self.state_dir else home() / "acquirer" / self.name

    @property
    def limit(self) -> int:
        """The most nodes that may exist at once."""
        if self.max_nodes is not None:
            return self.max_nodes
        size = self.size or 0
        return size + math.ceil(self._swapped_of(size))

    @property
    def bounds(self) -> tuple[int, int]:
        """The fewest and the most nodes in service."""
        if self.size is not None:
            return self.size, self.size
        least, spare = self.min_nodes or 0, self.spare_nodes
        if spare is None:
            spare = min(math.floor(self._swapped_of(self.limit)), self.limit // 2)
        return least, max(least, self.limit - spare)

    def _swapped_of(self, nodes: int) -> float:
        # In floating point, 0.07 of 100 is a little more than 7.
        return 0.0 if self.rule is Rule.FIXED else round(nodes * self.swap_fraction, 9)

    def for_policy(self, size: int) -> PoolSettings:
        return PoolSettings(
            size=size,
            max_nodes=self.limit,
            rule=self.rule,
            review_seconds=self.review_every,
            swap_fraction=self.swap_fraction,
            trial_seconds=self.judge_after,
            drain_seconds=self.drain_deadline,
            join_seconds=self.join_timeout,
        )


def check(path: Path) -> None:
    """Raise InvalidInput if the file's `[acquirer]` table would be wrong on any machine."""
    if _table(path):
        load(path)


def load(path: Path) -> Settings:
    table = _table(path)
    if not table:
        raise InvalidInput(
            f"{path} has no [acquirer] settings: `slacktide acquirer --help` shows an example"
        )
    settings = convert(table, Settings, path, under="acquirer")
    try:
        _check_provider(settings)
        _check_counts(settings)
        _check_values(settings)
        return _resolved(settings, path.parent)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: in [acquirer], {error}") from None


def _table(path: Path) -> object:
    tables = [table for key, table in read_toml(path).items() if plain_key(key) == "acquirer"]
    if len(tables) > 1:
        raise InvalidInput(
            f"{path}: [acquirer] is spelled in two ways: use small letters throughout"
        )
    return tables[0] if tables else None


def _check_provider(settings: Settings) -> None:
    if sum(getattr(settings, name) is not None for name in _PROVIDERS) != 1:
        raise InvalidInput(
            "name one provider, with a table [acquirer.docker], [acquirer.process] or "
            "[acquirer.command]"
        )
    provider = settings.provider
    for key, value in msgspec.structs.asdict(getattr(settings, provider)).items():
        words = (value,) if isinstance(value, str) else value or ()
        if any("\0" in word for word in words):
            raise InvalidInput(f"{provider}.{key} holds a NUL character: remove it")
        if value == "" or (provider == "command" and not (words and words[0])):
            raise InvalidInput(f"{provider}.{key} is empty")
    if provider == "process" and settings.node.cores is None:
        raise InvalidInput("local processes share one machine: set cores under [acquirer.node]")


def _check_counts(settings: Settings) -> None:
    if not 0 < settings.swap_fraction <= 1:
        raise InvalidInput("swap_fraction must be above 0 and at most 1, like 0.1")
    for key in ("size", "min_nodes", "max_nodes", "spare_nodes"):
        if not 0 <= (getattr(settings, key) or 0) <= MAX_NODES:
            raise InvalidInput(f"{key} must be from 0 to {MAX_NODES:,}")
    if settings.size is None and settings.max_nodes is None:
        raise InvalidInput("set size for a steady pool, or max_nodes to follow the backlog")
    for key in ("min_nodes", "spare_nodes"):
        if settings.size is not None and getattr(settings, key) is not None:
            raise InvalidInput(f"{key} is for a pool that follows the backlog: remove it, or size")
    for key in ("size", "min_nodes"):
        if (getattr(settings, key) or 0) > settings.limit:
            raise InvalidInput(f"{key} is above max_nodes: raise max_nodes")
    if settings.spare_nodes and settings.spare_nodes >= settings.limit:
        raise InvalidInput("spare_nodes must be below max_nodes")


def _check_values(settings: Settings) -> None:
    if not _POOL_NAME.fullmatch(settings.name):
        raise InvalidInput(
            "name begins the name of each machine: use up to 20 small letters, digits and -, "
            "starting with a letter"
        )
    for key in _ABOVE_ZERO:
        if not 0 < getattr(settings, key) <= _LONGEST_SECONDS:
            raise InvalidInput(f"{key} must be above 0, and at most a year")
    if not 0 <= (settings.price_per_node_hour or 0) <= 1e12:
        raise InvalidInput("price_per_node_hour must be a number from 0 up, like 0.12")
    if 0 in (settings.node.cores, settings.node.memory):
        raise InvalidInput("a node's cores and memory must be above 0")
    check_offers(settings.node.resources, settings.node.labels)


def _resolved(settings: Settings, base: Path) -> Settings:
    """The same settings, with each relative path taken from `base`."""

    def absolute(path: str | None) -> str | None:
        if path is not None and (not path or "\0" in path):
            raise InvalidInput(f"{path!r} is not a path")
        return path and os.path.abspath(base / os.path.expanduser(path))

    process, advertise = settings.process, settings.advertise
    return replace(
        settings,
        state_dir=absolute(settings.state_dir),
        advertise=advertise and ",".join(split_addresses(advertise)),
        process=process and replace(process, work_dir=absolute(process.work_dir)),
    )
