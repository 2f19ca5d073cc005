"""Other people's servers, on loopback, which end with the cluster that they serve."""

import contextlib
import subprocess
import time
import urllib.request

from tests.harness import eventually


class Services:
    def __init__(self, cluster):
        self._cluster, self._children = cluster, []

    def address(self):
        return self._cluster.new_address("127.0.0.1")

    def start(self, name, command, **options):
        """Its output is the cluster's log of that name."""
        options = {"cwd": self._cluster.folder, "env": self._cluster.env, **options}
        with open(self._cluster.folder / f"{name}.log", "ab") as log:
            self._children.append(subprocess.Popen(command, stdout=log, stderr=log, **options))
        return self._children[-1]

    def wait_for(self, url):
        def answers():
            with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=10):
                return True
            time.sleep(0.5)
            return False

        eventually(answers, 180)

    def close(self):
        # PostgreSQL writes over its environment, and so over the cluster's mark.
        for child in reversed(self._children):
            child.terminate()
            child.wait()
