"""The benchmark of arrays runs, at a size that measures nothing."""

from benchmarks.speed import arrays


def test_each_kind_of_array_is_run_and_compared():
    rows = list(arrays.rows(1, tasks=8, scripts=4))
    assert [row.target.limit for row in rows if row.target] == [0.7, 0.7, 0.5]
    assert all(row.values[0] > 0 for row in rows)
