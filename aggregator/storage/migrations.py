"""The aggregator's schema migrations."""

import secrets

from . import cells, counts, erasure, waiting
from .databases import Database
from .reports import rebuild_counts
from .schema import MigrationStep, Schema

_VERSION_1: list[MigrationStep] = [
    """CREATE TABLE revisions (
        revision TEXT PRIMARY KEY, collection TEXT NOT NULL, definition TEXT NOT NULL,
        registered BIGINT NOT NULL)""",
    """CREATE TABLE cells (
        collection TEXT, id BIGINT, revision TEXT NOT NULL, period TEXT NOT NULL,
        segments TEXT NOT NULL, reports BIGINT NOT NULL, PRIMARY KEY (collection, id)
    ) {keyed}""",
    # Clustered by id, so that SQLite does not store the order of arrival.
    """CREATE TABLE reports (
        id {blob} PRIMARY KEY, cell BIGINT NOT NULL, day TEXT NOT NULL, counters TEXT NOT NULL
    ) {keyed}""",
    """CREATE TABLE counts (
        cell BIGINT, counter BIGINT, n BIGINT NOT NULL, PRIMARY KEY (cell, counter)
    ) {keyed}""",
    """CREATE TABLE intake (
        collection TEXT, day TEXT, outcome TEXT, n BIGINT NOT NULL,
        PRIMARY KEY (collection, day, outcome)
    ) {keyed}""",
]
# The leader's tables. queues.py, batches.py and leader_state.py hold their statements.
_LEADER_TABLES: list[MigrationStep] = [
    # The cell is in the key so that a batch's reports can be found from the index alone.
    # A rowid would number the reports in their order of arrival.
    """CREATE TABLE waiting (
        id {blob}, cell BIGINT, day TEXT NOT NULL, report {blob} NOT NULL,
        PRIMARY KEY (id, cell)
    ) {keyed}""",
    """CREATE TABLE queues (
        cell BIGINT PRIMARY KEY, collection TEXT NOT NULL, revision TEXT NOT NULL,
        period TEXT NOT NULL, segments TEXT NOT NULL, waiting BIGINT NOT NULL,
        late BIGINT NOT NULL, rejected BIGINT NOT NULL
    ) {keyed}""",
    """CREATE TABLE jobs (
        id {blob} PRIMARY KEY, batch {blob} NOT NULL, size BIGINT NOT NULL,
        reports {blob} NOT NULL)""",
    """CREATE TABLE batches (
        id {blob} PRIMARY KEY, collection TEXT NOT NULL, task {blob} NOT NULL,
        period TEXT NOT NULL, day TEXT NOT NULL, settled BIGINT NOT NULL, is_full BIGINT NOT NULL,
        reports BIGINT NOT NULL, checksum {blob} NOT NULL, totals TEXT, share {blob},
        combinations TEXT NOT NULL, members TEXT NOT NULL)""",
    "CREATE TABLE tasks (id {blob} PRIMARY KEY, verify_key {blob} NOT NULL)",
    """CREATE TABLE leaders (
        collection TEXT PRIMARY KEY, looked BIGINT NOT NULL, answered BIGINT,
        trouble TEXT NOT NULL)""",
]
_VERSION_2: list[MigrationStep] = [
    "ALTER TABLE cells ADD COLUMN heads BIGINT NOT NULL DEFAULT 0",
    """CREATE TABLE rollups (
        segment TEXT, collection TEXT, id BIGINT, revision TEXT NOT NULL, period TEXT NOT NULL,
        segments TEXT NOT NULL, reports BIGINT NOT NULL, heads BIGINT NOT NULL,
        PRIMARY KEY (segment, collection, id)
    ) {keyed}""",
    "DROP TABLE counts",
    """CREATE TABLE counts (
        cell BIGINT, block BIGINT, counters {blob} NOT NULL, n {blob} NOT NULL,
        PRIMARY KEY (cell, block)
    ) {keyed}""",
    "CREATE TABLE pairs (cell BIGINT PRIMARY KEY, n {blob} NOT NULL) {keyed}",
    rebuild_counts,
    "CREATE TABLE catalog (changes BIGINT NOT NULL)",
    "INSERT INTO catalog VALUES (0)",
    "CREATE TABLE strangers (name TEXT PRIMARY KEY, day TEXT NOT NULL, n BIGINT NOT NULL) {keyed}",
    *_LEADER_TABLES,
    """CREATE TABLE publications (
        collection TEXT, period TEXT, round BIGINT, rho TEXT NOT NULL, measurement {blob},
        PRIMARY KEY (collection, period, round))""",
]


def _subtract_rejected_reports(db: Database) -> None:
    """Remove the uploads that aggregation rejected from the device counts."""
    rows = db.execute(
        "SELECT collection, cell, revision, period, segments, rejected FROM queues "
        "WHERE rejected > 0"
    )
    cells.add_totals(db, {cells.Cell(*row[:-1]): (-row[-1], 0) for row in rows})


def _rebuild_report_tables(db: Database) -> None:
    """Move the waiting reports and the jobs into erasable tables."""
    for table in "waiting", "jobs":
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    erasure.create_erasable_tables(
        db,
        waiting="position {rowid}, cell BIGINT NOT NULL, day TEXT NOT NULL, data {blob} NOT NULL",
        waiting_tails="position {rowid}, data {blob} NOT NULL",
        jobs="id {blob}, batch {blob} NOT NULL, size BIGINT NOT NULL, data {blob} NOT NULL, "
        "population_size BIGINT NOT NULL",
    )
    db.execute("INSERT INTO jobs SELECT *, 0 FROM old_jobs")
    select = "SELECT id, cell, day, report FROM old_waiting WHERE id > ? ORDER BY id LIMIT 1000"
    last_id = b""
    while rows := db.execute(select, [last_id]):
        waiting.insert_reports(db, (row[1:] for row in rows))
        last_id = rows[-1][0]
    for cell_id, day in db.execute("SELECT cell, min(day) FROM old_waiting GROUP BY cell"):
        db.execute("UPDATE queues SET first_day = ? WHERE cell = ?", [day, cell_id])
    for table in "waiting", "jobs":
        db.execute(f"DROP TABLE old_{table}")


def _create_ledger_key(db: Database) -> None:
    """Create the key of `publish`'s ledger now, so that every backup holds it."""
    db.execute("INSERT INTO ledger_key VALUES (?)", [secrets.token_bytes(64)])


_VERSION_3: list[MigrationStep] = [
    "ALTER TABLE batches ADD COLUMN is_forced BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE batches ADD COLUMN is_idle BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE batches ADD COLUMN min_valid_count BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE batches ADD COLUMN arrival_period TEXT",
    "UPDATE batches SET settled = 0 WHERE is_full = 0",  # Schema 3 sets it at closing.
    "ALTER TABLE queues ADD COLUMN first_day TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE leaders ADD COLUMN trusted_time BIGINT",
    "ALTER TABLE leaders ADD COLUMN unconfirmed_seconds BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE leaders ADD COLUMN blocked_since BIGINT",
    "ALTER TABLE leaders ADD COLUMN erasures BIGINT NOT NULL DEFAULT 0",
    "UPDATE leaders SET erasures = 1",  # Schema 2 left aggregated reports in the files.
    _subtract_rejected_reports,
    counts.merge_sparse_rows,
    _rebuild_report_tables,
    "CREATE TABLE ledger_key (secret {blob} NOT NULL)",
    _create_ledger_key,
    """CREATE TABLE alerts (
        id TEXT PRIMARY KEY, collection TEXT NOT NULL, document TEXT, due_time BIGINT NOT NULL,
        retry_seconds BIGINT NOT NULL)""",
    """CREATE TABLE unknown_revisions (
        collection TEXT, revision TEXT, day TEXT NOT NULL, n BIGINT NOT NULL,
        PRIMARY KEY (collection, revision)
    ) {keyed}""",
    "CREATE TABLE rejections (slot {rowid} PRIMARY KEY, fingerprint BIGINT NOT NULL)",
]

SCHEMA = Schema("twocoins", [_VERSION_1, _VERSION_2, _VERSION_3])
