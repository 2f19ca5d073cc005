"""An acquirer with local processes for nodes."""

import signal

import pytest

from tests.acquirer.live import GATED, PROCESSES, LivePool
from tests.harness import words_of


def set_cores(pool, node, cores):
    draft = pool.folder / "draft"
    draft.write_text(f"{cores}\n")
    draft.replace(pool.state_folder / "nodes" / node / "cores")
    pool.until(lambda: pool.on_server()[node].cores == cores)


def only_the_server_is_left(cluster):
    return [process.pid for process in cluster.processes()] == [cluster.server.pid]


def test_a_pool_of_zero_grows_to_its_maximum_and_gives_up_only_idle_nodes(cluster):
    pool = LivePool(cluster, PROCESSES, max_nodes=2, price_per_node_hour=0.5).start()
    with_gate = cluster.submit(GATED, cores=2)
    pool.until(lambda: with_gate.status().state == "running")
    [busy] = pool.phases()
    burst = cluster.submit(["true"], cores=2, array="1-20")
    burst.wait()
    assert pool.until_settled(1) == [busy]
    assert (pool.log.count("node requested"), list(pool.on_server())) == (2, [busy])

    pool.open_gate()
    with_gate.wait()
    pool.until_settled(0)
    assert pool.stop() == 0
    assert only_the_server_is_left(cluster)

    status = pool.json("--status")
    useful = sum(job.status().useful_core_seconds for job in (with_gate, burst)) / 3600
    assert status["useful_core_hours"] == pytest.approx(useful, rel=0.01)
    assert status["node_hours"] > useful / 2
    assert status["cost_per_useful_core_hour"] == pytest.approx(
        0.5 * status["node_hours"] / status["useful_core_hours"]
    )
    assert "cost_per_useful_core_hour=" in pool.log
    assert "cost per useful core-hour: " in pool.cli("--status").stdout


@pytest.mark.parametrize("rule", ["measured", "recent"])
def test_the_unsteady_node_is_replaced_first_and_drained_next(cluster, rule):
    settings = {"review_every": "300ms", "judge_after": "2s", "swap_fraction": 0.5}
    pool = LivePool(cluster, PROCESSES, size=2, max_nodes=3, rule=rule, **settings).start()
    steady, unsteady = pool.until_settled(2)
    job = cluster.submit(GATED, cores=1.5, array="1-2")
    pool.until(lambda: all(node.running_tasks for node in pool.on_server().values()))
    pool.until(lambda: len(pool.stored().trials) == 2)
    for cores in (1.9, 1.8, 1.7):
        set_cores(pool, unsteady, cores)
    pool.until(lambda: pool.on_server()[unsteady].state == "draining")
    assert sorted(node.state for node in pool.on_server().values()) == ["draining"] + ["ready"] * 2

    pool.open_gate()
    job.wait()
    assert [task.attempts for task in job.tasks()] == [1, 1]
    names = pool.until_settled(2)
    assert (steady in names, unsteady in names) == (True, False)
    assert pool.json("--status")["swaps"] == 1


def test_a_task_that_cannot_run_again_keeps_its_node_past_the_drains_deadline(cluster):
    pool = LivePool(cluster, PROCESSES, size=2).start()
    pool.until_settled(2)
    once, other = (cluster.submit(GATED, cores=1.5, at_most_once=flag) for flag in (True, False))
    pool.until(lambda: all(node.running_tasks for node in pool.on_server().values()))
    [task] = once.tasks()
    assert pool.stop() == 0

    pool.configure(size=0, drain_deadline="1s")
    pool.start()
    pool.until(lambda: list(pool.on_server()) == [task.node])
    pool.open_gate()
    assert (once.wait().state, other.status().counts) == ("succeeded", {"pending": 1})
    pool.until_settled(0)


def test_nodes_outlive_the_acquirer_and_an_agent_that_dies_takes_no_task_with_it(cluster):
    pool = LivePool(cluster, PROCESSES, size=1).start()
    [first] = pool.until_settled(1)
    job = cluster.submit(GATED)
    pool.until(lambda: [task.state for task in job.tasks()] == ["running"])
    assert "another acquirer is already using" in pool.cli(status=1).stderr
    assert pool.stop() == 0
    assert pool.start().until_settled(1) == [first]

    [agent] = [p for p in cluster.processes() if f"--name={first}" in words_of(p)]
    family = agent.children(recursive=True)
    assert not any("slacktide1_" in word for p in cluster.processes() for word in words_of(p))
    assert "SLACKTIDE_JOIN" not in family[0].environ()
    agent.kill()
    # The lease is five minutes, so only the acquirer's word can have freed the task.
    pool.until(lambda: [(t.state, t.attempts) for t in job.tasks()] == [("running", 2)])
    assert not any(map(words_of, family))
    assert first not in pool.on_server()

    assert pool.stop(signal.SIGQUIT) == 0
    assert only_the_server_is_left(cluster)
    assert (pool.on_server(), job.status().state) == ({}, "running")


def test_an_agent_that_cannot_start_is_reported_in_its_own_words(cluster):
    provider = PROCESSES | {"process.agent_args": ["--rack", "no good"]}
    pool = LivePool(cluster, provider, size=1, retry_after="1h").start()
    pool.until_logged("node deleted")
    assert "'no good' cannot be the name of a rack" in pool.json("--status")["problems"][0]
    assert pool.log.count("node requested") == 1


def test_only_an_admin_may_run_an_acquirer(cluster):
    pool = LivePool(cluster, PROCESSES, size=1)
    cluster.start_server()
    cluster.login("ann").close()
    assert "logged in as an admin" in pool.cli(home=cluster.folder / "ann", status=1).stderr
    assert only_the_server_is_left(cluster)
