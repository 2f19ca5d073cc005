"""Several nodes on one host with GPUs, and an agent that returns to a driver that is broken."""

import os

import pytest

from slacktide_acquirer.config import NodeSettings, ProcessTable
from slacktide_acquirer.providers.process import ProcessProvider
from tests.gpus.stand_ins import A100, nvidia, tool
from tests.harness import LiveCluster, eventually


@pytest.fixture
def lab(tmp_path):
    live = LiveCluster(tmp_path)
    live.env = {name: value for name, value in live.env.items() if "VISIBLE_DEVICES" not in name}
    live.env["PATH"] = f"{nvidia(tmp_path, A100)['PATH']}:{live.env['PATH']}"
    yield live
    live.close()


def offers(lab):
    return {node.name: node.resources for node in lab.client.nodes()}


def test_of_the_nodes_that_up_starts_only_the_first_has_the_gpus(lab):
    # So that `up` listens on a free port.
    lab.start_server()
    lab.server.terminate()
    lab.server.wait()
    lab.cli("up", "--nodes", 2)
    assert offers(lab) == {"n1": {"gpu": 1}, "n2": {}}


@pytest.mark.parametrize("stated", [{}, {"gpu": 1}])
def test_a_pool_of_local_processes_has_only_the_gpus_that_it_states(lab, monkeypatch, stated):
    lab.start()
    monkeypatch.setattr(os, "environ", lab.env)
    node = NodeSettings(cores=1000, resources=stated)
    provider = ProcessProvider(ProcessTable(), node, lab.folder / "pool", lab.config)
    provider.create("p1", lab.cli("invite", "node").stdout.strip())
    assert eventually(lambda: offers(lab)) == {"p1": stated}
    provider.delete("p1")


def test_a_broken_driver_shows_in_nodes_and_stops_no_task(lab):
    lab.start(n1=2)
    script = "touch started; until [ -e go ]; do sleep 0.05; done"
    job = lab.submit(None, shell=script, resource={"gpu": 1}, at_most_once=True)
    eventually((lab.folder / "started").exists)
    lab.agents["n1"].terminate()
    lab.agents["n1"].wait()
    tool(lab.folder, "nvidia-smi", "echo Driver/library version mismatch; exit 18")
    lab.start_agent("n1", 2)
    eventually(lambda: "version mismatch" in "".join(lab.client.nodes()[0].remarks))
    (lab.folder / "go").touch()
    lab.cli("wait", job.id)
