"""`slacktide doctor`, beside a real server and agent. Its Docker socket is always an absent one."""

import os
import re

import pytest

from tests.harness import LiveCluster
from tests.nodeagent.metadata import azure_event, serving
from tests.nodeagent.test_hyperv import pool_with

TOPICS = "cores memory cgroups CRIU GPUs containers evictions disks clock server"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("cluster"))
    cluster.env["DOCKER_HOST"] = f"unix://{cluster.folder}/no-docker"
    try:
        yield cluster.start(n1=1)
    finally:
        cluster.close()


def doctor(live, folder, config="", work="work", **options):
    """What it says under each topic. Every lack must come with a step."""
    (file := folder / "agent.toml").write_text(f"[agent]\n{config}")
    said = live.cli("doctor", "--config", file, "--work-dir", folder / work, **options).stdout
    topics = {}
    for topic, text in re.findall(r"^(\S+) +(.*(?:\n .*)?)", said, re.MULTILINE):
        assert text.startswith("ok") != ("To mend it, " in text), said
        topics[topic] = topics.get(topic, "") + " ".join(text.split()) + "\n"
    assert " ".join(topics) == TOPICS
    return topics


def test_it_agrees_with_a_real_agent_and_leaves_nothing_behind(live, tmp_path):
    (pool := tmp_path / "pool").write_bytes(pool_with("0.5"))
    said = doctor(live, tmp_path, env={"SLACKTIDE_HYPERV_POOL": str(pool)})
    [node] = live.client.nodes()
    assert said["cores"].startswith(f"ok 0.5, from {pool}")
    assert said["server"] == f"ok {live.address} answers, and accepts this node's token\n"
    assert said["evictions"].startswith("ok not watched")
    assert said["cgroups"].startswith("ok") <= node.isolation.startswith("cgroup")
    assert "cannot reach a Docker engine" in said["containers"]
    assert sorted(os.listdir(tmp_path)) == ["agent.toml", "pool"]


def test_each_thing_that_would_stop_an_agent_is_named(live, tmp_path):
    config = 'cores_file = "absent"\ndata = ["unmounted"]'
    said = doctor(live, tmp_path, config, "agent.toml/work", home=tmp_path / "home", status=1)
    assert said["cores"].startswith("broken cannot read the cores file")
    assert said["disks"].startswith("broken this account cannot make files in")
    assert "unmounted cannot be read" in said["disks"]
    assert said["server"].startswith("broken this node has not joined")


def test_it_uses_up_no_invite_and_approves_no_event_and_sees_a_revoked_token(live, tmp_path):
    invite = live.cli("invite", "node").stdout.strip()
    with serving() as metadata:
        metadata.events = [azure_event("Redeploy", 86400)]
        config = f'eviction_notices = "azure"\neviction_url = "{metadata.url}"'
        said = doctor(live, tmp_path, config, env={"SLACKTIDE_JOIN": invite})
    assert "Azure plans to redeploy it" in said["evictions"]
    assert metadata.approved == []
    assert "is the one that made the invite" in said["server"]

    agent = live.start_agent("n2", 1, "--join", invite)
    live.cli("revoke", "--node", "n2")
    agent.terminate()
    said = doctor(live, tmp_path, work=live.folder / "n2", status=1)
    assert "refuses this node's token" in said["server"]
