"""Group commit: one thread stores uploads, and responds to each after its transaction commits.

Uploads that arrive during a commit share the next one, so a busy server needs one fsync for each
group and not one for each report.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Gauge, Histogram

from client_sdk.protocol import MAX_REPORTS_PER_REQUEST, MAX_REQUEST_BYTES

from ..storage.databases import Database
from ..storage.schema import VersionedStorage
from .responses import UploadResponse
from .write_monitor import WriteMonitor

MAX_QUEUED_UPLOADS = 10_000
MAX_QUEUED_BYTES = 4 * MAX_REQUEST_BYTES
_MAX_GROUP_LINES = 2 * MAX_REPORTS_PER_REQUEST
_IDLE_TIMEOUT_SECONDS = 60
_GROUP_DELAY_SECONDS = 0.002
_LINE_OVERHEAD_BYTES = 48  # The memory of an empty bytes object and its list slot.


class PendingUpload(NamedTuple):
    """An upload request that is queued for the next commit."""

    route_name: str
    path_arguments: Mapping[str, str]  # The values of the variables in the route's URL rule.
    lines: Sequence[bytes]  # The body. It has one element unless it is JSON Lines.
    body_bytes: int
    on_response: Callable[[UploadResponse], object]


class GroupCommitWriter:
    """A bounded queue of uploads, and the thread that commits them."""

    def __init__(
        self,
        storage: VersionedStorage[Any],
        commit_group: Callable[[Database, Sequence[PendingUpload]], list[UploadResponse]],
        count_refusal: Callable[[UploadResponse], UploadResponse],
        registry: CollectorRegistry,
    ) -> None:
        self.monitor = WriteMonitor(storage)
        self._storage = storage
        self._commit_group, self._count_refusal = commit_group, count_refusal
        self._queue: deque[PendingUpload] = deque()
        self._queued_bytes = 0
        self._condition = threading.Condition(threading.Lock())
        self._thread: threading.Thread | None = None
        self._is_closing = False
        self._concurrency = 0  # The number of uploads in flight at the last commit.
        self._commit_duration = Histogram(
            "twocoins_commit_seconds",
            "Time to validate and durably store one group of uploads.",
            registry=registry,
        )
        Gauge(
            "twocoins_waiting_uploads",
            "Uploads that are queued for the next commit.",
            registry=registry,
        ).set_function(lambda: len(self._queue))

    def enqueue_upload(self, upload: PendingUpload) -> bool:
        """Queue `upload`, or return False if the queue is full."""
        with self._condition:
            queued_bytes = self._queued_bytes + _estimate_memory(upload)
            if len(self._queue) >= MAX_QUEUED_UPLOADS or queued_bytes > MAX_QUEUED_BYTES:
                return False
            self._queue.append(upload)
            self._queued_bytes = queued_bytes
            # Started on demand, because a WSGI server may fork after it has created the app.
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run_loop, name="writer", daemon=True)
                self._thread.start()
            if len(self._queue) == 1 or len(self._queue) >= self._concurrency:
                self._condition.notify()
        return True

    def close(self, timeout: float = 5) -> None:
        """Drain the queue and close the connection, waiting at most `timeout` seconds."""
        with self._condition:
            self._is_closing, thread = True, self._thread
            self._condition.notify()
        if thread:
            thread.join(timeout)

    def _run_loop(self) -> None:
        while not self._retire_if_idle():
            group: list[PendingUpload] = []
            try:
                with closing(self._storage.connect()) as db:
                    while group := self._dequeue_group(_MAX_GROUP_LINES, _IDLE_TIMEOUT_SECONDS):
                        with self._commit_duration.time():
                            responses = self._commit_group(db, group)
                        self._concurrency = len(group) + len(self._queue)
                        self._record_result(None)
                        for upload, response in zip(group, responses, strict=True):
                            upload.on_response(response)
            except Exception as error:
                self._record_result(error)
                # Fail the whole queue, or each group would wait through the earlier timeouts.
                for upload in group + self._dequeue_group(math.inf, timeout=0):
                    upload.on_response(self._count_refusal(UploadResponse.for_database_outage()))

    def _record_result(self, error: Exception | None) -> None:
        self._storage.log_availability(error)
        self.monitor.record_result(error)

    def _retire_if_idle(self) -> bool:
        """Return True if the queue is empty. The next upload then starts a new thread."""
        with self._condition:
            if not self._queue:
                self._thread = None
            return not self._queue

    def _dequeue_group(self, max_lines: float, timeout: float) -> list[PendingUpload]:
        group: list[PendingUpload] = []
        line_count = 0
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_closing, timeout)
            if self._queue and timeout:
                # Much of a commit's cost is fixed, so wait briefly for the other active clients.
                self._condition.wait_for(
                    lambda: len(self._queue) >= self._concurrency, _GROUP_DELAY_SECONDS
                )
            while self._queue and line_count < max_lines:
                upload = self._queue.popleft()
                group.append(upload)
                line_count += len(upload.lines)
                self._queued_bytes -= _estimate_memory(upload)
        return group


def _estimate_memory(upload: PendingUpload) -> int:
    return upload.body_bytes + _LINE_OVERHEAD_BYTES * len(upload.lines)
