import contextlib

import pytest
from msgspec.msgpack import encode

from slacktide.spec import JobState
from slacktide_jobmanager.records import JobChanges, JobRecord
from slacktide_rm.core.instructions import Changes
from slacktide_rm.core.records import CapacityChange
from slacktide_rm.journal import Journal, JournalError, Reader, sqlite


def store_jobs(journal, ids, ended_at):
    journal.commit(
        [
            (
                "INSERT INTO jobs VALUES (?, 'ana', NULL, 'succeeded', ?, ?)",
                [(job, ended_at, encode(JobRecord(job, "ana", "", "", 3, 0))) for job in ids],
            ),
            ("INSERT INTO job_specs VALUES (?, ?)", [(job, bytes(3000)) for job in ids]),
        ]
    )


def test_pruning_does_not_read_the_jobs_that_stay(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        store_jobs(journal, range(1, 4), ended_at=10)
        store_jobs(journal, range(4, 3004), ended_at=30)
        hundreds_of_steps = []
        journal._database._connection.set_progress_handler(lambda: hundreds_of_steps.append(1), 100)
        while journal.archive.prune(before=20):
            pass
        assert len(hundreds_of_steps) < 30
        assert journal._database.execute("SELECT min(job) FROM job_specs").fetchone() == (4,)


def test_a_large_job_is_pruned_in_steps_that_survive_a_restart(location):
    path, more = location, True
    with contextlib.closing(Journal(path)) as journal:
        store_jobs(journal, [1], ended_at=10)
        rows = [(index,) for index in range(12_000)]
        journal.commit([("INSERT INTO tasks VALUES (1, 0, ?, 'succeeded', 1, '')", rows)])
    left = []
    while more:
        with contextlib.closing(Journal(path)) as journal:
            more = journal.archive.prune(before=20)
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
                while journal.archive.prune(before=turn):
                    pass
            journal.tidy()
            sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
    assert max(sizes) < 3 * 2**20


def save(journal, *jobs, capacity=()):
    changes = JobChanges(jobs={job.id: job for job in jobs})
    journal.commit(
        journal.encode(Changes(changes, {}, list(capacity), 9, 9), now=1_700_000_000.125)
    )


# In a long batch, PostgreSQL's refusal comes while later statements are still being sent.
@pytest.mark.parametrize("later_jobs", [0, 2_000])
def test_a_failed_commit_changes_nothing_and_the_next_one_works(location, later_jobs):
    with contextlib.closing(Journal(location)) as journal, Reader(location) as reader:
        with pytest.raises(JournalError) as failure:
            store_jobs(journal, [1, 2, 2, *range(10, 10 + later_jobs)], ended_at=10)
        assert failure.type is JournalError
        save(journal, JobRecord(3, "ana", "", "", 3, 0.0))
        assert [job.id for job in reader.jobs("", (), None, 9)] == [3]
        assert reader.clock() == 1_700_000_000.125


def test_jobs_are_found_by_any_text_and_number_that_a_request_can_hold(location):
    old = JobRecord(1, "ana", "", "", 3, 0.0, JobState.FAILED, request_id="?\0$1%s'", ended_at=5)
    with contextlib.closing(Journal(location)) as journal, Reader(location) as reader:
        save(journal, old, JobRecord(2**40, "bo", "", "", 3, 0.0))

        def found(user="", states=(), before=None, ended_after=0.0):
            return [job.id for job in reader.jobs(user, states, before, 9, ended_after)]

        assert reader.submitted_among("ana", [old.request_id]) == {old.request_id: 1}
        assert reader.submitted_among("ana", [old.request_id, "new"]) == {old.request_id: 1}
        assert reader.submitted_among("ana", []) == {}
        assert reader.job(2**64 - 1) is reader.stage(1, "none") is None
        assert found() == found(ended_after=5) == [2**40, 1]
        assert found("ana") == found(states=[JobState.FAILED]) == found(before=2**40) == [1]
        assert (found(ended_after=6), found("ana\0")) == ([2**40], [])


def test_changes_of_cores_keep_their_order_and_no_number_is_used_twice(location):
    with contextlib.closing(Journal(location)) as journal, Reader(location) as reader:
        save(journal, capacity=[CapacityChange(1, "n1", 4000), CapacityChange(2, "n1", None)])
        assert [(n, change.at) for n, change in reader.capacity_changes(0, 9)] == [(1, 1), (2, 2)]
        journal.prune_history(before=3)
        save(journal, capacity=[CapacityChange(4, "n1", 1000, 2**40)])
        assert reader.capacity_changes(0, 9) == [(3, CapacityChange(4, "n1", 1000, 2**40))]
