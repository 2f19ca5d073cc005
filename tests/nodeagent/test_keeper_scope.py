"""Where a new keeper goes under systemd, on fixture files. `make hosts` runs the real thing."""

import asyncio
import os

import pytest

from slacktide_nodeagent import keeper_link
from slacktide_nodeagent.keeper_scope import CgroupOutlook, cgroup_outlook, uncovered_limit
from tests.nodeagent.test_cgroup_files import HYBRID, V1_NAMES, V2_MOUNT, lay_out

SERVICE = "system.slice/system-slacktide.slice/slacktide-agent.service"
SESSION = "user.slice/user-1000.slice/session-2.scope"
MANAGER = "user.slice/user-1000.slice/user@1000.service"
TERMINAL = f"{MANAGER}/app.slice/terminal.scope"


@pytest.fixture
def outlook(tmp_path, monkeypatch):
    def look(own, uid=0, shown="KillMode=control-group", files=()):
        lay_out(
            tmp_path,
            {
                "proc/self/cgroup": f"0::/{own}",
                "proc/self/mountinfo": V2_MOUNT,
                "run/systemd/system/any": "",
                "cg/cgroup.controllers": "cpuset cpu io memory pids",
                f"cg/{MANAGER}/cgroup.controllers": "cpu memory pids",
                f"cg/{own}/cpu.max": "max 100000",
                f"cg/{own}/cpu.weight": 100,
                "bin/systemctl": f"#!/bin/sh\necho '{shown}'",
                "bin/systemd-run": "",
                **dict(files),
            },
        )
        for program in (tmp_path / "bin").iterdir():
            program.chmod(0o755)
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tmp_path / "bin"))
            patch.setenv("XDG_RUNTIME_DIR", "/run/user/1000")
            patch.setattr(os, "geteuid", lambda: uid)
            return cgroup_outlook(str(tmp_path))

    return look


def placement(found):
    kinds = "--user", "--slice=", "--property=PartOf="
    return [word.removeprefix("--property=") for word in found.launcher if word.startswith(kinds)]


@pytest.mark.parametrize("own", [SERVICE, f"{SERVICE}/slacktide-agent"])
def test_the_units_keeper_stays_within_its_slice_and_outlives_it(outlook, own):
    capped = {"cg/system.slice/system-slacktide.slice/memory.max": 2**30}
    found = outlook(own, shown="KillMode=process", files=capped)
    assert (found.controllers, found.remedy) == (["cpu", "memory"], "")
    assert placement(found) == ["--slice=system-slacktide.slice"]
    assert "--property=Before=slacktide-agent.service" in found.launcher


@pytest.mark.parametrize(
    ("own", "uid", "expected"),
    [
        (SESSION, 0, ["--slice=user-1000.slice", "PartOf=session-2.scope"]),
        (TERMINAL, 0, ["--slice=user-1000.slice"]),
        (SESSION, 1000, ["--user"]),
        (TERMINAL, 1000, ["--user", "--slice=app.slice", "PartOf=terminal.scope"]),
        ("system.slice/cron.service", 0, ["--slice=system.slice", "PartOf=cron.service"]),
    ],
)
def test_a_keeper_goes_beside_its_agent_and_ends_with_its_unit(outlook, own, uid, expected):
    assert placement(outlook(own, uid)) == expected


@pytest.mark.parametrize(
    ("folder", "file", "value"),
    [
        (TERMINAL, "cpu.max", "50000 100000"),
        (TERMINAL, "cpu.weight", 20),
        (TERMINAL, "cpuset.cpus", "0"),
        (MANAGER, "memory.max", 2**30),
    ],
)
def test_a_keeper_never_leaves_a_limit_behind(outlook, folder, file, value):
    found = outlook(TERMINAL, files={f"cg/{folder}/{file}": value})
    assert (found.launcher, found.controllers) == ((), [])
    assert found.remedy.startswith(f"set {file} on a slice")
    assert found.remedy.endswith(os.path.basename(folder))


@pytest.mark.parametrize(
    ("own", "options", "remedy"),
    [
        (SERVICE, {"shown": "IPAddressDeny=0.0.0.0/0"}, "set IPAddressDeny on a slice"),
        (SERVICE, {"files": {"bin/systemctl": "#!/bin/sh\nexit 1"}}, "systemctl show"),
        ("system.slice/slurmstepd.scope/job_7/step_0", {}, "deploy/systemd"),
        (SERVICE, {"uid": 1000}, "login of this account's own"),
    ],
)
def test_a_keeper_stays_where_it_cannot_safely_leave(outlook, own, options, remedy):
    found = outlook(own, **options)
    assert not found.launcher
    assert remedy in found.remedy


@pytest.mark.parametrize(("limited", "missed"), [(SERVICE, True), ("system.slice", False)])
def test_a_limit_that_comes_after_the_keeper_has_left_is_remarked_on(
    outlook, tmp_path, limited, missed
):
    scope = f"{os.path.dirname(SERVICE)}/slacktide-keeper-0123abcd.scope/slacktide-agent"
    outlook(SERVICE, files={"proc/7/cgroup": f"0::/{scope}", f"cg/{limited}/memory.max": 2**30})
    assert ("set memory.max on a slice" in uncovered_limit(7, str(tmp_path))) == missed


def test_a_controller_that_users_are_not_given_is_named_with_its_remedy(outlook):
    found = outlook(SESSION, 1000, files={f"cg/{MANAGER}/cgroup.controllers": "memory pids"})
    assert found.launcher
    assert found.controllers == ["memory"]
    assert "Delegate=cpu to user@.service" in found.remedy


def test_systemd_is_not_asked_where_the_controllers_are_there_already(outlook):
    v1 = {f"v1/{name}/lab/tasks": "" for name in V1_NAMES}
    assert outlook("lab", files=HYBRID | v1) == CgroupOutlook("cgroup-v1", ["cpu", "memory"])


def test_a_keeper_that_systemd_refuses_a_scope_starts_without_one(tmp_path, monkeypatch):
    refusing = CgroupOutlook("cgroup-v2", [], launcher=["/bin/sh", "-c", "echo refused; exit 1"])
    monkeypatch.setattr(keeper_link, "cgroup_outlook", lambda: refusing)

    async def greeting():
        link = keeper_link.KeeperLink(tmp_path, "auto")
        events = await link.connect()
        await link.quit()
        await link.detach()
        return events

    assert asyncio.run(greeting())
    assert (tmp_path / "keeper.log").read_text() == "refused\n"
