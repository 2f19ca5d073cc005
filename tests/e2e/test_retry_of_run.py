"""A job that came from `run` has no reader once it has ended."""


def test_a_retried_run_does_not_wait_for_its_old_reader(cluster):
    cluster.start(n1=1)
    mended = cluster.folder / "mended"
    cluster.cli("run", "--shell", f"test -e {mended} || exit 3; seq 3000000", status=3)
    mended.touch()
    job = cluster.client.job(1)
    job.retry()
    assert job.wait(timeout=30).state == "succeeded"
    # Its spec is written again, which must not count it twice.
    [kept] = cluster.client.storage()
    assert kept.bytes == kept.largest_jobs[0].bytes
