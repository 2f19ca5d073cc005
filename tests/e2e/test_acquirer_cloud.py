"""An acquirer with the command provider, on a cloud that misbehaves."""

import itertools
import signal

import psutil

from tests.acquirer import cloud
from tests.acquirer.live import CLOUD, GATED, LivePool
from tests.harness import LiveCluster, eventually


def test_work_that_no_new_node_could_start_does_not_grow_the_pool(cluster):
    pool = LivePool(cluster, CLOUD, max_nodes=5)
    with cluster.config.open("a") as config:
        config.write("\n[queue.free]\n[queue.capped]\nmax = { cores = 2 }\n")
    cluster.start_server()
    cluster.submit(GATED, queue="free", cores=3, array="1-9")
    cluster.submit(GATED, queue="free", resource={"gpu": 1})
    held = cluster.submit(GATED, queue="free", array="1-9")
    held.hold()
    pool.start().until_listed()
    assert pool.calls("create") == []

    capped = cluster.submit(GATED, queue="capped", array="1-50")
    pool.until(lambda: capped.status().counts.get("running") == 2)
    pool.until_listed()
    assert len(pool.calls("create")) == 1

    pool.fault("create-fails")
    held.release()
    pool.until(lambda: len(pool.calls("create")) > 1)
    held.cancel()
    capped.cancel()
    pool.until_logged('event="target changed" nodes=0')
    pool.until_settled(0)
    assert pool.machines() == []


def test_a_provider_that_fails_is_asked_ever_more_slowly_and_the_invite_stays_secret(cluster):
    pool = LivePool(cluster, CLOUD, size=1)
    pool.fault("create-fails")
    pool.start().until(lambda: len(pool.calls("create")) >= 4)
    creates = pool.calls("create")[:4]
    gaps = [later["at"] - earlier["at"] for earlier, later in itertools.pairwise(creates)]
    assert all(gap >= least for gap, least in zip(gaps, (0.2, 0.4, 0.8), strict=True))
    status = pool.json("--status")
    assert any("quota exceeded" in problem for problem in status["problems"])
    assert status["node_hours"] == 0

    pool.fault("create-fails", on=False)
    assert pool.until_settled(1) == pool.machines()
    written = pool.log + cluster.log("server") + str(status)
    written += (pool.state_folder / "pool.json").read_text()
    for call in pool.calls("create"):
        assert call["argv"][1:] == ["create"]
        assert call["invite"][-40:] not in written


def test_a_create_that_timed_out_keeps_its_place_and_serves_when_it_appears(cluster):
    pool = LivePool(cluster, CLOUD, size=1, max_nodes=1, provider_timeout="3s")
    pool.fault("create-hangs")
    pool.start().until(lambda: 'event="create failed"' in pool.log and pool.calls("create"))
    pool.until_listed()
    [call] = pool.calls("create")
    assert not psutil.pid_exists(call["pid"])
    cloud.boot(call["node"], call["invite"], pool.folder / "machines", cluster.env)
    assert pool.until_settled(1) == [call["node"]]


def test_a_node_that_never_joins_is_replaced_and_deleted_again_if_it_reappears(cluster):
    pool = LivePool(cluster, CLOUD, size=1, max_nodes=1, join_timeout="500ms")
    strangers = ["database", "pool-000000-1"]
    for name in strangers:
        (pool.folder / "machines" / name).mkdir()
    pool.fault("never-joins")
    pool.start().until(lambda: len(pool.calls("create")) >= 2)
    assert "node never joined" in pool.log
    assert pool.most_machines() == len(strangers) + 1

    first = pool.calls("create")[0]["node"]
    (pool.folder / "machines" / first).mkdir()
    pool.until(lambda: first not in pool.machines())
    assert pool.stop(signal.SIGQUIT) == 0
    assert pool.machines() == strangers


def test_an_acquirer_killed_in_the_middle_of_a_create_adopts_that_node(cluster):
    pool = LivePool(cluster, CLOUD, size=1, max_nodes=1)
    pool.fault("create-hangs")
    [call] = pool.start().until(lambda: pool.calls("create"))
    pool.stop(signal.SIGKILL)
    pool.start().until_listed()
    pool.fault("create-hangs", on=False)
    assert pool.until_settled(1) == pool.machines() == [call["node"]]
    assert len(pool.calls("create")) == 1

    pool.stop(signal.SIGKILL)
    pool.fault("delete-hangs")
    pool.configure(size=0)
    [call] = pool.start().until(lambda: pool.calls("delete"))
    pool.stop(signal.SIGKILL)
    psutil.Process(call["pid"]).kill()
    pool.fault("delete-hangs", on=False)
    pool.start().until_settled(0)
    assert (pool.machines(), pool.on_server()) == ([], {})


def test_a_node_that_the_cloud_took_back_frees_its_task_but_a_wrong_listing_does_not(cluster):
    pool = LivePool(cluster, CLOUD, size=1, max_nodes=1).start()
    [first] = pool.until_settled(1)
    job = cluster.submit(GATED)
    pool.until(lambda: [task.state for task in job.tasks()] == ["running"])
    for fault in ("list-is-empty", "list-fails"):
        pool.fault(fault)
        pool.until_listed(2)
        pool.fault(fault, on=False)
    assert pool.calls("delete") == []

    cloud.power_off(pool.folder / "machines" / first)
    # The lease is five minutes.
    pool.until(lambda: [(t.state, t.attempts) for t in job.tasks()] == [("running", 2)])
    assert list(pool.on_server()) == pool.machines() != [first]
    assert "has no token" in cluster.cli("revoke", first, status=2).stderr


def test_a_node_that_cannot_be_deleted_counts_against_the_maximum(cluster):
    pool = LivePool(cluster, CLOUD, size=1, max_nodes=1, join_timeout="200ms")
    pool.fault("never-joins")
    pool.fault("delete-fails")
    pool.start().until(lambda: len(pool.calls("delete")) >= 3)
    assert len(pool.calls("create")) == 1
    assert pool.stop() == 0

    pool.configure(provider_timeout="1s")
    assert "1 node of pool-" in pool.cli("--release", status=1).stderr
    pool.fault("delete-fails", on=False)
    pool.configure(provider_timeout="1m")
    pool.cli("--release")
    assert pool.machines() == []


def test_nothing_is_decided_while_the_server_is_away(cluster):
    pool = LivePool(cluster, CLOUD, size=1, max_nodes=2).start()
    names = pool.until_settled(1)
    pool.stop()
    cluster.server.kill()
    cluster.server.wait()
    pool.configure(size=2)
    pool.start().until_logged("no answer from the server")
    pool.until_listed(2)
    assert (pool.machines(), pool.calls("delete")) == (names, [])
    cluster.start_server()
    assert pool.until_settled(2)[0] == names[0]

    cluster.server.kill()
    assert pool.stop(signal.SIGQUIT) == 0
    assert pool.machines() == []


def test_a_dry_run_says_what_would_happen_and_changes_nothing(cluster):
    pool = LivePool(cluster, CLOUD, max_nodes=5, grow_after="1h")
    cluster.start_server()
    job = cluster.submit(["true"], array="1-5")
    assert "Would create 3 nodes." in pool.cli("--dry-run").stdout
    assert (pool.calls("create"), pool.state_folder.exists()) == ([], False)

    job.cancel()
    pool.configure(min_nodes=1)
    names = pool.start().until_settled(1)
    pool.stop()
    stored = (pool.state_folder / "pool.json").read_bytes()
    assert "Would do nothing." in pool.cli("--dry-run").stdout
    assert pool.json("--dry-run", "--release")["delete"] == names
    pool.configure(min_nodes=0, max_nodes=0)
    assert pool.json("--dry-run")["drain"] == names
    assert (pool.state_folder / "pool.json").read_bytes() == stored
    assert [node.state for node in pool.on_server().values()] == ["ready"]


def test_the_nodes_of_one_cluster_are_not_judged_by_another(cluster):
    pool = LivePool(cluster, CLOUD, size=1, state_dir="state")
    pool.fault("never-joins")
    pool.start()
    eventually(pool.machines)
    pool.stop()
    (cluster.folder / "other").mkdir()
    other = LiveCluster(cluster.folder / "other")
    try:
        refusal = pool.cli(home=other.start().home, status=1).stderr
    finally:
        other.close()
    assert "joined another cluster" in refusal
    assert pool.calls("delete") == []
