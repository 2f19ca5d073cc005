"""This module does for a job of sbatch or srun what Slurm's node would, before the job starts.

A shell could do it, but would cost more than a tiny script takes to run.
"""

import os
import socket
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from slacktide._formats import slurm_jobs
from slacktide._formats.slurm_jobs import PLAN, SCRIPT_NAME, SCRIPT_PART, START, WRAPPER, StartPlan
from slacktide._protocol.messages import Launch, Template
from slacktide.errors import Refused
from slacktide_nodeagent.accounts import Account, own_account


def has_spool(launch: Launch) -> bool:
    return PLAN in launch.template.job_spec.env and not (launch.member or launch.stage.image)


class SlurmStart:
    """This is how the tasks of one job of sbatch or srun start."""

    def __init__(self, template: Template) -> None:
        env = template.job_spec.env
        try:
            self._plan = msgspec.json.decode(env[PLAN], type=StartPlan)
        except msgspec.DecodeError:
            raise Refused(f"the variable {PLAN} is not from sbatch or srun; unset it") from None
        self._script = slurm_jobs.script_in(env)
        self._start = env.get(START, "")
        self._arguments = template.stage.command[len(WRAPPER) :]
        self._host = socket.gethostname()

    def without_its_parts(self, env: Mapping[str, str]) -> dict[str, str]:
        hidden = (PLAN, SCRIPT_PART, START) if self._plan.interpreter else (PLAN, SCRIPT_PART)
        return {name: value for name, value in env.items() if not name.startswith(hidden)}

    def shared_fields(self) -> dict[str, Any]:
        """Those of `Spawn`."""
        if not self._plan.interpreter:
            return {}
        fallback = [*WRAPPER[:-1], self._start, *self._arguments]
        return {"needs": self._plan.needs, "fallback": fallback}

    def own_fields(self, launch: Launch, spool: str, node: str) -> dict[str, Any]:
        pids = {"SLURM_TASK_PID": ""}
        fields: dict[str, Any] = {"pid_variables": pids}
        if self._script:
            pids[slurm_jobs.SCRIPT_PID] = f"{launch.job} {node} "
        if interpreter := self._plan.interpreter:
            fields["command"] = [*interpreter, f"{spool}/{SCRIPT_NAME}", *self._arguments[1:]]
        return fields

    def own_environment(
        self, shared: Mapping[str, str], own: Mapping[str, str], spool: str, account: Account | None
    ) -> dict[str, str]:
        env, user = {**shared, **own}, account or own_account()
        who = user.name, user.uid, user.gid, self._host
        found = slurm_jobs.identity_variables(env, *who, time.time())
        found |= slurm_jobs.granted_variables(env, self._plan)
        return {
            **{name: own[name] for name in own if name not in slurm_jobs.RANK_FOR_EACH_CORE},
            # A shared one stays shared, so that the keeper may still correct a path.
            **{name: value for name, value in found.items() if value != env.get(name)},
            slurm_jobs.SPOOL: spool,
        }

    def write_script(self, spool: str, account: Account | None) -> None:
        if not self._script:
            return
        # The folder is the account's already, so the file must be a new one.
        with open(f"{spool}/{SCRIPT_NAME}", "xb") as file:
            os.fchmod(file.fileno(), 0o700)
            if account:
                os.fchown(file.fileno(), account.uid, account.gid)
            file.write(self._script)
