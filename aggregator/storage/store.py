"""The aggregator's database, and the statements available in a transaction."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress

from client_sdk import Collection

from ..errors import DatabaseUnavailableError
from . import cells, counts, erasure, pairs, reports
from .batches import BatchTable
from .cells import Cell as Cell
from .counts import Integers, SparseCounts
from .databases import Database, Record
from .migrations import SCHEMA
from .publications import PublicationStore
from .schema import VersionedStorage

MAX_UNKNOWN_COLLECTIONS = 20
_REJECTION_SLOT_COUNT = 1 << 20  # Bounds the table that recognizes retries to about 20 MB.
_CELL_IDS_SQL = "SELECT id FROM cells WHERE collection = ?"
_INITIAL_DELETE_SIZE, _MAX_DELETE_SIZE = 200, 20_000  # Reports per transaction.
_DELETE_TARGET_SECONDS = 0.5  # How long one transaction may block uploads.
_DELETE_DELAY_SECONDS = 0.15  # A blocked SQLite writer retries every 0.1 s.


class Store(VersionedStorage["Transaction"]):
    """The aggregator's database: a SQLite path or a postgresql:// URL."""

    def __init__(self, location: str | os.PathLike[str], *, create: bool = True) -> None:
        super().__init__(location, SCHEMA, Transaction, create=create)

    def count_uploads(self, name: str, day: str, outcome: str = "accepted") -> int:
        with self.begin_transaction() as tx:
            rows = tx.get_upload_outcomes(name)
        return sum(count for *key, count in rows if key == [day, outcome])

    def delete_reports(self, name: str, day: str | None = None) -> int:
        """Delete a collection, or its reports that arrived on `day`. Return the report count."""
        if day is None:
            with self.begin_transaction("exclusive") as tx:
                deleted_count = tx.delete_collection(name)
        else:
            deleted_count = self._delete_day(name, day)
        self.erase_deleted_reports()
        return deleted_count

    def erase_deleted_reports(self) -> bool:
        """Remove deleted DAP reports from the files. Return False if the database is busy."""
        with suppress(DatabaseUnavailableError), closing(self.connect()) as db:
            erasure.erase_deleted_rows(db)
            return True
        return False

    def _delete_day(self, name: str, day: str) -> int:
        deleted_count, after_id, chunk_size = 0, b"", _INITIAL_DELETE_SIZE
        # Short transactions that each leave the counts consistent, so that uploads continue.
        while True:
            with self.begin_transaction() as tx:
                ids = tx.list_report_ids(name, day, after_id, chunk_size)
            with self.begin_transaction("exclusive") as tx:
                start_time = time.monotonic()
                waiting_ids = BatchTable(tx.db).delete_waiting_reports(name, day, chunk_size)
                deleted_count += tx.delete_reports(name, day, ids + waiting_ids)
            if max(len(ids), len(waiting_ids)) < chunk_size:
                return deleted_count
            after_id = ids[-1] if ids else after_id
            target_size = (
                chunk_size * _DELETE_TARGET_SECONDS / max(time.monotonic() - start_time, 1e-3)
            )
            chunk_size = min(int(target_size) + 1, 4 * chunk_size, _MAX_DELETE_SIZE)
            time.sleep(_DELETE_DELAY_SECONDS)


class Transaction:
    """Statements on the catalog, the reports and their counts."""

    def __init__(self, db: Database) -> None:
        self.db = db

    def get_catalog_version(self) -> int:
        """Return a counter that increases whenever the revisions change."""
        return int(self.db.execute("SELECT changes FROM catalog")[0][0])

    def get_definitions(self) -> dict[str, str]:
        """Return each revision's JSON definition, the most recently registered last."""
        return dict(
            self.db.execute("SELECT revision, definition FROM revisions ORDER BY registered")
        )

    def register_revision(self, name: str, revision: str, definition: str) -> None:
        self.db.execute(
            "INSERT INTO revisions VALUES "
            "(?, ?, ?, (SELECT coalesce(max(registered), 0) + 1 FROM revisions)) "
            "ON CONFLICT (revision) DO UPDATE SET definition = excluded.definition, "
            "registered = excluded.registered",
            [revision, name, definition],
        )
        self._increment_catalog_version()

    def unregister_revision(self, revision: str) -> None:
        self.db.execute("DELETE FROM revisions WHERE revision = ?", [revision])
        self._increment_catalog_version()

    def lock_catalog(self) -> None:
        """Exclude other writers from the catalog until the commit."""
        self.db.execute("SELECT 1 FROM catalog {locked}")

    def add_reports(self, uploads: Mapping[bytes, reports.StoredReport], day: str) -> set[bytes]:
        """Store and count the new reports and headcounts, and return their ids."""
        return reports.add_reports(self.db, uploads, day)

    def record_upload_outcomes(self, outcomes: Mapping[tuple[str, str], int], day: str) -> None:
        self.db.execute_with_rows(
            "INSERT INTO intake {rows} "
            "ON CONFLICT (collection, day, outcome) DO UPDATE SET n = intake.n + excluded.n",
            sorted((name, day, outcome, count) for (name, outcome), count in outcomes.items()),
        )

    def get_upload_outcomes(self, name: str) -> list[Record]:
        """Return day, outcome and count, newest first. The name "" has unattributed uploads."""
        return self.db.execute(
            "SELECT day, outcome, n FROM intake WHERE collection = ? ORDER BY day DESC, outcome",
            [name],
        )

    def add_rejection_fingerprints(self, fingerprints: Iterable[int]) -> set[int]:
        """Store them in a direct-mapped cache, and return those that it did not hold."""
        self.lock_catalog()  # The statements on rejections lock rows in different orders.
        distinct = set(fingerprints)
        by_slot = {fingerprint % _REJECTION_SLOT_COUNT: fingerprint for fingerprint in distinct}
        rows = self.db.execute_with_rows(
            "INSERT INTO rejections {rows} ON CONFLICT (slot) DO UPDATE "
            "SET fingerprint = excluded.fingerprint "
            "WHERE rejections.fingerprint <> excluded.fingerprint RETURNING fingerprint",
            list(by_slot.items()),
        )
        return distinct - set(by_slot.values()) | {fingerprint for (fingerprint,) in rows}

    def record_unknown_collections(self, names: Mapping[str, int], day: str) -> None:
        rows = [(name, day, count) for name, count in names.items()]
        self._add_recent_counts("strangers", "name", rows)

    def record_unknown_revisions(self, revisions: Mapping[tuple[str, str], int], day: str) -> None:
        rows = [(*key, day, count) for key, count in revisions.items()]
        self._add_recent_counts("unknown_revisions", "collection, revision", rows)

    def list_unknown_revisions(self, name: str) -> list[Record]:
        """Return revision, last day and count. The name "" has those of unknown DAP tasks."""
        return self.db.execute(
            "SELECT revision, day, n FROM unknown_revisions WHERE collection = ? AND revision "
            "NOT IN (SELECT revision FROM revisions) ORDER BY day DESC, n DESC, revision",
            [name],
        )

    def list_unknown_collections(self) -> list[Record]:
        """Return name, last day and count for recently uploaded names that are not registered."""
        return self.db.execute(
            "SELECT * FROM strangers WHERE name NOT IN (SELECT collection FROM revisions) "
            "ORDER BY day DESC, n DESC, name"
        )

    def has_reports(self, name: str) -> bool:
        """Return whether any report or headcount is stored."""
        return bool(self.db.execute(f"{_CELL_IDS_SQL} LIMIT 1", [name]))

    def count_reports_by_revision(self) -> dict[str, int]:
        rows = self.db.execute(
            "SELECT revision, sum(reports) FROM rollups WHERE segment = '' GROUP BY revision"
        )
        return {revision: int(count) for revision, count in rows}

    def get_report_counts(self, name: str, by: Iterable[str] | None = None) -> dict[Cell, int]:
        """Return the report count of each cell.

        `by` names the segments that the cells must distinguish. For one or none they are roll-ups.
        """
        return cells.read_totals(self.db, name, by, "reports")

    def sum_counters(
        self,
        selected_cells: Sequence[Cell],
        groups: Iterable[int] | None = None,
        counters: Sequence[range] | None = None,
    ) -> SparseCounts:
        """Sum `counters` by group. Without `groups`, each cell's group is its index."""
        group_indexes = range(len(selected_cells)) if groups is None else map(int, groups)
        groups_by_cell = {
            cell.id: group for cell, group in zip(selected_cells, group_indexes, strict=True)
        }
        counter_ranges = [range(1 << 32)] if counters is None else counters
        return counts.read_counts(self.db, groups_by_cell, counter_ranges)

    def get_pair_counts(
        self, collection: Collection, selected_cells: Sequence[Cell], first: str, second: str
    ) -> Integers:
        """Return the joint counts of two yes/no attributes, by cell and by both answers."""
        return pairs.PairCounter(collection).read_counts(self.db, selected_cells, first, second)

    def delete_collection(self, name: str) -> int:
        deleted_count = sum(self.get_report_counts(name, by=()).values())
        PublicationStore(self.db).delete_measurements(name)
        # DAP report ids stay as tombstones, so that a replayed report is still a duplicate.
        self.db.execute(
            "UPDATE reports SET cell = 0, day = '' WHERE counters = '[]' AND cell IN "
            "(SELECT cell FROM queues WHERE collection = ?)",
            [name],
        )
        BatchTable(self.db).delete_collection(name)
        self.db.execute(f"DELETE FROM reports WHERE cell IN ({_CELL_IDS_SQL})", [name])
        counted_ids_sql = f"{_CELL_IDS_SQL} UNION SELECT id FROM rollups WHERE collection = ?"
        for table in ("counts", "pairs"):
            self.db.execute(f"DELETE FROM {table} WHERE cell IN ({counted_ids_sql})", [name, name])
        for table in ("cells", "rollups", "intake", "revisions", "unknown_revisions", "alerts"):
            self.db.execute(f"DELETE FROM {table} WHERE collection = ?", [name])
        self._increment_catalog_version()
        return deleted_count

    def list_report_ids(self, name: str, day: str, after_id: bytes, max_count: int) -> list[bytes]:
        """Return the next `max_count` ids after `after_id` of the reports that arrived on `day`.

        DAP reports, which have no counters, are excluded: they may already be in a batch.
        """
        rows = self.db.execute(
            f"SELECT id FROM reports WHERE id > ? AND day = ? AND cell IN ({_CELL_IDS_SQL}) "
            "AND counters <> '[]' ORDER BY id LIMIT ?",
            [after_id, day, name, max_count],
        )
        return [report_id for (report_id,) in rows]

    def delete_reports(self, name: str, day: str, ids: Sequence[bytes]) -> int:
        deleted_count, removed_headcounts = reports.remove_reports(self.db, name, ids)
        self.record_upload_outcomes(
            {(name, "accepted"): -deleted_count, (name, "headcount"): -removed_headcounts}, day
        )
        self.db.execute(
            "DELETE FROM intake WHERE collection = ? AND day = ? "
            "AND (n = 0 OR outcome NOT IN ('accepted', 'headcount'))",
            [name, day],
        )
        return deleted_count

    def _add_recent_counts(self, table: str, key: str, rows: Sequence[Record]) -> None:
        """Add to a table of a key, a day and a count, and keep only its most recent rows."""
        if not rows:
            return
        self.db.execute_with_rows(
            f"INSERT INTO {table} {{rows}} "
            f"ON CONFLICT ({key}) DO UPDATE SET day = excluded.day, n = {table}.n + excluded.n",
            rows,
        )
        self.db.execute(
            f"DELETE FROM {table} WHERE ({key}) NOT IN "
            f"(SELECT {key} FROM {table} ORDER BY day DESC, n DESC, {key} LIMIT ?)",
            [MAX_UNKNOWN_COLLECTIONS],
        )

    def _increment_catalog_version(self) -> None:
        self.db.execute("UPDATE catalog SET changes = changes + 1")
