"""A plan is one container, as the agent describes it to a runner."""

import resource
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from slacktide._formats.gpu_models import counting
from slacktide._formats.limits import LIMITS, UNLIMITED

SCRATCH = "/scratch"
CHECKPOINT_INSIDE = "/checkpoint"
NODE_LABEL = "slacktide.node-id"
ATTEMPT_LABEL = "slacktide.attempt"

_PERIOD_MICROSECONDS = 100_000
# The least that the kernel and the engine accept.
_LEAST_QUOTA_MICROSECONDS = 1_000
_LEAST_MEMORY_BYTES = 6 * 2**20


@dataclass(frozen=True, kw_only=True)
class ContainerPlan:
    name: str
    labels: dict[str, str]
    image: str
    command: list[str]
    env: dict[str, str] = field(repr=False)
    uid: int
    gid: int
    groups: list[int]
    scratch: str
    # The path on the node of each path in the container.
    read_only: dict[str, str]
    millicores: int
    memory_bytes: int | None
    # NVIDIA's, as its container toolkit calls them.
    gpus: list[str]
    # The file of each of its AMD GPUs, or an empty name where that is not known.
    amd_devices: list[str] = field(default_factory=list)
    # The soft and the hard one of each, with -1 for unlimited.
    limits: dict[str, list[int]] = field(default_factory=dict)
    oom_score_adj: int = 0
    # The folder on the node that is its $SLACKTIDE_CHECKPOINT, if any.
    checkpoint: str = ""

    def arguments(self) -> dict[str, Any]:
        """For the SDK's `containers.create`."""
        memory = self.memory_bytes and max(self.memory_bytes, _LEAST_MEMORY_BYTES)
        quota = self.millicores * _PERIOD_MICROSECONDS // 1000
        gpus = {"DeviceIDs": self.gpus, "Capabilities": [["gpu"]]}
        writable = {SCRATCH: self.scratch, CHECKPOINT_INSIDE: self.checkpoint}
        return {
            "name": self.name,
            "labels": self.labels,
            "image": self.image,
            "entrypoint": self.command,
            "environment": self._environment(),
            # The agent's proxy settings may hold a password.
            "use_config_proxy": False,
            "working_dir": SCRATCH,
            "mounts": [
                *(_bind(path, to, read_only=False) for to, path in writable.items() if path),
                *(_bind(path, inside, read_only=True) for inside, path in self.read_only.items()),
            ],
            "user": f"{self.uid}:{self.gid}",
            "group_add": list(map(str, self.groups)),
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            # A command that is process 1 would ignore SIGTERM.
            "init": True,
            "healthcheck": {"Test": ["NONE"]},
            # The keeper has the log, and caps it.
            "log_config": {"Type": "none"},
            "cpu_period": _PERIOD_MICROSECONDS,
            "cpu_quota": max(quota, _LEAST_QUOTA_MICROSECONDS),
            "mem_limit": memory,
            "memswap_limit": memory,
            "device_requests": [gpus] if self.gpus else [],
            "devices": self._amd_files(),
            "oom_score_adj": self.oom_score_adj,
            "ulimits": [
                {"Name": name, "Soft": soft, "Hard": hard}
                for name, (soft, hard) in self.limits.items()
            ],
        }

    def _environment(self) -> dict[str, str]:
        env = {"HOME": SCRATCH, "TINI_KILL_PROCESS_GROUP": "1", **self.env}
        # Where NVIDIA's runtime is the default, an image or a submitter could name any GPU here.
        env["NVIDIA_VISIBLE_DEVICES"] = ",".join(self.gpus) or "void"
        if self.gpus:
            env["CUDA_VISIBLE_DEVICES"] = counting(len(self.gpus))
        if self.amd_devices and all(self.amd_devices):
            # ROCm counts only the cards that it can open.
            env["ROCR_VISIBLE_DEVICES"] = counting(len(self.amd_devices))
        return env

    def _amd_files(self) -> list[str]:
        cards = self.amd_devices if all(self.amd_devices) else ["/dev/dri"]
        return ["/dev/kfd", *cards] if cards else []


def limits_within_ours(soft_limits: Mapping[str, int]) -> dict[str, list[int]]:
    """The engine could grant any limit, so a container is held to those of the node's tasks."""
    limits = {}
    # Docker does not offer the one on address space.
    for name in soft_limits.keys() & {*LIMITS} - {"as"}:
        soft = soft_limits[name]
        hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[1]
        fits = hard == UNLIMITED or 0 <= soft <= hard
        limits[name] = [soft if fits else hard, hard]
    return limits


def _bind(source: str, target: str, *, read_only: bool) -> dict[str, object]:
    return {"Type": "bind", "Source": source, "Target": target, "ReadOnly": read_only}
