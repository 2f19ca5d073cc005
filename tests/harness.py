"""A real cluster for tests: a server and agents as separate processes, on loopback."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
import uuid

import grpc
import psutil

import slacktide
from slacktide._host.home import load_credentials
from slacktide._rpc.channel import channel_options, channel_security
from tests import cgroups, ports

SLACKTIDE = [sys.executable, "-P", "-m", "slacktide"]
# Every process of a cluster inherits this variable, so strays can be told from strangers.
MARK = "TEST_CLUSTER_MARK"


def words_of(process):
    """Its command line, which is empty once it has ended."""
    try:
        return process.cmdline() if process.is_running() else []
    except psutil.NoSuchProcess:
        return []


def eventually(probe, timeout=60):
    """Wait until `probe` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.02)
    return result


class LiveCluster:
    def __init__(self, folder, host="127.0.0.1"):
        self.folder, self.host = folder, host
        self.home = folder / "home"
        self.config = folder / "slacktide.toml"
        self.config.write_text("")
        outside = {k: v for k, v in os.environ.items() if not k.startswith("SLACKTIDE_")}
        self.env = {**outside, "SLACKTIDE_HOME": str(self.home), MARK: uuid.uuid4().hex}
        self.program = SLACKTIDE
        self.server = None
        self.agents = {}
        # What goes before a daemon's command, by its name, such as to enter a namespace.
        self.launchers = {}
        self._children = []
        self._reserved = []
        self._client = None

    def submit(self, command, **options):
        """Submit through the Python client, with this cluster's folder and mark."""
        env = {MARK: self.env[MARK], **options.pop("env", {})}
        return self.client.submit(command, **{"cwd": self.folder, "env": env, **options})

    def start(self, config="", **cores_by_node):
        """Start the server and a node for each keyword, and wait until they are ready."""
        self.config.write_text(config)
        self.start_server()
        for name, cores in cores_by_node.items():
            self.start_agent(name, cores, wait=False)
        for name in cores_by_node:
            self.wait_for_node(name)
        return self

    def start_server(self):
        """A restarted server listens where it did before."""
        credentials = self.home / "client.json"
        address = self.address if credentials.exists() else self.new_address(self.host)
        before = self.log("server").count("serving")
        self.server = self.spawn("server", "server", "--listen", address, "--config", self.config)

        def serving():
            assert self.server.poll() is None, self.log("server")
            return self.log("server").count("serving") > before

        eventually(serving)

    def new_address(self, host):
        """For a server. On loopback, no other test is given its port while it is down."""
        if host != "127.0.0.1":
            return f"{host}:0"
        self._reserved.append(holder := ports.reserve(host))
        return f"{host}:{holder.getsockname()[1]}"

    def start_agent(self, name, cores, *flags, wait=True):
        self.set_cores(name, cores)
        self.agents[name] = self.spawn(
            name,
            *("agent", "--name", name, "--config", self.config),
            *("--cores-file", self.folder / f"{name}.cores", "--work-dir", self.folder / name),
            *flags,
        )
        if wait:
            self.wait_for_node(name)
        return self.agents[name]

    def wait_for_node(self, name, state="ready"):
        eventually(lambda: any(n.name == name and n.state == state for n in self.client.nodes()))

    def set_cores(self, name, cores):
        draft = self.folder / f"{name}.draft"
        draft.write_text(f"{cores}\n")
        draft.replace(self.folder / f"{name}.cores")

    @property
    def address(self):
        return json.loads((self.home / "client.json").read_text())["server"]

    @property
    def client(self):
        self._client = self._client or slacktide.Client(home=self.home)
        return self._client

    def login(self, user, *flags):
        """A client of another user, whose home is the folder of that name."""
        invite = self.cli("invite", "user", user, *flags).stdout
        self.cli("login", invite, home=self.folder / user)
        return slacktide.Client(home=self.folder / user)

    def channel(self, token=None):
        """For calls that the client does not make. The default token is the admin's."""
        credentials = load_credentials(self.home / "client.json")
        bearer = grpc.access_token_call_credentials(token or credentials.token)
        security = grpc.composite_channel_credentials(channel_security(credentials), bearer)
        return grpc.secure_channel(self.address, security, channel_options(credentials))

    def spawn(self, log_name, *arguments):
        with open(self.folder / f"{log_name}.log", "ab") as log:
            child = subprocess.Popen(
                [*self.launchers.get(log_name, ()), *self.program, *map(str, arguments)],
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._children.append(child)
        return child

    def log(self, name):
        path = self.folder / f"{name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def cli(self, *arguments, status=0, home=None, cwd=None, env=None):
        """Run a command to its end and check its exit code, unless `status` is None."""
        done = subprocess.run(
            [*self.program, *map(str, arguments)],
            env={**self.env, "SLACKTIDE_HOME": str(home or self.home), **(env or {})},
            cwd=cwd or self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert status in (None, done.returncode), done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def journal_says(self, query):
        """The first value of the query's answer."""
        with contextlib.closing(sqlite3.connect(self.home / "state/journal.sqlite3")) as journal:
            return journal.execute(query).fetchone()[0]

    def processes(self):
        """The live processes that descend from this cluster, wherever they were reparented."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(MARK) == self.env[MARK]
        ]

    def process(self, module):
        """The only one of them that runs this."""
        [found] = (each for each in self.processes() if module in words_of(each))
        return found

    def close(self):
        if self._client:
            self._client.close()
        while strays := self.processes():
            for process in strays:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
            cgroups.clear(self.folder)
            time.sleep(0.01)
        cgroups.clear(self.folder)
        for child in self._children:
            child.wait()
        for holder in self._reserved:
            holder.close()
