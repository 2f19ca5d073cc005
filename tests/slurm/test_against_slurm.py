"""One scenario must print the same on Debian's Slurm and on Slacktide."""

import difflib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.hosts import PATH, why_impossible
from tests.slurm.shell import Shell

HERE = Path(__file__).parent
ISOLATED = ["unshare", "--net", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
PROGRAMS = ["slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd"]


def without_times(output):
    output = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}|\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}", "DATE", output)
    return re.sub(r"( R| RUNNING) +\d:\d\d", r"\1 TIME", output)


# Hundreds of commands, each a Python of its own, beside a whole Slurm.
@pytest.mark.timeout(600)
def test_the_commands_print_what_slurms_own_do(cluster, tmp_path):
    if not all(shutil.which(program, path=PATH) for program in PROGRAMS):
        pytest.skip("needs Debian's slurmctld, slurmd, slurmdbd, slurm-client and mariadb-server")
    if reason := why_impossible():
        pytest.skip(reason)
    for name in ("slurm", "theirs", "ours"):
        (tmp_path / name).mkdir()
    scenario = [HERE / "scenario.sh", HERE / "scenario_of_two_nodes.sh"]
    with subprocess.Popen(
        [*ISOLATED, "bash", HERE / "real_slurm.sh", tmp_path / "slurm", *scenario],
        env={"PATH": PATH, "HOME": str(tmp_path), "LC_ALL": "C"},
        cwd=tmp_path / "theirs",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as slurm:
        try:
            cluster.start('[queue.main]\nshare = "100%"').start_agent("n1", 8, "--memory", "4G")
            shell = Shell(cluster, tmp_path / "ours")
            ours = shell.out('bash "$1"', scenario[0], LC_ALL="C", TMPDIR="")
            cluster.start_agent("n2", 8, "--memory", "4G")
            ours += shell.out('bash "$1"', scenario[1], LC_ALL="C", TMPDIR="")
            theirs = slurm.communicate(timeout=400)[0]
        finally:
            slurm.kill()
    assert slurm.returncode == 0
    assert "Submitted batch job 1" in theirs
    lines = (without_times(output).splitlines() for output in (theirs, ours))
    if difference := "\n".join(difflib.unified_diff(*lines, "Slurm", "Slacktide", n=1)):
        pytest.fail(difference, pytrace=False)
