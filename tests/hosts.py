"""Hosts made of namespaces, each with its own network, accounts, processes and a few folders.

Nothing is made outside them, and they vanish with the pipe that holds them open.
"""

import os
import shlex
import shutil
import stat
import subprocess
import sys
import uuid
from pathlib import Path

from tests.harness import eventually

CHECKOUT = Path(__file__).parents[1]
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_EMPTIED = [
    "/etc",
    "/home",
    "/opt",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/var/lib",
    "/var/log",
    "/var/tmp",
    "/run",
]
_TOOLS = ["ip", "unshare", "nsenter", "setpriv", "useradd"]
_NAMESPACES = ["--net", "--mount", "--uts", "--pid"]


def why_impossible():
    if os.geteuid() != 0:
        return "needs root"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool, path=PATH)]:
        return f"needs iproute2, util-linux and passwd: there is no {', '.join(missing)}"
    trial = subprocess.run(
        ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "true"], capture_output=True
    )
    return trial.returncode and f"cannot make namespaces: {trial.stderr.decode()}"


def _mounts(stage):
    """Shell lines that empty the host's own folders, and let every account reach this Python."""
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT)}
    shut = {
        str(up) for path in needed for up in path.parents if not up.stat().st_mode & stat.S_IXOTH
    }
    kept = [
        *sorted(needed),
        Path(sys.executable).resolve().parent,
        "/etc/alternatives",
        "/etc/ld.so.cache",
    ]
    kept = [
        (shlex.quote(str(path)), f"{stage}/{n}", Path(path).is_dir())
        for n, path in enumerate(kept)
        if Path(path).exists()
    ]
    for path, spot, is_folder in kept:
        yield f"{'mkdir' if is_folder else 'touch'} {spot}; mount --bind {path} {spot}"
    for folder in map(shlex.quote, sorted({*_EMPTIED, *shut})):
        yield f"[ ! -d {folder} ] || mount -t tmpfs -o mode=755 none {folder}"
    for path, spot, is_folder in kept:
        yield f"{'mkdir -p' if is_folder else 'touch'} {path}; mount --bind -o ro {spot} {path}"


class Host:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self._shells = {}
        # A shell as process 1 reaps orphans. Its end kills every process of the host.
        self._holder = subprocess.Popen(
            [
                "unshare",
                *_NAMESPACES,
                "--fork",
                "--kill-child",
                "--mount-proc",
                "bash",
                "-c",
                "echo; cat; :",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        self.pid = int(
            Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text()
        )

    def furnish(self):
        self.run(f"""
            umask 022
            echo {self.name} > /proc/sys/kernel/hostname
            ip link set lo up
            mount -t tmpfs none /mnt
            {"; ".join(_mounts("/mnt"))}
            chmod 1777 /var/tmp
            mkdir -p /etc/systemd/system /home/root
            echo root:x:0:0::/home/root:/bin/sh > /etc/passwd
            echo root:x:0: > /etc/group
            echo USERGROUPS_ENAB yes > /etc/login.defs
            echo 'hosts: files' > /etc/nsswitch.conf
            echo 127.0.0.1 localhost > /etc/hosts
        """)
        return self

    def command(self, *arguments):
        return ["nsenter", "--target", str(self.pid), *_NAMESPACES, *map(str, arguments)]

    def run(self, script):
        done = subprocess.run(
            self.command("bash", "-ec", script), env={"PATH": PATH}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def shell(self, user):
        if user not in self._shells:
            self._shells[user] = Shell(self, user)
        return self._shells[user]

    def close(self):
        self._holder.communicate()
        for shell in self._shells.values():
            shell.process.communicate()


class Shell:
    """A terminal that stays open. Root's is in the checkout, and a user's at home."""

    def __init__(self, host, user):
        self.screen = host.folder / f"{user}@{host.name}.log"
        become = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"]
        environment = {"PATH": PATH, "HOME": f"/home/{user}", "PYTHONDONTWRITEBYTECODE": "1"}
        with self.screen.open("ab") as screen:
            self.process = subprocess.Popen(
                host.command(*become, "bash"),
                env=environment,
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
            )
        assert (
            self.type(f"umask 022; cd {shlex.quote(str(CHECKOUT)) if user == 'root' else ''}")[0]
            == 0
        )

    @property
    def text(self):
        return self.screen.read_text()

    def type(self, line):
        """Its exit code, and what appeared meanwhile."""
        before, end = len(self.text), uuid.uuid4().hex
        self.process.stdin.write(f"{{ {line}\n}} </dev/null; echo {end}$?{end}\n".encode())
        self.process.stdin.flush()
        eventually(lambda: self.text.count(end) == 2 or self.process.poll() is not None)
        assert self.process.poll() is None, self.text
        shown, code, _ = self.text[before:].split(end)
        return int(code), shown


def connect(hub, *others):
    """One network, with no way out, on which the hosts know each other by name."""
    hosts = {host: f"10.77.0.{n}" for n, host in enumerate((hub, *others), 1)}
    hub.run("ip link add eth0 type bridge")
    for other in others:
        pair = f"to-{other.name} netns {hub.pid} type veth peer name eth0 netns {other.pid}"
        subprocess.run(["ip", "link", "add", *pair.split()], env={"PATH": PATH}, check=True)
        hub.run(f"ip link set to-{other.name} master eth0 up")
    names = "".join(f"{address} {host.name}\n" for host, address in hosts.items())
    for host, address in hosts.items():
        host.run(f"ip address add {address}/24 dev eth0; ip link set eth0 up")
        host.run(f"echo '{names}' >> /etc/hosts")
