"""A peer is a member of a gang that holds its node while the first member runs the command."""

from dataclasses import replace

from slacktide._protocol.messages import Launch

# An attempt lasts as long as its command. The task's own PATH may lead to no `sleep`.
_IDLE = ("/bin/sh", "-c", "PATH=/usr/bin:/bin:$PATH; exec sleep 2147483647")


def as_peer(launch: Launch) -> Launch:
    """It has all that the task has on a node, but not what the task has only once."""
    template = launch.template
    stage = replace(
        template.stage, command=_IDLE, stdout=None, stderr=None, collect=(), time_limit_seconds=None
    )
    job_spec = replace(template.job_spec, streamed=False)
    return replace(launch, template=replace(template, stage=stage, job_spec=job_spec))
