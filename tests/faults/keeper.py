"""A model of the keeper and its processes. It takes the core's instructions as they are."""

from dataclasses import dataclass, field

from slacktide._protocol.messages import AttemptReport, Ending, EndKind, Launch
from slacktide_nodeagent.core.attempt import HeldAttempt, Holding, Phase
from slacktide_nodeagent.core.instructions import (
    ForgetAttempts,
    LineUp,
    RecallFollowers,
    RenewLease,
    Start,
    StopAttempt,
    UpdateHolding,
    WarnAttempt,
)
from slacktide_nodeagent.core.node import Inheritance
from slacktide_nodeagent.keeper.guard import OVERDUE_STEPS, STEP_SECONDS
from slacktide_nodeagent.keeper.protocol import LeaseEnded, Started, Waiting
from tests.faults.world import Life

GRACE_SECONDS = 1.5
_HELD_SECONDS = 0.05
# For the last of its time a process has exited, and the kernel is clearing it away.
_EXITING_SECONDS = 0.02


@dataclass(eq=False)
class Process:
    launch: Launch
    holding: Holding
    needs_seconds: float
    exit_code: int
    running_since: float | None
    earlier_seconds: float = 0.0
    # Set once it is being stopped.
    cause: Ending | None = None
    warned: bool = False
    stopped: bool = False
    # It met the case in which fencing promises nothing.
    beyond_fencing: bool = False
    task: tuple = field(init=False)

    def __post_init__(self):
        self.task = (self.launch.job, self.launch.stage.name, self.launch.index)

    def run_seconds(self, now):
        since = self.running_since
        return self.earlier_seconds + (0.0 if since is None else now - since)


class Keeper:
    def __init__(self, machine, keeper_id):
        self.id = keeper_id
        self.life = Life(machine.world, machine.life)
        self.exits = {}
        self._machine, self._world = machine, machine.world
        self._processes = machine.processes
        self._lease = RenewLease(0.0, False, "", 0)
        self._fenced = True
        self._agent = None
        # By their leader, and the exits with a successor that the agent has yet to be sent.
        self._followers, self._held = {}, []
        for attempt in self._processes:
            self._note("kills the survivor", attempt)
        self._processes.clear()

    def greet(self, agent):
        self._drop_agent()
        self._check_lease()
        self._agent = agent
        now = self._world.now
        return Inheritance(
            keeper_id=self.id,
            max_processes=self._machine.max_processes,
            incarnation=self._lease.incarnation,
            epoch=self._lease.epoch,
            lease_until=self._lease.until,
            fenced=self._fenced,
            live=[
                HeldAttempt(a, p.holding, Phase.RUNNING, None, bool(p.cause), p.run_seconds(now))
                for a, p in self._processes.items()
            ],
            ended=list(self.exits.values()),
        )

    def die(self):
        self.life.alive = False
        if self._agent:
            self._agent.cut(keep=self._world.pick(0, 1, 9))
        self._machine.life.after(0.01, self._guard_kills, list(self._processes.values()))

    def hang(self, seconds):
        self.life.stop_for(seconds)
        self.life.after(0, self._check_lease)
        self._machine.life.after(0, self._guard_looks, 0)

    def _guard_looks(self, late_steps):
        if self.life.alive and self.life.stopped:
            late = not self._fenced and self._machine.clock() >= self._lease.until
            if late and late_steps >= OVERDUE_STEPS:
                self._note("is killed by its guard")
                self._machine.kill_keeper()
            else:
                self._machine.life.after(STEP_SECONDS, self._guard_looks, late * (late_steps + 1))

    def _guard_kills(self, processes):
        for process in processes:
            if self._processes.get(process.launch.attempt) is process:
                del self._processes[process.launch.attempt]

    def hear(self, agent, command):
        if agent is not self._agent:
            return
        self._check_lease()
        if not isinstance(command, Start | LineUp | ForgetAttempts | RenewLease):
            self._flush()
        match command:
            case None:
                self._drop_agent()
                self._exit_if_idle()
            case Start(launch, holding):
                self._spawn(launch, holding)
            case LineUp(launch):
                self._followers.setdefault(launch.follows, {})[launch.attempt] = command
            case RecallFollowers(attempts, detail):
                for attempt in attempts:
                    if any(line.pop(attempt, None) for line in self._followers.values()):
                        ending = Ending(EndKind.NO_ROOM, detail=detail)
                        self._keep(AttemptReport(attempt, ending=ending))
                self._flush()
            case UpdateHolding(attempt, holding) if process := self._processes.get(attempt):
                process.holding = holding
                self._apply_holds(process)
            case StopAttempt(attempt, kind, detail) if process := self._processes.get(attempt):
                self._stop(process, Ending(kind, 143, detail))
            case WarnAttempt(attempt, eviction) if process := self._processes.get(attempt):
                process.warned = True
                frozen = process.running_since is None
                left = 0 if frozen else self._machine.seconds_until(eviction.stop_at)
                self.life.after(left, self._stop, process, Ending(EndKind.EVICTED))
            case ForgetAttempts(attempts):
                for attempt in attempts:
                    self.exits.pop(attempt, None)
            case RenewLease():
                self._renew(command)

    def _drop_agent(self):
        self._agent, self._followers, self._held = None, {}, []

    def _renew(self, lease):
        self._lease = lease
        self.life.after(self._machine.seconds_until(lease.until), self._end_lease)
        if self._fenced and lease.reconciled and lease.until > self._machine.clock():
            self._set_fenced(False)
        elif self._fenced and lease.reconciled:
            self._send(LeaseEnded())

    def wake_up(self):
        self._check_lease()

    def _check_lease(self):
        if not self._fenced and self._machine.clock() >= self._lease.until:
            self._set_fenced(True)
            self._send(LeaseEnded())

    def _exit_if_idle(self):
        if self._fenced and not (self._agent or self._processes or self.exits):
            self.life.alive = False

    def _end_lease(self):
        self._check_lease()
        self._exit_if_idle()

    def _set_fenced(self, fenced):
        self._note("is fenced" if fenced else "is no longer fenced")
        self._fenced = fenced
        for process in list(self._processes.values()):
            self._apply_holds(process)

    def _spawn(self, launch, holding):
        if launch.attempt in self._processes or launch.attempt in self.exits:
            return
        if self._fenced:
            self._announce(AttemptReport(launch.attempt, ending=Ending(EndKind.NO_ROOM)))
            return
        seconds, exit_code = self._machine.how_it_goes(launch)
        waits = self._machine.seconds_of_waiting()
        process = self._processes[launch.attempt] = Process(
            launch, holding, waits + seconds, exit_code, self._world.now
        )
        process.beyond_fencing = self._world.now < self._machine.misled_until
        self._note("starts", launch.attempt, "of task", process.task)
        self._machine.laws.started(process)
        self.life.after(waits + seconds, self._run_out, process, process.running_since)
        if not launch.follows:
            self._send(Started(str(launch.attempt)))
        if waits:
            self._machine.laws.seen["hung starts"] += 1
            self._send(Waiting(str(launch.attempt), "/hung"))
            self.life.after(waits, self._send, Waiting(str(launch.attempt), ""))
        self._world.tempt(self._machine)

    def _apply_holds(self, process):
        frozen, now = bool(process.holding.holds) or self._fenced, self._world.now
        if frozen == (process.running_since is None):
            return
        self._note("freezes" if frozen else "thaws", process.launch.attempt)
        process.earlier_seconds = process.run_seconds(now)
        process.running_since = None if frozen else now
        if process.cause:
            self._reap(process, process.cause)
        elif frozen and process.warned:
            self._stop(process, Ending(EndKind.EVICTED))
        elif not frozen:
            left = max(process.needs_seconds - process.earlier_seconds, 0)
            self.life.after(left, self._run_out, process, now)

    def _stop(self, process, cause):
        if process.cause:
            return
        process.stopped = True
        if process.needs_seconds - process.run_seconds(self._world.now) < _EXITING_SECONDS:
            self._run_out(process, process.running_since)
        else:
            process.cause = cause
            frozen = process.running_since is None
            grace = 0 if frozen else self._world.pick(0.01, 0.01, GRACE_SECONDS)
            self.life.after(grace, self._reap, process, cause)

    def _run_out(self, process, since):
        if process.running_since == since and not process.cause:
            kind = EndKind.EVICTED if process.warned and process.exit_code else EndKind.EXITED
            process.cause = Ending(kind, exit_code=process.exit_code)
            self._machine.laws.exited(process)
            self._reap(process, process.cause)

    def _reap(self, process, ending):
        attempt = process.launch.attempt
        if self._processes.get(attempt) is process:
            del self._processes[attempt]
            seconds = process.run_seconds(self._world.now)
            report = AttemptReport(attempt, True, run_seconds=seconds, ending=ending)
            self._check_lease()
            line = self._followers.get(process.launch.follows or attempt)
            troubled = process.holding.holds or process.warned or process.stopped or self._fenced
            if line and ending.kind is EndKind.EXITED and not troubled:
                successor = line.pop(next(iter(line)))
                self._announce(report, successor.launch.attempt)
                self._spawn(successor.launch, successor.holding)
            else:
                self._announce(report)

    def _keep(self, report, successor=None):
        self._note("keeps", report.attempt, "as", report.ending.kind, report.ending.exit_code)
        self.exits[report.attempt] = report
        self._held.append((report, successor))

    def _announce(self, report, successor=None):
        self._keep(report, successor)
        if not successor:
            self._flush()
        elif len(self._held) == 1:
            self.life.after(_HELD_SECONDS, self._flush)
        self._world.tempt(self._machine)

    def _flush(self):
        held, self._held = self._held, []
        if held and self._agent:
            self._agent.send(held)

    def _send(self, event):
        self._flush()
        if self._agent:
            self._agent.send(event)

    def _note(self, *words):
        self._world.note(f"{self._machine.name} keeper", *words)
