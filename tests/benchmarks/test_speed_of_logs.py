"""The benchmark of many tasks' output still runs, at a size too small to mean anything."""

from benchmarks.speed import logs


def test_run_and_logs_are_timed_with_their_output_checked():
    rows = list(logs.rows(1, run_tasks=3, log_tasks=3))
    assert [row.values[0] > 0 for row in rows] == [True] * 4
