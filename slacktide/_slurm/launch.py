"""Makes a Slacktide job of a request. Its node and bash set up what Slurm would."""

import hashlib
import json
import os
import re
import shlex
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from slacktide._formats import slurm_jobs
from slacktide._formats.job_rules import check_job
from slacktide._formats.slurm_jobs import PLAN, SCRIPT_NAME, SPOOL, START, WRAPPER, StartPlan
from slacktide._formats.text import is_utf8, quoted
from slacktide._host import inherited
from slacktide._host.account import account_name
from slacktide._rpc.connection import Connection
from slacktide._slurm import CLUSTER_NAME, cluster, environment, files, mail, placement
from slacktide._slurm.joining import JOINING
from slacktide._slurm.options import launchers_folder, listed
from slacktide._slurm.request import SlurmRequest
from slacktide._slurm.script import Script
from slacktide._submit.prepare import Submission
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, OnShrink, StageSpec

# The server's estimates tell scripts apart by this variable of a stage.
_DIGEST = "SLACKTIDE_SLURM_DIGEST"
# A node warns all of a task's processes, and --signal is only for some. So the warning is a signal
# that does nothing by default, and start.bash answers it with the job's own.
_RELAYED_WARNING = "URG"
# What follows the time of --signal in a job's grace: the time between SIGTERM and SIGKILL.
_KILL_WAIT_SECONDS = 10


def submission(
    connection: Connection,
    request: SlurmRequest,
    script: Script | None,
    arguments: Sequence[str],
    srun_options: Sequence[str] | None = None,
) -> Submission:
    """`arguments` start with the script's name or, if there is no script, with the program.

    With `srun_options`, an srun within the job starts that program.
    """
    request = placement.spread(connection, request)
    given, warnings = request.given, list(request.warnings)
    name = given.get("job-name") or os.path.basename(arguments[0])
    cwd = os.path.abspath(given.get("chdir") or ".")
    queues = cluster.partitions(connection)
    queue = _queue(given.get("partition", ""), queues, warnings)
    at_most_once = "no-requeue" in given
    facts = files.Facts(name, account_name(), "array" in given, None if script else "0")
    stdout, stderr, append = (
        (None, None, False) if srun_options else files.outputs(request, facts, cwd, warnings)
    )
    env, assigned = _exported(request, warnings)
    plan = StartPlan(
        cores=0 if request.exclusive else request.cores,
        sets_threads="OMP_NUM_THREADS" not in env | assigned,
    )
    preparations = list(_preparations(request, script, facts, cwd, srun_options))
    if script:
        if os.path.isabs(script.interpreter[0]) and not (preparations or script.is_login_bash):
            needs = [script.interpreter[0], _srun_path(), sys.executable]
            plan = replace(plan, interpreter=script.interpreter, needs=needs)
        assigned[_DIGEST] = hashlib.sha256(script.text.encode(errors="surrogateescape")).hexdigest()
    grace_seconds = request.grace_seconds
    if request.alarm and grace_seconds is None:
        grace_seconds = request.alarm.seconds + _KILL_WAIT_SECONDS
    own = {
        **environment.size_variables(request),
        "SLURM_CLUSTER_NAME": CLUSTER_NAME,
        "SLURM_JOB_NAME": name,
        "SLURM_JOB_PARTITION": queue or (queues[0] if len(queues) == 1 else "default"),
        "SLURM_SUBMIT_DIR": os.getcwd(),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        **({"ENVIRONMENT": "BATCH"} | slurm_jobs.script_parts(script.text) if script else {}),
        PLAN: json.dumps(asdict(plan)),
        START: _bash(*preparations, *_last_lines(script, srun_options)),
    }
    stage = StageSpec(
        name=cluster.ARRAY if "array" in given else cluster.BATCH if script else cluster.STEP,
        command=[*WRAPPER, *arguments],
        nodes=request.nodes,
        millicores=request.cores * 1000,
        memory_bytes=request.memory_bytes,
        resources=request.resources,
        require=placement.required_labels(connection, request),
        only_nodes=request.only_nodes,
        exclude_nodes=request.exclude_nodes,
        exclusive=request.exclusive,
        time_limit_seconds=request.time_limit_seconds,
        # Where the server's habit is to restart, any shrink would otherwise be the job's end.
        on_shrink=request.on_shrink or (OnShrink.SUSPEND if at_most_once else None),
        at_most_once=at_most_once,
        checkpoint=request.checkpoint,
        signal=_RELAYED_WARNING if request.alarm else None,
        grace_seconds=grace_seconds,
        max_memory_bytes=request.max_memory_bytes,
        max_failures=request.max_failures,
        array=given.get("array"),
        cwd=cwd,
        env={name: value for name, value in assigned.items() if name not in own},
        stdout=stdout,
        stderr=stderr,
        append=append,
    )
    if not all(map(is_utf8, (*arguments, *given.values(), cwd, os.getcwd(), own[START]))):
        raise InvalidInput(
            "an option, an argument or the folder is not UTF-8: rename or convert it"
        )
    notify, notify_to = mail.read(given, warnings)
    spec = JobSpec(
        stages=[stage],
        name=name,
        queue=queue,
        priority=request.priority,
        after=request.dependencies.after,
        after_any=request.dependencies.after_any,
        singleton=request.dependencies.singleton,
        held="hold" in given,
        begin_at=request.begin_at,
        notify=notify,
        notify_to=notify_to,
        env=env | inherited.origin() | own,
        umask=_umask(),
        limits={name: n for name, n in inherited.soft_limits().items() if name in request.limits},
    )
    check_job(spec)
    return Submission(spec, os.urandom(16).hex(), tuple(warnings))


def _queue(partitions: str, queues: Sequence[str], warnings: list[str]) -> str | None:
    """A script from another cluster names that cluster's partitions, and must still run."""
    for partition in listed(partitions):
        if queue := cluster.queue_named(partition, queues):
            return queue
    if partitions:
        warnings.append(f"there is no queue {quoted(partitions)}, so the server picks one")
    return None


def _exported(request: SlurmRequest, warnings: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that the job inherits, and those that its node must leave as they are."""
    export = request.given.get("export", "")
    env, assigned = environment.exported(export, os.environ, launchers_folder())
    if not environment.user_chose_threads(env):
        env.pop("OMP_NUM_THREADS", None)
    env = environment.without_other_jobs(env)
    for name in [name for name, value in env.items() if not is_utf8(name + value)]:
        warnings.append(f"the variable {name!a} is not UTF-8, so the job does not get it")
        del env[name]
    return env, assigned


def _umask() -> int:
    if not (text := os.environ.get("SLURM_UMASK")):
        return inherited.umask()
    if not re.fullmatch("0?[0-7]{1,3}", text):
        raise InvalidInput(f"SLURM_UMASK is {quoted(text)}: write one like 027")
    return int(text, 8)


def _preparations(
    request: SlurmRequest,
    script: Script | None,
    facts: files.Facts,
    cwd: str,
    srun_options: Sequence[str] | None,
) -> Iterator[str]:
    """The lines for what only bash can do. Most jobs have none."""
    given = request.given
    if not srun_options and (pattern := files.named(given, "input", facts)):
        yield f"exec <{files.shell_word(pattern, facts, cwd)} || exit"
    if alarm := request.alarm:
        target = "shell" if alarm.to_shell or not (script or srun_options) else "steps"
        yield f"set_alarm {alarm.seconds} {alarm.signal} {target}"
    names = environment.exported_names(given.get("export", ""))
    if script and ("ALL" not in names or "get-user-env" in given):
        commands = "" if names & {"ALL", "PATH"} else launchers_folder()
        yield f"add_login_variables {shlex.quote(commands)}"


def _last_lines(script: Script | None, srun_options: Sequence[str] | None) -> Iterator[str]:
    if script:
        yield f"provide_commands {shlex.join([launchers_folder(), sys.executable])}"
        if script.is_login_bash:
            yield "survive_login"
        yield f'exec -- {shlex.join(script.interpreter)} "${SPOOL}/{SCRIPT_NAME}" "$@"'
    elif srun_options:
        yield f'{_srun()} {shlex.join(srun_options)} -- "$0" "$@"'
    else:
        yield "be_the_only_step"
        yield 'exec -- "$0" "$@"'


def joining_command(arguments: Sequence[str]) -> list[str]:
    """What runs srun with these arguments inside a job, when it is started there from outside."""
    return [*WRAPPER[:-1], _bash(f"export {JOINING}=1", f'{_srun()} "$@"'), "srun", *arguments]


def _bash(*lines: str) -> str:
    functions = Path(__file__).with_name("start.bash").read_text()
    return "\n".join([functions, f"unset {START}", *lines])


def _srun() -> str:
    return f"become_srun {shlex.join([sys.executable, _srun_path()])}"


def _srun_path() -> str:
    return os.path.join(launchers_folder(), "srun")
