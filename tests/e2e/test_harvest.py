"""A Harvest VM, as its pool file shows it to an agent that was told nothing of its cores."""

import os

from tests.harness import eventually
from tests.nodeagent.probes import GATE, finished, recorded, task_of
from tests.nodeagent.test_hyperv import pool_with


def test_a_task_is_suspended_and_resumed_as_the_pool_file_is_rewritten(cluster):
    pool = cluster.folder / ".kvp_pool_0"
    cluster.env["SLACKTIDE_HYPERV_POOL"] = str(pool)
    cluster.start()
    cluster.spawn("vm", "agent", "--name", "vm", "--work-dir", cluster.folder / "vm")
    cluster.wait_for_node("vm")
    assert f"{pool} does not exist" in cluster.cli("nodes").stdout
    assert 0 < cluster.client.nodes()[0].cores <= os.cpu_count()

    job = cluster.submit(["sh", "-c", f"echo $$ > pids; {GATE}"], cores=0.5)
    recorded(cluster.folder, 1)
    pool.write_bytes(pool_with("0.25"))
    eventually(lambda: task_of(job).state == "suspended")
    [node] = cluster.client.nodes()
    assert (node.cores, any("pool file" in remark for remark in node.remarks)) == (0.25, False)

    (cluster.folder / "go").touch()
    pool.write_bytes(pool_with("1.000000"))
    assert (finished(job).state, finished(job).attempts) == ("succeeded", 1)
    assert job.status().suspensions == 1
