import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """A folder with the all-reduce, linked to Debian's `openmpi` and to its `mpich`."""
    if not all(map(shutil.which, ("gcc", "mpirun.openmpi", "mpirun.mpich"))):
        pytest.skip("needs Debian's gcc, openmpi-bin and mpich")
    folder = tmp_path_factory.mktemp("programs")
    source = Path(__file__).with_name("allreduce.c")
    for name, flags in (
        ("openmpi", ["-DOPEN_MPI", "-l:libmpi.so.40"]),
        ("mpich", ["-l:libmpich.so.12"]),
    ):
        subprocess.run(["gcc", source, *flags, "-o", folder / name], check=True)
    return folder
