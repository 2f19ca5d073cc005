"""Makes a Slacktide job of a request. Its command is bash, which sets up what Slurm would."""

import os
import shlex
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from slacktide._connection import Connection
from slacktide._slurm import CLUSTER_NAME, cluster, environment, values
from slacktide._slurm.options import launchers_folder, listed
from slacktide._slurm.request import Request
from slacktide._slurm.script import Script
from slacktide._submission import Submission
from slacktide._text import is_utf8, quoted
from slacktide._validation import check_job
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, OnShrink, StageSpec

# The script and the code that starts it travel in variables, which other users cannot see.
_START = "SLACKTIDE_SLURM_START"
# Linux allows 128 KiB in one variable, and a character takes up to four bytes.
_PART_CHARACTERS = 30_000


def submission(
    connection: Connection, request: Request, script: Script | None, arguments: Sequence[str]
) -> Submission:
    """`arguments` start with the script's name or, if there is no script, with the program."""
    given, warnings = request.given, list(request.warnings)
    name = given.get("job-name") or os.path.basename(arguments[0])
    cwd = os.path.abspath(given.get("chdir") or ".")
    queues = cluster.partitions(connection)
    queue = _queue(given.get("partition", ""), queues, warnings)
    at_most_once = "no-requeue" in given
    stage = StageSpec(
        name=cluster.ARRAY if "array" in given else cluster.BATCH if script else cluster.STEP,
        command=["/bin/bash", "-pc", f'eval "${_START}"', *arguments],
        millicores=request.cores * 1000,
        memory_bytes=request.memory_bytes,
        resources=request.resources,
        require=_labels(connection, given.get("constraint", "")),
        time_limit_seconds=request.time_limit_seconds,
        # Where the server's habit is to restart, any shrink would otherwise be the job's end.
        on_shrink=request.on_shrink or (OnShrink.SUSPEND if at_most_once else None),
        at_most_once=at_most_once,
        array=given.get("array"),
        cwd=cwd,
    )
    env = {
        **_inherited(given.get("export", ""), warnings),
        **environment.size_variables(request),
        "SLURM_CLUSTER_NAME": CLUSTER_NAME,
        "SLURM_JOB_NAME": name,
        "SLURM_JOB_PARTITION": queue or (queues[0] if len(queues) == 1 else "default"),
        "SLURM_JOB_USER": cluster.login_name(),
        "SLURM_SUBMIT_DIR": os.getcwd(),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        **(_script_variables(script) if script else environment.step_variables(0)),
        _START: "\n".join(_start_lines(request, script, cwd)),
    }
    if not all(map(is_utf8, (*arguments, *given.values(), cwd, os.getcwd(), env[_START]))):
        raise InvalidInput(
            "an option, an argument or the folder is not UTF-8: rename or convert it"
        )
    spec = JobSpec(
        stages=[stage],
        name=name,
        queue=queue,
        priority=request.priority,
        after=request.dependencies.after,
        after_any=request.dependencies.after_any,
        singleton=request.dependencies.singleton,
        held="hold" in given,
        env=env,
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


def _labels(connection: Connection, constraint: str) -> dict[str, str]:
    if not constraint:
        return {}
    labels = {pair for node in cluster.nodes(connection) for pair in node.labels.items()}
    require: dict[str, str] = {}
    for feature in constraint.replace(",", "&").split("&"):
        matching = (pair for pair in sorted(labels) if feature == cluster.feature(*pair))
        if not (label := next(matching, None)) or require.setdefault(*label) != label[1]:
            raise InvalidInput(
                f"--constraint: no node has {quoted(constraint)}. `sinfo -o %f` lists features "
                "to join with &, and --constraint= on the command line drops the script's"
            )
    return require


def _inherited(export: str, warnings: list[str]) -> dict[str, str]:
    env = environment.without_other_jobs(
        environment.exported(export, os.environ, launchers_folder())
    )
    for name in [name for name, value in env.items() if not is_utf8(name + value)]:
        warnings.append(f"the variable {name!a} is not UTF-8, so the job does not get it")
        del env[name]
    return env


def _script_variables(script: Script) -> dict[str, str]:
    """In parts for `printf %b`, whose names sort in order."""
    env = {"ENVIRONMENT": "BATCH"}
    for start in range(0, len(script.text), _PART_CHARACTERS):
        part = script.text[start : start + _PART_CHARACTERS].replace("\\", "\\\\")
        escaped = part.encode(errors="surrogateescape").decode(errors="backslashreplace")
        env[f"SLACKTIDE_SLURM_SCRIPT_{start:07}"] = escaped
    return env


def _start_lines(request: Request, script: Script | None, cwd: str) -> Iterator[str]:
    os.umask(umask := os.umask(0o077))
    yield Path(__file__).with_name("start.bash").read_text()
    yield f"unset {_START}; umask {umask:03o}; identify {values.TASK_ID_FACTOR}"
    yield from _redirections(request, cwd, batch=script is not None)
    if (alarm := request.alarm) and (limit := request.time_limit_seconds):
        target = "shell" if alarm.to_shell or not script else "steps"
        # Not at once, when the script could not have set its trap yet.
        yield f"open_spool {max(limit - alarm.seconds, 2)} {alarm.signal} {target}"
    else:
        yield "open_spool"
    if script:
        yield "write_script"
        if script.is_login_bash:
            yield f"survive_login {shlex.quote(launchers_folder())}"
        yield f'exec -- {shlex.join(script.interpreter)} "${environment.SPOOL}/slurm_script" "$@"'
    else:
        yield 'exec -- "$0" "$@"'


def _redirections(request: Request, cwd: str, *, batch: bool) -> Iterator[str]:
    given = request.given
    default = "slurm-%A_%a.out" if "array" in given else "slurm-%j.out"
    output = given.get("output") or (default if batch else None)
    mode = "append" if request.append else "truncate"
    # Both append, so that the two streams, or the tasks of an array, can share a file.
    for pattern, redirection in ((output, "&>>"), (given.get("error"), "2>>")):
        if pattern:
            path = _shell_word(pattern, cwd)
            yield f"prepare_output {path} {mode}; exec {redirection}{path} || exit"
    if pattern := given.get("input"):
        yield f"exec <{_shell_word(pattern, cwd)} || exit"


def _shell_word(pattern: str, cwd: str) -> str:
    def variable(names: tuple[str, ...], value: str, digits: int) -> str:
        for name in reversed(names):
            value = f"${{{name}-{value}}}"
        return f'"$(printf %0{digits}d {value})"' if digits else f'"{value}"'

    if pattern.lower() == "none":
        return os.devnull
    folder = "" if pattern.startswith("/") else shlex.quote(f"{cwd}/")
    return folder + environment.fill_pattern(pattern, shlex.quote, variable)
