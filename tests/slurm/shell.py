"""A user's shell with Slurm's commands on its PATH."""

import re
import subprocess
import sys
from pathlib import Path

RECIPES = Path(__file__).parents[2] / "docs" / "recipes"
TOOLS = Path(sys.executable).parent


class Shell:
    def __init__(self, cluster, folder, commands=None):
        self.cluster, self.folder = cluster, folder
        self.commands = commands or cluster.cli("slurm-path").stdout.strip()
        self.env = {k: v for k, v in cluster.env.items() if not k.startswith(("SLURM", "SBATCH"))}
        self.env["PATH"] = f"{self.commands}:{TOOLS}:/usr/bin:/bin"
        self.env["HOME"] = self.env["TMPDIR"] = str(folder)

    def run(self, script, *arguments, status=0, **env):
        done = subprocess.run(
            ["bash", "-ec", script, "bash", *arguments],
            env={**self.env, **env},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=540,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert status == 0 or "Traceback" not in done.stderr, done.stderr
        return done

    def out(self, script, *arguments, **env):
        return self.run(script, *arguments, **env).stdout

    def sbatch(self, options, *arguments, **env):
        """A handle on the job."""
        number = self.out(f"sbatch --parsable {options}", *arguments, **env)
        return self.cluster.client.job(int(number))

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""


def examples(page, heading):
    """The code blocks under a heading of a recipe."""
    section = (RECIPES / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^```\w+\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
