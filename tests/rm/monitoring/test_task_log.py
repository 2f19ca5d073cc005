from itertools import pairwise

import pytest
from structlog.testing import capture_logs

from slacktide.spec import TaskState
from slacktide_jobmanager.records import Attempt, Cause, JobRecord, Move, Reason
from slacktide_rm.monitoring.task_log import TaskLog

STARTED = [TaskState.PENDING, TaskState.ASSIGNED, TaskState.RUNNING]


def moves(task, *endings, job=1, reason=None):
    record, attempt = JobRecord(job, "ann", "", "all", 3, 0), Attempt(task, "n1", 1000, 0, 0)
    states = [*STARTED, *endings]
    return [
        Move(0.0, record, "main", task, before, state, Cause(why, "./secret"), attempt, 1, None)
        for before, state in pairwise(states)
        for why in [reason if state.ended else None]
    ]


def flood(count, ending=TaskState.SUCCEEDED, **options):
    return [move for task in range(1, count + 1) for move in moves(task, ending, **options)]


def logged(*steps, everything=False):
    log = TaskLog(everything=everything)
    with capture_logs() as lines:
        for now, batch in steps:
            log.add(batch, now)
    return lines


def events_of(lines, task):
    return [line["event"] for line in lines if line.get("task") == task]


def test_a_flood_of_brief_tasks_is_summed_up_but_hides_no_failed_or_long_one():
    others = moves(9001, TaskState.FAILED, reason=Reason.EXIT_CODE) + moves(9002)
    lines = logged((0, flood(5000) + others), (3, []), (11, []))
    assert events_of(lines, 1) == ["task placed", "task started", "task succeeded"]
    assert events_of(lines, 9001) == ["task placed", "task started", "task failed"]
    assert events_of(lines, 9002) == ["task placed", "task started"]
    assert (len(lines), lines[-1]["job"], lines[-1]["succeeded"]) == (66, 1, 4980)


def test_a_flood_of_brief_jobs_takes_a_few_lines_that_count_them_all():
    jobs = [move for job in range(1, 501) for move in moves(job, TaskState.SUCCEEDED, job=job)]
    sums = [line for line in logged((0, jobs), (11, [])) if line["event"] == "brief tasks"]
    assert (len(sums), sum(line["succeeded"] for line in sums)) == (11, 480)


@pytest.mark.parametrize(("everything", "written"), [(False, 3501), (True, 4500)])
def test_routine_lines_are_cut_short_first_and_counted_unless_debugging(everything, written):
    failures = flood(1500, TaskState.FAILED, reason=Reason.EXIT_CODE)
    lines = logged((0, failures), (11, []), everything=everything)
    assert sum(line["event"] == "task failed" for line in lines) == 1500
    assert len(lines) == written
    assert lines[-1].get("lines") == (None if everything else 1000)


@pytest.mark.parametrize("reason", [Reason.START_FAILED, Reason.INPUT_FAILED, Reason.DECLINED])
def test_what_a_node_said_of_a_failure_is_not_logged(reason):
    last = logged((0, moves(1, TaskState.FAILED, reason=reason)))[-1]
    assert (last["reason"], last["cause"]) == (reason, None)
