"""An acquirer with containers for nodes, on a real engine."""

import re
import signal
from pathlib import Path

import pytest

from tests.acquirer.live import LivePool
from tests.engine import check_tasks_find_no_secret


@pytest.fixture
def containers(cluster, docker_engine):
    """Lists the containers of this test's pool, and removes any that it leaves."""

    def listed():
        words = cluster.log("acquirer").split()
        labels = {f"slacktide.{word}" for word in words if word.startswith("pool=")}
        return {
            container.name: container
            for label in labels
            for container in docker_engine.containers.list(
                all=True, filters={"label": label}, ignore_removed=True
            )
        }

    yield listed
    cluster.close()
    for container in listed().values():
        container.remove(force=True)


def docker_pool(cluster, image, **settings):
    provider = {"docker.image": image, "docker.network": "host", "node.label.kind": "spot"}
    provider["docker.agent_args"] = ["--run-as=slacktide"]
    return LivePool(cluster, provider | {"node.cores": 0.5, "node.memory": "300M"}, **settings)


def test_containers_are_swapped_replaced_and_released(
    cluster, containers, agent_image, docker_engine
):
    settings = {"size": 1, "rule": "recent", "swap_fraction": 1, "review_every": "500ms"}
    pool = docker_pool(cluster, agent_image, **settings).start()
    [first] = pool.until_settled(1)
    node = pool.on_server()[first]
    # Of 300 MiB, the agent keeps back 128 and 2%.
    assert (node.cores, node.memory_bytes, node.labels) == (0.5, 166 * 2**20, {"kind": "spot"})
    check_tasks_find_no_secret(cluster)
    assert containers()[first].attrs["HostConfig"]["SecurityOpt"] == ["no-new-privileges"]

    # It has a name of the pool's, but not its label.
    stranger = docker_engine.containers.create(agent_image, name=f"{first}00")
    try:
        containers()[first].update(cpu_quota=25_000)
        pool.until(lambda: first not in pool.phases())
        [second] = pool.until_settled(1)
        assert list(containers()) == [second]

        containers()[second].kill()
        pool.until(lambda: second not in pool.phases())
        assert pool.until_settled(1) == list(containers()) == list(pool.on_server())

        assert pool.stop(signal.SIGQUIT) == 0
        assert (containers(), pool.on_server()) == ({}, {})
        assert docker_engine.containers.get(stranger.id).status == "created"
    finally:
        stranger.remove(force=True)


def test_the_manuals_script_makes_and_deletes_nodes(cluster, docker_engine, agent_image):
    manual = (Path(__file__).parents[2] / "docs/operating/pool.md").read_text()
    [script] = re.findall(r"```sh\n(#!.*?)```", manual, re.DOTALL)
    (cluster.folder / "cloud.sh").write_text(
        script.replace("slacktide agent", f"{agent_image} agent")
    )
    (cluster.folder / "cloud.sh").chmod(0o755)
    commands = {f"command.{verb}": ["./cloud.sh", verb] for verb in ("create", "delete", "list")}
    pool = LivePool(cluster, commands, max_nodes=3, release_idle_after="1h").start()
    try:
        job = cluster.submit(["true"], cores=0.1, scratch=True, cwd=None, array="1-3")
        assert job.wait().state == "succeeded"
        check_tasks_find_no_secret(cluster)
        [name] = pool.until_settled(1)
    finally:
        pool.stop(signal.SIGQUIT)
    assert docker_engine.containers.list(all=True, filters={"name": name}) == []


def test_a_missing_image_is_named(cluster, containers):
    pool = docker_pool(cluster, "slacktide:absent", size=1).start()
    pool.until_logged("there is no image slacktide:absent")
    assert pool.stop(signal.SIGQUIT) == 0
    assert containers() == {}


def test_a_missing_engine_is_named(cluster):
    pool = docker_pool(cluster, "slacktide", size=1)
    nowhere = {"DOCKER_HOST": f"unix://{cluster.folder}/none.sock"}
    assert "cannot use the Docker engine" in pool.cli("--dry-run", env=nowhere, status=1).stderr
