# Functions for the start of a job on its node, which needs no Python for it. launch.py appends the
# calls. The last one is an exec, so signals and the exit code are the script's own.
# The functions are not exported, so the script does not see them.

# Takes the factor of an array's ids.
identify() {
    export SLURM_JOB_ID=$SLACKTIDE_JOB SLURM_TASK_PID=$$
    if [[ ${SLURM_ARRAY_TASK_COUNT-} ]]; then
        export SLURM_ARRAY_JOB_ID=$SLACKTIDE_JOB SLURM_ARRAY_TASK_ID=$SLACKTIDE_TASK
        SLURM_JOB_ID=$((SLACKTIDE_JOB * $1 + SLACKTIDE_TASK))
    fi
    export SLURM_JOBID=$SLURM_JOB_ID SLURM_JOB_UID=$UID SLURM_JOB_GID=${GROUPS[0]} HOSTNAME
    SLURM_JOB_USER=$(command -p id -un 2>/dev/null)
    printf -v SLURM_JOB_START_TIME '%(%s)T' -1
    # Slurm expects a job with no time limit to end in a year.
    SLURM_JOB_END_TIME=$((SLURM_JOB_START_TIME + ${SLACKTIDE_TIME_LIMIT:-365 * 86400}))
    export SLURM_JOB_USER SLURM_JOB_START_TIME SLURM_JOB_END_TIME
    export SLURMD_NODENAME=$SLACKTIDE_NODE
    export {SLURM_NODELIST,SLURM_JOB_NODELIST}="${SLACKTIDE_NODES:-$SLACKTIDE_NODE}"
    # mpirun is to start a rank for each of Slurm's tasks, and not for each core.
    [[ -z ${SLACKTIDE_NODES-} ]] || unset {OMPI,PRTE}_MCA_ras HYDRA_HOST_FILE \
        OMPI_MCA_orte_default_hostfile PRTE_MCA_prte_default_hostfile
    ((SLACKTIDE_ATTEMPT == 1)) || export SLURM_RESTART_COUNT=$((SLACKTIDE_ATTEMPT - 1))
    [[ -z ${SLURM_GPUS_ON_NODE-} ]] || export SLURM_JOB_GPUS=${CUDA_VISIBLE_DEVICES-}
    export TMPDIR=${TMPDIR:-/tmp}
}

# Sizes come from the node, since a retry may have changed them. Takes the cores that the submit
# asked for, or nothing if the job has a whole node.
state_sizes() {
    local name cores=$SLACKTIDE_CORES mib=$((${SLACKTIDE_MEMORY_LIMIT:-0} >> 20))
    local nodes=${SLURM_NNODES:-1} tasks=${SLURM_NTASKS:-${SLURM_NNODES:-1}}
    export SLURM_CPUS_ON_NODE=$cores
    share_out SLURM_JOB_CPUS_PER_NODE $((cores * nodes))
    if (($#)); then
        for name in "${!SLURM_CPUS_PER_@}"; do divide "$name" $((${!name} * cores)) "$1"; done
    elif [[ -z ${SLURM_NTASKS-} ]]; then
        tasks=$((cores / ${SLURM_CPUS_PER_TASK:-1}))
        tasks=$((nodes * (tasks ? tasks : 1)))
    fi
    share_out SLURM_TASKS_PER_NODE "$tasks"
    if [[ ${SLURM_MEM_PER_CPU-} ]] && ((mib)); then
        divide SLURM_MEM_PER_CPU "$mib" "$cores"
    elif [[ ${SLURM_MEM_PER_GPU-} ]] && ((mib)); then
        divide SLURM_MEM_PER_GPU "$mib" "$SLURM_GPUS_ON_NODE"
    elif ((mib)); then
        export SLURM_MEM_PER_NODE=$mib
    fi
}

# Exports the variable $1 as each node's part of $2, as in `4(x2),3`.
share_out() {
    local nodes=${SLURM_NNODES:-1} parts=
    local each=$(($2 / nodes)) larger=$(($2 % nodes))
    ((larger == 0)) || parts="$((each + 1))(x$larger),"
    parts+="$each(x$((nodes - larger)))"
    export "$1=${parts//(x1)/}"
}

# Exports the variable $1 as $2 / $3, rounded down but at least 1.
divide() {
    export "$1=$(($2 < $3 ? 1 : $2 / $3))"
}

# The node would give all the job's cores to each of its tasks.
set_threads() {
    divide OMP_NUM_THREADS "$SLACKTIDE_CORES" $(((${SLURM_NTASKS:-1} - 1) / SLURM_NNODES + 1))
    export {OMP_NUM_THREADS,SLACKTIDE_SLURM_THREADS}="${SLURM_CPUS_PER_TASK:-$OMP_NUM_THREADS}"
}

# Takes nothing, or a signal's seconds before the time limit, its number, and "shell" or "steps".
open_spool() {
    local name=slurm-$SLURM_JOB_ID.$SLACKTIDE_ATTEMPT-XXXXXXXX
    # A script may make the TMPDIR that it was given.
    SLACKTIDE_SLURM_SPOOL=$(command -p mktemp -d -t "$name" 2>/dev/null ||
        command -p mktemp -d "/tmp/$name") || exit
    export SLACKTIDE_SLURM_SPOOL
    echo "$SLURM_JOB_START_TIME $SLURM_JOB_END_TIME" >"$SLACKTIDE_SLURM_SPOOL/times"
    # Not our child, or the script might wait for it. This line ends when it has set its trap.
    : "$(watch_over "$@" </dev/null 2>/dev/null &)"
}

# For an srun that comes from outside. Steps in a job with no spool do not wait for each other.
join_job() {
    local spool name=slurm-$SLURM_JOB_ID.$SLACKTIDE_ATTEMPT commas=${SLURM_NODELIST//[^,]/}
    unset "${!SLACKTIDE_SLURM_SCRIPT_@}"
    export {SLURM_NNODES,SLURM_JOB_NUM_NODES}=$((${#commas} + 1))
    [[ -z ${CUDA_VISIBLE_DEVICES-} ]] || export SLURM_JOB_GPUS=$CUDA_VISIBLE_DEVICES
    state_sizes "$SLACKTIDE_CORES"
    export SLACKTIDE_SLURM_SPOOL=/nonexistent
    for spool in {/tmp,"$TMPDIR"}/"$name"-????????; do
        [[ -O $spool && ! -L $spool && $spool -nt $SLACKTIDE_SLURM_SPOOL ]] &&
            SLACKTIDE_SLURM_SPOOL=$spool
    done
    read -r SLURM_JOB_{START,END}_TIME 2>/dev/null <"$SLACKTIDE_SLURM_SPOOL/times"
    [[ $OMP_NUM_THREADS != "$SLACKTIDE_CORES" ]] || set_threads
}

# Takes the submitter's Python, the path of its srun, and the arguments.
become_srun() {
    exec "${SLACKTIDE_PYTHON:-$1}" -EP -m slacktide._slurm "${@:2}"
}

# For the task of an srun that is a job of its own, and needs no Python on the node.
be_the_only_step() {
    export SLURM_{STEP_ID,STEPID}=0 SLURM_STEP_NODELIST=$SLACKTIDE_NODE
    export SLURM_{NTASKS,NPROCS,STEP_NUM_NODES,STEP_NUM_TASKS,STEP_TASKS_PER_NODE}=1
}

# Takes srun's folder and its Python. On a node that lacks either, the script's srun must still
# run, or else end the job.
provide_commands() {
    _commands=$1
    [[ -x $1/srun && -x $2 ]] && return
    _commands=$SLACKTIDE_SLURM_SPOOL
    local name python=${SLACKTIDE_PYTHON:-$2}
    for name in srun scontrol; do
        if [[ -x $python ]]; then
            printf '#!/bin/bash -p\nexec %q -EP -m slacktide._slurm "$0" "$@"\n' "$python"
        else
            printf '#!/bin/sh\necho %q >&2\n' "$name: error: this node has no $python"
            [[ $name == srun ]] && echo "kill -9 $$"
            echo exit 1
        fi >"$_commands/$name" && command -p chmod u+x "$_commands/$name"
    done
    PATH=$_commands:$PATH
}

# The node ends this with the job's other leftovers.
watch_over() {
    local leaving=
    trap 'kill $!; command -p rm -rf -- "$SLACKTIDE_SLURM_SPOOL"' EXIT
    # `scancel --full` signals this too.
    trap : HUP INT QUIT USR1 USR2 ALRM XCPU
    (($#)) && trap 'leaving=1; : >"$SLACKTIDE_SLURM_SPOOL/leaving"' URG
    exec >/dev/null
    if (($#)); then
        count_down "$1"
        # As in Slurm, a job gets its own signal once, and otherwise SIGTERM when it is requeued.
        send_signal "$2" "$3" && [[ $leaving ]] && outlast "$1"
        until [[ $leaving || ! -d /proc/$$ ]]; do pause 1; done
        if [[ $leaving ]]; then
            trap '' TERM
            send_signal 15 steps
            kill 0
        fi
    fi
    while [[ -d /proc/$$ ]]; do pause $((leaving ? 1 : 60)); done
    # The node signals leftovers at this very moment, which must not cut the clearing up short.
    trap '' TERM
}

pause() {
    (PATH=/usr/bin:/bin exec sleep "$1") &
    wait $! || kill $!
}

outlast() {
    local until=$((SECONDS + $1))
    while ((SECONDS <= until)) && [[ -d /proc/$$ ]]; do pause 1; done
}

# Ends when the signal is due, or at the node's warning that the job is to be requeued.
# A long gap is a suspension, which the time limit does not count either.
count_down() {
    local limit=${SLACKTIDE_TIME_LIMIT-} ran=0 before=$SECONDS gap updated
    # Not at once, when the script could not have set its trap yet.
    while ((ran < 2 || ran < ${limit:-1 << 40} - $1)) && [[ ! $leaving && -d /proc/$$ ]]; do
        pause 1
        ((gap = SECONDS - before, before += gap, ran += gap > 3 ? 3 : gap))
        # It is there once the limit has been changed, and a line that is half written fails.
        read -r updated <"${SLACKTIDE_TIME_LIMIT_FILE-}" && limit=$updated
    done
}

# Fails if nothing got the signal.
send_signal() {
    local step status=1
    [[ $2 == steps ]] || { kill -n "$1" $$; return; }
    for step in "$SLACKTIDE_SLURM_SPOOL"/step-*; do
        step=$(<"$step")
        # The id of a step that has ended may be another process's by now.
        command -p grep -qzF "=$SLACKTIDE_SLURM_SPOOL" "/proc/$step/environ" &&
            { kill -n "$1" -- "-$step" || kill -n "$1" "$step"; } && status=0
    done
    return $status
}

# Adds what a login sets and the job lacks. Takes srun's folder, or nothing if PATH is to stay.
add_login_variables() {
    local _entry _name
    {
        # What the profile prints comes before the first NUL, and an empty entry ends the list.
        IFS= read -rd '' _entry
        while IFS= read -rd '' _entry && [[ $_entry ]]; do
            _name=${_entry%%=*}
            if [[ $_name == BASH_FUNC_*%% ]]; then
                eval "${_name:10:-2} ${_entry#*=}" && export -f "${_name:10:-2}"
            elif [[ $_name == PATH && $1 ]]; then
                PATH=$1:${_entry#*=}
            elif [[ $_name =~ ^[A-Za-z_][A-Za-z0-9_]*$ && ! -v $_name ]]; then
                export "$_entry"
            fi
        done
    } < <(exec -l "${SHELL:-/bin/sh}" -c 'printf "\0"; /usr/bin/env -0; printf "\0"' \
        </dev/null 2>/dev/null)
}

# A login profile may set PATH afresh, and bash reads $BASH_ENV after it.
survive_login() {
    local file=$SLACKTIDE_SLURM_SPOOL/after-login
    printf 'PATH=%q:$PATH BASH_ENV=%q; [[ ! -r $BASH_ENV ]] || . "$BASH_ENV"\n' \
        "$_commands" "${BASH_ENV-}" >"$file" || exit
    export BASH_ENV=$file
}

write_script() {
    local part
    for part in "${!SLACKTIDE_SLURM_SCRIPT_@}"; do
        printf %b "${!part}" || exit
        unset "$part"
    done >"$SLACKTIDE_SLURM_SPOOL/slurm_script" || exit
    command -p chmod u+x "$SLACKTIDE_SLURM_SPOOL/slurm_script"
}
