"""mpirun and srun start one MPI program, also on nodes that share a host."""

import re

import pytest

from tests.mpi.network import AS_ROOT
from tests.slurm.shell import Shell


@pytest.fixture(scope="module")
def commands(shared_cluster):
    return shared_cluster.cli("slurm-path").stdout.strip()


@pytest.fixture
def shell(shared_cluster, commands, programs, tmp_path):
    shell = Shell(shared_cluster, tmp_path, commands)
    shell.env |= {**AS_ROOT, "PATH": f"{programs}:{shell.env['PATH']}", "TMPDIR": "/tmp"}
    return shell


def ranks_by_node(output):
    """After a check that they are the ranks of one program."""
    found = re.findall(r"^rank (\d+) of (\d+) on (\S+): (\d+)$", output, re.MULTILINE)
    size = len(found)
    assert sorted(int(rank) for rank, *_ in found) == list(range(size)), output
    assert {(int(n), int(total)) for _, n, _, total in found} == {(size, sum(range(size)))}, output
    nodes = {node for _, _, node, _ in found}
    return sorted(sorted(int(rank) for rank, _, at, _ in found if at == node) for node in nodes)


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_mpirun_starts_a_rank_for_each_core_or_for_each_of_slurms_tasks(shell, mpi):
    native = shell.out(f"slacktide run --nodes 2 --cores 3 -- mpirun.{mpi} {mpi}")
    assert ranks_by_node(native) == [[0, 1, 2], [3, 4, 5]]
    shell.run(f"sbatch -W -N 2 -n 3 -c 2 -o out --wrap 'mpirun.{mpi} {mpi}'")
    assert ranks_by_node(shell.read("out")) == [[0, 1], [2]]


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_srun_starts_one_program_however_its_tasks_are_laid_out(shell, mpi):
    steps = f"srun -m cyclic -o cyclic env {mpi}; srun -N 1 -n 2 -o one {mpi}; srun -n 1 {mpi}"
    shell.run('sbatch -W -N 2 -n 3 -o alone --wrap "$1"', steps)
    layouts = [ranks_by_node(shell.read(name)) for name in ("cyclic", "one", "alone")]
    assert layouts == [[[0, 2], [1]], [[0, 1]], [[0]]]


def test_srun_in_a_task_that_spans_nodes_starts_a_step_there_and_no_new_job(shell):
    native = shell.out("slacktide run --nodes 2 --cores 2 -- srun -n 4 mpich")
    assert ranks_by_node(native) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_a_rank_that_aborts_or_leaves_ends_its_step(shell, mpi):
    steps = f"ABORT_WITH=7 srun {mpi}; echo $? >codes; EXIT_WITH=0 srun {mpi}; echo $? >>codes"
    shell.run('sbatch -W -n 2 -o out --wrap "$1"', steps)
    aborted, left = map(int, shell.read("codes").split())
    assert aborted == 7
    assert left != 0


def test_without_libpmix_open_mpi_fails_under_srun_and_is_pointed_to_mpirun(shell):
    shell.write("libpmix.so.2", "")
    step = "LD_LIBRARY_PATH=$PWD srun env -u LD_LIBRARY_PATH openmpi"
    shell.run('sbatch -W -n 2 -o out --wrap "$1"', step, status=1)
    assert "start Open MPI with mpirun" in shell.read("out")
    assert "rank 0" not in shell.read("out")


def test_the_remote_shell_passes_on_variables_and_a_job_that_is_submitted_gets_no_hooks(shell):
    shell.write(
        "task",
        """other=${SLACKTIDE_NODES#*,}
        LOADED=module "$SLACKTIDE_RSH" $other echo '$LOADED $SLACKTIDE_NODE_RANK; exit 3'
        echo $?
        "$SLACKTIDE_RSH" elsewhere true; echo $?
        slacktide run -- sh -c 'env | grep -c -e HYDRA -e MCA_plm -e MCA_btl -e _RSH; true'""",
    )
    assert shell.out("slacktide run --nodes 2 -- sh task") == "module 1\n3\n255\n0\n"
