"""Memory that grows, arrays that stop, reports, and retries of chosen tasks and rows."""

import copy

import pytest

from slacktide._formats.indices import parse_selection
from slacktide._protocol.messages import EndKind
from slacktide.errors import Refused
from slacktide.spec import Sheet
from slacktide_jobmanager.corrections import any_was_placed, corrected_sheets
from slacktide_jobmanager.records import Cause, Reason
from slacktide_jobmanager.retries import Repair, refund, reports_on
from slacktide_jobmanager.sizes import NewLimits
from slacktide_jobmanager.stage import UNSUCCESSFUL
from slacktide_rm.journal import Journal
from slacktide_scheduler.settings import QueueSettings
from tests.virtual import GIB, cluster_of, stage


@pytest.fixture
def cluster(tmp_path):
    journal = Journal(tmp_path / "journal")
    yield cluster_of(2, journal=journal)
    journal.close()


def restart(cluster):
    cluster.restart()
    cluster.connect("n1")


def retry(cluster, job, name="", tasks="", rows=None):
    """Returns the warnings."""
    manager = cluster.core.jobs.managers.get(job)
    stored = manager.stored() if manager else cluster._stored(job)
    specs = [spec for spec, _ in stored.stages]
    reports, among = reports_on(specs, [spec.name for spec in specs]), parse_selection(tasks)
    ended = [copy.deepcopy(t) for t in cluster.tasks.values() if t.job == job and t.state.ended]
    failed = [t for t in ended if t.state in UNSUCCESSFUL and name in ("", specs[t.stage].name)]
    sheets, warnings = corrected_sheets(stored, name, among, failed, rows) if rows else ({}, [])
    repair = Repair(among, sheets, [t for t in ended if specs[t.stage].name in reports])
    cluster.core.jobs.retry(manager or stored, name, failed, NewLimits(), {}, cluster.now, repair)
    cluster.settle()
    return warnings


def running(cluster):
    return [(p.launch.stage.name, p.launch.index) for _, p in cluster.processes()]


def memory(cluster):
    return [p.launch.template.memory_bytes // GIB for _, p in cluster.processes()]


def test_a_task_out_of_memory_gets_more_up_to_its_most_and_later_tasks_learn(cluster):
    job = cluster.submit(cores=2, tasks=2, memory_bytes=GIB, max_memory_bytes=3 * GIB)
    cluster.finish(job, kind=EndKind.OUT_OF_MEMORY)
    assert (memory(cluster), cluster.task(job).failures) == ([2], 0)
    restart(cluster)
    cluster.finish(job, kind=EndKind.OUT_OF_MEMORY)
    assert (running(cluster), memory(cluster)) == ([("main", 1)], [3])
    cluster.finish(job, kind=EndKind.OUT_OF_MEMORY)
    assert cluster.task(job).state == "failed"
    assert (running(cluster), memory(cluster)) == ([("main", 2)], [3])


@pytest.mark.parametrize(("allowed", "most"), [(50 * GIB, 50), (None, 64)])
def test_memory_never_grows_past_the_queues_limit_or_the_largest_node(allowed, most):
    cluster = cluster_of(1, queues=(QueueSettings(name="q", max_task_memory_bytes=allowed),))
    job = cluster.submit(memory_bytes=40 * GIB, max_memory_bytes=1000 * GIB)
    cluster.finish(job, kind=EndKind.OUT_OF_MEMORY)
    assert memory(cluster) == [most]
    cluster.finish(job, kind=EndKind.OUT_OF_MEMORY)
    assert cluster.state(job) == "failed"


def test_a_broken_array_stops_and_a_retry_counts_its_failures_afresh(cluster):
    job = cluster.submit(tasks=100, max_failures=2)
    cluster.finish(job, exit_code=1)
    restart(cluster)
    cluster.finish(job, exit_code=1)
    assert cluster.counts(job) == {"failed": 2, "running": 1, "cancelled": 97}
    cluster.finish(job)
    assert cluster.state(job) == "failed"
    retry(cluster, job, tasks="2,10-19")
    assert cluster.counts(job) == {
        "failed": 1,
        "succeeded": 1,
        "cancelled": 87,
        "running": 2,
        "pending": 9,
    }
    cluster.finish(job, exit_code=1)
    assert cluster.counts(job)["pending"] == 8
    cluster.finish(job, exit_code=1)
    assert "pending" not in cluster.counts(job)


def test_failures_that_a_node_was_to_blame_for_do_not_stop_an_array(cluster):
    job = cluster.submit(tasks=9, max_failures=1)
    cluster.finish(job, exit_code=1)
    failed = copy.deepcopy(cluster.task(job))
    refund(cluster.manager(job), [failed], Cause(Reason.NODE_FAULT, ""), cluster.now)
    cluster.settle()
    assert cluster.counts(job) == {"running": 2, "pending": 7}


def pipeline(cluster):
    return cluster.submit(
        stage("align", tasks=2),
        stage("count", after_each=["align"]),
        stage("report", after_any=["count"]),
        stage("publish", after=["report"]),
    )


def test_a_report_runs_on_the_survivors_and_again_after_a_retry(cluster):
    job = pipeline(cluster)
    cluster.finish(job, 1, exit_code=1)
    cluster.finish(job, 2)
    assert running(cluster) == [("count", 2)]
    cluster.finish(job)
    with pytest.raises(Refused, match="stage report is running"):
        retry(cluster, job)
    cluster.finish(job)
    cluster.finish(job)
    assert cluster.state(job) == "failed"
    retry(cluster, job, "align")
    for name in ("align", "count", "report", "publish"):
        restart(cluster)
        assert running(cluster) == [(name, 1)]
        cluster.finish(job)
    assert cluster.counts(job) == {"succeeded": 6}


def test_what_follows_a_report_that_fails_the_second_time_is_cancelled_and_can_be_revived(cluster):
    job = pipeline(cluster)
    for exit_code in (1, 0, 0, 0, 0):
        cluster.finish(job, exit_code=exit_code)
    retry(cluster, job)
    for exit_code in (0, 0, 1):
        cluster.finish(job, exit_code=exit_code)
    assert (cluster.state(job), cluster.task(job, stage=3).state) == ("failed", "cancelled")
    retry(cluster, job, "report")
    for name in ("report", "publish"):
        assert running(cluster) == [(name, 1)]
        cluster.finish(job)
    assert cluster.state(job) == "succeeded"


def test_a_report_that_has_not_started_waits_again_for_a_retried_task(cluster):
    job = cluster.submit(stage("work"), stage("report", after_any=["work"]))
    cluster.hold(job)
    cluster.finish(job, exit_code=1)
    retry(cluster, job)
    cluster.hold(job, False)
    assert (running(cluster), cluster.counts(job)["blocked"]) == ([("work", 1)], 1)


def test_cancelling_a_job_starts_no_report(cluster):
    job = pipeline(cluster)
    cluster.cancel(job)
    assert cluster.counts(job) == {"cancelled": 6}


def test_a_corrected_row_reaches_the_retried_task_and_its_partners_but_not_one_that_ran(cluster):
    def doses():
        return [p.launch.env["SLACKTIDE_ROW_DOSE"] for _, p in cluster.processes()]

    job = cluster.submit(
        stage("a", each_row=Sheet(columns=("NAME", "DOSE"), rows=(("liver", "x"),))),
        stage("b", after_each=["a"]),
        stage("c", after_each=["b"]),
    )
    cluster.finish(job)
    cluster.finish(job, exit_code=1)
    [warning] = retry(cluster, job, rows=Sheet(columns=("NAME", "DOSE"), rows=(("liver", "2"),)))
    assert "in stage a, tasks 1 had the old values" in warning
    assert doses() == ["2"]
    restart(cluster)
    cluster.finish(job)
    assert doses() == ["2"]
    assert cluster.manager(job).stages[0].items.variables(1)["SLACKTIDE_ROW_DOSE"] == "x"


def test_a_task_that_is_placed_while_its_row_is_being_corrected_is_noticed(cluster):
    old, new = (Sheet(columns=("A",), rows=[("1",), ("2",), (last,)]) for last in "x3")
    job = cluster.submit(stage(each_row=old, cores=2))
    before = copy.deepcopy(cluster.manager(job).stored())
    noticed = []
    for index in (1, 2):
        cluster.finish(job, index=index)
        noticed.append(any_was_placed(before, cluster.manager(job).stored(), {0: new}))
    assert noticed == [False, True]
