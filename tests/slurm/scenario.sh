#!/bin/bash
# Runs the same on Slurm and on Slacktide, in an empty folder, with one node n1 of 8 cores and 4 GiB.
exec 2>&1

show() {
    echo "\$ $*"
    "$@"
    echo "[exit $?]"
}
refused() { "$@" &>/dev/null && echo "accepted: $*" || echo "refused: $*"; }
# Ever more slowly, so that asking does not keep a busy machine from getting there.
await() { local pause=0; until "$@"; do sleep $((pause += pause < 4)); done; }
running() { [ -e started ] && [ "$(squeue -h -j "$1" -o %t)" = R ]; }
idle() { [ -z "$(squeue -h)" ]; }
accounted() { [ "$(sacct -n -j "$2" -o state | grep -cE 'COMPLETED|FAILED|CANCELLED')" = "$1" ]; }

show sinfo
show sinfo -N
show sinfo -s
show sinfo -Nl
show sinfo -R
show sinfo -o '%P %R %a %l %D %t %T %N %n %c %C %m %G %f %F %A %E %z'
show sinfo -a -o '%P %G %l %p %c %m %I'
show sinfo -h -o %N -t down -t idle
show sinfo -O prioritytier,partition,nodelist:8,cpusstate,gres,memory,statecompact

cat >first.sh <<'END'
#!/bin/bash -e
# A comment, and then a blank line.

#SBATCH -J "long job # name" -c 2   # two options
##SBATCH --nodes=4
 #SBATCH --nodes=4
#SBATCH --time 10:30 --mem=200
#SBATCH --out=%x-%3j-%u-%N-%%.txt
printf '<%s>' "$@" "${0##*/}" "$(umask)"; echo
#SBATCH --nodes=4
echo to stderr >&2
env | grep -E '^(ENVIRONMENT|TMPDIR|SLURMD_NODENAME|SLURM_(CLUSTER_NAME|CPUS_.*|GTIDS|JOBID|JOB_(CPUS_PER_NODE|GID|ID|NAME|NODELIST|NUM_NODES|PARTITION|UID|USER)|LOCALID|MEM_PER_NODE|NNODES|NODEID|NODELIST|NPROCS|NTASKS|PROCID|TASKS_PER_NODE))=' | sort
touch started
exec sleep 600
END
umask 027
show sbatch first.sh 'a b' '$HOME' -x
show sbatch --parsable -d afterok:1 --mem 10 --wrap true
show sbatch -H -a 1,3,5-7 --mem-per-cpu 1G -t 1-2 --wrap true
show env SBATCH_JOB_NAME=variable SBATCH_TIMELIMIT=2-3:04 sbatch -H --mem 1500K first.sh
show env SBATCH_JOB_NAME=variable sbatch -HJflag -t 1:00:01 --mem=2gb first.sh
printf '#!/bin/sh\n#SBATCH --job=a\\#b#c -t 0\n#SBATCH --mem 1500 --hold\n' | show sbatch
await running 1
show cat long*
show squeue -S i
show squeue -l -S i
show squeue -r -j 3
show squeue -j 3_5,2 -S i -o '%5i%.3j x'
show squeue -S i -o '%i|%A|%F|%K|%j|%u|%t|%T|limit %l|%D|%C|%m|%N|%R|%r|%P|%V|%S|%b|%B'
show squeue -j 1 -O 'jobid,name:5,state:.12,username:|,numcpus,partition,nodelist'
show squeue -h --me -t R -p main -o %i
show squeue -h -n flag,variable -S -i -o %i
show squeue -h -n flag -n variable -o %j -o %i
show squeue -h -u daemon --me -j1 -j2 -o %i
show squeue -h --me -u daemon
show env SQUEUE_STATES=R squeue -h -o %i
# None of these may cancel job 1.
show scancel --me -u daemon
show env SCANCEL_STATE=PD scancel -n 'long job # name'
refused scancel -M other 1
show sinfo -h -o '%t %T %C %F'
show scontrol show hostnames 'n[08-10],x'
show scancel 3_3 99
show squeue -h -j 3 -o %i
show scancel --name flag
show scancel -t PD -u root
show squeue -h -o %i
show scancel 1
await accounted 2 1
await idle
show squeue --noheader -o '%i %t' -t all -u root -j 1,2,4 -S i

for options in '-t soon' '--mem 1.5G' '--mem 1G --mem-per-cpu 1G' '-a 5-1' --bogus '-w n9' \
    '-w n1 -x n1' --gres=gpu:h100:1 --licenses=x --reservation=x --prefer=x --propagate=X \
    --exclusive=x; do
    refused sbatch $options --wrap true
done
for script in '' 'true' '#!/bin/sh\r\ntrue\r\n' '#!/bin/sh\n#SBATCH -J a b' '#!/bin/sh\n#SBATCH -J "a'; do
    printf "$script" | refused sbatch
done
refused squeue -j 99
refused squeue -o %i -O jobid
refused scancel

# Slurm uses up ids for the tasks of arrays, and for some refusals. So from here on, ids are hidden.
mkdir inner
plain=$(A=a B=b sbatch --parsable -J plain -D inner -e errors --mem 100 -t 5 --export=A,C=c \
    --wrap 'echo "${PWD##*/} $A-$B-$C"; echo bad >&2; exit 3')
array=$(sbatch --parsable -J array -a 3-5:2%1 -n 2 --mem 100 -o 'task-%3a-%s.out' -d "afterany:$plain" \
    --wrap 'env | grep -E "^SLURM_(ARRAY_TASK|NTASKS|NPROCS|CPUS_)" | sort; exit $((SLURM_ARRAY_TASK_ID - 3))')
await accounted 6 "$plain,$array"
tail "inner/slurm-$plain.out" inner/errors task-* | sed "s/-$plain/-ID/"
{
    sacct -j "$plain,$array" -o JobName,Partition,AllocCPUS,State,ExitCode,NodeList,User,Timelimit
    sacct -P -j "$plain,$array" -o jobid,ncpus,nnodes,ntasks,reqmem,timelimitraw,alloctres,reqtres,cluster
    # With no ids it would begin at midnight, which may have passed since.
    sacct -pXb --name array -S now-1hours
    sacct -nX -P -p -j "$plain" -j "$array" -o jobid -o jobname -o ncpus
    sacct -nXP -S now-1hours --name plain --name array -u root -u daemon -o jobname
    sacct -nX -j "$plain" -o partition%-8,jobname%3,state%20,start,end
} | sed -E "s/^($plain|$array)/ID/"
sacct -X -j 999
sacct -n -j 1 -o jobid,jobname,exitcode
sacct -nXP -j 1 -b -o jobname -o ncpus | cut -d '|' -f 1-3

# Slurm may not know yet that a step has ended, and the next would say that it waits for the cores.
show sbatch -Q --wait -o steps --wrap 'for n in 1 2; do srun -Q --overlap printenv SLURM_STEP_ID SLURM_NTASKS; done; exit 4'
show cat steps

cat >inherits.sh <<'END'
#!/bin/bash
echo "$SLURM_CPUS_ON_NODE $SLURM_JOB_CPUS_PER_NODE $SLURM_TASKS_PER_NODE $SLURM_OPEN_MODE $(ulimit -Ss)"
srun -Q --overlap -n 1 -o added-%3s-%a echo step
END
echo earlier | tee added >added-000-4294967294
ulimit -Ss 4000
for options in '--exclusive -w n1' '--overcommit -n 20 --propagate=STACK'; do
    sbatch -Q $options --mem 100 --open-mode=append -o added inherits.sh
    await idle
done
show tail added*
srun -Q -c 2 sh -c 'echo "$SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_NTASKS"; exit 3' 2>/dev/null
echo "[exit $?]"

# Who gets a signal: the script, its child, a step, and that step's child.
cat >listen <<'END'
for name in USR1 USR2 HUP; do trap ": >got-$name-$1" $name; done
case $1 in
script) bash listen child & srun -Q bash listen step & ;;
step) bash listen grandchild & ;;
esac 2>/dev/null
: >"listens-$1"
until [ -e enough ]; do sleep 0.1 & wait $!; done
END
listener=$(sbatch --parsable -o /dev/null --wrap 'exec bash listen script')
have() { [ "$(compgen -G "$2" | wc -l)" -ge "$1" ]; }
await have 4 'listens-*'
show scancel --signal USR1 "$listener" | sed "s/ $listener/ ID/"
await have 1 'got-USR1-step'
scancel -b -s USR2 "$listener"
await have 1 'got-USR2-script'
# In spite of its manual, Slurm 22.05 leaves it to srun whether this reaches the step.
scancel -f -s HUP "$listener"
await test -e got-HUP-script -a -e got-HUP-child
touch enough
await idle
ls got-USR*
