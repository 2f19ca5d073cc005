# Functions for the start of a job on its node, whose agent has set its variables and filled its
# spool. launch.py appends the calls. The last one is an exec, so signals and the exit code are the
# script's own. The functions are not exported, so the script does not see them.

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

# Takes a signal's seconds before the time limit, its number, and "shell" or "steps".
set_alarm() {
    # Not our child, or the script might wait for it. This line ends when it has set its trap.
    : "$(watch_over "$@" </dev/null 2>/dev/null &)"
}

# The node ends this with the job's other leftovers.
watch_over() {
    local leaving=
    trap 'kill $!' EXIT
    # `scancel --full` signals this too.
    trap : HUP INT QUIT USR1 USR2 ALRM XCPU
    trap 'leaving=1; : >"$SLACKTIDE_SLURM_SPOOL/leaving"' URG
    exec >/dev/null
    count_down "$1"
    # As in Slurm, a job gets its own signal once, and otherwise SIGTERM when it is requeued.
    send_signal "$2" "$3" && [[ $leaving ]] && outlast "$1"
    until [[ $leaving || ! -d /proc/$$ ]]; do pause 1; done
    if [[ $leaving ]]; then
        trap '' TERM
        send_signal 15 steps
        kill 0
    fi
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
