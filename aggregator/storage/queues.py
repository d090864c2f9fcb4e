"""The leader's write side: waiting reports, aggregation jobs and pending batches.

A report waits, is moved into an aggregation job, and is deleted when the helper has responded to
that job. A batch is open to jobs, then closed, and finally stored with its aggregate result.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Literal, NamedTuple

import msgspec

from client_sdk.collection.task import MIN_BATCH_SIZE

from . import cells as cell_counts
from . import waiting
from .batches import BatchTable, Partition, get_partition
from .cells import Cell
from .databases import Record
from .waiting import ALL_REPORTS, QueuedReport, ReportFilter, WaitingRow, format_cell_ids

# Bounds one statement: uploads wait meanwhile, and a slow PostgreSQL statement times out.
MAX_EXPIRED_PER_STATEMENT = 2000


@dataclass
class PendingBatch:
    """A batch that has no aggregate result yet."""

    id: bytes
    task_id: bytes
    period: str  # The first of the periods that it may hold.
    partitions: list[Partition]
    day: str  # The day on which it was opened or, once it is closed, the day of that.
    is_forced: bool = False  # `collect` asked for it, so the batching policy does not apply.
    is_closed: bool = False  # It takes no new job, since the helper may have collected it.
    is_idle: bool = False  # It is not due, and only holds reports that have been validated.
    # A lower bound on the valid reports that its partitions had when they were sampled.
    min_valid_count: int = 0
    # The leader's noise plus its output shares so far, encrypted to its own key.
    aggregate_share: bytes = b""
    checksum: bytes = bytes(32)
    cell_counts: Counter[int] = field(default_factory=Counter)  # Valid reports, by cell id.

    @property
    def report_count(self) -> int:
        return self.cell_counts.total()

    @property
    def missing_count(self) -> int:
        """The number of valid reports that it lacks to reach the minimum batch size."""
        return max(MIN_BATCH_SIZE - self.report_count, 0)

    @property
    def split(self) -> list[str]:
        """The value of `helper.split` when the batch was opened."""
        return list(self.partitions[0])

    def contains(self, cell: Cell) -> bool:
        """Return whether a cell of the batch's task and period is in one of its partitions."""
        return get_partition(cell, self.split) in self.partitions


class StoredJob(NamedTuple):
    """An aggregation job to which the helper has not responded yet."""

    id: bytes
    batch: PendingBatch
    reports: list[QueuedReport]
    population_size: int = 0  # If `reports` are a random sample: of how many waiting reports.


class BatchHistory(NamedTuple):
    """A summary of the closed batches of one task and period."""

    report_count: int
    has_settled_batch: bool  # One of them closed after the period had settled.
    last_day: date | None


class ReportQueues(BatchTable):
    """Statements that move reports from the `waiting` table through jobs into batches."""

    def add_reports(self, reports: Sequence[tuple[bytes, Cell, bytes]], day: str) -> None:
        """Store new reports, each given as its id, its cell and its encoding."""
        waiting.insert_reports(self._db, ((cell.id, day, data) for _, cell, data in reports))
        counts = Counter(cell for _, cell, _ in reports)
        self._db.execute_with_rows(
            "INSERT INTO queues {rows} "
            "ON CONFLICT (cell) DO UPDATE SET waiting = queues.waiting + excluded.waiting, "
            "first_day = CASE queues.waiting WHEN 0 THEN excluded.first_day "
            "ELSE queues.first_day END",
            sorted(
                (cell.id, cell.collection, *cell[2:], count, 0, 0, day)
                for cell, count in counts.items()
            ),
        )

    def count_waiting(self, name: str, periods: Sequence[str] = ()) -> dict[Cell, int]:
        """Return the number of reports in each cell, of `periods` if given, that are in no job."""
        condition = f" AND period IN ({', '.join('?' * len(periods))})" if periods else ""
        return self._read_queues(f"collection = ? AND waiting > 0{condition}", [name, *periods])

    def has_reports_since(self, cells: Iterable[Cell], day: str) -> bool:
        """Return whether one of `cells` has had waiting reports ever since `day`."""
        cell_ids = format_cell_ids(cell.id for cell in cells)
        return bool(self._read_queues(f"cell IN ({cell_ids}) AND first_day <= ?", [day]))

    def count_eligible(
        self, counts: Mapping[Cell, int], report_filter: ReportFilter
    ) -> dict[Cell, int]:
        """Restrict a result of `count_waiting` to the reports that `report_filter` selects."""
        if report_filter == ALL_REPORTS:
            return dict(counts)
        cells = {cell.id: cell for cell in counts}
        condition = report_filter.format_condition(counts)
        rows = self._db.execute(
            f"SELECT cell, count(*) FROM waiting WHERE {condition} GROUP BY cell"
        )
        return {cells[cell_id]: count for cell_id, count in rows}

    def take_reports(
        self,
        cells: Iterable[Cell],
        report_filter: ReportFilter,
        max_count: int,
        *,
        order: Literal["position", "day", "random()"] = "position",
        after_position: int = -1,
    ) -> list[WaitingRow]:
        """Remove the first `max_count` waiting reports in `order`, for a job."""
        condition = f"position > ? AND {report_filter.format_condition(cells)}"
        clauses = f"{condition} ORDER BY {order} LIMIT ?"
        rows = waiting.remove_reports(self._db, clauses, [after_position, max_count])
        self._add_counts("waiting", Counter(row.cell_id for row in rows), -1)
        return rows

    def requeue_reports(self, reports: Sequence[QueuedReport], day: str) -> None:
        """Return reports to the queue. Their output shares must be in no batch."""
        waiting.insert_reports(self._db, ((cell_id, day, data) for cell_id, data in reports))
        self._add_counts("waiting", Counter(cell_id for cell_id, _ in reports))

    def expire_reports(self, cells: Iterable[Cell]) -> int:
        """Delete up to MAX_EXPIRED_PER_STATEMENT waiting reports, and return their number."""
        clauses = f"{ALL_REPORTS.format_condition(cells)} LIMIT ?"
        rows = waiting.remove_reports(self._db, clauses, [MAX_EXPIRED_PER_STATEMENT])
        counts = Counter(row.cell_id for row in rows)
        self._subtract_devices(counts)
        self._add_counts("waiting", counts, -1)
        self._add_counts("late", counts)
        return len(rows)

    def reject_reports(self, counts: Mapping[int, int]) -> None:
        """Record invalid reports by cell id."""
        self._subtract_devices(counts)
        self._add_counts("rejected", counts)

    def add_job(self, job: StoredJob) -> None:
        data = msgspec.msgpack.encode(job.reports)
        row = [job.id, job.batch.id, len(job.reports), data, job.population_size]
        self._db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?)", row)

    def has_jobs(self, batch: PendingBatch) -> bool:
        return bool(self._db.execute("SELECT 1 FROM jobs WHERE batch = ?", [batch.id]))

    def list_jobs(self, batch: PendingBatch) -> list[StoredJob]:
        sql = "SELECT id, data, population_size FROM jobs WHERE batch = ?"
        return [
            StoredJob(job_id, batch, msgspec.msgpack.decode(data, type=list[QueuedReport]), size)
            for job_id, data, size in self._db.execute(sql, [batch.id])
        ]

    def delete_job(self, job_id: bytes) -> bool:
        """Return False if another replica has already finished the job."""
        return bool(self._db.execute("DELETE FROM jobs WHERE id = ? RETURNING 1", [job_id]))

    def add_batch(self, name: str, batch: PendingBatch) -> None:
        self._db.execute(
            "INSERT INTO batches (id, collection, task, period, combinations, day, settled, "
            "checksum, members, reports, is_full) VALUES (?, ?, ?, ?, '', '', 0, ?, '', 0, 0)",
            [batch.id, name, batch.task_id, batch.period, batch.checksum],
        )
        self.update_batch(batch)

    def update_batch(self, batch: PendingBatch) -> None:
        columns = {
            "combinations": json.dumps(batch.partitions),
            "day": batch.day,
            "is_forced": int(batch.is_forced),
            "is_full": int(batch.is_closed),
            "is_idle": int(batch.is_idle),
            "min_valid_count": batch.min_valid_count,
            "share": batch.aggregate_share,
            "checksum": batch.checksum,
            "members": json.dumps(sorted(batch.cell_counts.items())),
            "reports": batch.report_count,
        }
        assignments = ", ".join(f"{column} = ?" for column in columns)
        parameters = [*columns.values(), batch.id]
        self._db.execute(f"UPDATE batches SET {assignments} WHERE id = ?", parameters)

    def close_batch(
        self, batch: PendingBatch, today: date, *, is_final: bool, arrival_period: str | None
    ) -> None:
        """With `is_final`, the period's further reports are late."""
        batch.is_closed, batch.is_idle, batch.day = True, False, str(today)
        self.update_batch(batch)
        self._db.execute(
            "UPDATE batches SET settled = ?, arrival_period = ? WHERE id = ?",
            [int(is_final), arrival_period, batch.id],
        )

    def store_result(self, batch: PendingBatch, aggregate_result: Sequence[int]) -> bool:
        """Return False if another replica has already stored it."""
        rows = self._db.execute(
            "UPDATE batches SET totals = ?, share = NULL WHERE id = ? AND totals IS NULL "
            "RETURNING 1",
            [json.dumps(aggregate_result), batch.id],
        )
        return bool(rows)

    def abandon_batch(self, batch: PendingBatch) -> None:
        """Delete the batch and its jobs. Their reports count as late, and are not sent again."""
        jobs = self.list_jobs(batch)
        unvalidated = Counter(cell_id for job in jobs for cell_id, _ in job.reports)
        self._subtract_devices(unvalidated)
        self._db.execute("DELETE FROM jobs WHERE batch = ?", [batch.id])
        self._db.execute("DELETE FROM batches WHERE id = ?", [batch.id])
        self._add_counts("late", batch.cell_counts + unvalidated)

    def reset_future_batches(self, name: str, day: date) -> None:
        """Redate batches from after `day`: a wrong clock dated them, and so settled them."""
        self._db.execute(
            "UPDATE batches SET day = ?, settled = 0 WHERE collection = ? AND day > ?",
            [str(day), name, str(day)],
        )

    def list_pending_batches(self, name: str, period: str | None = None) -> list[PendingBatch]:
        if period:
            return self._read_pending("collection = ? AND period = ?", [name, period])
        return self._read_pending("collection = ?", [name])

    def get_pending_batch(self, batch_id: bytes) -> PendingBatch | None:
        """Return None if the batch has been collected, abandoned or forgotten."""
        return next(iter(self._read_pending("id = ?", [batch_id])), None)

    def get_history(self, task_id: bytes, period: str) -> BatchHistory:
        [(report_count, settled, day)] = self._db.execute(
            "SELECT sum(reports), max(settled), max(day) FROM batches "
            "WHERE task = ? AND period = ? AND is_full = 1",
            [task_id, period],
        )
        last_day = date.fromisoformat(day) if day else None
        return BatchHistory(int(report_count or 0), bool(settled), last_day)

    def _subtract_devices(self, counts_by_cell: Mapping[int, int]) -> None:
        """Remove reports that are not known to be valid from the device counts."""
        cells = self._read_queues(f"cell IN ({format_cell_ids(counts_by_cell)})", [])
        cell_counts.add_totals(self._db, {cell: (-counts_by_cell[cell.id], 0) for cell in cells})

    def _read_pending(self, condition: str, parameters: Sequence[object]) -> list[PendingBatch]:
        rows = self._db.execute(
            "SELECT id, task, period, combinations, day, is_forced, is_full, is_idle, "
            "min_valid_count, share, checksum, members FROM batches "
            f"WHERE totals IS NULL AND {condition} ORDER BY period, id",
            parameters,
        )
        return list(map(_parse_pending_batch, rows))


def _parse_pending_batch(row: Record) -> PendingBatch:
    batch_id, task_id, period, partitions, day, *flags, valid_count, share, checksum, counts = row
    batch = PendingBatch(batch_id, task_id, period, json.loads(partitions), day)
    batch.is_forced, batch.is_closed, batch.is_idle = map(bool, flags)
    batch.min_valid_count, batch.aggregate_share, batch.checksum = valid_count, share, checksum
    batch.cell_counts.update(dict(json.loads(counts)))
    return batch
