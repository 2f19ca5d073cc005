"""A spot machine's last moments, with its cloud's metadata service mocked on loopback."""

import pytest

from tests.harness import eventually
from tests.nodeagent.metadata import azure_event, serving
from tests.nodeagent.probes import GATE, alive, finished, keeper_of, recorded, task_of

# It succeeds at once on any other node.
ON_SPOT = '[ "$SLACKTIDE_NODE" = spot ] || exit 0; {}; echo $$ >> pids; {}'
REASON = "eviction notice from Azure: preempt"


@pytest.fixture
def metadata():
    with serving() as server:
        yield server


def start(cluster, metadata, cloud="azure", extra=""):
    """The node `spot`, and `safe`, which has no cores until it is given some."""
    cluster.start('node_lease = "1h"', safe=0)
    cluster.config.write_text(
        f'[agent]\nkill_grace = "1s"\neviction_notices = "{cloud}"\n'
        f'eviction_url = "{metadata.url}"\n{extra}'
    )
    return cluster.start_agent("spot", 4)


def submit(cluster, first=":", then="exec sleep 600"):
    return cluster.submit(["sh", "-c", ON_SPOT.format(first, then)])


def spot(cluster):
    return cluster.client.why_node("spot").node


def moved_for_free(job):
    task = finished(job)
    return (task.state, task.node, task.attempts) == ("succeeded", "safe", 2)


def test_tasks_are_warned_and_run_until_they_must_stop_and_none_fails(cluster, metadata):
    start(cluster, metadata)
    saving = submit(cluster, "trap 'touch saved; exit 1' URG", GATE)
    finishing = submit(cluster, then=GATE)
    deaf = submit(cluster, "trap '' TERM")
    recorded(cluster.folder, 3)
    cluster.set_cores("safe", 4)

    metadata.announce(3600)
    assert moved_for_free(saving)
    assert (cluster.folder / "saved").exists()
    assert (spot(cluster).state, spot(cluster).drain_reason) == ("draining", REASON)
    assert REASON in cluster.cli("why", "--node", "spot").stdout
    assert finished(cluster.submit(["true"])).node == "safe"

    (cluster.folder / "go").touch()
    task = finished(finishing)
    assert (task.state, task.node, task.attempts) == ("succeeded", "spot", 1)
    assert (task_of(deaf).state, task_of(deaf).node) == ("running", "spot")

    metadata.announce(1)
    assert moved_for_free(deaf)
    assert spot(cluster).state == "drained"

    metadata.withdraw()
    cluster.wait_for_node("spot")
    assert spot(cluster).drain_reason is None


def test_a_task_that_the_chosen_signal_kills_is_requeued(cluster, metadata):
    start(cluster, metadata, extra='eviction_signal = "USR1"')
    killed = submit(cluster)
    recorded(cluster.folder, 1)
    cluster.set_cores("safe", 1)
    metadata.announce(3600)
    assert moved_for_free(killed)


def test_a_frozen_task_moves_at_once(cluster, metadata):
    start(cluster, metadata)
    job = submit(cluster)
    recorded(cluster.folder, 1)
    cluster.set_cores("spot", 0)
    eventually(lambda: task_of(job).state == "suspended")
    metadata.announce(3600)
    eventually(lambda: task_of(job).state == "pending")
    assert REASON in task_of(job).detail


def test_a_machine_that_dies_early_frees_its_tasks_and_is_usable_when_back(cluster, metadata):
    agent = start(cluster, metadata)
    job = submit(cluster, "trap '' TERM")
    [process] = recorded(cluster.folder, 1)
    keeper = keeper_of(cluster, "spot")
    # So that it cannot report the task's end.
    keeper.suspend()
    metadata.announce(1)
    cluster.wait_for_node("spot", "draining")
    for victim in (agent, keeper, process):
        victim.kill()
    cluster.set_cores("safe", 1)

    assert moved_for_free(job)
    assert (spot(cluster).state, spot(cluster).drain_reason) == ("lost", REASON)

    metadata.withdraw()
    cluster.start_agent("spot", 4)
    assert finished(cluster.submit(["true"], cores=4)).node == "spot"


def test_tasks_get_the_seconds_of_a_shutdown_that_comes_with_the_notice(cluster, metadata):
    agent = start(cluster, metadata, "google", 'preemption_notice_duration = "1h"')
    finishing = submit(cluster, then=GATE)
    saving = submit(cluster, "trap 'touch warned' URG", f"{GATE}; exit 1")
    processes = recorded(cluster.folder, 2)
    cluster.set_cores("safe", 1)
    metadata.announce(30)
    agent.terminate()
    # The second line is for the shutdown, which leaves less than the hour.
    eventually(lambda: cluster.log("spot").count("eviction notice from Google") == 2)
    eventually((cluster.folder / "warned").exists)
    (cluster.folder / "go").touch()
    assert (finished(finishing).node, finished(finishing).attempts) == ("spot", 1)
    assert moved_for_free(saving)
    eventually(lambda: agent.poll() == 0)
    assert not any(map(alive, processes))


def test_maintenance_next_week_disturbs_no_task_and_is_approved_once_they_end(cluster, metadata):
    cluster.start()
    cluster.config.write_text(
        f'[agent]\neviction_notices = "azure"\neviction_url = "{metadata.url}"\n'
        'eviction_signal = "USR1"\nallow_root = true\n'
    )
    # One that shares the server's home would approve nothing.
    cluster.start_agent("spot", 4, "--join", cluster.cli("invite", "node").stdout.strip())
    job = submit(cluster, then=GATE)
    recorded(cluster.folder, 1)

    metadata.override = 500, {}, ""
    eventually(lambda: "cannot hear eviction notices" in "".join(spot(cluster).remarks))
    metadata.events, metadata.override = [azure_event("Redeploy", 7 * 86400)], None
    eventually(lambda: "Azure plans to redeploy it" in (spot(cluster).end_reason or ""))
    assert (spot(cluster).state, metadata.approved) == ("ready", [])
    long = cluster.submit(["true"], estimate="8d")
    assert [each.reason for each in long.why().explanations] == ["node_ends"]

    (cluster.folder / "go").touch()
    assert (finished(job).state, finished(job).attempts) == ("succeeded", 1)
    assert eventually(lambda: metadata.approved) == ["id-of-Redeploy"]
    cluster.wait_for_node("spot", "drained")
