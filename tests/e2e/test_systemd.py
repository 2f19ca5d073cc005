"""The units and the sample configuration in deploy/systemd."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from slacktide_nodeagent.keeper.delegation import LEAF

FOLDER = Path(__file__).parents[2] / "deploy" / "systemd"
UNITS = [f"slacktide-{daemon}.service" for daemon in ("server", "agent", "acquirer")]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("unit", UNITS)
def test_a_unit_passes_systemds_own_check(tmp_path, unit):
    # The check wants the program to exist.
    (tmp_path / unit).write_text((FOLDER / unit).read_text().replace("/opt/slacktide", sys.prefix))
    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / unit], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    # A misspelt key is only a warning. So is one that is newer than this systemd.
    assert "slacktide" not in re.sub(r".*'DelegateSubgroup'.*", "", done.stdout + done.stderr)


def test_the_agents_unit_spares_the_keeper_and_keeps_the_invite_off_its_command_line():
    text = (FOLDER / "slacktide-agent.service").read_text()
    assert {"Delegate=yes", f"DelegateSubgroup={LEAF}", "KillMode=process"} <= set(text.split())
    assert "--join" not in text


def test_the_agents_unit_enables_no_controller_where_systemd_must_start_the_next_agent():
    assert "subtree_control" not in (FOLDER / "slacktide-agent.service").read_text()


@pytest.mark.parametrize("with_examples", [False, True])
def test_the_sample_configuration_passes_config_check(cluster, with_examples):
    text = (FOLDER / "slacktide.toml").read_text()
    cluster.config.write_text(re.sub(r"(?m)^#(?=\w)", "", text) if with_examples else text)
    assert "short" in cluster.cli("config", "check", cluster.config).stdout
