"""A model of the keeper and its processes. It takes the core's instructions as they are."""

import math

from slacktide._protocol.messages import AttemptReport, Ending, EndKind
from slacktide.spec import Checkpoint
from slacktide_nodeagent.core.attempt import HeldAttempt, Phase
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
from tests.faults.process import Dump, Image, Process, Resume
from tests.faults.world import Life

GRACE_SECONDS = 1.5
_HELD_SECONDS = 0.05
# For the last of its time a process has exited, and the kernel is clearing it away.
_EXITING_SECONDS = 0.02


class Keeper:
    def __init__(self, machine, keeper_id):
        self.id = keeper_id
        self.life = Life(machine.world, machine.life)
        self.exits, self._receipts = {}, {}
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
                HeldAttempt(a, p.holding, phase, None, bool(p.cause), p.run_seconds(now))
                for a, p in self._processes.items()
                for phase in [Phase.STARTING if p.restoring else Phase.RUNNING]
            ],
            ended=list(self.exits.values()),
            holdings=dict(self._receipts),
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

    def lose_criu(self):
        for process in list(self._processes.values()):
            if process.restoring:
                self._reap(process, Ending(EndKind.CANNOT_RESTORE, detail="CRIU was killed"))
            elif process.dump and not process.dump.image:
                process.dump.failure = "CRIU was killed"
                self._send(process.dump)
                self._reap(process, Ending(EndKind.EVICTED, 137, "CRIU was killed"))

    def cut_short(self, process, ending):
        """Returns whether it was still there to end in this way."""
        if process.cause or self._processes.get(process.launch.attempt) is not process:
            return False
        if process.warned and ending.kind is EndKind.EXITED and ending.exit_code:
            ending = Ending(EndKind.EVICTED, ending.exit_code)
        process.cause = ending
        self._reap(process, ending)
        return True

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
                self._stop(process, Ending(kind, 143, detail), command)
            case Dump(attempt) if process := self._processes.get(attempt):
                self._dump(process, command)
            case Resume(attempt) if process := self._processes.get(attempt):
                self._resume(process)
            case WarnAttempt(attempt, eviction) if process := self._processes.get(attempt):
                process.warned = True
                frozen = process.running_since is None
                # The warning kills the process that holds a peer's node.
                left = (
                    0
                    if frozen or process.launch.member
                    else self._machine.seconds_until(eviction.stop_at)
                )
                self.life.after(left, self._stop, process, Ending(EndKind.EVICTED))
            case ForgetAttempts(attempts):
                for attempt in attempts:
                    self.exits.pop(attempt, None)
                    self._receipts.pop(attempt, None)
            case RenewLease():
                self._renew(command)

    def _drop_agent(self):
        self._agent, self._followers, self._held = None, {}, []
        for process in list(self._processes.values()):
            self._resume(process)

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
        if launch.saved and holding.checkpoint is Checkpoint.PROCESS:
            self._restore(launch, holding)
            return
        if launch.input.startswith("/only-on/") and f"/{self._machine.name}/" not in launch.input:
            self._machine.laws.lacked_its_input(launch)
            self._announce(AttemptReport(launch.attempt, ending=Ending(EndKind.INPUT_MISSING)))
            return
        seconds, exit_code = self._machine.how_it_goes(launch)
        waits = self._machine.seconds_of_waiting()
        process = self._processes[launch.attempt] = Process(
            launch, holding, waits + seconds, exit_code, self._world.now
        )
        process.beyond_fencing = self._world.now < self._machine.misled_until
        self._note("starts", launch.attempt, "of task", process.task)
        self._machine.laws.started(process, self._machine.images.get(launch.attempt))
        self._machine.laws.runs(process)
        if holding.checkpoint is Checkpoint.SELF:
            self._machine.folders[launch.attempt] = process
        self.life.after(waits + seconds, self._run_out, process, process.running_since)
        if not launch.follows:
            self._send(Started(str(launch.attempt)))
        if waits:
            self._machine.laws.seen["hung starts"] += 1
            self._send(Waiting(str(launch.attempt), "/hung"))
            self.life.after(waits, self._send, Waiting(str(launch.attempt), ""))
        self._world.tempt(self._machine)

    def _restore(self, launch, holding):
        # An agent that has given the attempt up has deleted it.
        image = self._machine.images.get(launch.attempt)
        process = Process(launch, holding, math.inf, 0, None, restoring=True)
        self._processes[launch.attempt] = process
        self.life.after(self._machine.seconds_of_copying(), self._restored, process, image)
        self._world.tempt(self._machine, "restore")

    def _restored(self, process, image):
        machine = self._machine
        if process.cause or self._processes.get(process.launch.attempt) is not process:
            return
        if not (image and machine.restores):
            machine.laws.seen["failed restores"] += 1
            self._reap(process, Ending(EndKind.CANNOT_RESTORE, detail="the CPU is another"))
            return
        process.restoring, process.exit_code = False, image.exit_code
        process.needs_seconds = min(image.needs_seconds, machine.longest_task_seconds)
        process.steps, process.steps_done = image.steps, image.steps_done
        process.beyond_fencing = self._world.now < machine.misled_until
        self._note("restores", process.launch.attempt, "of task", process.task)
        machine.laws.started(process, image.task)
        self._send(Started(str(process.launch.attempt)))
        self._check_lease()
        self._apply_holds(process)
        self._world.tempt(machine, "end of the restore")

    def _dump(self, process, dump):
        if not process.cause:
            process.dump, process.ran_since_dump = dump, False
            self._apply_holds(process)
            self.life.after(self._machine.seconds_of_copying(), self._dumped, process, dump)
            self._world.tempt(self._machine, "dump")

    def _dumped(self, process, dump):
        if process.dump is not dump or self._processes.get(dump.attempt) is not process:
            return
        if self._world.chance(0.1):
            dump.failure = "it has a network connection open"
            self._resume(process)
        else:
            left = process.needs_seconds - process.earlier_seconds
            facts = process.steps, process.steps_done, left, process.exit_code
            dump.image = Image(process.task, *facts)
        self._send(dump)

    def _resume(self, process):
        if process.dump and not process.cause:
            process.dump = None
            self._apply_holds(process)

    def _apply_holds(self, process):
        held = process.holding.frozen and not process.despite_hold
        frozen = bool(held or self._fenced or process.dump or process.restoring)
        now = self._world.now
        if frozen == (process.running_since is None):
            return
        self._note("freezes" if frozen else "thaws", process.launch.attempt)
        process.earlier_seconds = process.run_seconds(now)
        process.running_since = None if frozen else now
        if not frozen:
            self._machine.laws.runs(process)
        if process.cause:
            self._kill(process)
        elif frozen and process.warned:
            self._stop(process, Ending(EndKind.EVICTED))
        elif not frozen:
            left = max(process.needs_seconds - process.earlier_seconds, 0)
            self.life.after(left, self._run_out, process, now)

    def _stop(self, process, cause, order=None):
        own_grace = order.grace_seconds if order else None
        if process.cause:
            if own_grace is not None:
                self.life.after(own_grace, self._kill, process)
            return
        process.stopped = True
        left = process.needs_seconds - process.run_seconds(self._world.now)
        if left < _EXITING_SECONDS and not (
            process.holding.terms and process.running_since is None
        ):
            self._run_out(process, process.running_since)
            return
        process.despite_hold = bool(own_grace)
        self._apply_holds(process)
        process.cause, process.receipt = cause, order and order.receipt
        grace = GRACE_SECONDS if own_grace is None else own_grace
        takes = self._world.pick(0.01, 0.01, math.inf)
        if process.running_since is None:
            self.life.after(0, self._kill, process)
        elif takes < grace:
            self.life.after(takes, self._reap, process, cause)
        else:
            self.life.after(grace, self._kill, process)

    def _kill(self, process):
        if self._processes.get(process.launch.attempt) is process:
            process.killed = True
            self._reap(process, process.cause)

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
            report = AttemptReport(
                attempt, not process.restoring, run_seconds=seconds, ending=ending
            )
            dump = process.dump
            trusted = dump.image and not process.ran_since_dump if dump else not process.killed
            if process.receipt and trusted:
                self._receipts[attempt] = process.receipt
            self._check_lease()
            line = self._followers.get(process.launch.follows or attempt)
            troubled = process.holding.holds or process.warned or process.stopped or self._fenced
            troubled = troubled or (ending.exit_code and process.launch.stage.max_failures)
            if line and ending.kind is EndKind.EXITED and not troubled:
                successor = line.pop(next(iter(line)))
                self._announce(report, successor.launch.attempt)
                self._spawn(successor.launch, successor.holding)
            else:
                self._announce(report)

    def _keep(self, report, successor=None):
        self._note("keeps", report.attempt, "as", report.ending.kind, report.ending.exit_code)
        self.exits[report.attempt] = report
        self._held.append((report, successor, self._receipts.get(report.attempt)))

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
