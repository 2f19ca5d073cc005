"""The benchmark of the Executor still runs, at sizes too small for its figures to mean anything."""

from benchmarks.speed import calls


def test_both_pools_give_the_right_results_and_two_rows_are_judged():
    sizes = calls.CallSizes(calls=20, many_calls=40, single_calls=2, mixed_calls=3, large_mib=1)
    judged = [row for row in calls.rows(1, sizes) if row.target]
    assert [row.values[0] > 0 for row in judged] == [True, True]
