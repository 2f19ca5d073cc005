"""docs/changing.md, and changes to jobs on a real cluster."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from slacktide.errors import AccessDenied
from tests.harness import eventually

PAGE = (Path(__file__).parents[2] / "docs/changing.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M))


def test_the_pages_examples_work(shared_cluster):
    folder = shared_cluster.folder / "page"
    folder.mkdir()
    (folder / "doses.toml").write_text(blocks("toml"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", blocks("sh")],
        cwd=folder,
        env={**shared_cluster.env, "PATH": path},
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "asked not to begin" in done.stdout
    assert re.search(r"100 MiB was too little. Next time: --memory \d+M", done.stderr)
    assert "2O: invalid number" in done.stdout
    assert "SAMPLE=lung DOSE=2O" in done.stdout
    assert done.stdout.endswith("10\t20\t30\n")


def test_a_report_finds_no_file_of_a_task_that_failed_and_rows_are_private(shared_cluster):
    (shared_cluster.folder / "rows.csv").write_text("name,code\n../up,0\nbad,1\n")
    (file := shared_cluster.folder / "survivors.toml").write_text(
        f"""
        [stage.work]
        each_row = "{shared_cluster.folder}/rows.csv"
        command = 'echo hi; touch part-$SLACKTIDE_TASK; exit $SLACKTIDE_ROW_CODE'
        collect = "part-*"
        stdout = "{shared_cluster.folder}/out/{{row.name}}"
        [stage.report]
        after_any = ["work"]
        command = "ls"
        """
    )
    job = shared_cluster.client.submit(file)
    assert job.wait().state == "failed"
    assert b"".join(chunk.stdout for chunk in job.logs(stage="report")) == b"part-1\n"
    first = next(job.tasks())
    assert first.row == {"NAME": "../up", "CODE": "0"}
    assert first.stdout_file == str(shared_cluster.folder / "out/.._up")
    assert "hi" in shared_cluster.cli("logs", job.id, "--stage", "work", "--task", 1).stderr
    with shared_cluster.login("eve") as eve:
        assert [task.row for task in eve.job(job.id).tasks()] == [{}, {}, {}]
        with pytest.raises(AccessDenied):
            eve.job(job.id).update(name="mine")
    assert job.retry(task=2, each_row=[{"name": "good", "code": 0}]).tasks == 2
    assert job.wait().state == "succeeded"
    assert [task.row.get("NAME") for task in job.tasks()] == ["../up", "good", None]


def test_a_new_time_limit_holds_for_a_running_task_after_restarts(cluster):
    cluster.start(n1=1)
    job = cluster.submit(["sleep", "600"], time_limit="10m")
    eventually(lambda: "running" in job.status().counts)
    assert job.update(time_limit="none").stages[0].time_limit_seconds is None
    cluster.agents["n1"].kill()
    cluster.agents["n1"].wait()
    job.update(time_limit="0.5s")
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()
    cluster.start_agent("n1", 1)
    assert job.wait(60).state == "failed"
    [task] = job.tasks()
    assert (task.attempts, task.detail) == (1, "it reached its time limit of 0.5 s")
