"""The Compose cluster, driven from outside by the commands that the docs give."""

import os
import re
import ssl
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from docker.errors import APIError

from tests.engine import check_tasks_find_no_secret
from tests.harness import LiveCluster, eventually

ROOT = Path(__file__).parents[2]
WAIT_FOR_GO = "echo started; until [ -e /tmp/{0} ]; do sleep 0.2; done; echo finished"
QUICK = """
[acquirer]
size = 3
advertise = "rm:7450"
state_dir = "/var/lib/slacktide-acquirer"
swap_fraction = 0.34
poll_every = "500ms"
review_every = "3s"
judge_after = "3s"
drain_deadline = "3s"
[acquirer.node]
cores = 1
label = {{ kind = "pool" }}
[acquirer.docker]
image = "{image}"
network = "{project}_default"
agent_args = ["--run-as=slacktide"]
"""


class Compose(LiveCluster):
    def __init__(self, folder, engine, image):
        super().__init__(folder)
        self.engine = engine
        self.project = f"slacktide-test-{uuid.uuid4().hex[:8]}"
        self.config.write_text(QUICK.format(image=image, project=self.project))
        self.config.chmod(0o644)
        self.env |= {
            "COMPOSE_PROJECT_NAME": self.project,
            "SLACKTIDE_IMAGE": image,
            "SLACKTIDE_CONFIG": str(self.config),
            "SLACKTIDE_PUBLISH": "127.0.0.1:0",
            "SLACKTIDE_PUBLISH_HTTP": "127.0.0.1:0",
            "SLACKTIDE_PUBLISH_STANDBY": "127.0.0.1:0",
            "SLACKTIDE_AGENT_CPUS": "1",
        }

    def command(self, *arguments):
        return [sys.executable, "-m", "deploy.cluster", *map(str, arguments)]

    def make(self, *arguments):
        done = subprocess.run(
            self.command(*arguments), cwd=ROOT, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    def containers(self):
        """The running ones, by host name."""
        on_network = {"network": f"{self.project}_default"}
        found = self.engine.containers.list(filters=on_network, ignore_removed=True)
        return {each.attrs["Config"]["Hostname"]: each for each in found}

    def update(self, node, limit):
        subprocess.run(["docker", "update", limit, self.containers()[node].id], check=True)

    def cores(self):
        return {node.name: node.cores for node in self.client.nodes() if node.state == "ready"}

    def pool(self):
        return {name for name in self.cores() if name.startswith("pool-")}

    def tasks(self, job):
        return self.json("status", job)["tasks"]


def printed_in(container, script):
    """The SDK's `exec_run` loses output that has arrived by the time that it reads the headers."""
    command = ["docker", "exec", container.id, "sh", "-c", script]
    return subprocess.run(command, stdout=subprocess.PIPE).stdout


@pytest.fixture
def compose(tmp_path, docker_engine, agent_image):
    cluster = Compose(tmp_path, docker_engine, agent_image)
    yield cluster
    cluster.close()
    cluster.make("down", "--volumes")
    assert not docker_engine.networks.list(f"{cluster.project}_default")
    assert not docker_engine.volumes.list(filters={"name": cluster.project})


def test_jobs_outlast_a_shrink_and_the_swap_of_the_least_stable_container(compose):
    compose.make("up", "--acquirer")
    assert compose.cli("run", "--scratch", "--", "hostname").stdout.strip() in compose.containers()
    eventually(lambda: len(compose.pool()) == 3, timeout=180)
    pool = compose.pool()

    # These fill the pool, so the next task lands on an agent of the Compose file.
    flags = ("--scratch", "--require", "kind=pool", "--array", "1-3")
    in_pool = int(compose.cli("submit", *flags, "--shell", WAIT_FOR_GO.format("swapped")).stdout)
    eventually(lambda: [task["state"] for task in compose.tasks(in_pool)] == ["running"] * 3)
    flags = ("--scratch", "--at-most-once")
    shrunk = int(compose.cli("submit", *flags, "--shell", WAIT_FOR_GO.format("grown")).stdout)
    eventually(lambda: compose.tasks(shrunk)[0]["state"] == "running")
    node = compose.tasks(shrunk)[0]["node"]

    compose.update(node, "--cpus=0.5")
    eventually(lambda: compose.tasks(shrunk)[0]["state"] == "suspended")
    container = compose.containers()[node]
    eventually(lambda: b"(bash) T" in printed_in(container, "cat /proc/*/stat"))
    container.exec_run("touch /tmp/grown")
    compose.update(node, "--cpus=1")
    compose.cli("wait", shrunk)
    assert compose.tasks(shrunk)[0]["attempts"] == 1
    assert compose.cli("logs", shrunk).stdout == "started\nfinished\n"

    unstable = min(pool)
    flapping = compose.containers()[unstable]

    def is_replaced():
        return len(compose.pool() | pool) > 3

    def shrink_and_grow_until_replaced():
        for cores in (0.5, 1):
            if is_replaced():
                return True
            try:
                flapping.update(cpu_quota=int(cores * 100_000))
            except APIError:
                # The acquirer may have deleted it since that look.
                if not is_replaced():
                    raise
            eventually(lambda cores=cores: compose.cores().get(unstable, cores) == cores)
        return False

    eventually(shrink_and_grow_until_replaced, timeout=180)
    eventually(lambda: unstable not in compose.containers())
    assert len(compose.pool()) == 3
    assert compose.pool() & pool == pool - {unstable}
    for name in compose.pool():
        compose.containers()[name].exec_run("touch /tmp/swapped")
    compose.cli("wait", in_pool)
    assert {job["state"] for job in compose.json("jobs")} == {"succeeded"}


def test_a_cluster_guards_its_tokens_follows_a_trace_and_keeps_its_jobs(compose, tmp_path):
    compose.make("up")
    (server,) = [each for each in compose.containers().values() if each.ports.get("7450/tcp")]
    assert {port["HostIp"] for port in server.ports["7450/tcp"]} == {"127.0.0.1"}
    [http] = server.ports["7460/tcp"]
    assert http["HostIp"] == "127.0.0.1"
    dashboard = ssl.get_server_certificate(("127.0.0.1", int(http["HostPort"])), timeout=60)
    assert "CERTIFICATE" in dashboard
    assert b"token" in printed_in(compose.containers()["n1"], "cat /var/lib/slacktide-node/*")
    check_tasks_find_no_secret(compose)

    trace = tmp_path / "trace.csv"
    trace.write_text("time,node,cores\n0,n2,1\n0,other,0.25\n600,n2,0.5\n1000000,n2,1\n")
    arguments = compose.command("replay", trace, "--speed", 600)
    with subprocess.Popen(arguments, cwd=ROOT, env=compose.env) as replay:
        try:
            eventually(lambda: compose.cores() == {"n1": 0.25, "n2": 0.5, "n3": 1})
        finally:
            replay.terminate()
    eventually(lambda: compose.cores() == {"n1": 1, "n2": 1, "n3": 1})

    # As release 0.1.0 left its volumes.
    for name in ("n1", "n2", "n3"):
        printed_in(compose.containers()[name], "chown -R slacktide /var/lib/slacktide")
    compose.make("down")
    assert os.listdir(compose.home) == []
    (compose.home / "client.json").write_text("a login to another cluster")
    other_home = compose.home / f"compose-{compose.project}"
    assert f"export SLACKTIDE_HOME={other_home}" in compose.make("up").stderr
    assert (compose.home / "client.json").read_text() == "a login to another cluster"
    assert [job["state"] for job in compose.json("jobs", home=other_home)] == ["succeeded"]
    compose.cli("run", "--scratch", "--", "true", home=other_home)


def test_a_task_outlives_the_container_of_the_leading_server(compose):
    del compose.env["SLACKTIDE_CONFIG"]
    compose.env["SLACKTIDE_POSTGRES_IMAGE"] = os.environ.get("SLACKTIDE_POSTGRES_IMAGE", "")
    compose.make("up", "--failover")
    job = int(compose.cli("submit", "--scratch", "--shell", WAIT_FOR_GO.format("go")).stdout)
    eventually(lambda: compose.tasks(job)[0]["state"] == "running")
    standby = compose.containers()["standby"]
    eventually(lambda: re.search(b'event=(serving|"standing by")', standby.logs()))

    compose.containers()["rm"].kill()

    compose.cli("run", "--scratch", "--", "true")
    compose.containers()[compose.tasks(job)[0]["node"]].exec_run("touch /tmp/go")
    compose.cli("wait", job)
    assert compose.tasks(job)[0]["attempts"] == 1
    assert compose.cli("logs", job).stdout == "started\nfinished\n"
    assert b"event=serving" in standby.logs()
