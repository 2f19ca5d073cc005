import contextlib

from rm.journal import Journal, Reader, sqlite


def store_jobs(journal, ids, ended_at):
    journal.commit(
        [
            (
                "INSERT INTO jobs VALUES (?, 'ana', NULL, 'succeeded', ?, x'')",
                [(job, ended_at) for job in ids],
            ),
            ("INSERT INTO job_specs VALUES (?, zeroblob(3000))", [(job,) for job in ids]),
        ]
    )


def test_pruning_does_not_read_the_jobs_that_stay(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        store_jobs(journal, range(1, 4), ended_at=10)
        store_jobs(journal, range(4, 3004), ended_at=30)
        hundreds_of_steps = []
        journal._database._connection.set_progress_handler(lambda: hundreds_of_steps.append(1), 100)
        while journal.prune_jobs(before=20):
            pass
        assert len(hundreds_of_steps) < 30
        assert journal._database.execute("SELECT min(job) FROM job_specs").fetchone() == (4,)


def test_a_large_job_is_pruned_in_steps_that_survive_a_restart(tmp_path):
    path, more = tmp_path / "journal.db", True
    with contextlib.closing(Journal(path)) as journal:
        store_jobs(journal, [1], ended_at=10)
        rows = [(index,) for index in range(12_000)]
        journal.commit([("INSERT INTO tasks VALUES (1, 0, ?, 'succeeded', 1, x'')", rows)])
    left = []
    while more:
        with contextlib.closing(Journal(path)) as journal:
            more = journal.prune_jobs(before=20)
            left += journal._database.execute("SELECT count(*) FROM tasks").fetchone()
    assert left == [7_000, 2_000, 0, 0]


def test_the_file_and_its_log_stay_bounded_while_someone_is_always_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_LOG_BYTES", 2**20)
    path, sizes = tmp_path / "journal.db", []
    with contextlib.closing(Journal(path)) as journal, Reader(path) as reader:
        for turn in range(30):
            with reader.one_moment():
                reader.tokens()
                store_jobs(journal, range(turn * 100, turn * 100 + 100), ended_at=turn)
                while journal.prune_jobs(before=turn):
                    pass
            journal.tidy()
            sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
    assert max(sizes) < 3 * 2**20
