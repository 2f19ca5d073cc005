"""A real PostgreSQL for tests and benchmarks, and a cluster with several servers on it."""

import contextlib
import glob
import itertools
import os
import re
import shutil
import signal
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import ports
from tests.harness import LiveCluster, eventually

PASSWORD = "s3cret-of-the-database"
_POSTGRES = max(glob.glob("/usr/lib/postgresql/*/bin/postgres"), default=None)
# PostgreSQL refuses to run as root.
_ACCOUNT = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def why_impossible():
    if not _POSTGRES:
        return "needs PostgreSQL: apt-get install postgresql"
    return "" if find_spec("psycopg") else "needs psycopg: pip install 'slacktide[postgresql]'"


class PostgresServer:
    def __init__(self, host="127.0.0.1", *, standby_of=None):
        # Not below pytest's own folder, which no other account can enter.
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._names = (f"journal{number}" for number in itertools.count())
        self.process = None
        if _ACCOUNT:
            os.chown(self._folder, _ACCOUNT["user"], _ACCOUNT["group"])
        self._reserved = ports.reserve(host)
        self.host, self.port = self._reserved.getsockname()
        if standby_of:
            self._follow(standby_of)
            return
        initdb = [Path(_POSTGRES).with_name("initdb"), "data", "--no-sync", "--username=boss"]
        initdb += ["--auth=trust", "--encoding=UTF8", "--no-locale"]
        subprocess.run(initdb, cwd=self._folder, check=True, capture_output=True, **_ACCOUNT)
        rules = "local all boss trust\nhost all slacktide samenet scram-sha-256\n"
        (self._folder / "data/pg_hba.conf").write_text(f"{rules}local replication boss trust\n")
        self.start()
        self.as_admin(f"CREATE ROLE slacktide LOGIN PASSWORD '{PASSWORD}'")

    def start(self):
        command = [_POSTGRES, "-D", "data", "-h", self.host, "-p", str(self.port)]
        command += ["-k", self._folder, "-c", "shared_buffers=32MB"]
        with open(self._folder / "log", "ab") as log:
            self.process = subprocess.Popen(command, cwd=self._folder, stderr=log, **_ACCOUNT)
        eventually(self._answers)

    def crash(self):
        """With no checkpoint, so that the next start has to recover."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def new_database(self):
        """Its URL, for an owner with no other privilege."""
        name = next(self._names)
        self.as_admin(f"CREATE DATABASE {name} OWNER slacktide")
        return f"postgresql://slacktide:{PASSWORD}@{self.host}:{self.port}/{name}"

    def admin(self, url="/postgres"):
        import psycopg

        return psycopg.connect(
            host=str(self._folder),
            port=self.port,
            user="boss",
            dbname=url.rpartition("/")[2],
            autocommit=True,
            options="-c search_path=slacktide",
        )

    def as_admin(self, statement, url="/postgres"):
        with self.admin(url) as connection:
            answer = connection.execute(statement)
            return answer.fetchall() if answer.description else None

    def close(self):
        self.crash()
        self._reserved.close()
        shutil.rmtree(self._folder)

    def _follow(self, primary):
        """From then on, the primary's commits wait for this server."""
        copy = [Path(_POSTGRES).with_name("pg_basebackup"), "-D", "data", "--write-recovery-conf"]
        copy += ["--no-sync", "--checkpoint=fast", "--username=boss"]
        copy += ["-h", primary._folder, "-p", str(primary.port)]
        subprocess.run(copy, cwd=self._folder, check=True, capture_output=True, **_ACCOUNT)
        self.start()
        primary.as_admin("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.as_admin("SELECT pg_reload_conf()")
        synchronous = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        eventually(lambda: primary.as_admin(synchronous))

    def _answers(self):
        import psycopg

        assert self.process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError):
            return self.as_admin("SELECT 1")


class Heads:
    """The servers of a cluster, each with a home of its own. The first has the cluster's."""

    def __init__(self, cluster: LiveCluster, url, config="", **hosts):
        self.cluster, self.processes = cluster, {}
        self.addresses = {name: cluster.new_address(host) for name, host in hosts.items()}
        self._homes = {name: cluster.folder / name for name in hosts}
        self._homes[next(iter(hosts))] = cluster.home
        cluster.config.write_text(f'journal = "{url}"\n{config}')

    def spawn(self, name):
        cluster, home = self.cluster, self._homes[name]
        flags = ("--listen", self.addresses[name], "--config", cluster.config)
        cluster.env["SLACKTIDE_HOME"] = str(home)
        process = self.processes[name] = cluster.spawn(name, "server", *flags)
        cluster.env["SLACKTIDE_HOME"] = str(cluster.home)
        return process

    def start(self, name):
        """Returns when it leads or stands by. A restarted server listens where it did before."""
        cluster, home = self.cluster, self._homes[name]
        before = len(cluster.log(name))
        process = self.spawn(name)

        def ready():
            assert process.poll() is None, cluster.log(name)
            return re.search('event=(serving|"standing by")', cluster.log(name)[before:])

        eventually(ready)
        host = self.addresses[name].rpartition(":")[0]
        self.addresses[name] = f"{host}:{int((home / 'state/port').read_text())}"

    def start_all(self):
        for name in self.addresses:
            self.start(name)
        eventually(lambda: set(self.cluster.address.split(",")) >= set(self.addresses.values()))
        return self

    def epoch_of(self, name):
        """The latest that it has served in."""
        found = re.findall(r"event=serving .*epoch=(\d+)", self.cluster.log(name))
        return max(map(int, found), default=0)

    @property
    def leader(self):
        return max(self.addresses, key=self.epoch_of)


@pytest.fixture(scope="session")
def postgres():
    if reason := why_impossible():
        pytest.skip(reason)
    with contextlib.closing(PostgresServer()) as server:
        yield server


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    """For a new journal of each kind."""
    from slacktide_rm.config.journal_url import parse_journal_url

    if request.param == "sqlite":
        return tmp_path / "journal"
    return parse_journal_url(request.getfixturevalue("url"))
