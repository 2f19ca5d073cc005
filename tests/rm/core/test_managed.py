"""Jobs that a program manages: ask, grant, launch and release."""

import pytest

from slacktide._protocol.messages import EndKind
from slacktide.errors import InvalidInput, NotFound, Refused
from slacktide.spec import JobSpec
from slacktide_scheduler.model.routing import Submitter
from tests.virtual import cluster_of, stage


class Program:
    def __init__(self, cluster):
        self.cluster, self.managed = cluster, cluster.core.managed
        self.manager = cluster.core.jobs.submit(
            JobSpec(stages=()), Submitter("ann"), cluster.now, managed=True
        )
        self.job = self.manager.record.id
        cluster.settle()

    def ask(self, name="main", **fields):
        self.managed.ask(self.manager, stage(name, **{"command": ()} | fields), self.cluster.now)
        self.cluster.settle()

    def launch(self, grant, *command):
        self.managed.launch(self.manager, grant, command)
        self.cluster.settle()

    def finish(self, succeeded=True):
        self.managed.finish(self.manager, self.cluster.now, succeeded=succeeded)
        self.cluster.settle()

    @property
    def grants(self):
        return [task.attempt.id for task in self.cluster.grants]

    @property
    def commands(self):
        return [process.launch.stage.command for _, process in self.cluster.processes(self.job)]


@pytest.fixture
def program():
    return Program(cluster_of(2))


def test_a_grant_holds_its_place_and_runs_the_command_that_is_launched_in_it(program):
    program.ask(tasks=3)
    assert (len(program.grants), program.commands) == (2, [])
    assert program.cluster.running(program.cluster.submit()) == 0
    program.launch(program.grants[1], "echo", "hi")
    assert program.commands == [("echo", "hi")]


def test_repeating_an_ask_or_a_launch_is_harmless(program):
    for command in ("first", "second"):
        program.ask()
        program.launch(program.grants[0], command)
    assert (program.commands, len(program.grants)) == ([("first",)], 1)


def test_a_released_grant_goes_to_the_next_task(program):
    program.ask(tasks=3)
    program.managed.release(program.manager, program.grants[0], program.cluster.now)
    program.cluster.settle()
    assert program.cluster.counts(program.job) == {"cancelled": 1, "assigned": 2}


def test_another_jobs_grant_cannot_be_used(program):
    program.ask()
    Program(program.cluster).launch(program.grants[0], "intrude")
    assert program.cluster.processes() == []


@pytest.mark.parametrize(("succeeded", "state"), [(True, "succeeded"), (False, "failed")])
def test_the_job_stays_open_until_its_program_gives_a_verdict(program, succeeded, state):
    program.ask("a")
    program.launch(program.grants[0], "work")
    program.cluster.finish(program.job)
    program.ask("b", after=["a"], tasks=5)
    program.launch(program.grants[1], "work")
    program.finish(succeeded)
    assert (program.cluster.state(program.job), program.commands) == (state, [])


def test_an_evicted_task_is_rerun_with_its_command_and_no_new_grant(program):
    program.ask()
    program.launch(program.grants[0], "work")
    program.cluster.finish(program.job, kind=EndKind.EVICTED)
    assert (program.commands, len(program.grants)) == ([("work",)], 1)


def test_an_unused_grant_can_be_preempted_and_then_starts_when_there_is_room(program):
    program.ask(cores=2)
    urgent = program.cluster.submit(priority=5)
    program.launch(program.grants[0], "work")
    assert program.cluster.running(program.job) == 0
    program.cluster.finish(urgent)
    assert program.cluster.running(program.job) == 1


def test_an_ask_after_a_failed_one_is_cancelled(program):
    program.ask("a")
    program.launch(program.grants[0], "work")
    program.cluster.finish(program.job, exit_code=1)
    program.ask("b", after=["a"])
    assert program.cluster.counts(program.job) == {"failed": 1, "cancelled": 1}


def test_grants_survive_a_reconnect_within_the_lease_and_the_job_ends_without_one(program):
    cluster = program.cluster
    program.ask()
    program.managed.detach(program.job, cluster.now + 300)
    cluster.advance(299)
    assert [task.attempt.id for task in program.managed.attach(program.manager)] == program.grants
    cluster.advance(100)
    assert cluster.state(program.job) == "running"
    program.managed.detach(program.job, cluster.now + 300)
    cluster.advance(300)
    assert cluster.task(program.job).cause.reason == "manager_lost"
    assert cluster.state(program.job) == "cancelled"


@pytest.mark.parametrize(
    ("ask", "error"),
    [
        ({"name": "main", "cores": 2}, InvalidInput),
        ({"name": "b", "command": ("work",)}, InvalidInput),
        ({"name": "b", "after": ["typo"]}, NotFound),
        ({"name": "b", "tasks": 10_000_000}, Refused),
    ],
)
def test_a_bad_ask_changes_nothing(program, ask, error):
    program.ask()
    with pytest.raises(error):
        program.ask(**ask)
    assert program.manager.record.counts == {"assigned": 1}
