"""The upload pipeline behind the ASGI and WSGI entry points: limits, queueing and commit."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from client_sdk.collection.schedule import get_utc_date
from client_sdk.protocol import JSON_LINES_MEDIA_TYPE, MAX_REPORTS_PER_REQUEST

from ..storage.catalog import Catalog, RevisionsByName
from ..storage.databases import Database
from ..storage.store import Store, Transaction
from .event_buffer import IntakeEventBuffer
from .metrics import ServerMetrics
from .rate_limit import PROXY_WARNINGS, RateLimiter
from .rejections import OutcomeCounts, RejectedReport, record_rejections
from .responses import UploadResponse
from .writer import GroupCommitWriter, PendingUpload

_MAX_LINE_COUNT = 2 * MAX_REPORTS_PER_REQUEST + 1  # Allows a blank line between reports.

logger = logging.getLogger("twocoins")


class CommitContext(NamedTuple):
    """The state in which a route stores uploads. Responses are sent after `tx` commits."""

    tx: Transaction
    revisions_by_name: RevisionsByName  # The same object until the catalog changes.
    today: date
    # The route fills these two, which feed the Health page and the metrics.
    outcomes: OutcomeCounts  # Of the reports that were not rejected.
    rejections: list[RejectedReport]


class UploadRoute(NamedTuple):
    """An HTTP endpoint for one wire format of uploads."""

    name: str
    method: str
    rules: Sequence[str]  # Flask URL rules.
    max_body_bytes: int
    # Returns one response for each upload, in order.
    store_uploads: Callable[[CommitContext, Sequence[PendingUpload]], list[UploadResponse]]
    accepts_json_lines: bool = False


class UploadService:
    """Applies the size and rate limits to uploads, and commits the remaining ones in groups."""

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        routes: Sequence[UploadRoute],
        rate_limiter: RateLimiter,
        metrics: ServerMetrics,
        clock: Callable[[], float],
    ) -> None:
        self.routes = {route.name: route for route in routes}
        self._store, self._catalog, self._clock = store, catalog, clock
        self._rate_limiter, self._metrics = rate_limiter, metrics
        self.event_buffer = IntakeEventBuffer(store, clock)
        self._writer = GroupCommitWriter(
            store, self._commit_group, self.count_refusal, metrics.registry
        )
        self.write_monitor = self._writer.monitor
        self._logged_warnings: set[str] = set()

    def submit_upload(
        self,
        route: UploadRoute,
        path_arguments: Mapping[str, str],
        peer_address: str,
        headers: Mapping[str, str],
        body: bytes,
        on_response: Callable[[UploadResponse], object],
    ) -> None:
        """Call `on_response` once: at once for a refusal, otherwise from the writer thread.

        The keys of `headers` must be lowercase.
        """
        lines, report_count = [body], 1
        content_type = headers.get("content-type", "").lower()
        if route.accepts_json_lines and content_type.startswith(JSON_LINES_MEDIA_TYPE):
            lines = body.split(b"\n", _MAX_LINE_COUNT)
            report_count = max(1, len(list(filter(bytes.strip, lines))))
        if len(body) > route.max_body_bytes:
            refusal = UploadResponse.for_oversized_body(route.max_body_bytes)
        elif report_count > MAX_REPORTS_PER_REQUEST or len(lines) > _MAX_LINE_COUNT:
            message = f"the body exceeds {MAX_REPORTS_PER_REQUEST:,} reports; split it"
            refusal = UploadResponse.from_error(413, message)
        elif delay := self._rate_limiter.acquire_quota(
            peer_address, headers, report_count, self._record_proxy_warning
        ):
            refusal = self._build_rate_limit_response(report_count, delay)
        elif self._writer.enqueue_upload(
            PendingUpload(route.name, path_arguments, lines, len(body), on_response)
        ):
            return
        else:
            refusal = UploadResponse.for_overload()
        on_response(self.count_refusal(refusal))

    def count_refusal(self, response: UploadResponse) -> UploadResponse:
        """Record a refused upload for the Health page and the metrics, and return `response`."""
        self.event_buffer.record_event(f"refused_{response.status}")
        return self._metrics.count_refusal(response)

    def close(self) -> None:
        self._writer.close()
        self.event_buffer.close()

    def _record_proxy_warning(self, code: str) -> None:
        self.event_buffer.record_event(code)
        if code not in self._logged_warnings:
            self._logged_warnings.add(code)
            logger.warning(PROXY_WARNINGS[code])

    def _build_rate_limit_response(self, report_count: int, delay: int) -> UploadResponse:
        limit = self._rate_limiter.reports_per_hour
        message = f"one address may send {limit:,} reports an hour without the token"
        if report_count > limit:  # The request would exceed even a full bucket.
            return UploadResponse.from_error(413, f"{message}; split this request")
        return UploadResponse.from_error(429, message, delay)

    def _commit_group(self, db: Database, group: Sequence[PendingUpload]) -> list[UploadResponse]:
        uploads_by_route = defaultdict(list)
        for upload in group:
            uploads_by_route[upload.route_name].append(upload)
        # One transaction for each route keeps the lock order fixed, so replicas cannot deadlock.
        responses_by_route = {
            name: iter(self._commit_route(db, self.routes[name], uploads))
            for name, uploads in uploads_by_route.items()
        }
        return [next(responses_by_route[upload.route_name]) for upload in group]

    def _commit_route(
        self, db: Database, route: UploadRoute, uploads: Sequence[PendingUpload]
    ) -> list[UploadResponse]:
        while True:
            with (
                self._store.begin_transaction_on(db, "write") as tx,
                self._catalog.guard_write(tx) as revisions_by_name,
            ):
                if revisions_by_name is not None:
                    today = get_utc_date(self._clock())
                    commit = CommitContext(tx, revisions_by_name, today, Counter(), [])
                    responses = route.store_uploads(commit, uploads)
                    day = today.isoformat()
                    outcomes = commit.outcomes + record_rejections(tx, commit.rejections, day)
                    tx.record_upload_outcomes(outcomes, day)
                    break
            self._catalog.restore_forgotten_revisions(self._store)
        commit.outcomes.update((r.collection_name, r.code) for r in commit.rejections)
        for labels, count in commit.outcomes.items():
            self._metrics.reports.labels(*labels).inc(count)
        return responses
