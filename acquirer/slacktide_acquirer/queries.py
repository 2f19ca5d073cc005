"""These are `--status` and `--dry-run`. Neither takes the lock, and neither changes anything."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from slacktide._cli.output import Column, fields_of, moment, print_json, print_table, say
from slacktide._formats.toml import Duration
from slacktide._formats.units import counted
from slacktide.errors import Refused
from slacktide_acquirer import store
from slacktide_acquirer.config import Settings
from slacktide_acquirer.events import CallFailure, ProviderCall, Verb
from slacktide_acquirer.fleet import Fleet
from slacktide_acquirer.policy import MemberPhase
from slacktide_acquirer.providers.registry import perform, provider_for
from slacktide_acquirer.report import PoolNodeReport, figures, report, rounded
from slacktide_acquirer.server_link import ServerLink

_COLUMNS: list[Column[PoolNodeReport]] = [
    Column("NAME", lambda node: node.name),
    Column("PHASE", lambda node: node.phase),
    Column("CORES", lambda node: None if node.cores is None else f"{node.cores:g}", right=True),
    Column("NODE-HOURS", lambda node: rounded(node.node_hours), right=True),
    Column("USEFUL-CORE-HOURS", lambda node: rounded(node.useful_core_hours), right=True),
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Intent:
    """This is what `--dry-run` says that the acquirer would do."""

    target: int
    waiting_tasks: int
    create: int
    replace: list[str]
    drain: list[str]
    delete: list[str]


def show_status(settings: Settings, *, as_json: bool) -> None:
    state = store.read(settings.state_folder)
    if state is None:
        raise Refused(f"no acquirer has run in {settings.state_folder}: start one without --status")
    found = report(state, settings.price_per_node_hour)
    if as_json:
        print_json(fields_of(found))
        return
    say(
        f"{found.pool} ({found.provider}) at {moment(found.updated_at)}: a target of "
        f"{counted(found.target, 'node')}, and {counted(found.swaps, 'swap')} so far"
    )
    for name, value in figures(found).items():
        say(f"{name.replace('_hour', '-hour').replace('_', ' ')}: {value}")
    for problem in found.problems:
        say(f"problem with {problem}")
    if found.nodes:
        say()
        print_table(_COLUMNS, found.nodes)


def show_intent(settings: Settings, config: Path, *, release: bool, as_json: bool) -> None:
    intent = _intent(settings, config, release=release)
    if as_json:
        print_json(fields_of(intent))
        return
    waiting = counted(intent.waiting_tasks, "waiting task")
    say(f"The target is {counted(intent.target, 'node')}, with {waiting} that more could start.")
    steps = [f"create {counted(intent.create, 'node')}"] if intent.create else []
    for verb in ("replace", "drain", "delete"):
        steps += (f"{verb} {name}" for name in getattr(intent, verb))
    for step in steps or ["do nothing"]:
        say(f"Would {step}.")


def _intent(settings: Settings, config: Path, *, release: bool) -> Intent:
    """One turn of the daemon on a copy of its state, as if the backlog had lasted."""
    state = store.resume(settings)
    fleet = Fleet(replace(settings, grow_after=Duration(0)), state)
    now, call = store.steady_clock(state)(), ProviderCall(Verb.LIST)
    listing = perform(provider_for(settings, config, state.prefix), call)
    if isinstance(listing, CallFailure):
        raise Refused(f"the provider cannot list its machines: {listing.cause}")
    assert listing is not None
    if release:
        fleet.release_all()
        view = None
    else:
        with contextlib.closing(ServerLink()) as server:
            view = server.look(state, fleet.kinds)
    plan = fleet.rehearse(view, listing, now)
    return Intent(
        target=state.size,
        waiting_tasks=view.demand.tasks if view else 0,
        create=plan.acquire,
        replace=state.pool.named(MemberPhase.OUTGOING),
        drain=list(plan.drain),
        delete=[
            name for name in state.alive() if state.pool.members[name].phase is MemberPhase.SPENT
        ],
    )
