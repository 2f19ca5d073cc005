"""This module makes the variables by which a plain `mpirun` finds and reaches a task's nodes."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

_RSH = "SLACKTIDE_RSH"
_REMOTE_SHELL = str(Path(__file__).with_name("remote-shell"))
_LOOPBACK = ("127.", "::1", "localhost")
# Open MPI names its shared memory after the host, so two nodes there would use the same.
_ON_A_SHARED_HOST = {"OMPI_MCA_btl": "self,tcp"}
_ON_LOOPBACK = {"OMPI_MCA_btl_tcp_if_include": "lo"}


def launcher_variables(addresses: Sequence[str], hostfile: str) -> dict[str, str]:
    """`addresses` are those of the task's nodes."""
    env = _hooks(hostfile)
    if len(set(addresses)) < len(addresses):
        env |= _ON_A_SHARED_HOST
    if all(address.startswith(_LOOPBACK) for address in addresses):
        env |= _ON_LOOPBACK
    return env


def without_launcher_variables(env: Mapping[str, str]) -> Mapping[str, str]:
    """A task that submits a job must not pass on the way to its own nodes."""
    if _RSH not in env:
        return env
    hooks, choices = _hooks(""), _ON_A_SHARED_HOST | _ON_LOOPBACK
    return {k: v for k, v in env.items() if k not in hooks and choices.get(k) != v}


def _hooks(hostfile: str) -> dict[str, str]:
    return {
        _RSH: _REMOTE_SHELL,
        "SLACKTIDE_PYTHON": sys.executable,
        # Open MPI 4.
        "OMPI_MCA_plm": "rsh",
        "OMPI_MCA_plm_rsh_agent": _REMOTE_SHELL,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
        "OMPI_MCA_if_base_do_not_resolve": "1",
        # Any SLURM_* variables are another job's. A job of our sbatch drops these again.
        "OMPI_MCA_ras": "^slurm",
        "PRTE_MCA_ras": "^slurm",
        # A node that the file names once would get a slot for each CPU of its host.
        "OMPI_MCA_orte_set_default_slots": "1",
        "PRTE_MCA_prte_set_default_slots": "1",
        # Open MPI 5.
        "PRTE_MCA_plm": "ssh",
        "PRTE_MCA_plm_ssh_agent": _REMOTE_SHELL,
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "PRTE_MCA_prte_default_hostfile": hostfile,
        "PRTE_MCA_prte_keep_fqdn_hostnames": "1",
        # MPICH.
        "HYDRA_LAUNCHER": "rsh",
        "HYDRA_LAUNCHER_EXEC": _REMOTE_SHELL,
        "HYDRA_HOST_FILE": hostfile,
        # It would give every rank the first node's GPUs. The remote shell passes on the rest.
        "HYDRA_ENV": "none",
    }
