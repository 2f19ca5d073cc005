"""This module turns launches into orders for the keeper, sending only what has changed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slacktide._formats.output_files import earlier_suffix, names_a_file, output_path
from slacktide._formats.slurm_jobs import PLAN
from slacktide._protocol.messages import Launch, Template
from slacktide._rpc.task_login import SOCKET_VARIABLE
from slacktide.spec import Checkpoint, JobSpec, StageSpec
from slacktide_nodeagent.accounts import Account, own_account
from slacktide_nodeagent.checkpoints.coordinator import Luggage
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.core.attempt import Holding
from slacktide_nodeagent.environment import own_environment, shared_environment
from slacktide_nodeagent.gpus.assignments import NO_GPUS, GpuShare
from slacktide_nodeagent.keeper import protocol
from slacktide_nodeagent.notes import note_of
from slacktide_nodeagent.slurm_starts import SlurmStart
from slacktide_nodeagent.time_limit_files import VARIABLE, TimeLimitFiles

# An option that has the name of a field of `Spawn` goes to the keeper as it is, but for these.
_WORKED_OUT_HERE = {
    "env", "cwd", "inputs", "stdout", "stderr", "millicores", "umask", "grace_seconds", "image",
    "interactive",
}  # fmt: skip
_JOB_OPTIONS, _STAGE_OPTIONS = (
    sorted({*spec.__slots__} & {*protocol.Spawn.__match_args__} - _WORKED_OUT_HERE)
    for spec in (JobSpec, StageSpec)
)


@dataclass(slots=True)
class Placing:
    """This is what an attempt has on this node."""

    holding: Holding
    account: Account | None
    log: str
    # What it may use, which is the whole node if it is exclusive.
    millicores: int
    scratch: str = ""
    # The folder that holds /tmp for a task under Apptainer.
    tmp: str = ""
    inputs: Sequence[str] = ()
    pins: Sequence[str] = ()
    gpus: GpuShare = NO_GPUS
    # It waits in the convoy of the attempt that its launch follows.
    waits: bool = False
    unread_limit_bytes: int | None = None
    luggage: Luggage | None = None
    # The folder that its processes are restored from.
    image: str = ""
    # The folder of its host file, if its task spans nodes.
    hosts: str = ""
    # The folder of its script, if it is a job of sbatch or srun.
    spool: str = ""

    @property
    def travelling(self) -> dict[str, str]:
        return self.luggage.travelling if self.luggage else {}

    @property
    def note(self) -> dict[str, Any]:
        note = note_of(self.holding) | {"scratch": self.scratch, "pins": self.pins}
        note |= {"gpus": self.gpus.ids, "tmp": self.tmp}
        if self.hosts:
            note["hosts"] = self.hosts
        return note | self.luggage.note | {"image": self.image} if self.luggage else note


class Spawns:
    """This makes the orders for one connection to a keeper, and remembers what they share."""

    def __init__(
        self, settings: AgentSettings, task_socket: str, limit_files: TimeLimitFiles
    ) -> None:
        self._settings = settings
        self._limit_files = limit_files
        self._for_all = {SOCKET_VARIABLE: task_socket}
        # The keeper's model, and what its parts were made from.
        self._model: dict[str, Any] = {}
        self._template: Template | None = None
        self._basis: tuple[object, ...] = ()
        self._env_basis: tuple[object, ...] = ()
        self._slurm: SlurmStart | None = None

    def whole(self, launch: Launch, placing: Placing) -> protocol.Spawn:
        """Its environment has only the part that tasks share."""
        shared = self._shared(launch, placing) | self._environment(launch.template, placing)
        return protocol.Spawn(**shared | _own(launch, placing, self._settings.name))

    def brief(self, launch: Launch, placing: Placing) -> list[protocol.Command]:
        template, orders = launch.template, list[protocol.Command]()
        basis = (
            placing.gpus,
            *(placing.account, placing.holding, placing.scratch, placing.hosts, placing.pins),
            *(placing.millicores, placing.unread_limit_bytes, placing.luggage, launch.number),
        )
        if template is not self._template:
            self._slurm = SlurmStart(template) if PLAN in template.job_spec.env else None
            self._template, self._basis = template, ()
        slurm = self._slurm if placing.spool else None
        if slurm and not placing.image:
            # It may fail, so it comes before any change to the model.
            slurm.write_script(placing.spool, placing.account)
        if basis != self._basis and (changes := self._changes(launch, placing)):
            self._model |= changes
            orders.append(protocol.Model(changes))
        self._basis = basis
        cwd = launch.stage.cwd or placing.scratch
        env = own_environment(launch, cwd, placing.inputs, placing.gpus, placing.travelling)
        if launch.stage.signal:
            env[VARIABLE] = self._limit_files.path(launch.attempt)
        own = _own(launch, placing, self._settings.name)
        if slurm:
            env = slurm.own_environment(self._model["env"], env, placing.spool, placing.account)
            own |= slurm.own_fields(launch, placing.spool, self._settings.name)
            own["note"] = self._model["note"] | {"spool": placing.spool}
        orders.append(protocol.SpawnLike(own, env))
        return orders

    def _changes(self, launch: Launch, placing: Placing) -> dict[str, Any]:
        shared, template = self._shared(launch, placing), launch.template
        env_basis = (
            *(template.job_spec.env, template.stage.env, template.stage.exclusive),
            *(placing.account, placing.millicores),
        )
        if env_basis != self._env_basis:
            self._env_basis = env_basis
            shared |= self._environment(template, placing)
            if self._slurm:
                shared["env"] = self._slurm.without_its_parts(shared["env"])
        shared |= {"needs": [], "fallback": []}
        if self._slurm and placing.spool:
            shared |= self._slurm.shared_fields()
        return dict(item for item in shared.items() if item not in self._model.items())

    def _environment(self, template: Template, placing: Placing) -> dict[str, Any]:
        account = placing.account or own_account()
        shared = shared_environment(template, account, self._settings.name, placing.millicores)
        return {"env": shared.env | self._for_all, "path_variables": shared.path_variables}

    def _shared(self, launch: Launch, placing: Placing) -> dict[str, Any]:
        template, stage, account = launch.template, launch.stage, placing.account
        return {
            **{name: getattr(template.job_spec, name) for name in _JOB_OPTIONS},
            **{name: getattr(stage, name) for name in _STAGE_OPTIONS},
            "cwd": stage.cwd or placing.scratch,
            "uid": account and account.uid,
            "gid": account and account.gid,
            "groups": account.groups if account else [],
            "log_limit_bytes": self._settings.log_limit,
            "memory_limit_bytes": None if stage.memory_bytes is None else template.memory_bytes,
            "millicores": placing.millicores,
            "grace_seconds": self._settings.kill_grace,
            "note": placing.note,
            "umask": umask_of(template),
            "reserved_memory_bytes": template.memory_bytes,
            "unread_limit_bytes": placing.unread_limit_bytes,
            "earlier_suffix": earlier_suffix(launch.number - 1) if launch.number > 1 else "",
        }


def umask_of(template: Template) -> int:
    return 0o022 if template.job_spec.umask is None else template.job_spec.umask


def _own(launch: Launch, placing: Placing, node: str) -> dict[str, Any]:
    own: dict[str, Any] = {"key": str(launch.attempt), "log": placing.log}
    if placing.waits:
        own["behind"] = str(launch.follows)
    if placing.inputs:
        own["inputs"] = placing.inputs
    stage = launch.stage
    # Of a task that spans nodes, only the command has a console.
    if stage.interactive and not launch.member:
        own["interactive"] = str(stage.interactive)
    if launch.saved:
        own |= {"append": True, "image": placing.image}
    if launch.earlier_run_seconds:
        own["earlier_run_seconds"] = launch.earlier_run_seconds
    if placing.luggage and stage.checkpoint is Checkpoint.PROCESS:
        # It knows each input by its path in the first node's cache.
        pairs = zip(launch.inputs, placing.inputs, strict=True)
        copies = dict.fromkeys(os.path.dirname(path) for source, path in pairs if path != source)
        folders = placing.travelling | {f"input-{n}": path for n, path in enumerate(copies)}
        own["folders"] = {name: os.path.realpath(path) for name, path in folders.items()}
    for stream, pattern in (("stdout", stage.stdout), ("stderr", stage.stderr)):
        # One of the task's own streams is captured, as if no file had been named.
        if pattern and (pattern == os.devnull or names_a_file(pattern)):
            own[stream] = output_path(
                pattern,
                job=launch.job,
                stage=stage.name,
                task=launch.index,
                attempt=launch.number,
                node=node,
                variables=launch.env,
            )
    return own
