"""This module decides whether a job may be retried as its user asks."""

from dataclasses import replace

from slacktide.errors import Refused
from slacktide_jobmanager import retries
from slacktide_jobmanager.records import StoredJob
from slacktide_jobmanager.retries import Repair
from slacktide_jobmanager.sizes import NewLimits
from slacktide_rm.core.jobs import admission
from slacktide_rm.core.jobs.dependencies import EndedStates, first_failed
from slacktide_rm.core.jobs.quota import stage_bytes
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.settings import Policy


def check_may_retry(job: StoredJob, states: EndedStates) -> None:
    record = job.record
    if failed := first_failed(job.spec, states):
        raise Refused(f"job {record.id} comes after job {failed}, so retry that one")
    if record.verdict and not record.state.ended:
        raise Refused(f"job {record.id} is still being cancelled: retry it when it has ended")


def check_changes(
    job: StoredJob, stage: str, limits: NewLimits, repair: Repair, queue: Queue, policy: Policy
) -> int:
    """Returns about how many bytes its corrected sheets add."""
    admission.fit_to_queue(
        queue, policy, map(limits.applied_to, retries.stages_to_retry(job, stage))
    )
    retries.check_reports_can_rerun(job, stage, repair)
    growth = 0
    for number, sheet in repair.sheets.items():
        spec, _ = job.stages[number]
        growth += stage_bytes(replace(spec, each_row=sheet)) - stage_bytes(spec)
    return max(growth, 0)
