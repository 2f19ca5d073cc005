"""An srun that no batch script started takes on the variables of the job that it is in."""

import os
import socket
import time

from slacktide._formats import slurm_jobs
from slacktide._formats.slurm_jobs import SPOOL, StartPlan
from slacktide._host.account import account_name

# Such an srun has this variable.
JOINING = "SLACKTIDE_SLURM_JOINING"


def join_job() -> None:
    """A job of sbatch has most of them already, but any job may be joined."""
    env = os.environ
    # A job that a batch script submitted may have inherited the script's.
    owner = env.get("SLURM_ARRAY_JOB_ID") or env.get("SLURM_JOB_ID")
    if SPOOL not in env or owner != env["SLACKTIDE_JOB"]:
        who = account_name(), os.getuid(), os.getgid(), socket.gethostname()
        env.update(slurm_jobs.identity_variables(env, *who, time.time()))
        # Steps in a job with no spool do not wait for each other.
        env[SPOOL] = "/nonexistent"
    env["SLURM_NNODES"] = env["SLURM_JOB_NUM_NODES"] = str(env["SLURM_NODELIST"].count(",") + 1)
    if gpus := env.get("CUDA_VISIBLE_DEVICES"):
        env["SLURM_JOB_GPUS"] = gpus
    cores = env["SLACKTIDE_CORES"]
    plan = StartPlan(int(cores), sets_threads=env.get("OMP_NUM_THREADS") == cores)
    env.update(slurm_jobs.granted_variables(env, plan))
    for name in slurm_jobs.RANK_FOR_EACH_CORE if "SLACKTIDE_NODES" in env else ():
        env.pop(name, None)
