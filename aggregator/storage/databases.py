"""SQLite and PostgreSQL connections behind one interface, so that the SQL is written once."""

import math
import os
import re
import socket
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched, chain
from typing import Any, Literal

lazy import psycopg  # An optional dependency.
lazy import sqlite_utils  # It imports pandas, if that is installed.

from ..errors import DatabaseUnavailableError, InputError
lazy from . import libpq

type Record = tuple[Any, ...]
# Writers may overlap where the database allows it. "exclusive" excludes every writer.
type TransactionMode = Literal["read", "write", "exclusive"]

# An upload must fail before its client disconnects, so that the client gets the error.
LOCK_TIMEOUT_SECONDS = {"read": 5.0, "write": 5.0, "exclusive": 60.0}
# After this long, a PostgreSQL connection is treated as hung. Reads are long: crosstabs scan.
STATEMENT_TIMEOUT_SECONDS = {"read": 600.0, "write": 15.0, "exclusive": math.inf}
_CHECKPOINT_TIMEOUT_SECONDS = 0.25  # Uploads wait while a checkpoint waits for readers.


class Database(ABC):
    """One connection."""

    dialect: frozendict[str, str]  # The SQL for each placeholder in braces, such as {blob}.
    error_class: type[Exception]

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Record]: ...

    @abstractmethod
    def execute_with_rows(self, sql: str, rows: Sequence[Record]) -> list[Record]:
        """Execute a statement in which {rows} is replaced by `rows`, in order."""

    @abstractmethod
    def list_tables(self) -> list[str]: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _execute_begin(self, mode: TransactionMode) -> None: ...

    @contextmanager
    def begin_transaction(self, mode: TransactionMode) -> Iterator[None]:
        try:
            self._execute_begin(mode)
            yield
            self.execute("COMMIT")
        except BaseException as error:
            with suppress(self.error_class):
                self.execute("ROLLBACK")
            if isinstance(error, self.error_class):
                raise _convert_error(error) from error
            raise


class SQLite(Database):
    """A connection to a SQLite file in WAL mode."""

    dialect = frozendict(
        blob="BLOB",
        keyed="WITHOUT ROWID",
        locked="",
        rowid="INTEGER",
        or_ignore="OR IGNORE",
    )
    error_class = sqlite3.Error
    _MAX_ROWS_PER_STATEMENT = 500

    def __init__(self, path: str, *, create: bool) -> None:
        try:
            self._db = sqlite_utils.Database(path, execute_plugins=False)
            if create:
                self._initialize_file()
            self.execute("PRAGMA synchronous=FULL")
            self.execute("PRAGMA fullfsync=ON")  # On macOS, fsync does not reach the disk.
            self.execute("PRAGMA secure_delete=ON")  # Overwrite deleted content.
            self.execute("PRAGMA wal_autocheckpoint=32768")
        except sqlite3.Error as error:
            raise DatabaseUnavailableError(
                f"{path} can't be used as a database: {error}"
            ) from error
        self._path, self._inode = path, _get_inode(path)
        self._mode: TransactionMode | None = None

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Record]:
        return self._db.execute(sql.format_map(self.dialect), parameters).fetchall()

    def execute_with_rows(self, sql: str, rows: Sequence[Record]) -> list[Record]:
        result = []
        for chunk in batched(rows, self._MAX_ROWS_PER_STATEMENT, strict=False):
            values = ",".join([f"({','.join('?' * len(chunk[0]))})"] * len(chunk))
            statement = sql.replace("{rows}", f"VALUES {values}")
            result += self.execute(statement, list(chain.from_iterable(chunk)))
        return result

    def list_tables(self) -> list[str]:
        return self._db.table_names()

    def truncate_log(self) -> None:
        """Discard earlier page versions, which secure_delete leaves in the write-ahead log."""
        self._mode = None
        try:
            self.execute(f"PRAGMA busy_timeout={_CHECKPOINT_TIMEOUT_SECONDS * 1000:.0f}")
            [(is_busy, _, _)] = self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error as error:
            raise _convert_error(error) from error
        if is_busy:
            raise DatabaseUnavailableError("a reader prevents truncating the write-ahead log")

    def close(self) -> None:
        self._db.close()

    def _execute_begin(self, mode: TransactionMode) -> None:
        # SQLite would keep committing to an unlinked file.
        if _get_inode(self._path) != self._inode:
            raise DatabaseUnavailableError(f"{self._path} was removed or replaced while in use")
        if mode != self._mode:
            self._mode = mode
            self.execute(f"PRAGMA busy_timeout={LOCK_TIMEOUT_SECONDS[mode] * 1000:.0f}")
            if mode != "read":
                self.execute("PRAGMA cache_size=-32768")
            if mode == "write":  # Otherwise each insert journals its pages to a temporary file.
                self.execute("PRAGMA temp_store=MEMORY")
        self.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")

    def _initialize_file(self) -> None:
        # Ids are random, so each report dirties a separate page: small pages write less.
        self.execute("PRAGMA page_size=2048")
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS["exclusive"]
        while True:
            try:
                return self._db.enable_wal()
            except sqlite3.OperationalError as error:
                # busy_timeout does not cover this lock, which concurrent start-ups contend for.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


class PostgreSQL(Database):
    """A connection to a PostgreSQL server."""

    dialect = frozendict(
        blob="BYTEA",
        keyed="",
        locked="FOR UPDATE",
        rowid="BIGINT",
        or_ignore="",
    )
    _ADVISORY_LOCK_KEY = 0x74776F636F696E73  # "twocoins"
    _LOCK_FUNCTIONS = frozendict(
        write="pg_advisory_xact_lock_shared", exclusive="pg_advisory_xact_lock"
    )
    # These detect a host that disappears without closing the connection. The URL overrides them.
    _TIMEOUT_SETTINGS = frozendict(
        connect_timeout=5, tcp_user_timeout=15_000, keepalives_idle=5, keepalives_interval=2
    )

    def __init__(self, url: str) -> None:
        try:
            self.error_class = psycopg.Error
        except ImportError:
            raise InputError(
                "PostgreSQL needs the `postgres` extra: pip install '.[postgres]'"
            ) from None
        try:
            settings: dict[str, Any] = {
                **self._TIMEOUT_SETTINGS,
                **psycopg.conninfo.conninfo_to_dict(url),
            }
            settings |= {"client_encoding": "utf8", "autocommit": True}
            # Behind a pooler, the next transaction may get a server that has prepared nothing.
            settings["prepare_threshold"] = None
            self._connect = partial(psycopg.connect, **settings)
            self._open_connection()
        except psycopg.ProgrammingError:
            # The original message may contain the password.
            raise InputError("the database URL is not like postgresql://user@host/name") from None
        except psycopg.Error as error:
            raise _convert_error(error) from error

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Record]:
        with self._watchdog.enforce_timeout(STATEMENT_TIMEOUT_SECONDS[self._mode]):
            return self._executor.execute(sql.format_map(self.dialect), parameters)

    def execute_with_rows(self, sql: str, rows: Sequence[Record]) -> list[Record]:
        if not rows:
            return []
        columns = [libpq.Column(values) for values in zip(*rows, strict=True)]
        select = f"SELECT * FROM unnest({', '.join('?' * len(columns))})"
        return self.execute(sql.replace("{rows}", select), columns)

    def list_tables(self) -> list[str]:
        rows = self.execute("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
        return [name for (name,) in rows]

    def close(self) -> None:
        self._watchdog.stop()
        self._db.close()

    def _open_connection(self) -> None:
        self._db = self._connect()
        self._executor = libpq.Executor(self._db)
        self._watchdog = _Watchdog(self._db.fileno())
        self._mode: TransactionMode = "read"

    def _execute_begin(self, mode: TransactionMode) -> None:
        statements = [
            # A reader sees one snapshot, as in SQLite.
            f"BEGIN ISOLATION LEVEL {'REPEATABLE READ' if mode == 'read' else 'READ COMMITTED'}",
            f"SET LOCAL lock_timeout = {LOCK_TIMEOUT_SECONDS[mode] * 1000:.0f}",
        ]
        if mode != "read":
            statements += [
                # A replica that freezes must not keep its locks.
                "SET LOCAL idle_in_transaction_session_timeout = '30s'",
                # An acknowledgement promises a durable commit, whatever the server's default.
                "SELECT set_config('synchronous_commit', 'on', true) "
                "WHERE current_setting('synchronous_commit') = 'off'",
                f"SELECT {self._LOCK_FUNCTIONS[mode]}({self._ADVISORY_LOCK_KEY})",
            ]
        timeout = STATEMENT_TIMEOUT_SECONDS["write" if mode == "read" else mode]
        for is_last_attempt in (False, True):
            self._mode = mode
            try:
                with self._watchdog.enforce_timeout(timeout):
                    self._executor.execute_script("; ".join(statements))
                return
            except self.error_class:
                if is_last_attempt or not self._db.broken:
                    raise
            # The database restarted, or dropped the connection, since it was last used.
            self.close()
            self._open_connection()


class _Watchdog:
    """Aborts a connection that is open but unresponsive, which no TCP timeout detects."""

    def __init__(self, descriptor: int) -> None:
        self._deadline = math.inf
        self._stopped = threading.Event()
        connection = socket.socket(fileno=socket.dup(descriptor))
        self._thread = threading.Thread(target=self._watch_deadline, args=[connection], daemon=True)
        self._thread.start()

    @contextmanager
    def enforce_timeout(self, timeout_seconds: float) -> Iterator[None]:
        self._deadline = time.monotonic() + timeout_seconds
        try:
            yield
        finally:
            self._deadline = math.inf

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch_deadline(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            while not self._stopped.wait(0.5):
                if time.monotonic() > self._deadline:
                    connection.shutdown(socket.SHUT_RDWR)


def connect_database(location: str, *, create: bool = True) -> Database:
    if location.startswith(("postgresql://", "postgres://")):
        return PostgreSQL(location)
    if location in ("", ":memory:") or re.match(r"[\w+]+://", location):
        raise InputError("the database must be the path of a file, or a postgresql:// URL")
    if not create and not os.path.exists(location):
        raise DatabaseUnavailableError(f"there is no database at {location}; name one with --db")
    return SQLite(location, create=create)


def _get_inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _convert_error(error: Exception) -> DatabaseUnavailableError:
    return DatabaseUnavailableError(
        f"the database is unavailable: {str(error).partition(chr(10))[0]}"
    )
