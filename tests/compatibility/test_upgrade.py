"""A cluster of the last release, with work in every state, is upgraded in place."""

import random
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from slacktide import __version__
from slacktide._formats.bundles import SMALL_BUNDLE_BYTES
from tests.harness import MARK, SLACKTIDE, eventually
from tests.nodeagent.probes import GATE, keeper_of, output

ROOT = Path(__file__).parents[2]
RELEASE_COMMIT = "5410831"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


class Installation:
    """A virtual environment that borrows our libraries, so that it needs no network."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin/python"
        own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        libraries = (path for path in sys.path if Path(path).name == "site-packages")
        (own / "libraries.pth").write_text("\n".join(libraries))

    def install(self, source):
        flags = "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"
        run(self.python, "-m", "pip", "install", *flags, source)


@pytest.fixture
def release(tmp_path):
    try:
        archive = run("git", "-C", ROOT, "archive", RELEASE_COMMIT).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a clone with the commit of the last release")
    (source := tmp_path / "release").mkdir()
    run("tar", "-xC", source, input=archive)
    return source


def restart(process, start):
    process.terminate()
    assert process.wait(60) == 0
    start()


def test_every_job_is_whole_and_no_running_task_starts_over(cluster, release, tmp_path):
    installed = Installation(tmp_path / "venv")
    installed.install(release)
    cluster.program = in_place = [installed.python, "-P", "-m", "slacktide"]
    assert cluster.cli("--version").stdout == "slacktide 0.1.0\n"
    cluster.start(n1=4)

    def submit(script, *flags):
        mark = f"--env={MARK}={cluster.env[MARK]}"
        return cluster.client.job(
            int(cluster.cli("submit", mark, *flags, "--shell", script).stdout)
        )

    (tmp_path / "sent").write_text("sent\n")
    (tmp_path / "large").write_bytes(large := random.Random(1).randbytes(SMALL_BUNDLE_BYTES))
    files = "--file", "sent", "--file", "large", "--collect", "out", "--collect", "large"
    finished = submit("seq 5000; tr a-z A-Z <sent >out", *files)
    failed = submit(f"echo trouble >&2; test -e {tmp_path}/go")
    assert [finished.wait().state, failed.wait().state] == ["succeeded", "failed"]
    gate = f"echo $$ >>{tmp_path}/starts; echo before; (cd {tmp_path}; {GATE}); echo after"
    running = [submit(gate), submit(f"{gate}; cat sent sent >out", *files)]
    early = submit(f"until test -e {tmp_path}/early; do sleep 0.02; done; cp sent out", *files)
    doomed = submit("sleep 600")
    starts = tmp_path / "starts"
    eventually(lambda: starts.exists() and len(starts.read_text().split()) == 2)
    eventually(lambda: all("running" in job.status().counts for job in (early, doomed)))
    waiting = submit("echo $SLACKTIDE_TASK; cp sent out", "--array", "1-3", *files)
    old_keeper = keeper_of(cluster, "n1")

    # This checkout stands for the machines that are upgraded while the worker is not.
    cluster.program = SLACKTIDE
    assert cluster.start_agent("too-soon", 0, wait=False).wait(60) == 1
    assert "upgrade the server first" in cluster.log("too-soon")
    restart(cluster.server, cluster.start_server)
    cluster.wait_for_node("n1", "draining")
    reason = f"its agent is of release 0.1.0, and must be of the server's, {__version__}"
    assert reason in " ".join(cluster.cli("nodes").stdout.split())
    assert [output(job) for job in running] == ["before\n"] * 2
    for cores, state in ((0, "suspended"), (4, "running")):
        cluster.set_cores("n1", cores)
        eventually(lambda: all(state in j.status().counts for j in running))  # noqa: B023
    doomed.cancel()
    (tmp_path / "early").touch()
    assert [doomed.wait(60).state, early.wait(60).state] == ["cancelled", "succeeded"]
    assert waiting.status().counts == {"pending": 3}

    installed.install(ROOT)
    cluster.program = in_place
    restart(cluster.server, cluster.start_server)
    restart(cluster.agents["n1"], lambda: cluster.start_agent("n1", 3, wait=False))
    eventually(lambda: cluster.client.nodes()[0].cores == 3)
    # Until its tasks have ended, the old keeper stays, and gets no new ones.
    eventually(lambda: "older release" in cluster.cli("nodes").stdout)
    assert waiting.status().state == "pending"
    (tmp_path / "go").touch()

    failed.retry()
    for job in (*running, waiting, failed):
        assert job.wait(120).state == "succeeded"
    assert len(starts.read_text().split()) == 2
    for job in running:
        assert ([task.attempts for task in job.tasks()], output(job)) == ([1], "before\nafter\n")
    assert output(finished).split() == [str(n) for n in range(1, 5001)]
    assert output(waiting) == "1\n2\n3\n"
    collected = {
        (finished, "out"): "SENT\n",
        (early, "out"): "sent\n",
        (running[1], "out"): "sent\nsent\n",
        (waiting, "main/3/out"): "sent\n",
    }
    for (job, name), text in collected.items():
        job.download(folder := tmp_path / f"job-{job.id}")
        assert (folder / name).read_text() == text
        assert (folder / name).with_name("large").read_bytes() == large
    assert keeper_of(cluster, "n1").pid != old_keeper.pid
    assert cluster.cli("run", "--", "echo", "hello").stdout == "hello\n"
