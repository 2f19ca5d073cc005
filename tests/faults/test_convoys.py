"""Convoys, one scenario at a time, through both real cores and the keeper's model."""

import contextlib

import pytest

from slacktide._formats.indices import parse_selection
from slacktide.spec import JobSpec, OnShrink, StageSpec, TaskState
from slacktide_nodeagent.core.convoys import LATE_SECONDS
from slacktide_nodeagent.core.instructions import Eviction
from slacktide_rm.core.explain import tasks
from slacktide_scheduler.placement.locality import InputKey
from slacktide_scheduler.settings import Absolute, Fraction, Order, Policy, QueueSettings
from tests.faults.laws import Laws
from tests.faults.machine import GIB, Machine, Network
from tests.faults.server import Server
from tests.faults.users import ANN, Users
from tests.faults.world import World

LEASE = 6.0
TINY = 0.004
# An order's way to its node, and the answer's way back.
ROUND_TRIP = 0.01


class SteadyMachine(Machine):
    def __init__(self, name, scene, cores):
        self._scene, self._cores = scene, cores
        super().__init__(name, scene.world, scene.network, scene.laws, LEASE)

    def _start_agent(self):
        self.size, self.max_processes = (1000 * self._cores, 4 * GIB), 100
        self.upgraded_at = 0.0
        super()._start_agent()

    def local_delay(self):
        return 0.0002

    def how_it_goes(self, launch):
        self._scene.starts.append((self.world.now, self.name, launch))
        usual = float(launch.stage.command[0])
        return self._scene.long.get((launch.job, launch.index), usual), self._scene.exit_code


class Scene:
    def __init__(self, path, *cores, queues=None, **settings):
        self.world = world = World(1)
        world.up_to = lambda seconds: min(seconds / 2, 0.002)
        self.laws = Laws(world)
        policy = Policy(queues=queues or (QueueSettings(name="a"),), **settings)
        self.server = Server(world, self.laws, path, policy, LEASE)
        self.network = Network(world, self.server, LEASE)
        self.users = Users(world, self.server, self.laws)
        # When and where each attempt started, and how long some tasks take in place of their usual.
        self.starts, self.long = [], {}
        self.exit_code = 0
        self.nodes = [SteadyMachine(f"n{n}", self, c) for n, c in enumerate(cores, 1)]
        self.run(0.1)

    @property
    def followers(self):
        return list(self.server.core.attempts.followers)

    def submit(self, array=None, seconds=TINY, queue="a", priority=3, **fields):
        stage = StageSpec(name="s0", command=(str(seconds),), array=array, **fields)
        name = f"request{len(self.laws.specs) + 1}"
        self.users.send(JobSpec(stages=(stage,), name=name, queue=queue, priority=priority))
        return len(self.laws.specs)

    def in_full_flow(self, **fields):
        """A job whose convoy has just reached its node, and has yet to be reported on."""
        job = self.submit("1-150", **fields)
        self.until(lambda: len(self.followers) >= 20)
        self.run(ROUND_TRIP + TINY)
        assert len(self.followers) >= 20
        return job

    def run(self, seconds):
        over = []
        self.world.after(seconds, over.append, True)
        self.until(lambda: over)

    def until(self, done):
        deadline = self.world.now + 60
        while not done():
            assert self.world.now < deadline
            self.world.run_next()
            self.laws.check_running([p for node in self.nodes for p in node.running()])

    def finish(self, job):
        self.until(lambda: (record := self.record(job)) and record.state.ended)
        return self.record(job)

    def record(self, job):
        return self.server.reader.job(job)

    def started(self, job, after=0.0):
        return [x for at, _, x in self.starts if x.template.job == job and at > after]

    def ran_once(self, job):
        record = self.finish(job)
        indices = sorted(launch.index for launch in self.started(job))
        return record.state == "succeeded" and indices == list(range(1, len(indices) + 1))


@pytest.fixture
def scene_of(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(*cores, **settings):
            scene = Scene(tmp_path / "journal.db", *cores, **settings)
            stack.callback(scene.server.close)
            return scene

        yield make


def test_most_tasks_of_a_lone_tiny_array_need_no_grant_of_their_own(scene_of):
    scene = scene_of(2)
    job = scene.submit("1-200")
    assert scene.ran_once(job)
    launches = scene.started(job)
    assert not any(launch.follows for launch in launches[:3])
    assert sum(not launch.follows for launch in launches) < 30


def test_separate_jobs_of_one_command_share_convoys_and_keep_their_order(scene_of):
    scene = scene_of(1)
    jobs = [scene.submit() for _ in range(40)]
    scene.finish(jobs[-1])
    assert [launch.job for _, _, launch in scene.starts] == jobs
    assert scene.laws.seen["followers"] > 25


@pytest.mark.parametrize(
    "fields",
    [
        {"seconds": 0.2, "estimate_seconds": 0.001},
        {"at_most_once": True},
        {"inputs": ("https://example.org/input",)},
        {"inputs": ("/data/input",), "cache": True},
        {"resources": {"gpu": 1}},
        {"collect": ("out",), "max_failures": 3},
    ],
    ids=["said to be tiny", "at most once", "a download", "a copy", "devices", "late fails"],
)
def test_some_tasks_never_follow(scene_of, fields):
    scene = scene_of(1)
    assert scene.ran_once(scene.submit("1-15", **fields))
    assert not scene.laws.seen["followers"]


@pytest.mark.parametrize("limit", [{"max": Absolute(millicores=1000)}, {"user_max": Fraction(0.5)}])
def test_convoys_form_at_a_maximum_and_keep_to_it(scene_of, limit):
    scene, running = scene_of(2, queues=(QueueSettings(name="a", **limit),)), set()
    job = scene.submit("1-60")
    scene.until(lambda: running.add(len(scene.nodes[0].running())) or len(scene.starts) == 60)
    assert max(running) == 1
    assert scene.laws.seen["followers"] > 40
    assert scene.ran_once(job)


def test_followers_are_recalled_when_a_shrink_elsewhere_lowers_their_maximum(scene_of):
    scene = scene_of(4, queues=(QueueSettings(name="a", max=Fraction(0.25)),))
    scene.nodes.append(SteadyMachine("n2", scene, 4))
    scene.run(0.1)
    job = scene.submit("1-600", only_nodes=("n1",))
    scene.until(lambda: len(scene.followers) > 60)
    scene.nodes[1].resize((0, 4 * GIB))
    [queue] = scene.server.core.scheduler.queues.leaves
    scene.until(lambda: queue.caps["cores"] == 1000)
    assert len(scene.followers) > 20
    scene.run(ROUND_TRIP + TINY)
    running = set()
    scene.until(lambda: running.add(len(scene.nodes[0].running())) or len(scene.starts) == 600)
    assert max(running) == 1
    assert scene.ran_once(job)


def _paths(count, folder="/data"):
    return tuple(f"{folder}/{number}" for number in range(1, count + 1))


@pytest.mark.parametrize(
    "fields", [{"each_input": _paths(100)}, {"array": "1-100", "inputs": ("/data/all",)}]
)
def test_tasks_that_use_their_inputs_in_place_follow(scene_of, fields):
    scene = scene_of(2)
    assert scene.ran_once(scene.submit(**fields))
    assert scene.laws.seen["followers"] > 70


def test_a_follower_waits_only_where_its_input_is_local(scene_of):
    scene, paths = scene_of(1, 1), _paths(200)
    holder_of = {path: f"n{1 + number % 2}" for number, path in enumerate(paths)}
    with scene.server.event() as core:
        for path, name in holder_of.items():
            core.scheduler.set_input(core.scheduler.nodes.find(name), InputKey(path, ""), 1)
    assert scene.ran_once(scene.submit(each_input=paths))
    followers = [(node, launch) for _, node, launch in scene.starts if launch.follows]
    assert len(followers) > 150
    assert all(holder_of[launch.input] == node for node, launch in followers)


def test_a_follower_whose_input_is_missing_tries_each_node_once_and_fails_alone(scene_of):
    scene, paths = scene_of(1, 1), list(_paths(120))
    paths[40], paths[60], paths[80] = "/only-on/n1/a", "/only-on/n2/b", "/only-on/neither/c"
    record = scene.finish(scene.submit(each_input=tuple(paths)))
    assert record.counts == {TaskState.SUCCEEDED: 119, TaskState.FAILED: 1}
    assert sorted(launch.input for *_, launch in scene.starts) == sorted({*paths} - {paths[80]})
    assert 2 <= scene.laws.seen["missing inputs"] <= 4


@pytest.mark.parametrize(("cores", "at_once"), [(4, 1), (4, 2), (2, 2), (2, 3)])
def test_a_throttle_limits_the_convoys_and_not_their_length(scene_of, cores, at_once):
    scene, running = scene_of(cores), set()
    job = scene.submit(f"1-100%{at_once}")
    scene.until(lambda: running.add(len(scene.nodes[0].running())) or len(scene.starts) == 100)
    assert max(running) == min(cores, at_once)
    assert scene.laws.seen["followers"] > 75
    assert scene.ran_once(job)


def test_a_report_that_cannot_hold_all_results_still_shows_that_the_place_is_taken(
    scene_of, monkeypatch
):
    monkeypatch.setattr("slacktide_nodeagent.core.node._MAX_REPORT_BYTES", 200)
    scene = scene_of(2)
    assert scene.ran_once(scene.submit("1-100%1"))
    assert scene.laws.seen["followers"] > 75


def test_a_throttled_task_does_not_follow_another_jobs(scene_of):
    scene = scene_of(2)
    scene.submit("1-60")
    throttled = scene.submit("1-60%1")
    scene.finish(throttled)
    jobs_of = {launch.attempt: launch.job for _, _, launch in scene.starts}
    assert {jobs_of[x.follows] for x in scene.started(throttled) if x.follows} == {throttled}


def test_an_array_that_breaks_in_full_flow_stops_at_its_max_failures(scene_of):
    scene = scene_of(1)
    job = scene.in_full_flow(max_failures=3)
    scene.exit_code = 1
    counts = scene.finish(job).counts
    assert counts[TaskState.FAILED] == 3
    assert counts[TaskState.CANCELLED] == 150 - len(scene.starts)


def test_a_job_that_waits_in_a_convoy_counts_as_active(scene_of):
    scene, active = scene_of(1, queues=(QueueSettings(name="a", max_active_jobs=3),)), set()
    for _ in range(20):
        scene.submit()
    attempts = scene.server.core.attempts.by_id
    scene.until(lambda: active.add(len(attempts)) or len(scene.starts) == 20)
    assert max(active) == 3


def test_urgent_work_starts_at_once_though_its_victim_has_long_ended(scene_of):
    scene = scene_of(1)
    job = scene.in_full_flow(priority=1)
    scene.run(5 * TINY)
    asked_at, urgent = scene.world.now, scene.submit(seconds=1, priority=5)
    scene.until(lambda: scene.started(urgent))
    assert scene.world.now - asked_at < ROUND_TRIP
    scene.run(ROUND_TRIP)
    assert [p.launch.job for p in scene.nodes[0].running()] == [urgent]
    scene.run(0.5)
    assert not scene.followers
    assert scene.ran_once(urgent)
    assert scene.ran_once(job)


def test_urgent_work_that_needs_a_convoys_memory_does_not_wait_for_its_end(scene_of):
    scene = scene_of(1)
    job = scene.in_full_flow(priority=1, memory_bytes=3 * GIB)
    # The node knows that the task which the RM will stop has ended, and the RM does not.
    scene.until(lambda: scene.nodes[0].agent.node.holds_results)
    asked_at, urgent = scene.world.now, scene.submit(seconds=1, priority=5, memory_bytes=3 * GIB)
    scene.until(lambda: scene.started(urgent))
    assert len(scene.started(job, after=asked_at)) <= 2
    assert scene.world.now - asked_at < 3 * ROUND_TRIP
    assert scene.finish(job).state == "succeeded"


def test_a_queue_gets_its_share_when_a_convoy_ends_and_keeps_it(scene_of):
    scene = scene_of(2, queues=(QueueSettings(name="a"), QueueSettings(name="b")))
    first = scene.submit("1-2000")
    scene.until(lambda: len(scene.followers) > 30)
    asked_at, second = scene.world.now, scene.submit("1-2000", queue="b")
    scene.until(lambda: scene.started(second))
    assert scene.world.now - asked_at < 0.15
    since = scene.world.now
    scene.run(0.6)
    mine, theirs = len(scene.started(first, since)), len(scene.started(second, since))
    assert 0.8 < mine / theirs < 1.25


def test_a_convoy_does_not_carry_a_job_past_one_that_goes_first(scene_of):
    scene = scene_of(1, order=Order.FIFO)
    jobs = [scene.submit(seconds=0.3 if number == 12 else TINY) for number in range(20)]
    scene.finish(jobs[-1])
    assert [launch.job for _, _, launch in scene.starts] == jobs


def test_tasks_behind_one_that_turns_out_long_go_to_an_idle_node_at_no_cost(scene_of):
    scene = scene_of(1, 1)
    scene.long[1, 50] = 30
    job = scene.submit("1-70")
    scene.until(lambda: any(launch.index == 50 for launch in scene.started(job)))
    stuck_at = scene.world.now
    scene.until(lambda: len(scene.starts) == 70)
    assert LATE_SECONDS / 2 < scene.world.now - stuck_at < LATE_SECONDS + 0.2
    assert {launch.number for launch in scene.started(job)} == {1}
    assert scene.finish(job).requeues == 0


def _hold(scene, job):
    scene.users.hold(scene.server.core.jobs.managers[job])


def _cancel(scene, job):
    with scene.server.event() as core:
        manager = core.jobs.managers[job]
        core.jobs.cancel(manager, "", parse_selection(""), "ann", scene.server.now())


def _evict(machine):
    machine.agent.expect(Eviction("eviction notice", machine.clock() + 5))


HALTS = {
    "hold": _hold,
    "cancel": _cancel,
    "drain": lambda scene, _: scene.users.drain("n1", 100),
    "shrink": lambda scene, _: scene.nodes[0].resize((0, 4 * GIB)),
    "eviction": lambda scene, _: _evict(scene.nodes[0]),
    "leave": lambda scene, _: scene.nodes[0].agent.leave(),
}


@pytest.mark.parametrize("halt", HALTS)
def test_no_follower_starts_once_its_node_has_heard_of_a_halt(scene_of, halt):
    scene = scene_of(1)
    job = scene.in_full_flow()
    halted_at = scene.world.now
    HALTS[halt](scene, job)
    scene.until(lambda: not scene.followers)
    assert not scene.started(job, after=halted_at + ROUND_TRIP)
    assert TaskState.FAILED not in scene.record(job).counts


@pytest.mark.parametrize("halt", ["hold", "drain"])
def test_a_recall_kills_no_follower_that_has_started(scene_of, halt):
    scene = scene_of(1)
    job = scene.in_full_flow()
    scene.long = {(job, index): 0.5 for index in range(150)}
    scene.run(2 * TINY)
    HALTS[halt](scene, job)
    scene.run(1)
    assert scene.record(job).counts[TaskState.SUCCEEDED] == len(scene.starts)


@pytest.mark.parametrize(
    ("halt", "state"), [("cancel", TaskState.CANCELLED), ("shrink", TaskState.SUSPENDED)]
)
def test_a_follower_that_the_agent_has_yet_to_hear_of_does_not_escape(scene_of, halt, state):
    scene = scene_of(1)
    job = scene.in_full_flow(on_shrink=OnShrink.SUSPEND)
    scene.long = {(job, index): 100 for index in range(150)}
    scene.run(2 * TINY)
    HALTS[halt](scene, job)
    scene.run(2)
    assert not scene.nodes[0].running()
    assert state in scene.record(job).counts


def test_a_new_priority_reaches_a_follower_that_has_just_started(scene_of):
    scene = scene_of(1)
    job = scene.in_full_flow()
    scene.long = {(job, index): 100 for index in range(150)}
    scene.run(2 * TINY)
    with scene.server.event() as core:
        core.jobs.set_priority(core.jobs.managers[job], 5, ANN)
    scene.run(0.1)
    assert [process.holding.priority for process in scene.nodes[0].running()] == [5]
    assert not scene.followers


FAULTS = {
    "the RM": lambda scene: scene.server.crash(0.5),
    "the agent": lambda scene: scene.nodes[0].kill_agent(0.5),
}


@pytest.mark.parametrize("victim", FAULTS)
def test_each_task_of_a_convoy_runs_once_across_a_restart(scene_of, victim):
    scene = scene_of(1)
    job = scene.in_full_flow()
    FAULTS[victim](scene)
    assert scene.ran_once(job)
    assert len(scene.starts) == 150


def test_a_silent_nodes_followers_are_taken_back_only_when_its_lease_ends(scene_of):
    scene = scene_of(1)
    job = scene.in_full_flow()
    cut_at, followers = scene.world.now, scene.followers
    scene.nodes[0].cut_off_until = dict.fromkeys(("up", "down"), cut_at + 4 * LEASE)
    scene.nodes.append(SteadyMachine("n2", scene, 1))
    scene.run(LEASE)
    assert scene.followers == followers
    assert scene.finish(job).state == "succeeded"


def test_why_and_the_journal_say_that_a_follower_is_queued(scene_of):
    scene = scene_of(1)
    job = scene.in_full_flow()
    core, index = scene.server.core, scene.followers[-1].task.index
    among, now = parse_selection(str(index)), scene.server.now()
    [why] = tasks.unended(core, core.jobs.managers[job], "", among, now)
    assert why.state is TaskState.ASSIGNED
    assert "queued on n1 behind" in why.verdict.summary
    assert scene.record(job).counts[TaskState.ASSIGNED] == len(scene.followers) + 1


def test_a_burst_of_jobs_gathers_into_convoys_though_the_node_could_keep_up(scene_of):
    scene = scene_of(2)
    for _ in range(100):
        job = scene.submit(seconds=0.001)
        scene.run(0.002)
    last_submit = scene.world.now
    scene.until(lambda: not scene.server.core.jobs.managers)
    assert scene.ran_once(job)
    assert scene.world.now - last_submit < 0.1
    assert scene.laws.seen["followers"] > 50


def test_a_lone_tasks_result_is_never_held_back(scene_of):
    scene = scene_of(1)
    for _ in range(6):
        began = scene.world.now
        scene.finish(scene.submit())
        assert scene.world.now - began < TINY + 2 * ROUND_TRIP
    assert not scene.laws.seen["running"]
