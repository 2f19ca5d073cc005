"""This is the one connection that writes the journal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from msgspec.msgpack import encode

from slacktide.spec import JobSpec, StageSpec, TaskState
from slacktide_jobmanager.estimates import MAX_REMEMBERED
from slacktide_jobmanager.records import JobChanges
from slacktide_rm.core import storage
from slacktide_rm.core.instructions import Changes
from slacktide_rm.core.records import Snapshot
from slacktide_rm.journal import opening, outbox, past_use, sqlite, usage
from slacktide_rm.journal.archive import Archive
from slacktide_rm.journal.database import Batch, JournalAway, JournalError, Location
from slacktide_rm.journal.files import FileWriter
from slacktide_rm.journal.holdings import Holdings, default_quota
from slacktide_rm.journal.reader import Reader


def _upsert(table: str, key: str, columns: str) -> str:
    names = columns.split(", ")
    marks = ", ".join("?" * (len(key.split(", ")) + len(names)))
    changes = ", ".join(f"{name} = excluded.{name}" for name in names)
    return f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT ({key}) DO UPDATE SET {changes}"


_SAVE_JOB = (
    "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
    "SET state = excluded.state, ended_at = excluded.ended_at, record = excluded.record"
)
_SAVE_JOB_SPEC = _upsert("job_specs", "job", "spec")
_SAVE_STAGE_SPEC = _upsert("stage_specs", "job, number", "spec, items")
_SAVE_STAGE = _upsert("stages", "job, number", "record")
_SAVE_TASK = _upsert("tasks", "job, stage, task", "state, ended, record")
_ENDED = {state: 2 * state.ended for state in TaskState} | {TaskState.SUCCEEDED: 1}
_SAVE_ESTIMATE = _upsert("estimates", "key", "seconds, at")
_SAVE_NODE = _upsert("nodes", "name", "record")


class Journal:
    def __init__(self, location: Location, *, elected: int | None = None) -> None:
        """It is created if need be. `elected` is the epoch that this server has won, if shared."""
        self.location = location
        # Other servers can reach it, and one of them may take over at any moment.
        self.is_shared = not isinstance(location, Path)
        self._epoch = self._elected = elected
        opening.create_if_absent(location)
        self._database = opening.open_database(location, writable=True)
        self.capacity_bytes = self._database.capacity_bytes()
        self.holdings = Holdings(default_quota(self.capacity_bytes))
        self.files = FileWriter(self._database, self.transaction, self.holdings)
        self.archive = Archive(self._database, self.transaction, self.holdings, _encode_jobs)
        try:
            with self._database.reading():
                opening.check_is_live(self._database, location)
        except JournalError:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def interrupt(self) -> None:
        self._database.interrupt()

    def tidy(self) -> None:
        self._database.tidy()

    def begin_epoch(self) -> tuple[str, int, float]:
        """Returns the cluster's incarnation, the new epoch, and the time of the last commit."""
        with self.transaction():
            self._database.migrate()
            if self._elected is None:
                self._database.execute("UPDATE cluster SET epoch = epoch + 1")
            [(incarnation, epoch, clock)] = self._database.execute(
                "SELECT incarnation, epoch, clock FROM cluster"
            )
        self._epoch = epoch
        return incarnation, epoch, clock

    def authority(self, make: Callable[[], bytes]) -> bytes:
        """The cluster's certificate authority. The first server that asks makes it."""
        query = self._database.execute
        with self._database.writing():
            if not query("SELECT 1 FROM authority").fetchone():
                query("INSERT INTO authority VALUES (1, ?) ON CONFLICT DO NOTHING", (make(),))
            return bytes(query("SELECT pem FROM authority").fetchone()[0])

    def load(self, now: float) -> Snapshot:
        with Reader(self.location) as reader:
            return reader.snapshot(now)

    def transaction(self) -> AbstractContextManager[None]:
        is_elected = self.is_shared and self._epoch is not None
        return self._while_leading() if is_elected else self._database.writing()

    @contextmanager
    def _while_leading(self) -> Iterator[None]:
        """The check locks the epoch's row, so no other server can take over until this ends."""
        with self._database.writing():
            check = "UPDATE cluster SET epoch = epoch WHERE epoch = ?"
            if not self._database.execute(check, (self._epoch,)).rowcount:
                raise JournalAway("another server has taken over")
            yield

    @staticmethod
    def encode(changes: Changes, now: float) -> Batch:
        """Copy the core's live objects, so that another thread can write them."""
        jobs = changes.jobs
        return [
            (
                "UPDATE cluster SET clock = ?, next_job = ?, next_attempt = ?, "
                "next_change = next_change + ?",
                [(now, changes.next_job, changes.next_attempt, len(changes.capacity))],
            ),
            *_encode_jobs(jobs),
            *outbox.adding(jobs.notices),
            (
                _SAVE_ESTIMATE,
                [(key, seconds, now) for key, seconds in jobs.estimates.items()],
            ),
            (
                _SAVE_NODE,
                [(name, encode(node)) for name, node in changes.nodes.items() if node],
            ),
            (
                "DELETE FROM nodes WHERE name = ?",
                [(name,) for name, node in changes.nodes.items() if not node],
            ),
            (
                "INSERT INTO capacity VALUES ((SELECT next_change FROM cluster) + ?, ?, ?, ?, ?)",
                [
                    (back, c.at, c.node, c.millicores, c.memory_bytes)
                    for back, c in enumerate(changes.capacity, -len(changes.capacity))
                ],
            ),
            *usage.charges(changes.tally),
            *past_use.saving(changes.past_use),
        ]

    def commit(self, batch: Batch) -> None:
        """All of it is durable when this returns."""
        with self.transaction():
            self._database.apply(batch)

    def swap_tokens(self, added: dict[bytes, bytes], removed: Sequence[bytes]) -> None:
        self.commit(
            [
                ("DELETE FROM tokens WHERE digest = ?", [(digest,) for digest in removed]),
                ("INSERT INTO tokens VALUES (?, ?)", list(added.items())),
            ]
        )

    def prune_history(self, before: float) -> None:
        """A node's last change before then stays, since it says what the node had from then on."""
        self.commit(
            [
                (
                    "DELETE FROM capacity WHERE at < ?1 AND (millicores IS NULL OR sequence NOT IN "
                    "(SELECT max(sequence) FROM capacity WHERE at < ?1 GROUP BY node))",
                    [(before,)],
                ),
                (
                    "DELETE FROM estimates WHERE key NOT IN "
                    "(SELECT key FROM estimates ORDER BY at DESC LIMIT ?)",
                    [(MAX_REMEMBERED,)],
                ),
            ]
        )


def _encode_jobs(jobs: JobChanges) -> Batch:
    return [
        (
            _SAVE_JOB,
            [
                (
                    job.id,
                    job.user,
                    job.request_id.encode() if job.request_id else None,
                    job.state.value,
                    job.ended_at,
                    encode(job),
                )
                for job in jobs.jobs.values()
            ],
        ),
        (
            _SAVE_JOB_SPEC,
            [(job, _erasable(s) if s.env else encode(s)) for job, s in jobs.job_specs.items()],
        ),
        (
            "INSERT INTO dependencies VALUES (?, ?) ON CONFLICT DO NOTHING",
            [(after, job) for job, spec in jobs.job_specs.items() for after in spec.after],
        ),
        (_SAVE_STAGE_SPEC, [(*key, *_stage_row(spec)) for key, spec in jobs.stage_specs.items()]),
        (
            "INSERT INTO bundle_uses VALUES (?, ?) ON CONFLICT DO NOTHING",
            [(spec.bundle, job) for (job, _), spec in jobs.stage_specs.items() if spec.bundle],
        ),
        (
            _SAVE_STAGE,
            [(*key, encode(stage)) for key, stage in jobs.stages.items()],
        ),
        (
            _SAVE_TASK,
            [
                (*key, task.state.value, _ENDED[task.state], encode(task))
                for key, task in jobs.tasks.items()
            ],
        ),
    ]


def _stage_row(spec: StageSpec) -> tuple[bytes, bytes]:
    """Its outline and its items."""
    items = encode((spec.each_input, spec.each_row))
    if not storage.may_hold_secrets(spec):
        return encode(spec), items
    return _erasable(replace(spec, each_input=(), each_row=None), len(items)), items


def _erasable(spec: JobSpec | StageSpec, other_bytes: int = 0) -> bytes:
    """Readers skip the field that this puts first."""
    padding = bytes(sqlite.padding_bytes(len(encode(spec)) + other_bytes))
    return encode({"padding": padding} | {name: getattr(spec, name) for name in spec.__slots__})
