"""docs/recipes/pipelines.md, and sheets and pairs on a real cluster."""

import csv
import json
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.harness import eventually

PAGE = (Path(__file__).parents[2] / "docs/recipes/pipelines.md").read_text()


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.S)[1]


def follow(cluster, step, status=0):
    """Run a command of the page, and look for each line that the page shows below it."""
    command, *expected = step.splitlines()
    program, *arguments = shlex.split(command)
    if program == "slacktide":
        done = cluster.cli(*arguments, status=status)
    else:
        done = subprocess.run(
            [program, *arguments], cwd=cluster.folder, capture_output=True, text=True
        )
    shown = (done.stdout + done.stderr).splitlines()
    for line in expected:
        pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
        assert any(re.fullmatch(pattern, each) for each in shown), (line, shown)


def test_the_pages_400_samples_finish_with_a_retry_of_those_that_ran_out_of_memory(cluster):
    cluster.start(n1=4, n2=4)
    subprocess.run(["bash", "-ec", block("sh")], cwd=cluster.folder, check=True)
    (cluster.folder / "pipeline.toml").write_text(block("toml"))
    submit, status, retry, count = block("console").split("$ ")[1:]

    def tasks():
        return cluster.json("status", 1, "--all")["tasks"]

    follow(cluster, submit, status=1)
    huge = (120, 240, 360)
    assert {
        (t["stage"], t["index"]): t["reason"] for t in tasks() if t["state"] != "succeeded"
    } == {
        **{("shuffle", index): "out_of_memory" for index in huge},
        **{("label", index): "dependency" for index in huge},
        ("report", 1): "dependency",
    }
    follow(cluster, status)
    assert [t["item"] for t in tasks() if t["state"] == "cancelled"][:3] == ["S120", "S240", "S360"]
    assert cluster.cli("wait", 1, status=1).stderr.count("retry 1 --stage shuffle --memory ") == 1
    assert "S240" in cluster.cli("why", 1, "--stage", "shuffle", "--task", 240).stdout
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()
    follow(cluster, retry)
    follow(cluster, count)
    assert Counter((t["stage"], t["attempts"]) for t in tasks()) == {
        ("plan", 1): 400,
        ("shuffle", 1): 397,
        ("shuffle", 2): 3,
        ("label", 1): 400,
        ("report", 1): 1,
    }
    report = (cluster.folder / "report.txt").read_text().splitlines()
    assert report == [f"S{n:03} {10_000_000 if n in huge else 100}" for n in range(1, 401)]


def test_values_reach_the_task_as_text_and_no_other_row_does(shared_cluster, tmp_path):
    values = ["007", 'say "hi"', "$(touch ran) `x`", "two\nlines", " padded ", "Zoë; =1+1", ""]
    with open(tmp_path / "sheet.csv", "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, delimiter=";", quoting=csv.QUOTE_ALL)
        writer.writerows([("No.", "Some value"), *enumerate(values)])
    dump = (
        "import json, os; print(json.dumps({k: v for k, v in os.environ.items() if '_ROW_' in k}))"
    )
    done = shared_cluster.cli(
        *("run", "--each-row", "sheet.csv", "--", sys.executable, "-Sc", dump),
        cwd=tmp_path,
        env={"SLACKTIDE_ROW_STALE": "x"},
    )
    assert list(map(json.loads, done.stdout.splitlines())) == [
        {"SLACKTIDE_ROW_NO": str(number), "SLACKTIDE_ROW_SOME_VALUE": value}
        for number, value in enumerate(values)
    ]


def test_a_task_gets_only_its_partners_files_and_the_name_of_its_input(shared_cluster, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    (tmp_path / "job.toml").write_text("""
        [stage.move]
        each_input = "*.txt"
        command = 'mv "$SLACKTIDE_INPUT" moved'
        collect = "moved"
        [stage.show]
        after_each = "move"
        command = 'echo $(basename "$SLACKTIDE_INPUT") $(find . -type f | xargs cat)'
    """)
    job = shared_cluster.cli("submit", "job.toml", cwd=tmp_path).stdout.strip()
    shared_cluster.cli("wait", job)
    shown = shared_cluster.cli("logs", job, "--stage", "show").stdout
    assert shown.splitlines() == ["a.txt a", "b.txt b", "c.txt c"]


def test_other_samples_pass_a_slow_one_whose_later_task_shows_as_blocked(shared_cluster, tmp_path):
    (tmp_path / "job.toml").write_text("""
        [stage.first]
        command = 'until [ $SLACKTIDE_ROW_PACE = fast -o -e go ]; do sleep 0.05; done'
        [stage.second]
        after_each = "first"
        command = 'touch $SLACKTIDE_ROW_PACE'
    """)
    rows = [{"pace": "slow"}, {"pace": "fast"}]
    job = shared_cluster.submit(tmp_path / "job.toml", each_row=rows, cwd=tmp_path)

    def states():
        return [task["state"] for task in shared_cluster.json("status", job.id)["tasks"]]

    eventually(lambda: states() == ["running", "succeeded", "blocked", "succeeded"])
    why = shared_cluster.cli("why", job.id, "--stage", "second", "--task", 1).stdout
    assert "task 1 of stage first" in why
    (tmp_path / "go").touch()
    assert job.wait(60).state == "succeeded"


def test_after_any_and_singleton_start_when_a_job_has_failed(shared_cluster, tmp_path):
    gate = ["sh", "-c", "until [ -e go ]; do sleep 0.05; done; false"]
    first = shared_cluster.submit(gate, name="nightly", cwd=tmp_path)
    later = [
        shared_cluster.client.job(int(shared_cluster.cli("submit", *flags, "--", "true").stdout))
        for flags in (("--after-any", first.id), ("--singleton", "--name", "nightly"))
    ]
    assert [job.status().counts for job in later] == [{"blocked": 1}] * 2
    (tmp_path / "go").touch()
    assert [job.wait(60).state for job in (first, *later)] == ["failed", "succeeded", "succeeded"]
    assert shared_cluster.submit(["true"], after_any=first).wait(60).state == "succeeded"
