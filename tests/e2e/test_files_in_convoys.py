"""Tiny tasks that collect files follow one another, and their files share commits."""

import os

from tests.harness import eventually

TASKS = 150


def submit(cluster, script, **options):
    command = ["/bin/sh", "-c", f"echo $SLACKTIDE_TASK >> {cluster.folder}/runs; {script}"]
    return cluster.submit(command, cwd=None, collect="result", array=f"1-{TASKS}", **options)


def assert_each_ran_once_and_delivered(cluster, job):
    assert job.wait().state == "succeeded"
    indices = list(range(1, TASKS + 1))
    assert sorted(map(int, (cluster.folder / "runs").read_text().split())) == indices
    files = job.download(back := cluster.folder / "back").files
    found = {file.index: (back / file.path).read_text().split()[0] for file in files}
    assert found == {index: str(index) for index in indices}
    eventually(lambda: not os.listdir(cluster.folder / "n1/task-scratch"))
    eventually(lambda: not os.listdir(cluster.folder / "n1/agent-state/tickets"))


def test_light_and_heavy_results_all_arrive_though_the_agent_and_the_server_restart(cluster):
    cluster.start(n1=2)
    heavy = "case $SLACKTIDE_TASK in *0) printf %70000s >> result; esac"
    job = submit(cluster, f"echo $SLACKTIDE_TASK > result; {heavy}")
    eventually(lambda: job.status().counts.get("succeeded", 0) > 20)
    for process in (cluster.agents["n1"], cluster.server):
        process.kill()
        process.wait()
    cluster.start_agent("n1", 2, wait=False)
    cluster.start_server()
    assert_each_ran_once_and_delivered(cluster, job)


def test_results_that_find_no_room_wait_for_it(cluster):
    cluster.start('user_storage = "300K"', n1=2)
    job = submit(cluster, "echo $SLACKTIDE_TASK > result")
    eventually(lambda: {why.reason for why in job.why().explanations} >= {"storage"})
    assert cluster.client.storage()[0].bytes < 400 * 2**10

    cluster.config.write_text("")
    cluster.client.reload()
    assert_each_ran_once_and_delivered(cluster, job)
