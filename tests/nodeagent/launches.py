"""Templates for the tests that make launches without a server."""

from slacktide._protocol.messages import Template
from slacktide.spec import JobSpec, StageSpec


def template(millicores=1000, memory_bytes=0, priority=3, job_env=None, **stage):
    specs = JobSpec(stages=(), env=job_env or {}), StageSpec(command=("work",), **stage)
    return Template(7, "ann", priority, millicores, memory_bytes, False, *specs)
