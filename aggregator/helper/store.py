"""The helper's database: keys, tasks, consumed report ids, job responses and batches.

No row is ever deleted: a report whose id was lost could be aggregated a second time.
"""

import os
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ..storage.databases import Database, PostgreSQL
from ..storage.schema import MigrationStep, Schema, VersionedStorage

_VERSION_1: list[MigrationStep] = [
    """CREATE TABLE helper_tasks (
        id {blob} PRIMARY KEY, number BIGINT NOT NULL UNIQUE, description TEXT NOT NULL,
        verify_key {blob} NOT NULL)""",
    "CREATE TABLE helper_spent (task BIGINT, report {blob}, PRIMARY KEY (task, report)) {keyed}",
    """CREATE TABLE helper_jobs (
        task BIGINT, id {blob}, digest {blob} NOT NULL, reply {blob} NOT NULL,
        PRIMARY KEY (task, id))""",
    """CREATE TABLE helper_batches (
        task BIGINT, id {blob}, reports BIGINT NOT NULL, checksum {blob} NOT NULL,
        answered BIGINT NOT NULL, share {blob} NOT NULL, PRIMARY KEY (task, id))""",
]


def _record_migration_time(db: Database) -> None:
    db.execute("UPDATE helper_batches SET migration_time = ? WHERE reports > 0", [int(time.time())])


_VERSION_2: list[MigrationStep] = [
    "ALTER TABLE helper_batches ADD COLUMN contribution_index BIGINT",
    "ALTER TABLE helper_batches ADD COLUMN migration_time BIGINT",
    _record_migration_time,
    "CREATE TABLE helper_keys (public_key TEXT PRIMARY KEY)",
]
SCHEMA = Schema("twocoins_helper", [_VERSION_1, _VERSION_2])


class TaskRecord(NamedTuple):
    """A row of `helper_tasks`."""

    number: int  # Surrogate key: the 32-byte task id would be repeated for every report.
    description: str
    verify_key: bytes


class JobRecord(NamedTuple):
    """A completed aggregation job."""

    request_digest: bytes
    response: bytes


class BatchRecord(NamedTuple):
    """The aggregation state of one batch. The defaults describe an empty batch."""

    report_count: int = 0
    checksum: bytes = bytes(32)
    is_collected: bool = False
    # Before collection: without noise, encrypted to the helper's key. After collection: with
    # noise, encrypted to the leader's key.
    encrypted_share: bytes = b""
    # The window that the batch's reports belong to.
    contribution_index: int | None = None
    # Set if the batch has reports from schema version 1, which did not record their period.
    migration_time: int | None = None


class HelperStore(VersionedStorage["HelperTransaction"]):
    """Opens and migrates a helper database."""

    def __init__(self, location: str | os.PathLike[str], *, create: bool = True) -> None:
        super().__init__(location, SCHEMA, HelperTransaction, create=create)
        self._idle_connections: list[Database] = []
        weakref.finalize(self, _close_connections, self._idle_connections)

    @contextmanager
    def borrow_connection(self) -> Iterator[Database]:
        """Keep one PostgreSQL connection between jobs, since a new one starts a server process.

        It reconnects if it has gone stale. A SQLite connection is cheap, and bound to its thread.
        """
        try:
            db = self._idle_connections.pop()
        except IndexError:
            db = self.connect()
        with ExitStack() as cleanup:
            cleanup.callback(db.close)
            yield db
            if isinstance(db, PostgreSQL) and not self._idle_connections:
                self._idle_connections.append(db)
                cleanup.pop_all()


def _close_connections(connections: Iterable[Database]) -> None:
    for db in connections:
        db.close()


class HelperTransaction:
    """The helper's SQL statements, within one transaction."""

    def __init__(self, db: Database) -> None:
        self.db = db

    def get_public_keys(self) -> set[str]:
        """Return the helper keys whose replay protection this database holds."""
        return {
            public_key for (public_key,) in self.db.execute("SELECT public_key FROM helper_keys")
        }

    def add_public_key(self, public_key: str) -> None:
        self.db.execute("INSERT INTO helper_keys VALUES (?) ON CONFLICT DO NOTHING", [public_key])

    def get_task_descriptions(self) -> list[str]:
        return [text for (text,) in self.db.execute("SELECT description FROM helper_tasks")]

    def get_task(self, task_id: bytes) -> TaskRecord | None:
        rows = self.db.execute(
            "SELECT number, description, verify_key FROM helper_tasks WHERE id = ?", [task_id]
        )
        return TaskRecord(*rows[0]) if rows else None

    def add_task(self, task_id: bytes, description: str, verify_key: bytes) -> None:
        self.db.execute(
            "INSERT INTO helper_tasks VALUES "
            "(?, (SELECT coalesce(max(number), 0) + 1 FROM helper_tasks), ?, ?)",
            [task_id, description, verify_key],
        )

    def lock_task(self, task_number: int) -> None:
        """Block the task's other writers, on every replica, until this transaction ends."""
        self.db.execute("UPDATE helper_tasks SET number = number WHERE number = ?", [task_number])

    def find_replayed_ids(self, task_number: int, report_ids: Iterable[bytes]) -> set[bytes]:
        """Return the subset of `report_ids` that earlier jobs consumed."""
        # With a join, PostgreSQL would scan all ids of a task that has no statistics yet.
        rows = self.db.execute_with_rows(
            "WITH candidates (id) AS ({rows}) SELECT id FROM candidates WHERE (SELECT 1 FROM "
            f"helper_spent WHERE task = {task_number:d} AND report = candidates.id) = 1",
            [(report_id,) for report_id in report_ids],
        )
        return {report_id for (report_id,) in rows}

    def add_consumed_ids(self, task_number: int, report_ids: Iterable[bytes]) -> None:
        self.db.execute_with_rows(
            f"INSERT INTO helper_spent SELECT {task_number:d}, * FROM ({{rows}}) AS ids",
            [(report_id,) for report_id in sorted(report_ids)],
        )

    def get_job(self, task_number: int, job_id: bytes) -> JobRecord | None:
        rows = self.db.execute(
            "SELECT digest, reply FROM helper_jobs WHERE task = ? AND id = ?", [task_number, job_id]
        )
        return JobRecord(*rows[0]) if rows else None

    def add_job(self, task_number: int, job_id: bytes, job: JobRecord) -> None:
        self.db.execute("INSERT INTO helper_jobs VALUES (?, ?, ?, ?)", [task_number, job_id, *job])

    def get_batch(self, task_number: int, batch_id: bytes) -> BatchRecord | None:
        rows = self.db.execute(
            "SELECT reports, checksum, answered, share, contribution_index, migration_time "
            "FROM helper_batches WHERE task = ? AND id = ?",
            [task_number, batch_id],
        )
        if not rows:
            return None
        batch = BatchRecord(*rows[0])
        return batch._replace(is_collected=bool(batch.is_collected))

    def save_batch(self, task_number: int, batch_id: bytes, batch: BatchRecord) -> None:
        report_count, checksum, is_collected, share, index, _ = batch
        self.db.execute(
            "INSERT INTO helper_batches VALUES (?, ?, ?, ?, ?, ?, ?, NULL) ON CONFLICT (task, id) "
            "DO UPDATE SET reports = excluded.reports, checksum = excluded.checksum, "
            "answered = excluded.answered, share = excluded.share, "
            "contribution_index = excluded.contribution_index",
            [task_number, batch_id, report_count, checksum, int(is_collected), share, index],
        )
