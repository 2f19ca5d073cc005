"""This module adds what the agent finds on its host to what the operator has stated."""

import os

import structlog
from msgspec.structs import replace

from slacktide._formats.gpu_models import GPU
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.containers.runtimes import find_runtimes
from slacktide_nodeagent.gpus.offer import GpuOffer, find_gpus

log = structlog.get_logger()


def with_findings(settings: AgentSettings, *, shares_home: bool) -> tuple[AgentSettings, GpuOffer]:
    gpus = find_gpus(settings.resources.get(GPU), os.environ)
    for problem in gpus.problems:
        log.warning(problem)
    if gpus.offered:
        log.info("offering GPUs", ids=",".join(gpu.id for gpu in gpus.offered), **gpus.labels)
    runtimes = find_runtimes(settings, os.environ, shares_home=shares_home)
    labels = gpus.labels | runtimes.labels | settings.labels
    others = {name: amount for name, amount in settings.resources.items() if name != GPU}
    return replace(settings, resources=gpus.resources | others, labels=labels), gpus
