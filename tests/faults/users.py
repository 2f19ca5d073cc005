"""Users and an operator, whose requests reach the core as `slacktide_rm.services` brings them."""

import contextlib
from dataclasses import replace

from slacktide._formats.indices import parse_selection
from slacktide.errors import Refused
from slacktide.spec import Checkpoint, JobSpec, OnShrink, StageSpec
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_jobmanager.sizes import NewLimits
from slacktide_jobmanager.stage import UNSUCCESSFUL
from slacktide_rm.core.records import Drain
from slacktide_scheduler.model.routing import Submitter
from tests.faults.machine import GIB

ANN = Submitter("ann", max_priority=5)


class Users:
    def __init__(self, world, server, laws):
        self._world, self._server, self._laws = world, server, laws
        # How many of the stages have a checkpoint, a signal or a grace.
        self.saving_share = 0.0
        # How many nodes a task may span.
        self.widest = 1

    def submit(self):
        world, known = self._world, list(self._laws.acknowledged.values())
        stages = [self._stage(number) for number in range(world.pick(1, 1, 1, 2, 2))]
        if len(stages) > 1 and world.chance(0.6):
            stages[1] = replace(stages[1], array=None, after=(), after_each=("s0",))
        singleton = world.chance(0.25)
        spec = JobSpec(
            stages=tuple(stages),
            name="nightly" if singleton else "",
            singleton=singleton,
            queue=world.pick("a", "b"),
            priority=world.pick(1, 3, 3, 5),
            after=[world.pick(*known)] if known and world.chance(0.15) else [],
            after_any=[world.pick(*known)] if known and world.chance(0.1) else [],
        )
        self.send(spec)

    def submit_tiny(self):
        """Enough for convoys: an array, and a few jobs that may follow it."""
        pick = self._world.pick
        queue, priority, once = pick("a", "b", "capped"), pick(1, 3), self._world.chance(0.1)
        command = ("0.005", "at-most-once" if once else "repeatable")
        options = pick({}, {"resources": {"seat": 1}}, {"max_failures": 3}, {"collect": ("out",)})
        for array in (pick("1-20", "1-30", "1-30%2", "1-20%1"), *[None] * pick(0, 0, 4)):
            stage = StageSpec(name="s0", command=command, array=array, at_most_once=once, **options)
            if array == "1-30":
                # Some nodes lack some of them.
                folders = ("/only-on/n1" if n % 12 == 0 else "/data" for n in range(1, 31))
                paths = tuple(f"{folder}/{n}" for n, folder in enumerate(folders, 1))
                stage = replace(stage, array=None, each_input=paths)
            self.send(JobSpec(stages=(stage,), queue=queue, priority=priority))

    def submit_array(self):
        """Enough like tasks to convict a broken node, with a partner for each."""
        once = self._world.chance(0.2)
        command = ("0.5", "at-most-once" if once else "repeatable")
        first = StageSpec(name="s0", command=command, array="1-12", at_most_once=once)
        second = StageSpec(name="s1", command=("0.01", "repeatable"), after_each=("s0",))
        self.send(JobSpec(stages=(first, second), queue="a", priority=5))

    def submit_long(self):
        """Tasks that are there to be moved for most of the storm."""
        once = self._world.chance(0.3)
        command = ("12", "at-most-once" if once else "repeatable")
        stage = StageSpec(name="s0", command=command, array="1-2", at_most_once=once)
        self.send(JobSpec(stages=(self._saving(stage),), queue="b", priority=5))

    def send(self, spec):
        if self.widest > 1:
            spec = replace(spec, stages=tuple(map(self._widened, spec.stages)))
        request = f"request{len(self._laws.specs) + 1}"
        self._laws.specs[request] = spec
        self._keep_submitting(request, replace(spec, name=spec.name or request))

    def hold(self, manager, held=True):
        with self._server.event() as core:
            core.jobs.set_held(manager, held, self._server.now())

    def hold_any(self):
        if manager := self._live_job():
            self._world.note("user", "holds job", manager.record.id)
            self.hold(manager)

    def cancel(self):
        if manager := self._live_job():
            tasks = self._world.pick("", "1", "2-3")
            self._world.note("user", "cancels job", manager.record.id, tasks)
            with self._server.event() as core:
                core.jobs.cancel(manager, "", parse_selection(tasks), "ann", self._server.now())

    def requeue(self):
        lives = self._server.core.attempts.by_id.values() if self._server.life.alive else ()
        if lives := [live for live in lives if live.stage.spec.checkpoint]:
            live = self._world.pick(*lives)
            self._world.note("user", "requeues attempt", live.attempt.id)
            with contextlib.suppress(Refused), self._server.event() as core:
                task = live.stage.spec.name, parse_selection(str(live.task.index))
                core.controls.requeue(live.manager, *task, "ann", self._server.now())
                # It runs again even if it has just succeeded.
                self._laws.results_destroyed([live.attempt.id])

    def prioritise(self):
        if manager := self._live_job():
            with self._server.event() as core:
                core.jobs.set_priority(manager, self._world.pick(1, 5), ANN)

    def retry(self):
        if self._server.life.alive and self._laws.acknowledged:
            job = self._world.pick(*self._laws.acknowledged.values())
            self._server.when_durable(lambda: self._retry(job))

    def drain(self, name, seconds):
        """None lets the node take tasks again."""
        server = self._server
        if server.life.alive and name in server.core.members.by_name:
            drain = None if seconds is None else Drain("", server.now() + seconds)
            with server.event() as core:
                core.members.drain(name, drain)

    def _stage(self, number):
        pick = self._world.pick
        once = self._world.chance(0.35)
        stage = StageSpec(
            name=f"s{number}",
            # The keeper's model reads how long it takes here, and the laws what was promised.
            command=(pick("0.01", "0.5", "3", "12"), "at-most-once" if once else "repeatable"),
            array=pick(None, "1-2", "1-3", "1-4%2"),
            millicores=pick(1000, 1000, 2000),
            memory_bytes=pick(None, None, 3 * GIB),
            resources=pick({}, {}, {}, {}, {"gpu": 1}),
            estimate_seconds=pick(None, 2),
            at_most_once=once,
            retries=0 if once else pick(0, 1, 2),
            on_shrink=None if once else pick(None, None, OnShrink.RESTART),
            inputs=pick((), (), (), ("https://example.org/input",)),
            after=[f"s{number - 1}"] if number else [],
        )
        return self._saving(stage) if self._world.chance(self.saving_share) else stage

    def _widened(self, stage):
        if stage.command[0] == "0.005" or self._world.chance(0.3):
            return stage
        if stage.checkpoint is Checkpoint.PROCESS:
            stage = replace(stage, checkpoint=None if stage.at_most_once else Checkpoint.SELF)
        return replace(stage, nodes=self._world.pick(2, 2, self.widest))

    def _saving(self, stage):
        pick, once = self._world.pick, stage.at_most_once
        checkpoint = pick(Checkpoint.PROCESS, Checkpoint.PROCESS, Checkpoint.SELF, *Checkpoint)
        if once and checkpoint is Checkpoint.SELF:
            checkpoint = Checkpoint.PROCESS
        return replace(
            stage,
            command=(pick("3", "12", "12"), stage.command[1]),
            checkpoint=checkpoint,
            checkpoint_every_seconds=pick(None, 1) if checkpoint is Checkpoint.SELF else None,
            grace_seconds=pick(None, None, 0.5, 4),
        )

    def _keep_submitting(self, request, spec):
        """As a client does, with the same request id until an answer arrives."""
        server = self._server
        if request in self._laws.acknowledged:
            return
        self._world.after(1, self._keep_submitting, request, spec)
        if not server.life.alive:
            return
        job = server.core.jobs.submitted_as("ann", request)
        if not (job := job or server.reader.submitted_among("ann", [request]).get(request)):
            with server.event() as core:
                ended = self._states((*spec.after, *spec.after_any))
                manager = core.jobs.submit(spec, ANN, server.now(), request_id=request, ended=ended)
                job = manager.record.id
            self._world.note("user", "submits job", job)
        server.when_durable(lambda: self._answer(request, job))

    def _answer(self, name, job):
        if self._world.chance(0.8):
            self._laws.acknowledged[name] = job

    def _retry(self, job):
        server, reader = self._server, self._server.reader
        self._world.note("user", "retries job", job)
        # As the service does, it reads again if a quarantine is ahead of the journal.
        if (server.core.jobs.record_of(job) or reader.job(job)).pardons != reader.job(job).pardons:
            server.when_durable(lambda: self._retry(job))
            return
        unsuccessful = [
            task
            for stage in reader.stages(job)
            for task in reader.placed_tasks(
                stage, ALL_TASKS, UNSUCCESSFUL, sum(stage.counts.values())
            )
        ]
        self._laws.retried.add(job)
        with contextlib.suppress(Refused), server.event() as core:
            core.jobs.settle(server.now())
            found = core.jobs.managers.get(job) or core.jobs.just_ended(job)
            found = found or reader.whole_job(reader.job(job))
            ended = self._states(found.record.blocked_on)
            core.jobs.retry(found, "", unsuccessful, NewLimits(), ended, server.now())

    def _live_job(self):
        managers = self._server.core.jobs.managers.values() if self._server.life.alive else ()
        live = [manager for manager in managers if not manager.record.state.ended]
        return self._world.pick(*live) if live else None

    def _states(self, jobs):
        return {job: self._server.reader.job(job).state for job in jobs}
