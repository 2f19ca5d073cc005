import contextlib

import pytest
from docker.errors import APIError

from tests.harness import LiveCluster, eventually

WAIT_FOR_GO = "echo started; until [ -e go ]; do sleep 0.05; done; echo finished; exit 3"


class Site:
    """A cluster, and what the engine shows of its nodes' containers."""

    def __init__(self, cluster, engine, image):
        self.cluster, self.engine, self.image = cluster, engine, image

    def submit(self, script, **options):
        return self.cluster.client.submit(shell=script, image=self.image, **options)

    def run(self, script, *flags, **options):
        return self.cluster.cli("run", "--image", self.image, *flags, "--shell", script, **options)

    def start(self, script=WAIT_FOR_GO, **options):
        job = self.submit(script, **options)
        eventually(lambda: self.output(job))
        return job

    def task(self, job):
        return self.cluster.json("status", job.id)["tasks"][0]

    def ended(self, job):
        self.cluster.cli("wait", job.id, status=None)
        return self.task(job)

    def output(self, job):
        return b"".join(chunk.stdout for chunk in job.logs()).decode()

    def containers(self):
        nodes = [path.read_text() for path in self.cluster.folder.glob("*/agent-state/node-id")]
        found = self.engine.api.containers(all=True, filters={"label": "slacktide.node-id"})
        return [each for each in found if each["Labels"]["slacktide.node-id"] in nodes]

    def states(self):
        return [each["State"] for each in self.containers()]

    def go(self):
        (scratch,) = self.cluster.folder.glob("*/task-scratch/[0-9]*")
        (scratch / "go").touch()

    def close(self):
        self.cluster.close()
        for each in self.containers():
            # A runner that outlived its keeper by a moment may have begun to remove it.
            with contextlib.suppress(APIError):
                self.engine.api.remove_container(each["Id"], force=True)
        eventually(lambda: not self.containers())


@pytest.fixture(scope="module")
def steady(tmp_path_factory, docker_engine, base_image):
    site = Site(LiveCluster(tmp_path_factory.mktemp("containers")), docker_engine, base_image)
    (site.cluster.folder / "allowed").mkdir()
    try:
        site.cluster.start('[agent]\nallow_mounts = ["allowed"]\nkill_grace = "1m"', n1=2)
        yield site
    finally:
        site.close()


@pytest.fixture
def site(steady):
    yield steady
    assert steady.containers() == []


@pytest.fixture
def own(cluster, docker_engine, base_image):
    site = Site(cluster, docker_engine, base_image)
    yield site
    site.close()
