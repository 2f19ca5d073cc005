from slacktide import JobSpec, StageSpec
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.records import Snapshot
from slacktide_rm.core.restoring import after_restore
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.settings import Policy


def test_the_core_wakes_when_a_restored_job_may_start():
    spec = JobSpec(stages=[StageSpec(command=["true"])])
    job = Cluster(Policy(), 0).jobs.submit(spec, Submitter("ann"), 0).stored()
    snapshot = Snapshot(jobs=[job], next_job=2)
    restored = after_restore(snapshot, Policy(), lease_seconds=100, now=1000)

    cluster = Cluster(Policy(), 1000, snapshot=snapshot)
    cluster.step(1000)
    assert cluster.wake_at == restored.not_before > 1100
    cluster.step(cluster.wake_at)
    assert not cluster.jobs.managers[1].job.held
