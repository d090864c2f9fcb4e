"""Opens a database, migrates it to a schema's latest version, and runs transactions on it."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from ..errors import DatabaseUnavailableError, InputError
from .databases import Database, TransactionMode, connect_database

type MigrationStep = str | Callable[[Database], None]  # A SQL statement, or a function.

_LOG_INTERVAL_SECONDS = 60

log = logging.getLogger("twocoins")


class Schema(NamedTuple):
    """A database's migrations."""

    # Names the version table, so that one schema cannot be mistaken for another.
    table_prefix: str
    # Each raises the version by one. Append only: never edit a released migration.
    migrations: Sequence[Sequence[MigrationStep]]


class _RequestState(threading.local):
    idle_connections: list[Database] | None = None  # None between requests.


class VersionedStorage[T]:
    """A database whose transactions yield `wrap_connection(db)`, the object that holds the SQL."""

    def __init__(
        self,
        location: str | os.PathLike[str],
        schema: Schema,
        wrap_connection: Callable[[Database], T],
        *,
        create: bool = True,
    ) -> None:
        self.location = os.fspath(location)
        self._schema, self._wrap_connection = schema, wrap_connection
        self._version_table = f"{schema.table_prefix}_schema"
        self._last_error, self._last_log_time = "", 0.0
        self._request = _RequestState()
        with closing(connect_database(self.location, create=create)) as db:
            # Usually no migration is due, and then no write lock is needed.
            with db.begin_transaction("read"):
                version = self._get_version(db) if self._has_version_table(db) else 0
            if not version and not create:
                message = f"that database is not one of {schema.table_prefix}; name one with --db"
                raise DatabaseUnavailableError(message)
            if version < len(schema.migrations):
                with db.begin_transaction("exclusive"):
                    self._apply_migrations(db)

    def connect(self) -> Database:
        return connect_database(self.location, create=False)

    @contextmanager
    def begin_transaction(self, mode: TransactionMode = "read") -> Iterator[T]:
        """Use a connection that outlives no request, so that none goes stale or crosses a fork."""
        idle_connections = self._request.idle_connections if mode == "read" else None
        db = idle_connections.pop() if idle_connections else self.connect()
        with ExitStack() as cleanup:
            cleanup.callback(db.close)
            with self.begin_transaction_on(db, mode) as tx:
                yield tx
            if idle_connections is not None:
                idle_connections.append(db)
                cleanup.pop_all()

    @contextmanager
    def reuse_connections(self) -> Iterator[None]:
        """Let this thread's read transactions share connections, for one request."""
        idle_connections: list[Database] = []
        self._request.idle_connections = idle_connections
        try:
            yield
        finally:
            self._request.idle_connections = None
            for db in idle_connections:
                db.close()

    @contextmanager
    def begin_transaction_on(self, db: Database, mode: TransactionMode) -> Iterator[T]:
        with db.begin_transaction(mode):
            self._get_version(db)  # Raises if a later release has migrated the database.
            yield self._wrap_connection(db)

    def probe_write(self) -> None:
        """Commit a write that changes no data. Raise DatabaseUnavailableError if that fails."""
        with closing(self.connect()) as db, db.begin_transaction("write"):
            db.execute(f"INSERT INTO {self._version_table} VALUES (0)")
            db.execute(f"DELETE FROM {self._version_table} WHERE version = 0")

    def log_availability(self, error: Exception | None) -> None:
        """Log each change of `error`, and a persisting error once per _LOG_INTERVAL_SECONDS."""
        message, now = str(error or ""), time.monotonic()
        is_repeat_due = now > self._last_log_time + _LOG_INTERVAL_SECONDS
        if message != self._last_error or (message and is_repeat_due):
            unexpected_error = None if isinstance(error, DatabaseUnavailableError) else error
            log.warning(message or "the database is back", exc_info=unexpected_error)
            self._last_error, self._last_log_time = message, now

    def _has_version_table(self, db: Database) -> bool:
        """Raise InputError if the database has another schema's version table."""
        tables = [name for name in db.list_tables() if re.fullmatch(r"twocoins\w*_schema", name)]
        if tables and self._version_table not in tables:
            raise InputError("an aggregator and a helper can't share a database; name another")
        return bool(tables)

    def _get_version(self, db: Database) -> int:
        [(version,)] = db.execute(f"SELECT coalesce(max(version), 0) FROM {self._version_table}")
        if version > len(self._schema.migrations):
            message = "the database was written by a later twocoins; upgrade this one"
            raise DatabaseUnavailableError(message)
        return int(version)

    def _apply_migrations(self, db: Database) -> None:
        db.execute(f"CREATE TABLE IF NOT EXISTS {self._version_table} (version BIGINT NOT NULL)")
        version = self._get_version(db)  # Another replica may have migrated it meanwhile.
        for new_version, steps in enumerate(self._schema.migrations[version:], version + 1):
            for step in steps:
                if callable(step):
                    step(db)
                else:
                    db.execute(step)
            db.execute(f"INSERT INTO {self._version_table} VALUES (?)", [new_version])
