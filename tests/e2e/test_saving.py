"""Real agents save tasks before they give them up, and other agents go on from there."""

import shutil
import signal

from tests.harness import eventually
from tests.nodeagent.metadata import serving
from tests.nodeagent.moving import needs_criu
from tests.nodeagent.probes import GATE, finished, keeper_of, output, recorded, task_of

# Each attempt adds its node to the state that it saves. It exits with 0 after the signal.
SAVES_ITSELF = """
C=$SLACKTIDE_CHECKPOINT
seen="$(cat $C/seen 2>/dev/null) $SLACKTIDE_NODE"
save() { echo "$seen" > $C/draft && mv $C/draft $C/seen; }
trap 'save; exit 0' USR1
echo $seen
%s
echo $$ >> pids
until [ -e go ]; do sleep 0.02; done
"""


def submit_self(cluster, first="", **options):
    options = {"checkpoint": "self", "signal": "USR1", "grace": "1m", **options}
    return cluster.submit(["sh", "-c", SAVES_ITSELF % first], **options)


def begun(cluster, attempts):
    pids = cluster.folder / "pids"
    eventually(lambda: pids.exists() and pids.read_text().count("\n") >= attempts)


def finish(cluster, job):
    (cluster.folder / "go").touch()
    task = finished(job)
    assert task.state == "succeeded", task
    return task


def runs(job, node):
    task = task_of(job)
    return (task.state, task.node) == ("running", node)


def runs_on(job, node):
    eventually(lambda: runs(job, node))


def leaves_nothing(cluster, *nodes):
    folders = [
        cluster.folder / n / f for n in nodes for f in ("task-scratch", "agent-state/images")
    ]
    eventually(lambda: not [path for folder in folders for path in folder.iterdir()])
    eventually(lambda: not list((cluster.home / "state/store").glob("*/checkpoint-*")))


def test_a_tasks_own_state_follows_it_through_a_drain_a_shrink_a_notice_and_a_leaving(cluster):
    with serving() as metadata:
        cluster.start(a=1, b=0, d=0, e=0)
        cluster.config.write_text(
            f'[agent]\neviction_notices = "azure"\neviction_url = "{metadata.url}"\n'
        )
        cluster.start_agent("c", 0)
        job = submit_self(cluster, stdout=cluster.folder / "out")
        causes = {
            "b": lambda: cluster.client.drain("a", deadline=0),
            "c": lambda: cluster.set_cores("b", 0),
            "d": lambda: metadata.announce(30),
            "e": lambda: cluster.agents["d"].send_signal(signal.SIGQUIT),
        }
        for count, (node, cause) in enumerate(causes.items(), 1):
            begun(cluster, count)
            cluster.set_cores(node, 1)
            cause()
        begun(cluster, 5)
        finish(cluster, job)
    assert (cluster.folder / "out").read_text() == "a\na b\na b c\na b c d\na b c d e\n"
    assert cluster.agents["d"].wait(60) == 0
    leaves_nothing(cluster, *"abcde")


def test_a_task_goes_on_from_its_last_periodic_save_when_its_node_vanishes(cluster):
    cluster.start('node_lease = "3s"', a=1, b=0)
    job = submit_self(cluster, "save", checkpoint_every="1s", stdout=cluster.folder / "out")
    [process] = recorded(cluster.folder, 1)
    # A second one is begun only after the first has been reported.
    blobs = set()
    store = cluster.home / "state/store"
    eventually(lambda: blobs.update(store.glob("*/checkpoint-*")) or len(blobs) > 1)
    for victim in (cluster.agents["a"], keeper_of(cluster, "a"), process):
        victim.kill()
    cluster.set_cores("b", 1)
    begun(cluster, 2)
    assert finish(cluster, job).node == "b"
    assert (cluster.folder / "out").read_text() == "a\na b\n"


def test_the_next_agent_saves_the_folder_of_a_task_that_exited_while_there_was_none(cluster):
    cluster.start(a=1, b=0)
    trap = "trap 'touch warned; until [ -e on ]; do sleep 0.02; done; save; exit 0' USR1"
    job = submit_self(cluster, trap)
    [process] = recorded(cluster.folder, 1)
    cluster.client.drain("a", deadline=0)
    eventually((cluster.folder / "warned").exists)
    cluster.agents["a"].kill()
    (cluster.folder / "on").touch()
    process.wait(60)
    cluster.start_agent("a", 1, wait=False)
    cluster.set_cores("b", 1)
    begun(cluster, 2)
    finish(cluster, job)
    assert output(job) == "a\na b\n"
    leaves_nothing(cluster, "a", "b")


def test_a_task_that_is_killed_as_it_writes_starts_over_without_its_folder(cluster):
    cluster.start(a=1, b=0)
    job = submit_self(cluster, "trap 'echo half > $C/seen' USR1", grace="0.5s")
    begun(cluster, 1)
    cluster.set_cores("b", 1)
    cluster.client.drain("a", deadline=0)
    begun(cluster, 2)
    assert "could not be saved" in cluster.cli("why", job.id).stdout
    finish(cluster, job)
    assert output(job) == "b\n"


@needs_criu
def test_processes_move_off_a_shrink_with_their_files(cluster):
    cluster.start(a=1, b=0)
    (cluster.folder / "sent").write_text("sent\n")
    (cluster.folder / "input").write_text("input\n")
    script = f"""
        echo tmp > "$TMPDIR/kept"; exec 3> result; echo before >&3; echo before
        touch {cluster.folder}/begun
        until [ -e {cluster.folder}/go ]; do sleep 0.02; done
        cat sent "$SLACKTIDE_INPUT" "$TMPDIR/kept" >&3; echo after
    """
    job = cluster.submit(
        ["sh", "-c", script],
        checkpoint="process",
        # Or the scheduler would first wait half a minute for the cores to come back.
        on_shrink="restart",
        cwd=None,
        scratch=True,
        file=[cluster.folder / "sent"],
        input=[cluster.folder / "input"],
        cache=True,
        collect=["result"],
    )
    eventually((cluster.folder / "begun").exists)
    cluster.set_cores("b", 1)
    cluster.set_cores("a", 0)
    runs_on(job, "b")
    [old_copy] = (cluster.folder / "a/input-cache").iterdir()
    shutil.rmtree(old_copy)
    finish(cluster, job)
    assert output(job) == "before\nafter\n"
    job.download(cluster.folder / "got")
    [result] = (cluster.folder / "got").rglob("result")
    assert result.read_text() == "before\nsent\ninput\ntmp\n"
    leaves_nothing(cluster, "a", "b")


@needs_criu
def test_a_move_is_finished_though_both_agents_are_killed_with_an_image_in_hand(cluster):
    cluster.start(a=1, b=0)
    script = f"echo before; echo $$ >> pids; {GATE}; echo after"
    job = cluster.submit(["sh", "-c", script], checkpoint="process")
    begun(cluster, 1)
    cluster.set_cores("b", 1)
    cluster.client.drain("a", deadline=0)
    for node in "ab":
        images = cluster.folder / node / "agent-state/images"
        # On a quick machine the image may come and go unseen.
        eventually(lambda images=images: list(images.glob("*/*")) or runs(job, "b"))
        cluster.agents[node].kill()
        cluster.agents[node].wait()
        cluster.start_agent(node, 1, wait=False)
    runs_on(job, "b")
    finish(cluster, job)
    assert (output(job), (cluster.folder / "pids").read_text().count("\n")) == (
        "before\nafter\n",
        1,
    )
    leaves_nothing(cluster, "a", "b")


@needs_criu
def test_a_task_that_cannot_be_saved_starts_over_unless_it_may_run_only_once(cluster):
    cluster.start('checkpoint_quota = "16K"', a=2, b=0)
    script = ["sh", "-c", f"echo $SLACKTIDE_NODE; echo $$ >> pids; {GATE}"]
    ordinary = cluster.submit(script, checkpoint="process")
    once = cluster.submit(script, checkpoint="process", at_most_once=True)
    begun(cluster, 2)
    cluster.set_cores("b", 2)
    cluster.client.drain("a", deadline=0)
    runs_on(ordinary, "b")
    refusals = "SELECT count(*) FROM tasks WHERE instr(record, CAST('checkpoint_quota' AS BLOB))"
    eventually(lambda: cluster.journal_says(refusals) == 2)
    assert (finish(cluster, ordinary).attempts, output(ordinary)) == (2, "b\n")
    assert (finish(cluster, once).attempts, output(once)) == (1, "a\n")
    leaves_nothing(cluster, "a", "b")
