"""This is the acquirer's loop: look, decide, store, and only then act."""

import contextlib
import queue
import signal
import threading
from pathlib import Path

import structlog

from slacktide._formats.units import counted
from slacktide._host.logging import configure_logging
from slacktide._version import __version__
from slacktide.errors import AccessDenied, Refused, SlacktideError
from slacktide_acquirer import store
from slacktide_acquirer.config import Settings
from slacktide_acquirer.events import (
    AcquirerSteps,
    CallFailure,
    ClusterView,
    Outcome,
    ProviderCall,
    Verb,
)
from slacktide_acquirer.fleet import Fleet
from slacktide_acquirer.policy import Rule
from slacktide_acquirer.providers.registry import perform, provider_for
from slacktide_acquirer.report import figures, report
from slacktide_acquirer.server_link import ServerLink

log = structlog.get_logger()

_SERVER = "server"
_RELEASE_POLL_SECONDS = 0.5
# A look for an absent server takes a while, and the provider's answers must not wait for many.
_SERVER_RETRY_SECONDS = 1.0


def serve(settings: Settings, config: Path, *, release: bool) -> None:
    configure_logging()
    with store.locked(settings.state_folder):
        _Daemon(settings, config).run(release=release)


class _Daemon:
    def __init__(self, settings: Settings, config: Path) -> None:
        self._settings = settings
        self._state = state = store.resume(settings)
        self._now = store.steady_clock(state)
        self._fleet = Fleet(settings, state)
        self._provider = provider_for(settings, config, state.prefix)
        self._server = ServerLink()
        # The ends of the provider's calls, and None to wake the loop.
        self._inbox: queue.SimpleQueue[tuple[ProviderCall, Outcome] | None] = queue.SimpleQueue()
        self._stopping = self._releasing = False
        self._look_at = 0.0

    def run(self, *, release: bool) -> None:
        self._releasing = release
        self._handle_signals()
        self._announce()
        try:
            self._keep_pool()
            if self._releasing:
                self._release_pool()
            else:
                self._finish_calls()
        finally:
            self._server.close()
        self._log_figures()
        if alive := self._state.alive():
            log.info("stopped; the nodes go on, for the next acquirer", nodes=len(alive))

    def _announce(self) -> None:
        settings, (least, most) = self._settings, self._settings.bounds
        log.info(
            "starting",
            pool=self._state.prefix,
            provider=settings.provider,
            rule=settings.rule,
            nodes=least if least == most else f"{least}-{most}",
            state_dir=settings.state_folder,
            version=__version__,
        )
        if 0 < least == settings.limit and settings.rule is not Rule.FIXED:
            log.warning("no node can be swapped: raise max_nodes to make room for a replacement")

    def _keep_pool(self) -> None:
        report_at = self._now() + self._settings.report_every
        while not (self._stopping or self._releasing):
            self._turn()
            if self._now() >= report_at:
                report_at = self._now() + self._settings.report_every
                self._log_figures()
            self._wait(self._settings.poll_every)

    def _release_pool(self) -> None:
        """Needs no RM. One that is away hears of the deletions from the next acquirer."""
        fleet, state = self._fleet, self._state
        fleet.release_all()
        self._stopping = False
        deadline, left = 0.0, None
        while not self._stopping:
            self._turn()
            unfinished = state.alive() if _SERVER in state.problems else list(state.machines)
            if not unfinished and fleet.knows_provider:
                self._store()
                return
            if left is None or len(unfinished) < left:
                deadline = self._now() + 2 * self._settings.provider_timeout
                left = len(unfinished)
            if self._now() > deadline:
                break
            self._wait(min(self._settings.poll_every, _RELEASE_POLL_SECONDS))
        cause = "; ".join(report(state, None).problems) or "the deletes have not taken effect"
        if doubtful := fleet.in_doubt(self._now()):
            cause = f"the create of {doubtful[0]} had no answer, so it may yet appear"
        raise Refused(
            f"{counted(len(state.machines), 'node')} of {state.prefix} may be left ({cause}): "
            "run with --release again"
        )

    def _finish_calls(self) -> None:
        """Nothing else would hold them to their timeout. A second signal does not wait."""
        self._stopping = False
        if running := self._fleet.calls.running:
            log.info("waiting for the provider", calls=len(running))
        while running and not (self._stopping or self._releasing):
            self._wait(self._settings.poll_every)
        self._store()
        if self._releasing:
            self._release_pool()

    def _turn(self) -> None:
        steps = self._fleet.step(self._look(), self._now())
        self._store()
        for call in steps.calls:
            self._begin(call)
        try:
            self._tell_server(steps)
        except SlacktideError as error:
            self._server_failed(error)

    def _look(self) -> ClusterView | None:
        if self._now() < self._look_at:
            return None
        try:
            view = self._server.look(self._state, self._fleet.kinds)
        except SlacktideError as error:
            if isinstance(error, AccessDenied) and not self._releasing:
                raise
            self._server_failed(error)
            return None
        if self._state.problems.pop(_SERVER, None):
            log.info("the server answers")
        return view

    def _server_failed(self, error: SlacktideError) -> None:
        self._server.close()
        self._look_at = self._now() + _SERVER_RETRY_SECONDS
        if _SERVER not in self._state.problems:
            log.warning("no answer from the server; will keep trying", cause=error)
        self._state.problems[_SERVER] = str(error)

    def _tell_server(self, steps: AcquirerSteps) -> None:
        for name, seconds in steps.drain.items():
            self._server.drain(name, "the acquirer is giving it up", seconds)
        for name in steps.forget:
            if self._server.forget(name):
                self._fleet.forgotten(name)
                # Another turn at once, which stores this and may fill the place.
                self._inbox.put(None)

    def _begin(self, call: ProviderCall) -> None:
        settings, invite = self._settings, ""
        if call.verb is Verb.CREATE:
            seconds = settings.provider_timeout + settings.join_timeout
            try:
                invite = self._server.invite(seconds, settings.advertise)
            except SlacktideError as error:
                self._inbox.put((call, CallFailure(f"the server gave no invite: {error}")))
                return
        threading.Thread(target=self._perform, args=(call, invite), daemon=True).start()

    def _perform(self, call: ProviderCall, invite: str) -> None:
        outcome: Outcome = CallFailure("the acquirer hit a bug: see its log", in_doubt=True)
        try:
            outcome = perform(self._provider, call, invite)
        except Exception:
            log.exception("a call to the provider broke", call=call.verb)
        self._inbox.put((call, outcome))

    def _wait(self, seconds: float) -> None:
        """Until a call ends, a signal comes or the time is up."""
        with contextlib.suppress(queue.Empty):
            news = self._inbox.get(timeout=seconds)
            while True:
                if news:
                    self._fleet.finished(*news, self._now())
                news = self._inbox.get_nowait()

    def _store(self) -> None:
        store.save(self._settings.state_folder, self._state)
        for note in self._fleet.notes:
            (log.warning if note.warning else log.info)(note.event, **note.fields)
        self._fleet.notes.clear()

    def _log_figures(self) -> None:
        found = report(self._state, self._settings.price_per_node_hour)
        log.info("usage", nodes=len(found.nodes), swaps=found.swaps, **figures(found))

    def _handle_signals(self) -> None:
        def handle(number: int, _frame: object) -> None:
            if number == signal.SIGQUIT:
                self._releasing = True
            else:
                self._stopping = True
            self._inbox.put(None)

        numbers = (signal.SIGQUIT, signal.SIGTERM, signal.SIGINT)
        for number in numbers:
            signal.signal(number, handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
