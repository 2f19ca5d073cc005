"""What is checked in a guest. It runs there as root, and changes the whole machine."""

import os
import platform
import sys
import time
import traceback
from pathlib import Path

from slacktide import Client
from tests.emulator.guest import (
    CGROUPS,
    SHARED,
    HeldTask,
    Login,
    Reader,
    await_node,
    cgroup_of,
    eventually,
    node,
    reconnecting,
    sh,
)

PASSED = "every check passed"
MIB = 2**20
SLICE = "system-slacktide.slice"
AGENT_UNIT = Path("/etc/systemd/system/slacktide-agent.service")
AGENT_CGROUP = CGROUPS / "system.slice" / SLICE / AGENT_UNIT.name
ADMIN_HOME = Path("/home/slacktide/.slacktide")
SAVES_ITSELF = """
n=$(cat $SLACKTIDE_CHECKPOINT/n || echo 0); trap 'stop=1' USR1
until [ "$stop" -o -e moved ]; do n=$((n + 1)); echo $n; sleep 1; done
echo $n > $SLACKTIDE_CHECKPOINT/n
"""
COUNTS = "n=0; until [ -e moved ]; do n=$((n + 1)); echo $n; sleep 1; done"


def assert_enforced(client, name="worker"):
    found = await_node(client, name)
    assert found.isolation == "cgroup-v2", found
    task = HeldTask(client, cores=0.5, memory="64M")
    limits = [(cgroup_of(task.pid) / file).read_text() for file in ("cpu.weight", "memory.max")]
    assert list(map(int, limits)) == [10, 64 * MIB], limits
    hog = client.submit(["tail", "/dev/zero"], cwd=SHARED, cores=0.5, memory="20M", retries=0)
    eventually(lambda: hog.status().state == "failed")
    assert [each.reason for each in hog.tasks()] == ["out_of_memory"], list(hog.tasks())
    task.finish()


def install():
    """The manual's first agent runs in root's shell, and its second under the unit."""
    reader = Reader()
    reader.follow("Start")
    with Client(home=ADMIN_HOME) as client:
        assert_enforced(client)
    reader.type("slacktide", "slacktide invite user ana")
    reader.type("ana", "slacktide login INVITE")
    reader.follow("Run under systemd")
    with Client(home=ADMIN_HOME) as client:
        assert_enforced(client)


def restarts(client):
    task = HeldTask(client, memory="64M")
    for script in (
        "systemctl daemon-reload; systemctl restart slacktide-agent",
        "systemctl kill --kill-who=main -s KILL slacktide-agent",
        "systemctl daemon-reexec; systemctl restart slacktide-server",
    ):
        reconnecting(script)
        # Before 254 and from 258, systemd starts the agent here, which a controller would forbid.
        assert not (AGENT_CGROUP / "cgroup.subtree_control").read_text().split()
    assert int((cgroup_of(task.pid) / "memory.max").read_text()) == 64 * MIB
    task.finish()
    assert_enforced(client)


def cores(client):
    older, younger = HeldTask(client), HeldTask(client)
    assert CGROUPS / "system.slice" / SLICE in cgroup_of(older.pid).parents
    limit = f"systemctl set-property --runtime {SLICE}"
    ways = {"quota": (f"{limit} CPUQuota={50 * os.cpu_count()}%", f"{limit} CPUQuota=")}
    if os.cpu_count() == 2:
        online = "/sys/devices/system/cpu/cpu1/online"
        ways["cpuset"] = f"{limit} AllowedCPUs=0", f"{limit} AllowedCPUs=0-1"
        ways["offline CPU"] = f"echo 0 > {online}", f"echo 1 > {online}"
    for shrink, grow in ways.values():
        sh(shrink)
        eventually(lambda: younger.is_frozen and younger.status.state == "suspended")
        assert not older.is_frozen
        sh(grow)
        eventually(lambda: not younger.is_frozen and younger.status.state == "running")
    older.finish()
    younger.finish()
    return f"by {', '.join(ways)}"


def memory(client):
    fill = "held=$(head -c 20000000 /dev/zero | tr '\\0' x)"
    older, younger = (HeldTask(client, fill, memory="300M") for _ in range(2))
    sh(f"systemctl set-property --runtime {SLICE} MemoryMax=600M")
    eventually(lambda: younger.status.state == "pending")
    assert not Path(f"/proc/{younger.pid}").exists()
    sh(f"systemctl set-property --runtime {SLICE} MemoryMax=infinity")
    younger.finish(attempts=2)
    older.finish()


def move(client):
    # A probe that a slow guest held up is made again.
    eventually(lambda: "did not finish" not in (node(client).checkpoint_obstacle or ""))
    obstacle = node(client).checkpoint_obstacle
    script, options = COUNTS, {"checkpoint": "process"}
    if obstacle:
        script, options = SAVES_ITSELF, {"checkpoint": "self", "signal": "USR1", "grace": "60s"}
    job = client.submit(["sh", "-c", script], cwd=SHARED, retries=0, **options)

    def counted():
        return b"".join(chunk.stdout for chunk in job.logs()).decode().split()

    eventually(counted)
    second = AGENT_UNIT.read_text().replace(
        "/var/lib/slacktide-agent", "/var/lib/other --name other"
    )
    AGENT_UNIT.with_name("other.service").write_text(second)
    reconnecting("systemctl daemon-reload; systemctl start other", "other")
    client.drain("worker")
    eventually(
        lambda: [(t.node, t.state, t.moves) for t in job.tasks()] == [("other", "running", 1)]
    )
    so_far = len(counted())
    eventually(lambda: len(counted()) > so_far)
    (SHARED / "moved").touch()
    eventually(lambda: job.status().state == "succeeded")
    lines = counted()
    assert lines == [str(n + 1) for n in range(len(lines))], lines
    client.undrain("worker")
    leave("other")
    return f"with --checkpoint {options['checkpoint']}" + (f", as {obstacle}" if obstacle else "")


def shutdown(client):
    """A shutdown stops the slice, and with it the agent, the keeper and the tasks."""
    task = HeldTask(client)
    sh(f"systemctl stop {SLICE}")
    eventually(lambda: not Path(f"/proc/{task.pid}").exists())
    reconnecting("systemctl start slacktide-agent")
    task.finish(attempts=2)


def limited_unit(client):
    """Tasks stay within a limit on the agent's own unit, and `nodes` says what that costs."""
    limit = "systemctl set-property --runtime slacktide-agent MemoryMax="
    sh(f"{limit}900M")
    eventually(lambda: "does not hold tasks" in " ".join(node(client).remarks))
    reconnecting("systemctl restart slacktide-agent")
    task = HeldTask(client)
    assert AGENT_CGROUP in cgroup_of(task.pid).parents
    shown = " ".join(sh(f"SLACKTIDE_HOME={ADMIN_HOME} slacktide nodes").split())
    assert "cgroup-v2-partial" in shown, shown
    assert "set memory.max on a slice" in shown, shown
    reconnecting("systemctl restart slacktide-agent")
    task.finish()
    reconnecting(f"{limit}infinity; systemctl restart slacktide-agent")
    assert_enforced(client)


def ordinary_user(_):
    """`slacktide up` from a login that then ends, and from a desktop's terminal."""
    # Its server needs the ports.
    sh("systemctl stop slacktide-server")
    for place, terminal in (("ssh", ""), ("desktop", "systemd-run --user --scope --slice app")):
        login, home = Login("bo"), f"/home/bo/{place}"
        login.type(f"SLACKTIDE_HOME={home} {terminal} slacktide up --nodes 1 --cores 2")
        with Client(home=Path(home)) as client:
            task = HeldTask(client)
            if not terminal:
                login.log_out()
            assert_enforced(client, "n1")
            task.finish()
        Login("bo").type(f"SLACKTIDE_HOME={home} slacktide down")
        eventually(lambda: "slacktide-keeper" not in sh("systemd-cgls --unit user.slice"))
    reconnecting("systemctl start slacktide-server")


def upgrade(_):
    """The last release runs a task under its own units, and this one takes over."""
    leave("slacktide-agent")
    sh(f"""
        systemctl stop slacktide-server {SLICE}
        rm -r {ADMIN_HOME} /var/lib/slacktide-agent
        for unit in slacktide-server.service slacktide-agent.service; do
            sed s,/opt/slacktide/,/opt/last-release/, /srv/last-release/deploy/systemd/$unit \
                > /etc/systemd/system/$unit
        done
        systemctl daemon-reload
        systemctl start slacktide-server
    """)
    old = "runuser -u slacktide -- env HOME=/home/slacktide /opt/last-release/bin/slacktide"
    invite = eventually(lambda: sh(f"{old} invite node | grep ^slacktide1_ || true"))
    Path("/etc/slacktide/agent.env").write_text(f"SLACKTIDE_JOIN={invite}\n")
    reconnecting("systemctl start slacktide-agent")
    script = "echo $$ >> starts; until [ -e upgraded ]; do sleep 1; done"
    job_id = int(sh(f"cd {SHARED}; {old} submit --memory 64M --shell '{script}'"))
    pid = int(eventually(lambda: sh(f"cat {SHARED}/starts || true")))
    was_limited = (cgroup_of(pid) / "memory.max").exists()

    sh("install -m 644 -t /etc/systemd/system deploy/systemd/*.service; systemctl daemon-reload")
    reconnecting(
        "systemctl stop slacktide-agent; systemctl restart slacktide-server slacktide-agent"
    )
    reconnecting("systemctl restart slacktide-agent")
    with Client(home=ADMIN_HOME) as client:
        assert (node(client).isolation == "cgroup-v2") == was_limited, node(client)
        (SHARED / "upgraded").touch()
        eventually(lambda: client.job(job_id).status().state == "succeeded")
        assert (SHARED / "starts").read_text() == f"{pid}\n"
        eventually(lambda: node(client).isolation == "cgroup-v2")
        assert_enforced(client)
    return f"from tasks that had {'their' if was_limited else 'no'} controllers"


def leave(unit):
    sh(f"systemctl kill --kill-who=main -s QUIT {unit}")
    eventually(lambda: sh(f"systemctl show --value -p ActiveState {unit}") == "inactive")


_IN_ORDER = restarts, cores, memory, move, shutdown, limited_unit, ordinary_user, upgrade
CHECKS = {check.__name__: check for check in _IN_ORDER}


def report(check, *arguments):
    began = time.monotonic()
    note = check(*arguments)
    print(f"ok {check.__name__} ({time.monotonic() - began:.0f} s) {note or ''}")


def main(names):
    if "systemd.wants=checks.service" not in Path("/proc/cmdline").read_text():
        sys.exit("These checks are for a guest only. Run: make hosts")
    versions = sh("dpkg-query --show --showformat '${Package} ${Version}, ' systemd criu")
    print(f"{versions} Linux {platform.release()}, Python {platform.python_version()}")
    sh(f"mkdir -m 1777 {SHARED}; useradd --create-home ana; useradd --create-home bo")
    os.environ["HOME"] = "/root"
    try:
        report(install)
        for name in names or CHECKS:
            with Client(home=ADMIN_HOME) as client:
                report(CHECKS[name], client)
    except Exception:
        traceback.print_exc()
        logs = f"{SHARED}/*.screen /var/lib/*/agent-state/keeper.log /home/bo/*/*/*.log"
        sh(f"(systemd-cgls --no-pager; tail -n 40 {logs}) > /dev/ttyS0 || true")
    else:
        print(PASSED)


if __name__ == "__main__":
    main(sys.argv[1:])
