"""MPI programs run across hosts that have no ssh, and do not know each other's names."""

import contextlib

import pytest

from tests.harness import eventually
from tests.hosts import why_impossible
from tests.mpi.network import Network

NATIVE, SBATCH = (
    "slacktide submit --nodes 2 --stdout out --",
    "sbatch --parsable -N 2 -o out --wrap",
)
WAYS = {
    "mpirun-openmpi": f"{NATIVE} mpirun.openmpi {{}}/openmpi ../gate",
    "mpirun-mpich": f"{NATIVE} mpirun.mpich {{}}/mpich ../gate",
    # These scripts would go on, and end well, after the loss of a rank.
    "srun-openmpi": f"{SBATCH} 'srun {{}}/openmpi ../gate; true'",
    "srun-mpich": f"{SBATCH} 'srun {{}}/mpich ../gate; true'",
}


@pytest.fixture
def network(tmp_path):
    if reason := why_impossible():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield Network(tmp_path, stack, names_resolve=False)


@pytest.mark.timeout(600)
def test_an_all_reduce_outlasts_a_shrink_a_restart_of_the_server_and_a_crash(programs, network):
    cluster, folder = network.cluster, network.folder

    def rounds(attempt):
        files = (folder / way / "rounds" for way in WAYS)
        return [file.read_text().count(str(attempt)) if file.exists() else 0 for file in files]

    def all_go_on(attempt):
        before = rounds(attempt)
        eventually(lambda: all(map(int.__gt__, rounds(attempt), before)), 180)

    lines = (f"(mkdir {way}; cd {way}; {line.format(programs)})" for way, line in WAYS.items())
    jobs = network.run(f"slacktide slurm-path >/dev/null; {'; '.join(lines)}").split()
    all_go_on(1)

    cluster.set_cores("n2", 0)
    eventually(lambda: [node["suspended_tasks"] for node in network.json("nodes")] == [4, 4])
    cluster.set_cores("n2", 4)
    all_go_on(1)

    network.crash("server")
    all_go_on(1)
    cluster.start_server()
    eventually(lambda: [node["state"] for node in network.json("nodes")] == ["ready"] * 2)
    all_go_on(1)

    network.crash("n2")
    network.start_agent("n2")
    all_go_on(2)
    (folder / "gate").touch()
    network.run(f"slacktide wait {' '.join(jobs)}")
    for way in WAYS:
        ranks = sorted((folder / way / "out").read_text().splitlines())
        assert ranks in (
            [f"rank 0 of 2 on {first}: 1", f"rank 1 of 2 on {second}: 1"]
            for first, second in (("n1", "n2"), ("n2", "n1"))
        ), way
    assert rounds(3) == [0] * len(WAYS)
