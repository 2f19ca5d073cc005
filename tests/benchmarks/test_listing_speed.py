from benchmarks.speed import listing


def test_the_rows_of_squeue_and_scancel_are_measured_at_a_tiny_size():
    rows = list(listing.rows(1, queued=(3, 20), cancelled=5))
    judged = [row.work for row in rows if row.target]
    assert len(judged) == 3
    assert "`squeue` of 20 jobs" in judged[0]
    assert all(len(row.values) == 1 for row in rows)
