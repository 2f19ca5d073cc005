"""The benchmark of --file and --collect still runs, at sizes too small to mean anything."""

from benchmarks.speed import files


def test_files_are_timed_with_their_contents_checked():
    rows = list(files.rows(1, mib=1, tasks=3, files=3))
    assert [row.values[0] > 0 for row in rows] == [True] * 9
