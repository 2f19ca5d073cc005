"""This module makes the variables that tell a task about itself."""

import math
from collections.abc import Mapping, Sequence

from slacktide._protocol.messages import Launch, Template
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.gpus.assignments import GpuShare, without_gpu_choices
from slacktide_nodeagent.inherited import Corrected, corrected
from slacktide_nodeagent.launchers import without_launcher_variables
from slacktide_nodeagent.task_folders import CHECKPOINT, TMP

# A submitter that is itself a task passes these on, and not all of them would be overwritten.
_OF_ANOTHER_TASK = (
    "SLACKTIDE_ADDRESSES",
    "SLACKTIDE_CHECKPOINT",
    "SLACKTIDE_HOSTFILE",
    "SLACKTIDE_NODES",
    "SLACKTIDE_NODE_RANK",
    "SLACKTIDE_INPUT",
    "SLACKTIDE_ROW_",
    "SLACKTIDE_MEMORY_LIMIT",
    "SLACKTIDE_TIME_LIMIT",
)


def shared_environment(
    template: Template, account: Account, node: str, millicores: int
) -> Corrected:
    """Of the template, only the two environments and `exclusive` matter."""
    shared = corrected(template, account)
    passed_on = without_launcher_variables(shared.env)
    env = {key: value for key, value in passed_on.items() if not key.startswith(_OF_ANOTHER_TASK)}
    env = without_gpu_choices(env, template.stage.env)
    cores = str(max(1, millicores // 1000))
    is_ours = env.get("OMP_NUM_THREADS") in (None, env.get("SLACKTIDE_CORES"))
    if is_ours and "OMP_NUM_THREADS" not in template.stage.env:
        env["OMP_NUM_THREADS"] = cores
    env.update(SLACKTIDE_NODE=node, SLACKTIDE_CORES=cores)
    return Corrected(env, shared.path_variables)


def own_environment(
    launch: Launch,
    cwd: str,
    inputs: Sequence[str],
    gpus: GpuShare,
    folders: Mapping[str, str],
) -> dict[str, str]:
    """`folders` are those of its checkpoint."""
    env = {
        "PWD": cwd,
        "SLACKTIDE_JOB": str(launch.job),
        "SLACKTIDE_STAGE": launch.stage.name,
        "SLACKTIDE_TASK": str(launch.index),
        "SLACKTIDE_ATTEMPT": str(launch.number),
        **launch.env,
    }
    if launch.stage.memory_bytes is not None:
        env["SLACKTIDE_MEMORY_LIMIT"] = str(launch.template.memory_bytes)
    if seconds := launch.stage.time_limit_seconds:
        env["SLACKTIDE_TIME_LIMIT"] = str(math.ceil(max(seconds - launch.earlier_run_seconds, 1)))
    if CHECKPOINT in folders:
        env["SLACKTIDE_CHECKPOINT"] = folders[CHECKPOINT]
    if TMP in folders and "TMPDIR" not in launch.stage.env:
        env["TMPDIR"] = folders[TMP]
    # The input of its partner in an earlier stage comes first, as it did there.
    if inherited := launch.env.get("SLACKTIDE_INPUT"):
        inputs = (inherited, *inputs)
    if inputs:
        env["SLACKTIDE_INPUT"] = inputs[0]
        env.update((f"SLACKTIDE_INPUT_{place}", path) for place, path in enumerate(inputs, 1))
    env.update(gpus.env)
    return env
