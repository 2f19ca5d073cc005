"""Real Patroni and etcd fail PostgreSQL over, under two servers and a running task."""

import contextlib
import json
import os
import signal
import tempfile
import urllib.request
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.e2e.test_failover import finish_undisturbed, running
from tests.harness import eventually
from tests.postgres import _ACCOUNT, _POSTGRES, PASSWORD, Heads
from tests.real.services import Services


class Member:
    """One host of the database: Patroni, and the PostgreSQL that it runs."""

    def __init__(self, services, folder, name, etcd):
        self.services, self.name, self.config = services, name, folder / f"{name}.yml"
        self.address, self.api = services.address(), services.address()
        everyone = [
            f"host {what} all 127.0.0.1/32 scram-sha-256" for what in ("all", "replication")
        ]
        shared = {
            "synchronous_mode": True,
            "loop_wait": 2,
            "postgresql": {"use_pg_rewind": True},
        }
        settings = {
            "scope": "journal",
            "name": name,
            "etcd3": {"host": etcd},
            "restapi": {"listen": self.api, "connect_address": self.api},
            "watchdog": {"mode": "off"},
            "bootstrap": {"dcs": shared, "initdb": ["no-sync", {"encoding": "UTF8"}]},
            "postgresql": {
                "listen": self.address,
                "connect_address": self.address,
                "data_dir": str(folder / name),
                "bin_dir": os.path.dirname(_POSTGRES),
                "pgpass": str(folder / f"{name}.pgpass"),
                "pg_hba": everyone,
                "basebackup": {"checkpoint": "fast"},
                "parameters": {"unix_socket_directories": "", "shared_buffers": "32MB"},
                "authentication": {
                    role: {"username": f"the_{role}", "password": PASSWORD}
                    for role in ("superuser", "replication")
                },
            },
        }
        self.config.write_text(json.dumps(settings))

    def start(self):
        command = ["patroni", self.config]
        self.process = self.services.start(self.name, command, cwd=self.config.parent, **_ACCOUNT)

    def lose_power(self):
        postgres = psutil.Process(int(self._pid_file().read_text().split()[0]))
        self.process.kill()
        postgres.send_signal(signal.SIGSTOP)
        for process in (*postgres.children(), postgres):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def becomes(self, role):
        self.services.wait_for(f"http://{self.api}/{role}")

    def _pid_file(self):
        return self.config.with_suffix("") / "postmaster.pid"


@pytest.fixture
def members(cluster):
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Services(cluster)) as services:
        if _ACCOUNT:
            os.chown(name, _ACCOUNT["user"], _ACCOUNT["group"])
        etcd, peers = services.address(), f"http://{services.address()}"
        flags = [f"--{use}-client-urls=http://{etcd}" for use in ("listen", "advertise")]
        flags += [f"--{use}-peer-urls={peers}" for use in ("listen", "initial-advertise")]
        services.start("etcd", ["etcd", *flags, f"--initial-cluster=default={peers}"])
        services.wait_for(f"http://{etcd}/health")
        pair = [Member(services, Path(name), each, etcd) for each in ("db1", "db2")]
        for member, role in zip(pair, ("primary", "synchronous"), strict=True):
            member.start()
            member.becomes(role)
        yield pair


@pytest.mark.timeout(900)
def test_a_task_and_every_job_outlive_a_failover_and_the_switchover_back(cluster, members):
    first, second = members
    admin = f"postgresql://the_superuser:{PASSWORD}@{first.address}/postgres"
    with psycopg.connect(admin, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE slacktide LOGIN PASSWORD '{PASSWORD}'")
        connection.execute("CREATE DATABASE slacktide OWNER slacktide")
    (passwords := cluster.folder / "pgpass").touch(0o600)
    passwords.write_text(f"*:*:slacktide:slacktide:{PASSWORD}\n")
    cluster.env["PGPASSFILE"] = str(passwords)
    url = f"postgresql://slacktide@{first.address},{second.address}/slacktide"
    heads = Heads(cluster, url, a="127.0.0.1", b="127.0.0.1").start_all()
    cluster.start_agent("n1", 2)
    job = running(cluster)
    jobs = [job]

    def served_again_after(change):
        epoch = heads.epoch_of(heads.leader)
        jobs.append(cluster.submit(["true"]))
        change()
        eventually(lambda: heads.epoch_of(heads.leader) > epoch, 180)
        jobs.append(cluster.submit(["true"]))
        assert jobs[-1].wait().state == "succeeded"

    def switch_back():
        order = json.dumps({"leader": second.name, "candidate": first.name}).encode()
        urllib.request.urlopen(f"http://{second.api}/switchover", order).close()

    served_again_after(first.lose_power)
    second.becomes("primary")
    first.start()
    first.becomes("synchronous")
    served_again_after(switch_back)
    first.becomes("primary")

    finish_undisturbed(cluster, job)
    assert [each.id for each in jobs] == [1, 2, 3, 4, 5]
    assert {each.wait().state for each in jobs} == {"succeeded"}
    assert [server.poll() for server in heads.processes.values()] == [None, None]
