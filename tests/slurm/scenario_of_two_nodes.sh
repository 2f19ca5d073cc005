#!/bin/bash
# Follows scenario.sh, once a second node n2 of the same size has joined. Either may be a job's first.
exec 2>&1
mkdir two && cd two

cat >wide.sh <<'END'
#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=2 -c 2 --mem=300 -o wide.out
# Slurm may not know yet that a step has ended, and the next would say that it waits for the cores.
step() { echo "\$ srun $*" >&2; srun -Q --overlap "$@"; }
env | grep -E '^SLURM_(NNODES|JOB_NUM_NODES|NTASKS.*|NPROCS|TASKS_PER_NODE|JOB_CPUS_PER_NODE|CPUS_.*|MEM_PER_NODE|NODEID|PROCID)=' | sort
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
[ "${hosts[0]}" = "$SLURMD_NODENAME" ] && printf '%s\n' "${hosts[@]}" | sort
squeue -h -j "$SLURM_JOB_ID" -o '%D %C %c %m'
step -l sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_GTIDS $SLURM_NTASKS \
    $SLURM_NNODES $SLURM_TASKS_PER_NODE $SLURM_STEP_NUM_NODES $SLURM_STEP_TASKS_PER_NODE' | sort
# Slurm warns that this overrides --ntasks-per-node.
step -n 3 -m cyclic sh -c 'echo $SLURM_PROCID $SLURM_NODEID $SLURM_STEP_TASKS_PER_NODE' 2>/dev/null | sort
step -n 2 printenv SLURMD_NODENAME | sort
[ "$(srun -Q --overlap -N 1 -n 1 -r 1 printenv SLURMD_NODENAME)" = "${hosts[1]}" ] && echo second
echo for all | step -l cat | sort
echo for one | step -l -i 3 cat
step -o 'task-%t-of-%n' printenv SLURM_LOCALID
tail task-*
step sh -c 'exit $SLURM_PROCID' 2>/dev/null
echo "[exit $?]"
END
id=$(sbatch --parsable --wait wide.sh)
cat wide.out
until sacct -nXP -j "$id" -o state | grep -qE 'COMPLETED|FAILED'; do sleep 1; done
sacct -XP -j "$id" -o nnodes,ncpus,reqmem,alloctres

echo outside | srun -Q -N 2 -l cat | sort
salloc -Q -N 2 -n 2 sh -c 'echo $SLURM_JOB_NAME $SLURM_NNODES $SLURM_NTASKS $SLURM_TASKS_PER_NODE
    srun printenv SLURMD_NODENAME | sort; exit 5'
echo "[exit $?]"
