"""An agent through shrinks, restarts, partitions and its own end."""

import fcntl
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from slacktide_nodeagent.keeper.cgroup import remove_tree
from tests.harness import SLACKTIDE, eventually
from tests.nodeagent.probes import (
    GATE,
    UNRULY,
    alive,
    all_frozen,
    finished,
    keeper_of,
    none_frozen,
    output,
    recorded,
    task_of,
)

QUICK = '[agent]\nkill_grace = "300ms"\n'
# No process of it forks while it waits, so the test can know them all.
STEADY = ["sh", "-c", UNRULY + "read line < fifo"]


def start_steady(cluster, **options):
    os.mkfifo(cluster.folder / "fifo")
    job = cluster.submit(STEADY, **options)
    tree = recorded(cluster.folder, 4)
    eventually(lambda: task_of(job).state == "running")
    return job, tree


def let_finish(cluster, job):
    (cluster.folder / "fifo").write_text("go\n")
    task = finished(job)
    return task.state, task.attempts


def end_agent(cluster, number, name="n1"):
    cluster.agents[name].send_signal(number)
    return cluster.agents[name].wait(60)


def has_left_or_said_why_not(cluster):
    """An agent waits only briefly for the server, and says so if that was too short."""
    return cluster.client.nodes()[0].state == "lost" or "did not answer" in cluster.log("n1")


def cores_of(cluster, name="n1"):
    return next((node.cores for node in cluster.client.nodes() if node.name == name), None)


def test_a_node_stays_usable_from_16_cores_to_4_to_0_and_back(cluster):
    cluster.start('[scheduling]\nmemory_per_core = "1M"\n', n1=16)
    script = "echo $$ >> pids; exec flock -s gate true"
    with open(cluster.folder / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        job = cluster.submit(["sh", "-c", script], array="1-8", cores=2, at_most_once=True)
        tasks = recorded(cluster.folder, 8)
        for cores, running in ((4, 2), (0, 0), (16, 8)):
            cluster.set_cores("n1", cores)
            eventually(lambda n=running: sum(none_frozen([task]) for task in tasks) == n)
            eventually(lambda n=running: job.status().counts.get("running", 0) == n)
    assert job.wait(120).state == "succeeded"
    assert {task.attempts for task in job.tasks()} == {1}


def test_cores_go_back_and_tasks_resume_while_the_server_is_away(cluster):
    job, tree = start_steady(cluster.start(QUICK, n1=1))
    cluster.server.kill()
    cluster.server.wait()
    cluster.set_cores("n1", 0)
    eventually(lambda: all_frozen(tree))
    cluster.set_cores("n1", 1)
    eventually(lambda: none_frozen(tree))
    cluster.start_server()
    assert let_finish(cluster, job) == ("succeeded", 1)


def test_tasks_freeze_when_the_server_is_away_past_the_lease_and_lose_nothing(cluster):
    job, tree = start_steady(cluster.start('node_lease = "4s"\n' + QUICK, n1=1))
    cluster.server.kill()
    cluster.server.wait()
    eventually(lambda: all_frozen(tree))
    cluster.start_server()
    eventually(lambda: none_frozen(tree))
    assert let_finish(cluster, job) == ("succeeded", 1)


def test_tasks_that_end_while_the_agent_is_dead_ran_once_and_report_in_full(cluster):
    cluster.start(n1=3)
    script = f"echo $$ >> pids; {GATE}; echo from $SLACKTIDE_TASK; exit $SLACKTIDE_TASK"
    job = cluster.submit(["sh", "-c", script], array="0-2")
    tasks = recorded(cluster.folder, 3)
    end_agent(cluster, signal.SIGKILL)
    (cluster.folder / "go").touch()
    eventually(lambda: not any(map(alive, tasks)))
    cluster.start_agent("n1", 3)
    job.wait(120)
    assert [(task.exit_code, task.attempts) for task in job.tasks()] == [(0, 1), (1, 1), (2, 1)]
    assert output(job) == "from 0\nfrom 1\nfrom 2\n"


def test_sigterm_leaves_tasks_for_the_next_agent_with_their_holds(cluster):
    job, tree = start_steady(cluster.start(QUICK, n1=1), at_most_once=True)
    cluster.set_cores("n1", 0)
    eventually(lambda: all_frozen(tree))
    assert end_agent(cluster, signal.SIGTERM) == 0
    assert "tasks keep running" in cluster.log("n1")
    assert all_frozen(tree)
    cluster.start_agent("n1", 1)
    eventually(lambda: none_frozen(tree))
    assert let_finish(cluster, job) == ("succeeded", 1)


@pytest.mark.parametrize(
    ("flags", "number"), [((), signal.SIGQUIT), (("--leave-on-exit",), signal.SIGTERM)]
)
def test_leaving_hands_tasks_back_at_once_and_leaves_no_process(cluster, flags, number):
    cluster.start(QUICK).start_agent("n1", 1, *flags)
    job, _ = start_steady(cluster)
    assert end_agent(cluster, number) == 0
    assert [process.pid for process in cluster.processes()] == [cluster.server.pid]
    # The agent waits only briefly for the server's commit. The lease is five minutes.
    eventually(lambda: task_of(job).state == "pending")
    assert cluster.log("server").count("node joined") == 1


def test_an_agent_whose_keeper_is_shut_down_with_it_still_hands_its_tasks_back(cluster):
    cluster.start('[agent]\nkill_grace = "1m"').start_agent("n1", 1, "--leave-on-exit")
    job = cluster.submit(["sh", "-c", "trap '' TERM; echo $$ > pids; exec sleep 600"])
    recorded(cluster.folder, 1)
    cluster.agents["n1"].terminate()
    eventually(lambda: "leaving the cluster" in cluster.log("n1"))
    keeper_of(cluster, "n1").terminate()
    assert cluster.agents["n1"].wait(60) == 0
    # It waits only briefly for the server, and says so if that was too short.
    eventually(lambda: task_of(job).state == "pending" or "did not answer" in cluster.log("n1"))


def test_an_agent_whose_keeper_was_shut_down_just_before_it_hands_its_tasks_back(cluster):
    cluster.start().start_agent("n1", 1, "--leave-on-exit")
    job = cluster.submit(["sh", "-c", "echo $$ > pids; exec sleep 600"])
    recorded(cluster.folder, 1)
    keeper_of(cluster, "n1").terminate()
    eventually(lambda: "the keeper died" in cluster.log("n1"))
    cluster.agents["n1"].terminate()
    assert cluster.agents["n1"].wait(60) == 0
    eventually(lambda: task_of(job).state == "pending" or "did not answer" in cluster.log("n1"))


def test_an_agent_that_is_told_to_leave_before_its_welcome_still_tells_the_server(cluster):
    cluster.start(n1=1).agents["n1"].kill()
    cluster.wait_for_node("n1", "silent")
    cluster.server.send_signal(signal.SIGSTOP)
    agent = cluster.start_agent("n1", 1, wait=False)
    eventually(lambda: cluster.log("n1").count("event=starting") == 2)
    agent.send_signal(signal.SIGQUIT)
    eventually(lambda: "leaving the cluster" in cluster.log("n1"))
    cluster.server.send_signal(signal.SIGCONT)
    assert agent.wait(60) == 0
    eventually(lambda: has_left_or_said_why_not(cluster))


def test_an_agent_that_connects_only_to_leave_is_given_no_task(cluster):
    job = cluster.start().submit(["true"])
    cluster.server.send_signal(signal.SIGSTOP)
    agent = cluster.start_agent("n1", 1, wait=False)
    eventually(lambda: "event=isolation" in cluster.log("n1"))
    agent.send_signal(signal.SIGQUIT)
    eventually(lambda: "leaving the cluster" in cluster.log("n1"))
    cluster.server.send_signal(signal.SIGCONT)
    assert agent.wait(60) == 0
    assert task_of(job).state == "pending"
    assert cluster.journal_says("SELECT next_attempt FROM cluster") == 1


def test_a_launch_that_an_idle_agent_misses_by_its_restart_is_sent_again(cluster):
    agent = cluster.start(n1=1).agents["n1"]
    agent.send_signal(signal.SIGSTOP)
    job = cluster.submit(["true"], at_most_once=True)
    eventually(lambda: task_of(job).state == "assigned")
    # As the agent does on SIGTERM, when it holds nothing.
    keeper = keeper_of(cluster, "n1")
    keeper.terminate()
    eventually(lambda: not alive(keeper))
    agent.kill()
    agent.wait()
    cluster.start_agent("n1", 1)
    assert finished(job).state == "succeeded"


def test_a_sigquit_while_results_are_being_handed_in_leaves_no_task_unaccounted_for(cluster):
    agent = cluster.start(n1=1).agents["n1"]
    job = cluster.submit(["sh", "-c", f"echo $$ > pids; {GATE}"])
    [task] = recorded(cluster.folder, 1)
    cluster.server.send_signal(signal.SIGSTOP)
    (cluster.folder / "go").touch()
    eventually(lambda: not task.is_running())
    agent.terminate()
    # Nothing shows that it waits for the server. The test passes at any other moment too.
    time.sleep(0.5)
    agent.send_signal(signal.SIGQUIT)
    cluster.server.send_signal(signal.SIGCONT)
    agent.wait(60)
    assert ("leaving the cluster" in cluster.log("n1")) != ("detached" in cluster.log("n1"))
    cluster.start_agent("n1", 1)
    assert finished(job).state == "succeeded"


def test_a_farewell_that_is_lost_with_its_stream_does_not_count_as_heard(cluster):
    agent = cluster.start(n1=1).agents["n1"]
    eventually(lambda: "event=connected" in cluster.log("n1"))
    cluster.server.send_signal(signal.SIGSTOP)
    agent.send_signal(signal.SIGQUIT)
    eventually(lambda: "leaving the cluster" in cluster.log("n1"))
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()
    assert agent.wait(60) == 0
    eventually(lambda: has_left_or_said_why_not(cluster))


def test_an_agent_that_is_refused_while_it_leaves_ends_cleanly(cluster):
    cluster.start(n1=1).server.send_signal(signal.SIGSTOP)
    twin = cluster.spawn("twin", "agent", "--name", "n1", "--work-dir", "twin")
    eventually(lambda: "event=starting" in cluster.log("twin"))
    twin.send_signal(signal.SIGQUIT)
    eventually(lambda: "leaving the cluster" in cluster.log("twin"))
    cluster.server.send_signal(signal.SIGCONT)
    assert twin.wait(60) == 0
    assert "Traceback" not in cluster.log("twin")


def test_an_agent_leaves_when_its_parent_is_gone_even_with_no_server(cluster):
    parent = subprocess.Popen(["sleep", "600"], env=cluster.env)
    agent = cluster.start(QUICK).start_agent("n1", 1, "--parent-pid", parent.pid)
    start_steady(cluster)
    for process in (cluster.server, parent):
        process.kill()
        process.wait()
    assert agent.wait(60) == 0
    assert cluster.processes() == []


def test_the_tasks_of_a_dead_keeper_are_stopped_before_they_start_again(cluster):
    job, tree = start_steady(cluster.start(QUICK, n1=1))
    (cluster.folder / "pids").unlink()
    keeper_of(cluster, "n1").kill()
    recorded(cluster.folder, 4)
    assert not any(map(alive, tree))
    assert let_finish(cluster, job) == ("succeeded", 2)


def test_a_server_that_lost_its_state_gets_a_clean_node(cluster):
    _, tree = start_steady(cluster.start(QUICK, n1=1))
    cluster.server.kill()
    cluster.server.wait()
    shutil.rmtree(cluster.home)
    cluster.start_server()
    assert cluster.cli("run", "--", "echo", "new").stdout == "new\n"
    assert not any(map(alive, tree))


def test_an_agent_short_of_files_runs_fewer_tasks_at_once_and_says_so(cluster):
    cluster.start('[scheduling]\nmemory_per_core = "1M"\n')
    limited = ["sh", "-c", 'ulimit -n 256; exec "$@"', "-", *SLACKTIDE, "agent", "--cores", "200"]
    with open(cluster.folder / "n1.log", "w") as log, open(cluster.folder / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        flags = ["--name", "n1", "--work-dir", cluster.folder / "n1"]
        agent = subprocess.Popen([*limited, *flags], env=cluster.env, stderr=log)
        job = cluster.submit(["flock", "-s", "gate", "echo", "done"], array="1-200")
        eventually(lambda: "ulimit -n" in cluster.log("n1"))
    assert job.wait(120).counts == {"succeeded": 200}
    agent.terminate()
    agent.wait()


def test_an_agent_waits_for_its_server_and_newcomers_on_its_folder_or_name_are_refused(cluster):
    cluster.start_agent("n1", 1, wait=False)
    eventually(lambda: "waiting for a server" in cluster.log("n1"))
    cluster.start().wait_for_node("n1")
    same_folder = cluster.cli("agent", "--work-dir", cluster.folder / "n1", status=1)
    assert "another agent is already running" in same_folder.stderr
    same_name = cluster.cli("agent", "--name", "n1", "--work-dir", "other", status=1)
    assert "n1" in same_name.stderr.splitlines()[-1]
    assert keeper_of(cluster, "other") is None
    assert finished(cluster.submit(["true"])).state == "succeeded"


def test_a_wrong_token_ends_the_agent_with_the_next_step(cluster):
    cluster.start()
    path = cluster.home / "node.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"token": "wrong"}))
    refused = cluster.cli("agent", "--work-dir", "n1", status=1)
    assert "--join" in refused.stderr.splitlines()[-1]


def test_an_invite_is_redeemed_once_and_never_logged(cluster):
    invite = cluster.start().cli("invite", "node").stdout.strip()
    cluster.env["SLACKTIDE_HOME"] = str(cluster.folder / "elsewhere")
    cluster.start_agent("n1", 1, "--join", invite)
    stored = cluster.folder / "n1" / "agent-state" / "credentials.json"
    credentials = stored.read_text()
    for cores, flags in ((2, ("--join", invite)), (3, ())):
        end_agent(cluster, signal.SIGTERM)
        cluster.start_agent("n1", cores, *flags)
        eventually(lambda cores=cores: cores_of(cluster) == cores)
    assert stored.read_text() == credentials
    assert invite not in cluster.log("n1")


def test_cores_follow_a_command_and_network_load_follows_traffic(cluster):
    cluster.start('[agent]\nnetwork_interfaces = ["lo"]\nnetwork_bandwidth = "1M"\n')
    cluster.set_cores("n1", 3)
    flags = ("--name", "n1", "--work-dir", "n1", "--config", cluster.config)
    cluster.spawn("n1", "agent", *flags, "--cores-command", "cat n1.cores")
    eventually(lambda: cores_of(cluster) == 3)
    cluster.set_cores("n1", "many")
    eventually(lambda: "keeping the last good" in cluster.log("n1"))
    assert cores_of(cluster) == 3
    cluster.set_cores("n1", 1.5)
    eventually(lambda: cores_of(cluster) == 1.5)
    with socket.socket(type=socket.SOCK_DGRAM) as sink:
        sink.bind(("127.0.0.1", 0))

        def load_under_traffic():
            for _ in range(20):
                sink.sendto(bytes(60_000), sink.getsockname())
            return cluster.client.nodes()[0].network_load == 1

        eventually(load_under_traffic)


def test_with_no_flag_cores_follow_the_agents_affinity(cluster):
    agent = cluster.start().spawn("n1", "agent", "--name", "n1", "--work-dir", "n1")
    if (before := eventually(lambda: cores_of(cluster))) <= 1:
        pytest.skip("needs more than one core")
    os.sched_setaffinity(agent.pid, {min(os.sched_getaffinity(0))})
    eventually(lambda: cores_of(cluster) == 1)
    os.sched_setaffinity(agent.pid, os.sched_getaffinity(0))
    eventually(lambda: cores_of(cluster) == before)


@pytest.fixture
def cpu_cgroups():
    """A new cgroup v1 below the test's own, and one below that."""
    own = re.search(r":cpu(?:,cpuacct)?:/(.*)", Path("/proc/self/cgroup").read_text())
    parent = Path("/sys/fs/cgroup/cpu", own[1] if own else "none", f"test-{uuid.uuid4().hex}")
    try:
        parent.mkdir()
    except OSError:
        pytest.skip("needs root and the cpu controller of cgroup v1")
    (parent / "agent").mkdir()
    yield parent, parent / "agent"
    eventually(lambda: remove_tree(str(parent)))


def test_with_no_flag_cores_follow_the_quota_of_a_parent_cgroup(cpu_cgroups, cluster):
    parent, own = cpu_cgroups
    agent = cluster.start().spawn("n1", "agent", "--name", "n1", "--work-dir", "n1")
    before = eventually(lambda: cores_of(cluster))
    (own / "cgroup.procs").write_text(str(agent.pid))
    for quota, cores in ((50_000, 0.5), (75_000, 0.75), (-1, before)):
        (parent / "cpu.cfs_quota_us").write_text(str(quota))
        eventually(lambda cores=cores: cores_of(cluster) == cores)
