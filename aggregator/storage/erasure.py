"""Tables whose deleted rows can be removed from the database's files while uploads continue.

SQLite overwrites deleted rows, so only its log has to be truncated. PostgreSQL leaves them in the
table's files, and a rewrite of the table would block inserts. So there each table has two
partitions, of which one is active. An erasure activates the other, moves the live rows into it in
short transactions, and truncates the first.
"""

from .databases import Database, SQLite

_KEYS_BY_TABLE = frozendict(waiting="position", waiting_tails="position", jobs="id")
_MAX_MOVED_ROWS = 500  # In one transaction, during which aggregation waits.


def create_erasable_tables(db: Database, **columns_by_table: str) -> None:
    """Create the tables. Their primary keys are in _KEYS_BY_TABLE."""
    if isinstance(db, SQLite):
        for table, columns in columns_by_table.items():
            db.execute(f"CREATE TABLE {table} ({columns}, PRIMARY KEY ({_KEYS_BY_TABLE[table]}))")
        return
    db.execute("CREATE TABLE erasure AS SELECT 0 AS generation")
    db.execute(
        "CREATE FUNCTION get_active_partition() RETURNS INTEGER STABLE LANGUAGE sql "
        "AS 'SELECT generation % 2 FROM erasure'"
    )
    for table, columns in columns_by_table.items():
        db.execute(
            f"CREATE TABLE {table} ({columns}, part INTEGER DEFAULT get_active_partition()) "
            "PARTITION BY LIST (part)"
        )
        for part in 0, 1:
            db.execute(
                f"CREATE TABLE {table}_{part} PARTITION OF {table} "
                f"(PRIMARY KEY ({_KEYS_BY_TABLE[table]})) FOR VALUES IN ({part})"
            )
        # ANALYZE would keep sample values, and ciphertexts do not compress.
        db.execute(
            f"ALTER TABLE {table} ALTER data SET STATISTICS 0, ALTER data SET STORAGE EXTERNAL"
        )


def erase_deleted_rows(db: Database) -> None:
    """Call it outside a transaction. It raises DatabaseUnavailableError if readers prevent it."""
    if isinstance(db, SQLite):
        return db.truncate_log()
    generation = _truncate_inactive_partitions(db)
    with db.begin_transaction("write"):
        # If another replica has advanced it meanwhile, that serves this erasure too.
        db.execute(
            "UPDATE erasure SET generation = generation + 1 WHERE generation = ?", [generation]
        )
    _truncate_inactive_partitions(db)


def _truncate_inactive_partitions(db: Database) -> int:
    """Move their live rows to the active partitions first. Return the generation."""
    while True:
        with db.begin_transaction("write"):
            # A concurrent DELETE of a moved row would fail, so exclude the batch schedulers.
            db.execute("LOCK TABLE leaders IN EXCLUSIVE MODE")
            [(generation,)] = db.execute("SELECT generation FROM erasure FOR UPDATE")
            inactive = 1 - generation % 2
            if _move_rows(db, inactive):
                continue
            partitions = ", ".join(f"{table}_{inactive}" for table in _KEYS_BY_TABLE)
            # Do not wait: an insert that began before the switch would queue behind this lock.
            db.execute(f"LOCK TABLE {partitions} NOWAIT")
            if not _move_rows(db, inactive):
                db.execute(f"TRUNCATE {partitions}")
                return int(generation)


def _move_rows(db: Database, part: int) -> int:
    """Move some rows of each table out of partition `part`, and return their number."""
    moved_count = 0
    for table, key in _KEYS_BY_TABLE.items():
        moved_count += len(
            db.execute(
                f"UPDATE {table} SET part = {1 - part} WHERE part = {part} AND {key} = ANY "
                f"(ARRAY(SELECT {key} FROM {table}_{part} LIMIT {_MAX_MOVED_ROWS})) RETURNING 1"
            )
        )
    return moved_count
