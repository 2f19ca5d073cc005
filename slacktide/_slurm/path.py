"""`slacktide slurm-path`."""

import shlex
import sys
import tempfile
from pathlib import Path

import click

from slacktide import _home
from slacktide._slurm import COMMANDS

# Not sh, which would drop exported functions such as `module` from the environment that jobs get.
# -p skips $BASH_ENV, and -E the PYTHONPATH of whatever a script has loaded.
_LAUNCHER = '#!/bin/bash -p\nexec {python} -EP -m slacktide._slurm "$0" "$@"\n'


@click.command("slurm-path")
def slurm_path() -> None:
    """Print a folder with sbatch, squeue, scancel, sacct, sinfo, scontrol and srun.

    With it first on your PATH, Slurm scripts and workflow engines run on this cluster.

    \b
    Examples:
      export PATH="$(slacktide slurm-path):$PATH"
      sbatch job.sh
    """
    folder = _home.make_private_folder(_home.home()) / "slurm"
    folder.mkdir(exist_ok=True)
    launcher = _LAUNCHER.format(python=shlex.quote(sys.executable))
    for name in COMMANDS:
        _install(folder / name, launcher)
    click.echo(folder)


def _install(path: Path, text: str) -> None:
    """In one step, since other shells may be running it."""
    if path.exists() and path.read_text() == text:
        return
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".new-", delete=False) as file:
        file.write(text)
    Path(file.name).chmod(0o755)
    Path(file.name).replace(path)
