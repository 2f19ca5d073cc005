import json
import os
import pty
import signal
import subprocess

from tests.harness import SLACKTIDE, eventually

NOWHERE = ("--require", "planet=mars")


def start(cluster, *arguments, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    env = {**cluster.env, "TERM": "xterm"}
    return subprocess.Popen([*SLACKTIDE, *arguments], env=env, cwd=cluster.folder, **streams)


def submit(cluster, *arguments):
    printed = cluster.cli("submit", *arguments).stdout
    assert printed == f"{int(printed)}\n"
    return int(printed)


def newest_job(cluster):
    return cluster.client.job(next(cluster.client.jobs()).id)


def test_run_passes_both_streams_through_as_bytes_and_exits_with_the_tasks_code(shared_cluster):
    line = r"printf 'out\377\033[0m'; printf err >&2; exit 7"
    with start(shared_cluster, "run", "--shell", line) as run:
        assert run.communicate() == (b"out\xff\x1b[0m", b"err")
    assert run.returncode == 7


def test_a_command_keeps_its_own_flags(shared_cluster):
    done = shared_cluster.cli("run", "--name", "mine", "echo", "--name", "x.toml", "--", "--help")
    assert done.stdout == "--name x.toml -- --help\n"


def test_run_says_why_a_command_could_not_start(shared_cluster):
    done = shared_cluster.cli("run", "--", "no-such-program", status=None)
    assert done.returncode != 0
    assert "no-such-program" in done.stderr


def test_run_says_why_it_waits_and_ctrl_c_cancels(shared_cluster):
    with start(shared_cluster, "run", *NOWHERE, "--", "true") as run:
        assert b"planet" in next(line for line in run.stderr if b"is pending" in line)
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
    assert newest_job(shared_cluster).wait().state == "cancelled"


def test_run_cancels_its_job_when_nobody_reads_it_any_more(shared_cluster):
    with start(shared_cluster, "run", "--shell", "while echo y; do sleep 0.01; done") as run:
        assert run.stdout.readline() == b"y\n"
        run.stdout.close()
        assert (run.stderr.read(), run.wait()) == (b"", 141)
    assert newest_job(shared_cluster).wait().state == "cancelled"


def test_a_job_file_takes_flags_on_either_side(shared_cluster):
    (shared_cluster.folder / "two.toml").write_text(
        "command = 'echo $SLACKTIDE_STAGE $SLACKTIDE_TASK $WORD'\n"
        "[stage.last]\nafter = ['first']\n[stage.first]\narray = '1-2'\n"
    )
    job = submit(shared_cluster, "--env", "WORD=hi", "two.toml", "--wait")
    logs = shared_cluster.cli("logs", job)
    assert logs.stdout == "first 1 hi\nfirst 2 hi\nlast 1 hi\n"
    assert "==> first 2 <==" in logs.stderr
    assert shared_cluster.cli("logs", job, "--stage", "first", "--task", 2).stdout == "first 2 hi\n"
    assert "no task 3" in shared_cluster.cli("logs", job, "--task", 3, status=2).stderr


def test_a_failure_is_reported_and_retry_reruns_only_what_failed(shared_cluster):
    line = "test $SLACKTIDE_TASK = 1 -o -e mended || exit 3"
    job = submit(shared_cluster, "--array", "1-2", "--shell", line)
    assert f"job {job} failed" in shared_cluster.cli("wait", job, status=1).stderr
    (task,) = shared_cluster.json("status", job, "--state", "failed")["tasks"]
    assert (task["stage"], task["index"], task["exit_code"]) == ("main", 2, 3)
    (shared_cluster.folder / "mended").touch()
    shared_cluster.cli("retry", job, "--wait")
    assert [task["attempts"] for task in shared_cluster.json("status", job)["tasks"]] == [1, 2]


def test_listings_are_tables_or_json(shared_cluster):
    name = "[bold]" + "long " * 30 + ":smile:"
    job = submit(shared_cluster, "--wait", "--name", name, "--", "true")
    assert shared_cluster.cli("jobs").stdout.splitlines()[1].endswith(name)
    assert shared_cluster.json("jobs", "--state", "Succeeded,failed")[0]["id"] == job
    status = shared_cluster.json("status", job)
    assert (status["id"], status["state"], status["queue"]) == (job, "succeeded", "short")
    assert {"node", "attempts", "exit_code", "reason"} <= status["tasks"][0].keys()
    assert "main      1  succeeded" in shared_cluster.cli("status", job).stdout
    nodes = [(n["name"], n["state"], n["cores"]) for n in shared_cluster.json("nodes")]
    assert repr(nodes) == "[('n1', 'ready', 4), ('n2', 'ready', 4)]"
    assert "SHRINKS/DAY" in shared_cluster.cli("nodes").stdout
    guarantees = {q["name"]: q["guarantee"]["cores"] for q in shared_cluster.json("queues")}
    assert guarantees == {"short": 4.8, "long": 3.2}
    assert "4.8/" in shared_cluster.cli("queues").stdout


def test_status_of_a_large_job_says_that_there_are_more_tasks(shared_cluster):
    job = submit(shared_cluster, "--array", "1-1500", *NOWHERE, "--", "true")
    done = shared_cluster.cli("status", job, "--json")
    status = json.loads(done.stdout)
    assert (len(status["tasks"]), status["more_tasks"]) == (1000, True)
    assert status["counts"] == {"pending": 1500}
    assert "--all" in done.stderr
    assert len(shared_cluster.json("status", job, "--all")["tasks"]) == 1500
    shared_cluster.cli("cancel", job)


def test_why_gives_the_limit_and_its_remedy_or_the_place_and_its_chance(shared_cluster):
    done = shared_cluster.cli("submit", "--cores", 64, "--", "true")
    assert done.stderr.startswith("warning: ")
    wide, placed = int(done.stdout), shared_cluster.submit(["sleep", "600"])
    told = shared_cluster.cli("why", wide).stdout
    assert "64" in told
    assert "Remedy:" in told
    node = eventually(lambda: next(placed.tasks(state="running"), None)).node
    told = shared_cluster.cli("why", placed.id).stdout
    for part in (f"running on {node}", "Chance:", "Nodes weighed:", "Story:"):
        assert part in told
    assert shared_cluster.json("why", "--node", node)["node"]["used"]["cores"] == 1
    shared_cluster.cli("cancel", wide, placed.id)
    placed.wait()


def test_an_unknown_id_is_bad_input_and_changes_nothing(shared_cluster):
    job = submit(shared_cluster, *NOWHERE, "--", "true")
    for command in ("cancel", "wait", "hold"):
        assert "9999" in shared_cluster.cli(command, job, 9999, status=2).stderr
    status = shared_cluster.client.job(job).status()
    assert (status.state, status.held) == ("pending", False)
    shared_cluster.cli("cancel", job)


def test_many_jobs_are_held_up_to_one_that_has_ended_and_each_failure_is_named(shared_cluster):
    client = shared_cluster.client
    jobs = client.submit_many([["true"]] * 25, cores=999)
    ids = [job.id for job in jobs]
    jobs[3].cancel()
    said = shared_cluster.cli("hold", *ids, status=1).stderr
    assert said.count("held until") == 3
    assert f"job {ids[3]} has already ended" in said
    assert [job.id for job in jobs if job.status().held] == ids[:3]
    client.cancel(jobs)
    said = shared_cluster.cli("wait", *ids, status=1).stderr
    assert (said.count("was cancelled"), said.count("main 1 cancelled")) == (25, 20)


def test_wait_draws_a_progress_bar_on_a_terminal(shared_cluster):
    job = shared_cluster.submit(None, shell="until [ -e seen ]; do sleep 0.05; done", name="[b]x")
    screen, terminal = pty.openpty()
    with start(shared_cluster, "wait", str(job.id), stderr=terminal) as wait:
        shown = b""
        for expected in (b"0/1", b"1/1"):
            while expected not in shown:
                shown += os.read(screen, 4096)
            (shared_cluster.folder / "seen").touch()
        assert wait.wait() == 0
    os.close(screen)
    os.close(terminal)
    assert b"[b]x" in shown


def test_an_operator_drains_holds_reprioritises_and_reloads(cluster):
    cluster.start(n1=1)
    cluster.cli("drain", "n1", "--reason", "new disk", "--wait")
    assert "new disk" in cluster.cli("nodes").stdout
    job = submit(cluster, "--", "true")
    cluster.cli("hold", job)
    cluster.cli("priority", job, 1)
    cluster.cli("undrain", "n1")
    status = cluster.json("status", job)
    assert (status["state"], status["held"], status["priority"]) == ("pending", True, 1)
    cluster.cli("release", job)
    cluster.cli("wait", job)
    cluster.config.write_text("[queue.all]\n")
    cluster.cli("reload")
    assert "all" in cluster.cli("queues").stdout


def test_an_invite_logs_one_person_in_and_only_to_its_own_server(shared_cluster, cluster, tmp_path):
    invite = shared_cluster.cli("invite", "user", "ana").stdout.strip()
    home = tmp_path / "ana"
    stranger = {"SLACKTIDE_SERVER": cluster.start().address}
    refusal = shared_cluster.cli("login", invite, home=home, env=stranger, status=1)
    assert "the secret was not sent" in refusal.stderr
    assert "home of a server" in shared_cluster.cli("login", invite, status=1).stderr
    shared_cluster.cli("login", invite, home=home)
    assert (home / "client.json").stat().st_mode & 0o077 == 0
    job = int(shared_cluster.cli("submit", *NOWHERE, "--", "true", home=home).stdout)
    assert [listed["id"] for listed in shared_cluster.json("jobs", "--user", "ana")] == [job]
    shared_cluster.cli("cancel", job, home=home)
    shared_cluster.cli("login", invite, home=tmp_path / "again", status=1)
