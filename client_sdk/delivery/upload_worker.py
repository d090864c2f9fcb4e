"""Uploads claimed outbox entries on a background thread."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial

from ..errors import StateError
from ..protocol import UploadOutcome, UploadRequest
from ..runtime.deadline import UploadDeadline
from ..runtime.host_process import HostProcess
from ..runtime.threads import LOCK, import_eagerly
from . import outbox
from .outbox import Outbox, OutboxEntry

# The signature of `http_transport.send_message`.
SendFunction = Callable[[str, UploadRequest, Callable[[], None], UploadDeadline], UploadOutcome]

# The timeout of each stage of an upload, which is how long a hung server can delay exit. The longer
# one allows two round trips of 700 ms. Only the first retry and every fourth after it use it.
FIRST_TIMEOUT_SECONDS, RETRY_TIMEOUT_SECONDS = 0.5, 1.5
_TIMEOUT_CYCLE_LENGTH = 4
TIMER_TIMEOUT_SECONDS = 30.0  # For a long-running process, which may be on a slow link.
_TRANSPORT_PACKAGES = ("requests", "urllib3", "urllib", "http", "email")
_MAX_CONCURRENT_UPLOADS = 4  # A slow server can hold each one open until its deadline.


def load_http_transport() -> SendFunction:
    # Import on the calling thread. On the upload thread it could race with the host's imports.
    with import_eagerly(_TRANSPORT_PACKAGES):
        from .http_transport import send_message

    return send_message


class UploadWorker:
    """Runs the uploads of one device, and stores their outcomes."""

    def __init__(
        self,
        host: HostProcess,
        path: str,
        load_transport: Callable[[], SendFunction],
        open_transaction: Callable[[], AbstractContextManager[Outbox]],
        clock: Callable[[], float],
        on_outcome: Callable[[Outbox], None],
    ) -> None:
        self._host, self._path, self._load_transport = host, path, load_transport
        self._open_transaction, self._clock, self._on_outcome = open_transaction, clock, on_outcome
        self._queues: list[list[OutboxEntry]] = []

    def has_capacity(self) -> bool:
        return len(self._host.get_active_uploads(self._path)) < _MAX_CONCURRENT_UPLOADS

    def start_upload(self, entries: list[OutboxEntry], min_timeout: float) -> None:
        """Upload `entries`, which a committed transaction must have claimed."""
        retry_count = max(entry["tries"] for entry in entries) - 1
        is_long_attempt = retry_count % _TIMEOUT_CYCLE_LENGTH == 1
        stage_timeout = RETRY_TIMEOUT_SECONDS if is_long_attempt else FIRST_TIMEOUT_SECONDS
        queue = list(entries)
        try:
            send = self._load_transport()
            deadline = UploadDeadline(stage_timeout, min_timeout)
            job = partial(self._send_queue, send, queue, deadline)
            self._queues = [*filter(None, self._queues), queue]
            self._host.start_upload(job, self._path, deadline)
        except Exception as error:  # `requests` is missing, or the process is ending.
            self._apply_outcome(entries[0], UploadOutcome.from_exception(error))
            queue.clear()

    def cancel_uploads(self) -> None:
        """Drop the entries whose upload has not started."""
        for queue in self._queues:
            queue.clear()

    def wait_for_uploads(self, deadline: float) -> None:
        for upload in self._host.get_active_uploads(self._path):
            upload.finished.wait(max(0, deadline - time.monotonic()))

    def _send_queue(
        self, send: SendFunction, queue: list[OutboxEntry], deadline: UploadDeadline
    ) -> None:
        """Run on the upload thread, which holds LOCK only while it accesses the state."""
        unreachable_urls = set()
        with suppress(IndexError):  # `cancel_uploads` may empty the queue at any time.
            while entry := queue.pop(0):
                if (url := entry["url"]) and url not in unreachable_urls:
                    outcome = send(
                        url,
                        outbox.get_message(entry),
                        partial(self._count_attempt, entry),
                        deadline,
                    )
                    self._apply_outcome(entry, outcome)
                    if not outcome.is_from_aggregator:
                        unreachable_urls.add(url)

    def _count_attempt(self, entry: OutboxEntry) -> None:
        """Commit the attempt before sending, so that a kill can't give the server an extra one."""
        with LOCK, self._open_transaction() as stored_outbox:
            if not outbox.count_attempt(stored_outbox, entry, self._clock()):
                raise StateError("another process has already sent this message")

    def _apply_outcome(self, entry: OutboxEntry, outcome: UploadOutcome) -> None:
        # If this is not saved, the message is sent again, and the aggregator deduplicates it.
        with LOCK, suppress(Exception):
            self._host.log_debug(f"upload to {entry['url']}: {outcome.error or 'acknowledged'}")
            with self._open_transaction() as stored_outbox:
                outbox.apply_outcome(stored_outbox, entry, outcome, self._clock())
            self._on_outcome(stored_outbox)
