"""Tracks whether the database accepts writes. Reads keep succeeding on a full disk."""

import math
import sqlite3
import threading
import time
from typing import Any

from ..errors import DatabaseUnavailableError
from ..storage.schema import VersionedStorage

RESULT_TTL_SECONDS = 5.0
_PROBE_WAIT_SECONDS = 0.5
_POSTGRES_LOCK_NOT_AVAILABLE = "55P03"


class WriteMonitor:
    """Caches the result of the last commit, and probes the database when that result expires."""

    def __init__(self, storage: VersionedStorage[Any]) -> None:
        self._storage = storage
        self._last_error: str | None = None
        self._expiry_time = -math.inf
        self._probe_lock = threading.Lock()

    def record_result(self, error: Exception | None) -> None:
        """Record a commit's outcome. A lock timeout says nothing about the storage device."""
        if error is None or not _is_lock_timeout(error):
            self._last_error = None if error is None else str(error)
        self._expiry_time = time.monotonic() + RESULT_TTL_SECONDS

    def check_writable(self) -> None:
        """Raise DatabaseUnavailableError if the last write failed."""
        if time.monotonic() > self._expiry_time and self._probe_lock.acquire(blocking=False):
            # In a thread, so that a probe that waits for the write lock does not delay the caller.
            thread = threading.Thread(target=self._run_probe, name="write-probe", daemon=True)
            thread.start()
            thread.join(_PROBE_WAIT_SECONDS)
        if (message := self._last_error) is not None:
            raise DatabaseUnavailableError(message)

    def _run_probe(self) -> None:
        try:
            self._storage.probe_write()
        except DatabaseUnavailableError as error:
            self.record_result(error)
        else:
            self.record_result(None)
        finally:
            self._probe_lock.release()


def _is_lock_timeout(error: Exception) -> bool:
    cause = error.__cause__
    return (
        getattr(cause, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
        or getattr(cause, "sqlstate", None) == _POSTGRES_LOCK_NOT_AVAILABLE
    )
