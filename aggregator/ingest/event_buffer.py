"""Buffered counts of refused uploads and proxy warnings, which the Health page shows."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable

from client_sdk.collection.schedule import get_utc_date

from ..errors import DatabaseUnavailableError
from ..storage.store import Store

_FLUSH_INTERVAL_SECONDS = 5  # Bounds the disk writes that a flood of refusals can cause.


class IntakeEventBuffer:
    """Counts events that are part of no upload transaction, and writes them on a timer."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        self._counts_by_day: dict[str, Counter[str]] = defaultdict(Counter)
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._is_closed = False

    def record_event(self, outcome: str) -> None:
        self._buffer_counts(get_utc_date(self._clock()).isoformat(), Counter([outcome]))

    def flush(self) -> None:
        """Write the buffered counts. During an outage they stay buffered, to record it later."""
        with self._lock:
            counts_by_day, self._counts_by_day = self._counts_by_day, defaultdict(Counter)
            if self._timer:
                self._timer.cancel()
            self._timer = None
        for day, counts in counts_by_day.items():
            outcomes = {("", outcome): count for outcome, count in counts.items()}
            try:
                with self._store.begin_transaction("write") as tx:
                    tx.record_upload_outcomes(outcomes, day)
            except DatabaseUnavailableError:
                self._buffer_counts(day, counts)

    def close(self) -> None:
        self._is_closed = True
        self.flush()

    def _buffer_counts(self, day: str, counts: Counter[str]) -> None:
        with self._lock:
            self._counts_by_day[day].update(counts)
            if not (self._timer or self._is_closed):
                self._timer = threading.Timer(_FLUSH_INTERVAL_SECONDS, self.flush)
                self._timer.daemon = True
                self._timer.start()
