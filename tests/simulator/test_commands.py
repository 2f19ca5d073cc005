import csv
import json
import os
import re
import subprocess
import sys

import pytest

from slacktide_simulator.export import export
from slacktide_simulator.readers.workload import read_workload

FILES = ("--capacity", "capacity.csv", "--workload", "workload.csv")
HEADER = "job,submit,cores,estimate,duration\n"


@pytest.fixture
def cli(cluster):
    """Runs commands in a folder with a node that dips and a job that is hit. No server runs."""
    (cluster.folder / "capacity.csv").write_text("time,node,cores\n0,a,2\n60,a,1\n70,a,2\n")
    (cluster.folder / "workload.csv").write_text(HEADER + "1,0,2,100,100\n<b>wide,0,9,1,1\n")
    return cluster.cli


def test_simulate_prints_one_json_document_and_its_remarks_apart(cli):
    done = cli("simulate", *FILES, "--on-shrink", "restart", "--json")
    expected = {
        "jobs": 1,
        "mean_jct": 170,
        "p90_jct": 170,
        "useful_core_seconds": 200,
        "wasted_core_seconds": 120,
    }
    assert json.loads(done.stdout).items() >= expected.items()
    assert "Skipped 1 job with a task wider than any node" in done.stderr


def test_a_configuration_sets_the_policy_and_flags_override_it(cli, tmp_path):
    (tmp_path / "try.toml").write_text('[scheduling]\norder = "fair"\non_shrink = "restart"\n')
    result = json.loads(
        cli("simulate", *FILES, "--config", "try.toml", "--order", "fifo", "--json").stdout
    )
    assert (result["order"], result["on_shrink"]) == ("fifo", "restart")


def test_compare_varies_only_what_is_not_given(cli):
    rows = json.loads(cli("compare", *FILES, "--order", "fifo", "--json").stdout)
    assert {row["order"] for row in rows} == {"fifo"}
    assert [row["placement"] for row in rows[::2]] == ["blind", "slacksched", "levels", "oracle"]
    assert [row["mean_jct"] for row in rows[:2]] == [170, 110]


def test_a_report_stands_alone_and_keeps_names_as_text(cli, tmp_path):
    table = cli("compare", *FILES, "--report", "report.html").stdout
    page = (tmp_path / "report.html").read_text()
    assert len(table.splitlines()) == 11
    assert page.count('role="img"') == 5
    assert "&lt;b&gt;wide" in page
    assert not re.search(r"<b>|<script|src=|href=|\bnan\b", page)


def test_a_report_can_be_made_of_jobs_that_take_no_time(cli, tmp_path):
    (tmp_path / "workload.csv").write_text(HEADER + "1,0,1,,0\n")
    cli("simulate", *FILES, "--placement", "blind", "--report", "report.html")
    assert "makes no forecasts" in (tmp_path / "report.html").read_text()


def test_with_no_files_the_inputs_are_generated_alike_in_every_process(cli):
    arguments = ("simulate", "--pool", "3", "--json")
    first, second = (cli(*arguments, env={"PYTHONHASHSEED": seed}) for seed in "12")
    assert first.stdout == second.stdout
    assert json.loads(first.stdout)["jobs"] > 20
    assert "No --workload was given" in first.stderr


def test_tasks_that_end_at_one_instant_do_so_in_the_same_order_in_every_process(cli, tmp_path):
    nodes = "".join(f"0,node-{number},1\n" for number in range(8))
    (tmp_path / "capacity.csv").write_text("time,node,cores\n" + nodes)
    (tmp_path / "workload.csv").write_text(HEADER + "".join(f"{n},0,1,,60\n" for n in range(8)))
    script = (
        "import pathlib; from slacktide_simulator import engine, scenario; "
        "from slacktide_simulator.readers import capacity, workload; "
        "run = engine.Simulation(scenario.Scenario("
        "capacity.read_capacity(pathlib.Path('capacity.csv')), "
        "workload.read_workload(pathlib.Path('workload.csv'))), "
        "lambda: print(list(run._jobs))); run.run()"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=tmp_path, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(printed) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--acquirer", "recent"), "--pool N"),
        ((*FILES, "--pool", "2"), "only 1 node"),
        ((*FILES, "--report", "workload.csv"), "would overwrite"),
        ((*FILES, "--report", "nowhere/report.html"), "folder does not exist"),
        (("--capacity", "missing.csv"), "missing.csv: cannot read it"),
        (("--capacity", "workload.csv"), "must name time, node, cores"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(cli, arguments, message):
    assert message in cli("simulate", *arguments, status=2).stderr


@pytest.mark.parametrize("command", ["simulate", "compare"])
def test_a_workload_that_can_never_finish_exits_1(cli, tmp_path, command):
    (tmp_path / "capacity.csv").write_text("time,node,cores\n0,a,2\n60,a,1\n")
    done = cli(command, *FILES, status=1)
    assert "1 job can never finish" in done.stderr
    assert not done.stdout


def test_an_exported_cluster_can_be_simulated(cluster, tmp_path):
    cluster.start(n1=2)
    nap = [sys.executable, "-c", "import time; time.sleep(0.2)"]
    (tmp_path / "job.toml").write_text(
        f"name = '=SUM(1,2)'\n[stage.map]\ncommand = {json.dumps(nap)}\narray = '1-2'\n"
        "estimate = '5s'\ncores = 0.5\ncheckpoint = 'self'\n"
        "[stage.reduce]\ncommand = ['false']\nafter = ['map']\n"
        "[stage.never]\ncommand = ['true']\nafter = ['reduce']\n"
    )
    cluster.cli("submit", "--wait", "job.toml", status=1)
    cluster.cli("export", "out")

    with (tmp_path / "out" / "workload.csv").open() as file:
        assert {row["name"] for row in csv.DictReader(file)} == {"'=SUM(1,2)"}
    (job,) = read_workload(tmp_path / "out" / "workload.csv").jobs
    first, second = job.stages
    assert (job.name, job.tasks, second.after) == ("=SUM(1,2)", 3, [first.name])
    assert (first.millicores, first.estimate_seconds, second.estimate_seconds) == (500, 5, None)
    assert (first.checkpoint, second.checkpoint) == ("self", None)
    ran = [task.run_seconds for task in cluster.client.job(1).tasks(stage="map")]
    assert first.durations == pytest.approx(ran, abs=0.001)
    result = cluster.json("simulate", *FILES, cwd=tmp_path / "out")
    longest_path = max(first.durations) + second.durations[0]
    assert result["mean_jct"] == pytest.approx(longest_path, abs=0.01)

    assert "exists already" in cluster.cli("export", "out", status=2).stderr
    assert "0 finished jobs" in cluster.cli("export", "new", "--since", "now").stderr
    assert "0 finished jobs" not in cluster.cli("export", "old", "--since", "2020-01-31").stderr


def test_an_export_takes_no_call_for_each_job_or_for_tasks_that_never_ran(cluster, monkeypatch):
    client = cluster.start(n1=2).client
    client.wait_all(client.submit_many([["true"]] * 20, cwd=cluster.folder))
    client.cancel(client.submit_many([["true"]] * 20, array="1-5000", hold=True))
    connection, sent = client._connection, []
    call = connection.call
    monkeypatch.setattr(
        connection, "call", lambda *a, **k: sent.append(type(a[2]).__name__) or call(*a, **k)
    )
    export(connection, cluster.folder / "out", None)
    assert {"GetJobRequest", "ListTasksRequest"}.isdisjoint(sent)
    assert len(read_workload(cluster.folder / "out" / "workload.csv").jobs) == 20
