"""A task that is killed for its node's memory, though it kept to its own reservation."""

from slacktide._protocol.messages import EndKind
from tests.virtual import cluster_of


def crowd_out(cluster, job, times):
    for _ in range(times):
        cluster.finish(job, exit_code=137, kind=EndKind.CROWDED_OUT, detail="none was left")


def test_it_starts_over_at_no_cost_three_times_and_then_fails():
    cluster = cluster_of(1)
    job = cluster.submit()
    crowd_out(cluster, job, 3)
    assert (cluster.running(job), cluster.task(job).failures) == (1, 0)
    crowd_out(cluster, job, 1)
    assert (cluster.state(job), cluster.task(job).cause.reason) == ("failed", "out_of_memory")

    cluster.retry(job)
    crowd_out(cluster, job, 3)
    assert cluster.running(job) == 1
