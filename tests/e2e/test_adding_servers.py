"""Servers that join a cluster which is already at work, or start before their database."""

import contextlib
import json
import os
import signal
import subprocess
from dataclasses import replace

import grpc
import pytest

from slacktide import Executor
from slacktide._host.home import (
    Credentials,
    load_credentials,
    remember_servers,
    save_credentials,
    split_address,
)
from slacktide._rpc.channel import SERVERS_KEY
from slacktide.api.v1.cluster_pb2 import ListNodesRequest
from slacktide.api.v1.cluster_pb2_grpc import ClusterStub
from slacktide.errors import InvalidInput, Unreachable
from tests.harness import MARK, SLACKTIDE, eventually
from tests.postgres import PASSWORD, Heads

TWO_LINES = "echo before; echo started >> runs; until [ -e go ]; do sleep 0.05; done; echo after"


def test_those_who_joined_before_the_standby_find_it(cluster, url):
    heads = Heads(cluster, url, "[agent]\nallow_root = true", a="127.0.0.1", b="127.0.0.1")
    heads.start("a")
    cluster.start_agent("n1", 2, "--join", cluster.cli("invite", "node").stdout)
    # The admin's token, in a home that no server writes to.
    laptop = cluster.folder / "laptop"
    laptop.mkdir()
    save_credentials(laptop / "client.json", load_credentials(cluster.home / "client.json"))
    job = cluster.submit(None, shell=TWO_LINES)
    env = {**cluster.env, "SLACKTIDE_HOME": str(laptop)}
    command = [*SLACKTIDE, "logs", "-f", str(job.id)]
    pool = Executor(1, home=laptop, cwd=cluster.folder, env={MARK: cluster.env[MARK]})
    with pool, subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as following:
        try:
            assert following.stdout.readline() == b"before\n"
            assert pool.submit(abs, -1).result(60) == 1

            heads.start("b")
            files = [laptop / "client.json", *cluster.folder.glob("n1/**/credentials.json")]
            eventually(lambda: all(heads.addresses["b"] in file.read_text() for file in files))
            assert pool.submit(abs, -2).result(60) == 2
            eventually(lambda: cluster.log("n1").count("event=connected") > 1)
            heads.processes["a"].send_signal(signal.SIGSTOP)

            assert pool.submit(abs, -3).result(60) == 3
            (cluster.folder / "go").touch()
            assert following.communicate(timeout=60)[0] == b"after\n"
        finally:
            following.kill()
    assert cluster.json("status", job.id, home=laptop)["state"] == "succeeded"
    # Its client has made no call since before the standby, but shares a home with a server.
    assert job.status().state == "succeeded"
    assert (cluster.folder / "runs").read_text() == "started\n"

    heads.processes["a"].send_signal(signal.SIGCONT)
    stranger = replace(load_credentials(laptop / "client.json"), server=heads.addresses["b"])
    save_credentials(cluster.home / "client.json", stranger)
    with cluster.channel("no-token") as channel, pytest.raises(grpc.RpcError) as refusal:
        ClusterStub(channel).ListNodes(ListNodesRequest(), timeout=60)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert SERVERS_KEY not in dict(refusal.value.trailing_metadata())


def test_learnt_servers_replace_each_other_but_never_the_address_of_the_login(tmp_path):
    file = tmp_path / "client.json"
    save_credentials(file, Credentials("tunnel:1", "token", "authority"))

    assert remember_servers(file, "token", ["a:1", "b:1"])
    assert not remember_servers(file, "token", ["a:1", "tunnel:1", "b:1"])
    assert not remember_servers(file, "of another cluster", ["x:1"])
    assert remember_servers(file, "token", ["a:1", "c:1"])

    assert load_credentials(file).addresses == ["tunnel:1", "a:1", "c:1"]
    assert json.loads(file.read_text())["server"] == "tunnel:1"
    assert file.stat().st_mode & 0o077 == 0


def test_a_url_in_place_of_an_address_is_not_quoted():
    with pytest.raises(InvalidInput, match=r"^a URL is not an address"):
        split_address(f"postgresql://me:{PASSWORD}@host/jobs")


def test_a_leader_that_has_yet_to_step_down_blames_its_database(cluster, postgres, url):
    Heads(cluster, url, a="127.0.0.1").start_all()
    postgres.crash()
    try:
        with pytest.raises(Unreachable, match="cannot use its database"):
            cluster.submit(["true"])
    finally:
        postgres.start()


def test_a_server_waits_for_its_database_but_not_for_a_better_password(cluster, postgres, url):
    server = ("server", "--listen", "127.0.0.1:0", "--config", cluster.config)
    cluster.config.write_text(f'journal = "{url}"'.replace(PASSWORD, f"{PASSWORD}x"))
    refusal = cluster.cli(*server, status=1).stderr
    assert "password authentication failed" in refusal

    cluster.config.write_text(f'journal = "{url}"')
    postgres.crash()
    try:
        stopped = cluster.spawn("stopped", *server)
        eventually(lambda: "waiting for the database" in cluster.log("stopped"))
        stopped.terminate()
        assert stopped.wait() == 0
        cluster.spawn("patient", *server)
        eventually(lambda: "waiting for the database" in cluster.log("patient"))
    finally:
        postgres.start()

    eventually(lambda: "event=serving" in cluster.log("patient"))
    assert PASSWORD not in refusal + cluster.log("patient")


def test_a_server_waits_for_a_database_that_goes_away_as_it_starts(cluster, postgres, url):
    cluster.config.write_text(f'journal = "{url}"')
    # It reads its last port between its first connection and its second.
    last_port = cluster.home / "state/port"
    last_port.parent.mkdir(0o700, parents=True)
    os.mkfifo(last_port)
    server = cluster.spawn("server", "server", "--config", cluster.config)

    def opened():
        with contextlib.suppress(OSError):
            return os.open(last_port, os.O_WRONLY | os.O_NONBLOCK)

    def says(words):
        assert server.poll() is None, cluster.log("server")
        return words in cluster.log("server")

    try:
        with open(eventually(opened), "w") as pipe:
            postgres.crash()
            last_port.unlink()
            pipe.write("0")
        eventually(lambda: says("waiting for the database"))
    finally:
        if postgres.process.poll() is not None:
            postgres.start()
    eventually(lambda: says("event=serving"))
