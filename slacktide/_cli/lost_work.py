"""Words the advice for a job that lost work which checkpoints could have kept."""

from slacktide._formats.units import format_duration
from slacktide.results import JobStatus

_MUCH_CORE_SECONDS = 600
_MUCH_OF_THE_USEFUL = 0.1


def checkpoint_advice(job: JobStatus) -> str | None:
    lost = job.wasted_core_seconds
    if lost < max(_MUCH_CORE_SECONDS, _MUCH_OF_THE_USEFUL * job.useful_core_seconds):
        return None
    # A stage shows no command if the job is another user's, or if a program manages it.
    if any(stage.checkpoint or not stage.command for stage in job.stages):
        return None
    return (
        f"job {job.id} lost {format_duration(lost)} of core time because tasks started over. "
        "With --checkpoint process, a task that has to leave its node goes on from where it was. "
        "For GPUs, or nodes that vanish with no notice, see --checkpoint self."
    )
