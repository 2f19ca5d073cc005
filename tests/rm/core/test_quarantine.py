"""A node that fails everything, told apart from work that fails everywhere."""

import asyncio
import contextlib
import random
from types import SimpleNamespace

import pytest

from slacktide._protocol.messages import Ending, EndKind
from slacktide.api.v1 import jobs_pb2
from slacktide.errors import Refused
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_rm.core.explain import nodes
from slacktide_rm.core.explain import tasks as explain
from slacktide_rm.core.explain.advice import Asker
from slacktide_rm.core.nodes.quarantine import FIRST_TERM_SECONDS, MEMORY_SECONDS
from slacktide_rm.journal import Journal, Reader
from slacktide_rm.services import changes
from tests.strategies import examples
from tests.virtual import ADMIN, VirtualCluster, stage


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        virtual = VirtualCluster(journal=journal)
        for name in ("bad", "good"):
            virtual.add_node(name, 2)
        yield virtual


def on_bad(node, launch):
    return node.startswith("bad")


def run(cluster, fails=on_bad, takes=10, seconds=3000):
    """Until nothing runs. Returns every state that a node was seen in."""
    seen = set()
    for _ in range(seconds):
        while ends := [
            (process.launch, int(fails(node, process.launch)))
            for node, process in cluster.processes()
            if fails(node, process.launch) or process.run_seconds >= takes
        ]:
            launch, code = ends[0]
            cluster.finish(launch.job, launch.index, code, stage=launch.stage.name)
            seen.update(map(cluster.node_state, cluster.agents))
        if not cluster.processes():
            return seen
        cluster.advance(1)
    raise AssertionError("tasks still run")


def fail_on_bad(cluster):
    while doomed := [process.launch for node, process in cluster.processes() if node == "bad"]:
        cluster.finish(doomed[0].job, doomed[0].index, exit_code=1, stage=doomed[0].stage.name)


def reruns(cluster):
    return sum(task.attempts - 1 for task in cluster.tasks.values())


def quarantine(cluster, **fields):
    job = cluster.submit(tasks=12, **fields)
    run(cluster)
    assert cluster.node_state("bad") == "quarantined"
    return job


@pytest.mark.parametrize("retries", [0, 1, 5])
@pytest.mark.parametrize("takes", [1, 30])
def test_a_node_that_fails_everything_is_quarantined_and_no_failure_is_charged(
    cluster, retries, takes
):
    job = cluster.submit(stage("map", tasks=20, retries=retries), stage("sum", after=("map",)))
    run(cluster, takes=takes)
    assert cluster.counts(job) == {"succeeded": 21}
    assert {task.failures for task in cluster.tasks.values()} == {0}
    assert [cluster.node_state(name) for name in ("bad", "good")] == ["quarantined", "ready"]


def array_beside_a_busy_node(cluster):
    """Returns the job that fills the good node, and an array that has met only the bad one."""
    cluster.drain("bad")
    busy = cluster.submit(tasks=2)
    cluster.undrain("bad")
    job = cluster.submit(tasks=30)
    fail_on_bad(cluster)
    assert cluster.counts(job) == {"failed": 6, "pending": 24}
    return busy, job


def test_the_only_free_node_does_not_get_to_fail_a_whole_array(cluster):
    _, job = array_beside_a_busy_node(cluster)
    run(cluster)
    assert (cluster.counts(job), cluster.node_state("bad")) == ({"succeeded": 30}, "quarantined")


def test_why_names_the_node_that_an_array_is_kept_off(cluster):
    _, job = array_beside_a_busy_node(cluster)
    [waiting] = explain.unended(cluster.core, cluster.manager(job), "", ALL_TASKS, cluster.now)
    assert waiting.verdict.reason == "node_doubted"
    assert waiting.verdict.summary.startswith("it is kept off bad, ")


def test_an_array_that_fails_on_a_second_node_too_goes_back_to_the_first(cluster):
    busy, job = array_beside_a_busy_node(cluster)
    cluster.finish(busy)
    cluster.finish(job, exit_code=1)
    cluster.advance(3)
    assert "bad" in cluster.where(job)
    assert reruns(cluster) == 0


def test_an_array_that_the_other_node_declines_goes_on_where_its_first_tasks_failed(cluster):
    busy, job = array_beside_a_busy_node(cluster)
    cluster.agents["good"].refuse = lambda _: Ending(EndKind.UNSUITABLE, detail="no folder")
    cluster.finish(busy)
    run(cluster, fails=lambda *_: False, takes=1)
    assert cluster.counts(job) == {"failed": 6, "succeeded": 24}


def test_an_array_waits_only_once_and_not_for_ever_to_be_tried_elsewhere(cluster, monkeypatch):
    monkeypatch.setattr("slacktide_rm.core.nodes.quarantine.TRIAL_SECONDS", 20)
    _, job = array_beside_a_busy_node(cluster)
    cluster.advance(25)
    fail_on_bad(cluster)
    assert cluster.counts(job) == {"failed": 30}


def test_two_bad_nodes_do_not_vouch_for_each_other(cluster):
    cluster.add_node("bad2", 2)
    job = cluster.submit(tasks=30)
    run(cluster)
    assert cluster.state(job) == "succeeded"
    assert list(map(cluster.node_state, cluster.agents)) == ["quarantined", "ready", "quarantined"]


@pytest.mark.parametrize("retries", [0, 2])
def test_a_job_that_fails_on_every_node_fails_and_blames_none(cluster, retries):
    cluster.submit(takes=1, tasks=4)
    cluster.advance(5)
    job = cluster.submit(tasks=40, retries=retries)
    assert run(cluster, fails=lambda *_: True) == {"ready"}
    assert (cluster.counts(job), reruns(cluster)) == ({"failed": 40}, 40 * retries)


@pytest.mark.parametrize("seed", range(12))
def test_tasks_with_bad_data_blame_no_node_and_at_most_two_are_rerun(cluster, seed):
    chance = random.Random(seed)
    broken = set(chance.sample(range(1, 31), 15)) if seed % 2 else set(range(seed + 1, 25))
    job = cluster.submit(tasks=30)
    assert run(cluster, fails=lambda _, launch: launch.index in broken, takes=4) == {"ready"}
    assert cluster.counts(job) == {"failed": len(broken), "succeeded": 30 - len(broken)}
    assert reruns(cluster) <= 2


def test_a_task_that_runs_at_most_once_is_never_rerun_but_the_rest_avoid_the_node(cluster):
    job = cluster.submit(tasks=20, at_most_once=True)
    for _ in range(5):
        [(_, process), *_] = (pair for pair in cluster.processes() if pair[0] == "bad")
        cluster.finish(job, process.launch.index, exit_code=1)
    cluster.advance(6)
    run(cluster, takes=30)
    assert reruns(cluster) == 0
    assert cluster.counts(job) == {"failed": 7, "succeeded": 13}


def test_an_at_most_once_task_that_could_not_even_start_goes_elsewhere(cluster):
    cluster.agents["bad"].refuse = lambda _: Ending(EndKind.START_FAILED, detail="no such file")
    job = cluster.submit(tasks=12, at_most_once=True, takes=10)
    cluster.advance(100)
    assert (cluster.state(job), cluster.node_state("bad")) == ("succeeded", "quarantined")


def test_single_jobs_lose_a_few_to_a_bad_node_and_then_no_more(cluster):
    jobs = []
    for _ in range(12):
        with cluster.at_once():
            jobs += [cluster.submit(cores=2) for _ in range(2)]
        run(cluster, takes=1)
    assert [cluster.state(job) for job in jobs].count("failed") == 4
    assert cluster.node_state("bad") == "quarantined"


def test_a_cancelled_task_or_job_is_not_brought_back(cluster):
    job = cluster.submit(stage("map", tasks=12), stage("sum", after=("map",), tasks=2))
    cluster.cancel(job, "sum", "2")
    run(cluster)
    assert cluster.counts(job) == {"succeeded": 13, "cancelled": 1}


@pytest.mark.parametrize(("name", "tasks"), [("sum", ""), ("map", "7")])
def test_what_is_cancelled_after_it_has_ended_is_not_brought_back(cluster, name, tasks):
    job = cluster.submit(stage("map", tasks=12), stage("sum", after=("map",)))
    fail_on_bad(cluster)
    cluster.cancel(job, name, tasks)
    run(cluster)
    assert (cluster.counts(job), reruns(cluster)) == (
        {"failed": 10, "succeeded": 2, "cancelled": 1},
        0,
    )


def test_trial_tasks_with_nowhere_to_go_do_not_wait_for_ever(cluster, monkeypatch):
    monkeypatch.setattr("slacktide_rm.core.nodes.quarantine.MEMORY_SECONDS", 20)
    job = cluster.submit(tasks=12)
    fail_on_bad(cluster)
    cluster.finish(job)
    cluster.resize("good", 0)
    assert "bad" not in cluster.where(job)
    cluster.advance(25)
    assert "bad" in cluster.where(job)


def test_a_retry_meanwhile_runs_no_task_twice(cluster):
    job = cluster.submit(tasks=12)
    fail_on_bad(cluster)
    assert cluster.retry(job) == 10
    run(cluster)
    assert cluster.counts(job) == {"succeeded": 12}


def test_a_retry_that_is_slow_to_read_the_failures_reruns_none_that_has_since_succeeded(cluster):
    job = cluster.submit(tasks=12)
    fail_on_bad(cluster)

    async def read(query):
        found = query(reader)
        run(cluster)
        return found

    with Reader(cluster.journal.location) as reader:
        runtime = SimpleNamespace(
            cluster=cluster.core, reader=reader, read=read, durable=lambda: asyncio.sleep(0)
        )
        request = jobs_pb2.RetryRequest(job=job)
        found = asyncio.run(changes._still_unsuccessful(runtime, request, ALL_TASKS, 100, None))
        assert found.unsuccessful == []


def test_one_user_cannot_take_a_node_from_another(cluster):
    cluster.submit(user="bob", tasks=4, takes=1)
    cluster.advance(5)
    job = cluster.submit(tasks=12)
    assert run(cluster) == {"ready"}
    assert cluster.state(job) == "succeeded"
    assert cluster.running(cluster.submit(user="bob", tasks=4)) == 4


def test_a_quarantine_on_one_users_word_ends_when_another_submits(cluster):
    quarantine(cluster)
    job = cluster.submit(user="bob", tasks=4)
    assert cluster.running(job) == 4
    run(cluster, fails=lambda *_: False)
    assert cluster.core.members.find("bad").record.quarantine is None


def test_the_word_of_two_users_holds_against_a_third(cluster):
    quarantine(cluster)
    job = cluster.submit(user="bob", tasks=6)
    run(cluster)
    assert (cluster.state(job), cluster.node_state("bad")) == ("succeeded", "quarantined")
    assert cluster.where(cluster.submit(user="cy", tasks=4)) == ["good"] * 2


def test_probation_costs_no_task_and_doubles_the_term(cluster):
    quarantine(cluster)
    cluster.advance(FIRST_TERM_SECONDS)
    assert cluster.node_state("bad") == "ready"
    assert cluster.state(quarantine(cluster)) == "succeeded"
    cluster.advance(FIRST_TERM_SECONDS)
    assert cluster.node_state("bad") == "quarantined"
    cluster.advance(FIRST_TERM_SECONDS)
    assert cluster.node_state("bad") == "ready"


def test_a_quarantine_survives_restarts_says_why_and_is_lifted_by_undrain(cluster):
    job = quarantine(cluster)
    cluster.restart()
    cluster.connect("good")
    cluster.connect("bad")
    cluster.reboot("bad")
    member = cluster.core.members.find("bad")
    cause, *_, remedy = nodes.reasons(cluster.core, member, cluster.now, Asker(ADMIN))
    assert f"rerun elsewhere succeeded (see job {job})" in cause
    assert "undrain bad" in remedy
    later = cluster.submit(tasks=4)
    assert cluster.running(later) == 2
    cluster.undrain("bad")
    assert (cluster.node_state("bad"), cluster.running(later)) == ("ready", 4)


def test_old_failures_are_forgotten_and_leave_the_server_at_rest(cluster):
    cluster.finish(cluster.submit(), exit_code=1)
    cluster.advance(MEMORY_SECONDS + 10)
    assert cluster.core.members.quarantines.wake_at == float("inf")


@pytest.mark.parametrize("seed", range(examples(8)))
def test_whatever_else_happens_every_job_ends_and_no_sound_node_is_blamed(cluster, seed):
    chance, jobs = random.Random(seed), []
    cluster.add_node(chance.choice(["bad2", "good2"]), 2)

    def fails(node, launch):
        has_bad_data = launch.job % 3 == 0 and launch.index % 4 != 0
        return on_bad(node, launch) or has_bad_data or launch.job % 5 == 0

    for _ in range(60):
        name, live = chance.choice(list(cluster.agents)), list(cluster.core.jobs.managers)
        match chance.randrange(14):
            case 0 | 1:
                once = chance.random() < 0.2
                fields = {"at_most_once": once, "retries": 0 if once else chance.randrange(3)}
                first = stage("a", tasks=chance.choice([1, 3, 12]), **fields)
                user = chance.choice(["ann", "ann", "bob"])
                jobs.append(cluster.submit(first, stage("b", after=("a",)), user=user, takes=5))
            case 2 if live:
                cluster.cancel(chance.choice(live), tasks=chance.choice(["", "2-4"]))
            case 3 if jobs:
                with contextlib.suppress(Refused):
                    cluster.retry(chance.choice(jobs))
            case 4:
                chance.choice([cluster.reboot, cluster.undrain])(name)
            case 5 if chance.random() < 0.3:
                cluster.restart()
                for each in cluster.agents:
                    cluster.connect(each)
        for _ in range(chance.randrange(12)):
            if doomed := [p.launch for n, p in cluster.processes() if fails(n, p.launch)]:
                cluster.finish(doomed[0].job, doomed[0].index, 1, stage=doomed[0].stage.name)
        cluster.advance(chance.choice([0.5, 2]))
        assert cluster.node_state("good") == "ready"
    run(cluster, fails, takes=5)
    assert not cluster.core.jobs.managers
    assert cluster.node_state("good") == "ready"
