"""docs/operating.md, followed command by command on three hosts with two Unix users."""

import contextlib
import re
import shlex
import sys

import pytest

from tests.emulator.guide import shows, steps
from tests.harness import eventually
from tests.hosts import CHECKOUT, Host, connect, why_impossible

GUIDE = (CHECKOUT / "docs" / "operating.md").read_text()
STEPS = steps()
PROGRAM = shlex.quote(f"{sys.prefix}/bin/slacktide")
# The hosts reach no package index. .ci/installs covers these two.
INSTEAD = {
    "python3 -m venv /opt/slacktide": "mkdir -p /opt/slacktide/bin",
    "/opt/slacktide/bin/pip install .": f"ln -s {PROGRAM} /opt/slacktide/bin",
}
# Starts a unit's command with the unit's account and variables.
SYSTEMCTL = r"""#!/bin/bash -e
[ "$1 $2" = "enable --now" ]
key() { sed -n "s/^$1=-\?//p" "/etc/systemd/system/$unit.service"; }
unit=$3 user=$(key User) variables=$(key EnvironmentFile)
cd /
env -i PATH="$PATH" ${variables:+$(cat "$variables")} \
    setpriv --reuid "${user:-root}" --regid "${user:-root}" --init-groups $(key ExecStart) &
"""


@pytest.fixture
def hosts(tmp_path):
    if reason := why_impossible():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        made = {
            name: stack.enter_context(contextlib.closing(Host(name, tmp_path))).furnish()
            for name in ("head", "worker", "laptop")
        }
        connect(*made.values())
        made["laptop"].run("useradd --create-home ana; useradd --create-home bo")
        for host in made.values():
            path = "/usr/local/sbin/systemctl"
            host.run(f"echo {shlex.quote(SYSTEMCTL)} > {path}; chmod +x {path}")
        yield made


def carry_out(shell, command, expected):
    before = len(shell.text)
    code, shown = shell.type(command)
    assert code == int(expected.startswith("error:")), f"{command}\n{shown}"
    assert all(shows(line, shown) for line in expected.splitlines()), f"{command}\n{shown}"
    # A person would see the daemon come up before typing on.
    if command.endswith("&") or command.startswith("systemctl"):
        eventually(lambda: re.search("event=(serving|connected)", shell.text[before:]))
    return shown


def follow(hosts, instead):
    invite = ""
    for user, where, command, expected in STEPS:
        for host in hosts.values() if where == "each" else [hosts[where]]:
            typed = instead.get(command, command).replace("INVITE", invite)
            if found := re.search(
                r"^slacktide1_\S+", carry_out(host.shell(user), typed, expected), re.M
            ):
                invite = found[0]


@pytest.mark.timeout(600)
def test_the_guide_leads_to_a_cluster_that_keeps_its_users_apart(hosts):
    assert len(STEPS) == len(re.findall(r"^\w+@\w+[#$] ", GUIDE, re.M)) > 30
    follow(hosts, INSTEAD)

    log = hosts["head"].shell("slacktide").text + hosts["head"].shell("root").text
    for action in ('"invite made"', "revoked", '"node drained"', '"node undrained"'):
        assert re.search(f"event={action} .*by=slacktide", log)
    ana = hosts["laptop"].shell("ana")
    secrets = "/etc/slacktide/agent.env /var/lib/slacktide-agent/agent-state/credentials.json"
    _, shown = ana.type(f"slacktide run --scratch -- cat {secrets}")
    assert shown.count("Permission denied") >= 2
    assert "slacktide1_" not in hosts["worker"].run("cat /proc/[0-9]*/cmdline")
