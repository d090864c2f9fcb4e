"""The leader's read side: collected batches, and the aggregation state of the other reports."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from client_sdk import Collection
from client_sdk.collection.task import MIN_BATCH_SIZE
from client_sdk.privacy.attribute_types import OTHER

from ..attribute_types.names import POOLED
from . import waiting
from .cells import Cell
from .databases import Database

type Partition = dict[str, str]  # One value for each segment in `helper.split`.

# A pending batch's valid reports, plus those in its unfinished jobs.
_PENDING_COUNT_SQL = "reports + (SELECT coalesce(sum(size), 0) FROM jobs WHERE batch = batches.id)"
_IN_COLLECTION_SQL = "cell IN (SELECT cell FROM queues WHERE collection = ?)"
_PERIOD_SQL = "coalesce(arrival_period, period)"

_parse_segments = lru_cache(4096)(json.loads)


def get_partition(cell: Cell, split: Iterable[str]) -> Partition:
    segments = _parse_segments(cell.segments)
    return {name: segments.get(name, OTHER) for name in split}


class CollectedBatch(NamedTuple):
    """A batch with its aggregate result."""

    id: bytes
    task_id: bytes
    period: str  # In an event collection, the period in which its reports arrived.
    segments: Partition  # Every value is POOLED if the batch holds several partitions.
    report_counts: dict[Cell, int]
    aggregate_result: list[int]  # One total for each vector entry, with both servers' noise.
    day: str  # The day on which it closed.


@dataclass(frozen=True)
class AggregationProgress:
    """The aggregation state of one period's accepted uploads."""

    period: str
    counted: int = 0
    waiting: int = 0
    late: int = 0  # They missed the final batch, expired, or were in an abandoned batch.
    rejected: int = 0  # Their decryption or their proof failed.
    batches: int = 0


class HelperStatus(NamedTuple):
    """The result of the leader's most recent round."""

    last_response_time: float | None = None  # Seconds since 1970.
    error: str = ""  # The reason that aggregation is blocked, if it is.


class BatchTable:
    """Statements that read, or delete, a collection's batches and queues."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def list_collected(self, name: str) -> list[CollectedBatch]:
        rows = self._db.execute(
            f"SELECT id, task, {_PERIOD_SQL}, combinations, members, totals, day FROM batches "
            "WHERE collection = ? AND totals IS NOT NULL ORDER BY 3, day, period, id",
            [name],
        )
        cells = {cell.id: cell for cell in self._read_queues("collection = ?", [name])}
        batches = []
        for batch_id, task_id, period, partitions, members, totals, day in rows:
            counts = {cells[cell_id]: count for cell_id, count in json.loads(members)}
            segments = _get_common_partition(counts, list(json.loads(partitions)[0]))
            result = json.loads(totals)
            batches.append(CollectedBatch(batch_id, task_id, period, segments, counts, result, day))
        return batches

    def count_collected(self, name: str) -> int:
        sql = "SELECT count(totals) FROM batches WHERE collection = ?"
        return int(self._db.execute(sql, [name])[0][0])

    def get_progress(self, name: str) -> list[AggregationProgress]:
        """Return one entry for each period, oldest first."""
        # One statement, or PostgreSQL could show a report both waiting and in a job.
        rows = self._db.execute(
            "SELECT period, sum(counted), sum(queued), sum(late), sum(rejected), sum(collected), "
            "sum(in_progress), sum(pending), sum(settled) FROM ("
            "  SELECT period, 0 AS counted, waiting AS queued, late, rejected, 0 AS collected, "
            "    0 AS in_progress, 0 AS pending, 0 AS settled FROM queues WHERE collection = ?"
            f"  UNION ALL SELECT {_PERIOD_SQL}, reports, 0, 0, 0, 1, 0, 0, settled "
            "    FROM batches WHERE collection = ? AND totals IS NOT NULL"
            f"  UNION ALL SELECT {_PERIOD_SQL}, 0, 0, 0, 0, 0, {_PENDING_COUNT_SQL}, 1 - is_idle, 0"
            "    FROM batches WHERE collection = ? AND totals IS NULL"
            ") AS parts GROUP BY period ORDER BY period",
            [name] * 3,
        )
        periods = []
        for period, *sums in rows:
            counted, queued, late, rejected, batches, in_progress, pending, settled = map(int, sums)
            queued += in_progress
            if settled and not pending:
                queued, late = 0, late + queued
            periods.append(AggregationProgress(period, counted, queued, late, rejected, batches))
        return periods

    def count_batchable(self, name: str, revisions: Mapping[str, Collection]) -> dict[str, int]:
        """Return, by period, the waiting reports that can form a batch with no further upload.

        The rest of a period's waiting reports are stragglers: their task has too few.
        """
        task_ids = {
            revision: task.id
            for revision, collection in revisions.items()
            for task in collection.trust_model.tasks
        }
        open_counts: Counter[tuple[str, bytes | None]] = Counter()
        batchable: Counter[str] = Counter()
        for cell, count in self._read_queues("collection = ?", [name]).items():
            open_counts[cell.period, task_ids.get(cell.revision)] += count
        for period, task_id, is_closed, count in self._db.execute(
            f"SELECT period, task, is_full, {_PENDING_COUNT_SQL} "
            "FROM batches WHERE collection = ? AND totals IS NULL",
            [name],
        ):
            if is_closed:
                batchable[period] += int(count)
            else:
                open_counts[period, task_id] += int(count)
        for (period, _), count in open_counts.items():
            if count >= MIN_BATCH_SIZE:
                batchable[period] += count
        periods = self.get_progress(name)
        return {row.period: min(batchable[row.period], row.waiting) for row in periods}

    def get_helper_status(self, name: str) -> HelperStatus:
        sql = "SELECT answered, trouble FROM leaders WHERE collection = ?"
        rows = self._db.execute(sql, [name])
        return HelperStatus(*rows[0]) if rows else HelperStatus()

    def delete_waiting_reports(self, name: str, day: str, max_count: int) -> list[bytes]:
        """Delete up to `max_count` waiting reports that arrived on `day`. Return their ids."""
        clauses = f"day = ? AND {_IN_COLLECTION_SQL} LIMIT ?"
        rows = waiting.remove_reports(self._db, clauses, [day, name, max_count])
        self._add_counts("waiting", Counter(row.cell_id for row in rows), -1)
        return [row.data[: waiting.REPORT_ID_SIZE] for row in rows]

    def delete_collection(self, name: str) -> None:
        for target in (
            "waiting_tails WHERE position IN "
            f"(SELECT position FROM waiting WHERE {_IN_COLLECTION_SQL})",
            f"waiting WHERE {_IN_COLLECTION_SQL}",
            "jobs WHERE batch IN (SELECT id FROM batches WHERE collection = ?)",
            "batches WHERE collection = ?",
            "queues WHERE collection = ?",
            "leaders WHERE collection = ?",
        ):
            self._db.execute(f"DELETE FROM {target}", [name])

    def _read_queues(self, condition: str, parameters: Sequence[object]) -> dict[Cell, int]:
        """Return the waiting count of each cell that matches the SQL `condition`."""
        columns = "collection, cell, revision, period, segments, waiting"
        rows = self._db.execute(f"SELECT {columns} FROM queues WHERE {condition}", parameters)
        return {Cell(*row[:-1]): row[-1] for row in rows}

    def _add_counts(self, column: str, counts_by_cell: Mapping[int, int], sign: int = 1) -> None:
        sql = f"UPDATE queues SET {column} = {column} + ? WHERE cell = ?"
        # In key order, as uploads write, or replicas would deadlock.
        for cell_id, count in sorted(counts_by_cell.items()):
            self._db.execute(sql, [sign * count, cell_id])


def _get_common_partition(cells: Iterable[Cell], split: Sequence[str]) -> Partition:
    first, *others = (get_partition(cell, split) for cell in cells)
    return first if all(other == first for other in others) else dict.fromkeys(split, POOLED)
