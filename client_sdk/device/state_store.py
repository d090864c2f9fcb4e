"""The files that hold a device's state.

    NAME.sqlite             the state document as JSON, locked and replaced atomically by SQLite
    NAME.sqlite+PERIOD      an open period's true answers, under the same lock
    NAME.sqlite-run-ID      a run that is not yet in the ledger; see spool.py

Recording never writes to NAME.sqlite, whose header counts commits. Only SQLite may open that file:
closing any descriptor of it releases all of the process's locks on it.
"""

import json
import os
import time
from binascii import crc32
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from ..errors import StateError
from ..runtime import environment, threads
from ..typing_shim import TYPE_CHECKING
from .document import STATE_FORMAT, StateDocument, create_document
from .spool import RunSpool

if TYPE_CHECKING:
    from sqlite3 import Connection

_LOCK_TIMEOUT_SECONDS, _EXIT_LOCK_TIMEOUT_SECONDS = 2.0, 0.25
# secure_delete overwrites deleted data. Without fullfsync, macOS does not flush the disk's cache.
_BEGIN_SQL = (
    "PRAGMA secure_delete=ON; PRAGMA fullfsync=ON; PRAGMA synchronous=EXTRA; BEGIN EXCLUSIVE"
)
_ANSWERS_OPEN_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)


class StateLockedError(StateError):
    """Another process held the ledger's lock for the whole timeout."""


class StateStore:
    """Transactional access to the state of one collection name. `path` is the ledger's."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._in_use = False
        self.spool = RunSpool(path)

    def read_document(self) -> StateDocument:
        """Return the current document, without modifying any file."""
        if not self._has_ledger():
            return create_document()
        with self._lock_ledger() as connection:
            return self._load_document(connection)[0]

    @contextmanager
    def open_transaction(self, *, create: bool = False) -> Iterator[StateDocument]:
        """Yield the document, and durably save changes if the ledger exists or `create`."""
        if not self._has_ledger():
            if not create:
                yield create_document()
                return
            environment.create_state_directory(os.path.dirname(self.path))
        with self._lock_ledger() as connection:
            document, stored_text = self._load_document(connection)
            yield document
            paths = {self._get_answers_path(period) for period in document["open"]}
            stale_paths = self._list_answers_paths() - paths
            for period, open_period in document["open"].items():
                _save_answers(self._get_answers_path(period), open_period["answers"])
            if (text := _serialize_without_answers(document)) != stored_text:
                _commit_document(connection, text)
        # Removing them before the commit could lose answers. After a kill, the next run does it.
        _remove_files(stale_paths)

    def remove_answers(self) -> None:
        """Delete all true answers, even if the ledger is missing or unusable."""
        with suppress(OSError):
            self.spool.pop_runs()
            _remove_files(self._list_answers_paths())

    def has_open_period(self, period: int) -> bool:
        """Return whether `period` is open, without taking the lock."""
        return os.path.exists(self._get_answers_path(str(period)))

    def _has_ledger(self) -> bool:
        try:
            return bool(os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    @contextmanager
    def _lock_ledger(self) -> Iterator["Connection"]:
        """Open a new connection each time, because a connection must not cross a fork."""
        import sqlite3  # Deferred: an app that is off does not need it.

        if self._in_use:  # A signal handler would wait on the call that it interrupted.
            raise StateError("the ledger is in use by an interrupted call")
        try:
            self._in_use = True
            with closing(
                sqlite3.connect(self.path, timeout=0.05, isolation_level=None)
            ) as connection:
                _begin_transaction(connection)
                yield connection
        finally:
            self._in_use = False

    def _load_document(self, connection: "Connection") -> tuple[StateDocument, str | None]:
        """Return the document and its stored JSON text."""
        if os.path.getsize(self.path) == 0:
            with suppress(PermissionError):  # Some filesystems have no modes.
                os.chmod(self.path, 0o600)  # SQLite creates it world-readable.
            return create_document(), None
        match connection.execute("SELECT * FROM state").fetchall():
            case [(int(version), *_), *_] if version > STATE_FORMAT:
                raise StateError("the ledger was written by a later release")
            case [(1, str(text), checksum)] if checksum == _compute_checksum(text):
                from .migrations import migrate_format_1

                return migrate_format_1(json.loads(text)), text
            case [(2 | 3, str(text), checksum)] if checksum == _compute_checksum(text):
                document: StateDocument = create_document() | json.loads(text)
                for period, open_period in document["open"].items():
                    open_period["answers"] = _load_answers(self._get_answers_path(period))
                return document, text
        raise StateError("the ledger is corrupt")

    def _get_answers_path(self, period: str) -> str:
        return f"{self.path}+{period}"

    def _list_answers_paths(self) -> set[str]:
        directory = os.path.dirname(self.path)
        paths = (os.path.join(directory, name) for name in os.listdir(directory))
        return {path for path in paths if path.startswith(self._get_answers_path(""))}


def _begin_transaction(connection: "Connection") -> None:
    """Retry with short timeouts, so that the wait is cut when the process starts to exit."""
    start_time = time.monotonic()
    while True:
        try:
            connection.executescript(_BEGIN_SQL)
            return
        except connection.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY":
                raise
            timeout = _EXIT_LOCK_TIMEOUT_SECONDS if threads.is_exiting else _LOCK_TIMEOUT_SECONDS
            if time.monotonic() - start_time > timeout:
                raise StateLockedError(str(error)) from error


def _serialize_without_answers(document: StateDocument) -> str:
    open_periods = {
        period: {**open_period, "answers": {}} for period, open_period in document["open"].items()
    }
    return json.dumps({**document, "open": open_periods})


def _commit_document(connection: "Connection", text: str) -> None:
    connection.execute("CREATE TABLE IF NOT EXISTS state (format, document, checksum)")
    connection.execute("DELETE FROM state")
    connection.execute(
        "INSERT INTO state VALUES (?, ?, ?)", (STATE_FORMAT, text, _compute_checksum(text))
    )
    connection.execute("COMMIT")


def _load_answers(path: str) -> dict[str, str]:
    """Treat a corrupt file as empty: omitting the report would reveal a write to it."""
    with suppress(FileNotFoundError, ValueError), open(path) as file:
        checksum, text = file.read().split(" ", 1)
        if checksum == _compute_checksum(text):
            answers: dict[str, str] = json.loads(text)
            return answers
    return {}


def _save_answers(path: str, answers: dict[str, str]) -> None:
    """Overwrite in place at a constant length, which needs no free space and leaves no copy."""
    text = json.dumps(answers)
    content = f"{_compute_checksum(text)} {text}".encode()
    with open(os.open(path, _ANSWERS_OPEN_FLAGS, 0o600), "r+b") as file:
        if (previous := file.read()) != content:
            file.seek(0)
            file.write(content)
            if len(previous) != len(content):  # A new file must be durable before the commit.
                file.truncate()
                os.fsync(file.fileno())


def _remove_files(paths: set[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.remove(path)


def _compute_checksum(text: str) -> str:
    return f"{crc32(text.encode()):08x}"
