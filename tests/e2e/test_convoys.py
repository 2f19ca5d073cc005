"""Convoys through a real agent and keeper. `tests/faults/test_convoys.py` has the finer cases."""

import os

from tests.harness import eventually

NOTE = 'echo "$SLACKTIDE_JOB.$SLACKTIDE_TASK" >> ran; echo "$SLACKTIDE_TASK"'


def ran(cluster):
    path = cluster.folder / "ran"
    return path.read_text().split() if path.exists() else []


def followed(job):
    stories = (job.why(task=task.index).explanations[0].story for task in job.tasks())
    return any("queued on n1" in step.cause for story in stories for step in story)


def test_tiny_tasks_follow_each_other_and_each_runs_once_with_its_own_output(cluster):
    cluster.start(n1=1)

    def any_followed():
        (cluster.folder / "ran").unlink(missing_ok=True)
        job, indices = cluster.submit(["sh", "-c", NOTE], array="1-100"), range(1, 101)
        assert job.wait(60).state == "succeeded"
        assert sorted(ran(cluster)) == sorted(f"{job.id}.{index}" for index in indices)
        assert {chunk.index: int(chunk.stdout) for chunk in job.logs()} == {n: n for n in indices}
        return followed(job)

    # While the machine is busy, no task may be brief enough.
    eventually(any_followed)


def test_each_follower_gets_its_own_input_and_one_that_is_gone_fails_alone(cluster):
    cluster.start(n1=1)
    paths = [cluster.folder / f"{index:03}.in" for index in range(1, 61)]

    def any_followed():
        for index, path in enumerate(paths, 1):
            path.write_text(str(index))
        command = ["sh", "-c", 'read text <"$SLACKTIDE_INPUT"; echo $text']
        job = cluster.submit(command, each_input=f"{cluster.folder}/*.in", hold=True)
        paths[39].unlink()
        job.release()
        assert job.wait(60).counts == {"succeeded": 59, "failed": 1}
        [failed] = job.tasks(state="failed")
        assert f"{paths[39]} was not found" in failed.detail
        printed = {chunk.index: int(chunk.stdout) for chunk in job.logs() if chunk.stdout}
        assert printed == {index: index for index in range(1, 61) if index != 40}
        return followed(job)

    eventually(any_followed)


def test_followers_come_back_from_behind_a_long_task_and_outlive_their_agent(cluster):
    cluster.start(n1=1)
    os.mkfifo(cluster.folder / "fifo")
    command = f'{NOTE}; [ "$SLACKTIDE_TASK" != 30 ] || read line < fifo'
    job = cluster.submit(["sh", "-c", command], array="1-200")
    eventually(lambda: f"{job.id}.30" in ran(cluster))
    eventually(lambda: job.status().counts.keys() == {"succeeded", "running", "pending"})
    (cluster.folder / "fifo").write_text("go\n")
    eventually(lambda: len(ran(cluster)) > 80)
    cluster.agents["n1"].kill()
    cluster.agents["n1"].wait()
    cluster.start_agent("n1", 1)
    assert job.wait(60).state == "succeeded"
    assert sorted(ran(cluster)) == sorted(f"{job.id}.{index}" for index in range(1, 201))
    assert {task.attempts for task in job.tasks()} == {1}
