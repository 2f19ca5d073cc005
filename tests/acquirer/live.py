"""A real acquirer beside a test's cluster."""

import json
import signal
import sys

from slacktide_acquirer import store
from slacktide_acquirer.policy import Pool
from tests.acquirer import cloud
from tests.harness import eventually

QUICK = {
    "poll_every": "100ms",
    "list_every": "500ms",
    "grow_after": "0s",
    "release_idle_after": "1s",
    "retry_after": "200ms",
}
PROCESSES = {"node.cores": 2, "process.agent_args": []}
CLOUD = {
    "node.cores": 2,
    **{
        f"command.{verb}": [sys.executable, "-P", cloud.__file__, verb]
        for verb in ("create", "delete", "list")
    },
}
# A task that ends when the test makes the file `gate`.
GATED = ["sh", "-c", "until [ -e gate ]; do sleep 0.1; done"]


class LivePool:
    def __init__(self, cluster, provider, **settings):
        self.cluster, self.folder = cluster, cluster.folder
        self.process = None
        self._settings = {**QUICK, **provider}
        for name in ("machines", "faults"):
            (self.folder / name).mkdir()
        (self.folder / "calls").touch()
        self.configure(**settings)

    def configure(self, **settings):
        self._settings |= settings
        lines = [f"{key} = {json.dumps(value)}" for key, value in self._settings.items()]
        agent = '[agent]\nallow_root = true\nkill_grace = "200ms"\n'
        self.cluster.config.write_text(agent + "[acquirer]\n" + "\n".join(lines))

    def start(self):
        if self.cluster.server is None:
            self.cluster.start_server()
        before = self.log.count("event=starting")
        self.process = self.cluster.spawn("acquirer", "acquirer", "--config", self.cluster.config)
        self.until(lambda: self.log.count("event=starting") > before)
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        code = self.process.wait(120)
        assert "Traceback" not in self.log, self.log
        return code

    def until(self, probe):
        def alive_and_done():
            assert self.process.poll() is None
            return probe()

        try:
            return eventually(alive_and_done, timeout=90)
        except AssertionError:
            print(self.log)
            raise

    def until_logged(self, text):
        self.until(lambda: text in self.log)

    def until_settled(self, count):
        """Wait for so many nodes, all in service, and return their names."""

        def settled():
            phases = self.phases()
            return list(phases.values()) == ["serving"] * count and [list(phases)]

        return self.until(settled)[0]

    def until_listed(self, times=3):
        """Let the cloud be listed a few more times, and so the acquirer decide as often."""
        goal = len(self.calls("list")) + times
        self.until(lambda: len(self.calls("list")) >= goal)

    def cli(self, *flags, **options):
        return self.cluster.cli("acquirer", "--config", self.cluster.config, *flags, **options)

    def json(self, *flags):
        return json.loads(self.cli(*flags, "--json").stdout)

    @property
    def log(self):
        return self.cluster.log("acquirer")

    @property
    def state_folder(self):
        return self.cluster.home / "acquirer" / "pool"

    def stored(self):
        """The policy's pool, from the file, since --status is too slow to poll."""
        state = store.read(self.state_folder)
        return state.pool if state else Pool()

    def phases(self):
        return {name: member.phase for name, member in self.stored().members.items()}

    def on_server(self):
        return {node.name: node for node in self.cluster.client.nodes()}

    def open_gate(self):
        (self.folder / "gate").touch()

    # The cloud.

    def fault(self, name, on=True):
        path = self.folder / "faults" / name
        path.touch() if on else path.unlink()

    def calls(self, verb):
        lines = (self.folder / "calls").read_text().split("\n")[:-1]
        return [call for call in map(json.loads, lines) if call["verb"] == verb]

    def machines(self):
        return sorted(path.name for path in (self.folder / "machines").iterdir())

    def most_machines(self):
        return max(len(call["machines"]) for call in self.calls("create") + self.calls("list"))
