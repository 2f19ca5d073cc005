# Functions for the start of a job on its node, which needs no Python for it. launch.py appends the
# calls. The last one is an exec, so signals and the exit code are the script's own.
# The functions are not exported, so the script does not see them.

identify() {
    export SLURM_JOB_ID=$SLACKTIDE_JOB SLURM_TASK_PID=$$
    if [[ ${SLURM_ARRAY_TASK_COUNT-} ]]; then
        export SLURM_ARRAY_JOB_ID=$SLACKTIDE_JOB SLURM_ARRAY_TASK_ID=$SLACKTIDE_TASK
        SLURM_JOB_ID=$((SLACKTIDE_JOB * $1 + SLACKTIDE_TASK))
    fi
    export SLURM_JOBID=$SLURM_JOB_ID SLURM_JOB_UID=$UID SLURM_JOB_GID=${GROUPS[0]} HOSTNAME
    export {SLURMD_NODENAME,SLURM_NODELIST,SLURM_JOB_NODELIST}="$SLACKTIDE_NODE"
    ((SLACKTIDE_ATTEMPT == 1)) || export SLURM_RESTART_COUNT=$((SLACKTIDE_ATTEMPT - 1))
    [[ -z ${SLURM_GPUS_ON_NODE-} ]] || export SLURM_JOB_GPUS=${CUDA_VISIBLE_DEVICES-}
    [[ -d ${TMPDIR-} && -w $TMPDIR ]] || export TMPDIR=/tmp
}

# Takes a path, and "append" or "truncate".
prepare_output() {
    [[ -d ${1%/*}/ ]] || command -p mkdir -p -- "${1%/*}" || exit
    [[ $2 == append ]] || : >"$1" || exit
}

# Takes nothing, or the seconds until a signal, its number, and "shell" or "steps".
open_spool() {
    SLACKTIDE_SLURM_SPOOL=$(command -p mktemp -d -t slurm-XXXXXXXX) || exit
    export SLACKTIDE_SLURM_SPOOL
    # Not our child, or the script might wait for it. This line ends when it has set its trap.
    : "$(watch_over "$@" </dev/null 2>/dev/null &)"
}

# The node ends this with the job's other leftovers.
watch_over() {
    trap 'kill $!; command -p rm -rf -- "$SLACKTIDE_SLURM_SPOOL"' EXIT
    exec >/dev/null
    (($#)) && count_down "$1" && send_signal "$2" "$3"
    while [[ -d /proc/$$ ]]; do pause 60; done
    # The node signals leftovers at this very moment, which must not cut the clearing up short.
    trap '' TERM
}

pause() {
    (PATH=/usr/bin:/bin exec sleep "$1") &
    wait $!
}

# A long gap is a suspension, which the time limit does not count either.
count_down() {
    local left=$1 before=$SECONDS gap
    while ((left > 0)); do
        pause 1
        ((gap = SECONDS - before, before += gap, left -= gap > 3 ? 3 : gap))
    done
    return 0
}

send_signal() {
    local step
    [[ $2 == steps ]] || { kill -n "$1" $$; return; }
    for step in "$SLACKTIDE_SLURM_SPOOL"/step-*; do
        step=$(<"$step")
        # The id of a step that has ended may be another process's by now.
        command -p grep -qzF "=$SLACKTIDE_SLURM_SPOOL" "/proc/$step/environ" && kill -n "$1" "$step"
    done
}

# A login profile may set PATH afresh, and bash reads $BASH_ENV after it. Takes srun's folder.
survive_login() {
    local file=$SLACKTIDE_SLURM_SPOOL/after-login
    printf 'PATH=%q:$PATH BASH_ENV=%q; [[ ! -r $BASH_ENV ]] || . "$BASH_ENV"\n' \
        "$1" "${BASH_ENV-}" >"$file" || exit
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
