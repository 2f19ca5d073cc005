"""A cluster whose server and two agents each have a host of their own, made of namespaces."""

import contextlib
import json
import os
import subprocess

import psutil

from tests.harness import LiveCluster, eventually
from tests.hosts import Host, connect

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
_SETTINGS = "/etc/openmpi/openmpi-mca-params.conf"


class Network:
    def __init__(self, folder, stack, *, names_resolve):
        self.folder = folder
        self.cluster = LiveCluster(folder, "10.77.0.1")
        self.cluster.env |= AS_ROOT
        self.hosts = {
            name: stack.enter_context(contextlib.closing(Host(name, folder))).furnish()
            for name in ("server", "n1", "n2")
        }
        stack.callback(self.cluster.close)
        connect(*self.hosts.values())
        settings = subprocess.check_output(["grep", "^[a-z]", _SETTINGS])
        for name, host in self.hosts.items():
            # UCX takes processes that share System V memory for those of one host.
            self.cluster.launchers[name] = host.command("unshare", "--ipc", "--wd", folder)
            host.run(f"mkdir /etc/openmpi; echo '{settings.decode()}' >{_SETTINGS}")
            # MPICH's UCX looks for interfaces in /sys, which still shows those of this machine.
            host.run("mkdir /run/sys; mount -t sysfs none /run/sys")
            for path in ("class/net", "devices/virtual/net"):
                host.run(f"mount --bind /run/sys/{path} /sys/{path}")
            if not names_resolve:
                host.run("echo 127.0.0.1 localhost >/etc/hosts")
        self.cluster.start_server()
        for name in ("n1", "n2"):
            self.start_agent(name)

    def start_agent(self, name):
        self.cluster.start_agent(name, 4, wait=False)

    def run(self, script):
        """On the server's host, with `slacktide` and Slurm's commands."""
        prelude = f'slacktide() {{ {" ".join(self.cluster.program)} "$@"; }}'
        prelude += "; PATH=$SLACKTIDE_HOME/slurm:$PATH"
        done = subprocess.run(
            [*self.cluster.launchers["server"], "bash", "-ec", f"{prelude}; {script}"],
            env=self.cluster.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def json(self, command):
        return json.loads(self.run(f"slacktide {command} --json"))

    def crash(self, name):
        """Kills all that the cluster runs on a host."""
        namespace = os.readlink(f"/proc/{self.hosts[name].pid}/ns/net")

        def kill_some():
            found = False
            for process in self.cluster.processes():
                with contextlib.suppress(OSError, psutil.NoSuchProcess):
                    if os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                        process.kill()
                        found = True
            return found

        eventually(lambda: not kill_some())
