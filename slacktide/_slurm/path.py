"""`slacktide slurm-path` writes a launcher for each of Slurm's commands."""

import os
import shlex
import sys

import click

from slacktide._host import home
from slacktide._slurm import COMMANDS

# Not sh, which would drop exported functions such as `module` from the environment that jobs get.
# -p skips $BASH_ENV, and -E the PYTHONPATH of whatever a script has loaded.
_LAUNCHER = '#!/bin/bash -p\nexec {python} -EP -m slacktide._slurm "$0" "$@"\n'


@click.command("slurm-path")
def slurm_path() -> None:
    """Print a folder with sbatch, squeue, scancel, sacct, sinfo, scontrol, srun and salloc.

    With it first on your PATH, Slurm scripts and workflow engines run on this cluster.

    \b
    Examples:
      export PATH="$(slacktide slurm-path):$PATH"
      sbatch job.sh
    """
    folder = home.make_private_folder(home.home()) / "slurm"
    folder.mkdir(exist_ok=True)
    launcher = os.fsencode(_LAUNCHER.format(python=shlex.quote(sys.executable)))
    for path in (folder / name for name in COMMANDS):
        if not (path.exists() and path.read_bytes() == launcher):
            home.write_private(path, launcher, 0o700)
    click.echo(folder)
