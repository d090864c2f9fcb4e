"""A background thread that works on the database in rounds."""

import logging
import threading
from abc import ABC, abstractmethod

from ..errors import DatabaseUnavailableError
from .store import Store

ROUND_INTERVAL_SECONDS = 60
_INITIAL_RETRY_SECONDS = 1

log = logging.getLogger("twocoins")


class PeriodicWorker(ABC):
    """Runs a round every ROUND_INTERVAL_SECONDS, or sooner with backoff after one that fails."""

    def __init__(self, thread_name: str, store: Store) -> None:
        self._thread_name, self._store = thread_name, store
        self._wake_event, self._is_stopped = threading.Event(), False

    @abstractmethod
    def run_round(self) -> bool:
        """Return whether the round succeeded."""

    def start(self) -> None:
        threading.Thread(target=self._run_loop, name=self._thread_name, daemon=True).start()

    def wake(self) -> None:
        """Start the next round without waiting for the interval."""
        self._wake_event.set()

    def stop(self) -> None:
        """Stop after the current round. Unfinished work is resumed at the next start."""
        self._is_stopped = True
        self.wake()

    def _run_loop(self) -> None:
        retry_seconds = _INITIAL_RETRY_SECONDS
        while not self._is_stopped:
            succeeded = False
            try:
                succeeded = self.run_round()
            except DatabaseUnavailableError as error:
                self._store.log_availability(error)
            except Exception:
                log.exception("a round of the %s thread failed", self._thread_name)
            if succeeded:
                delay_seconds, retry_seconds = ROUND_INTERVAL_SECONDS, _INITIAL_RETRY_SECONDS
            else:
                delay_seconds = retry_seconds
                retry_seconds = min(2 * retry_seconds, ROUND_INTERVAL_SECONDS)
            self._wake_event.wait(delay_seconds)
            self._wake_event.clear()
