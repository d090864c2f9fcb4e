"""The JSON upload route: classifies each line as accepted, duplicate or rejected."""

from collections.abc import Sequence
from datetime import date
from typing import Any

import msgspec

from client_sdk import Collection, protocol

from ..storage.catalog import RevisionsByName
from ..storage.cells import Cell
from ..storage.reports import StoredReport
from .rejections import RejectedReport
from .responses import UploadResponse
from .uploads import CommitContext, UploadRoute
from .validation import ReportRejectedError, validate_period, validate_segments
from .writer import PendingUpload

MAX_REPORT_BYTES = 1 << 20
_MAX_CACHED_CELLS = 20_000

type Rejection = dict[str, Any]


# The class name and docstring appear in the OpenAPI document.
class Message(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A report, which has `answers`, or a headcount, which has none."""

    collection: str
    id: str
    period: str
    revision: str
    segments: dict[str, str] = {}
    answers: dict[str, int | str] | None = None
    headcount: bool = False


def _build_response(
    accepted_count: int, duplicate_count: int, rejections: list[Rejection]
) -> UploadResponse:
    status, body = protocol.build_response(accepted_count, duplicate_count, rejections)
    return UploadResponse(status, msgspec.json.encode(body))


_ONE_ACCEPTED_RESPONSE = _build_response(1, 0, [])


def create_json_route() -> UploadRoute:
    ingester = _JsonIngester({}, date.min)

    def store_uploads(
        commit: CommitContext, uploads: Sequence[PendingUpload]
    ) -> list[UploadResponse]:
        nonlocal ingester
        if (
            ingester.revisions_by_name is not commit.revisions_by_name
            or ingester.today != commit.today
        ):
            ingester = _JsonIngester(commit.revisions_by_name, commit.today)
        return ingester.store_uploads(commit, uploads)

    return UploadRoute(
        "reports",
        "POST",
        [protocol.REPORTS_PATH],
        protocol.MAX_REQUEST_BYTES,
        store_uploads,
        accepts_json_lines=True,
    )


class _JsonIngester:
    """Validates and stores reports. Its cache is valid for one catalog version on one day."""

    def __init__(self, revisions_by_name: RevisionsByName, today: date) -> None:
        self.revisions_by_name, self.today = revisions_by_name, today
        self._decode_message = msgspec.json.Decoder(Message).decode
        self._cell_cache: dict[tuple[object, ...], tuple[Cell, Collection]] = {}

    def store_uploads(
        self, commit: CommitContext, uploads: Sequence[PendingUpload]
    ) -> list[UploadResponse]:
        parsed_uploads = [self._parse_lines(upload.lines, commit) for upload in uploads]
        # In reverse, so that the first of two reports with the same id is stored.
        reports_by_id = {
            report[0]: report for reports, _ in parsed_uploads[::-1] for report in reports[::-1]
        }
        new_ids = commit.tx.add_reports(reports_by_id, self.today.isoformat())
        outcomes, responses = commit.outcomes, []
        for reports, rejections in parsed_uploads:
            initial_count = len(new_ids)
            for report_id, cell, counters in reports:
                outcome = "headcount" if counters is None else "accepted"
                outcomes[cell.collection, outcome if report_id in new_ids else "duplicate"] += 1
                new_ids.discard(report_id)
            accepted_count = initial_count - len(new_ids)
            if accepted_count == len(reports) == 1 and not rejections:
                responses.append(_ONE_ACCEPTED_RESPONSE)
            else:
                duplicate_count = len(reports) - accepted_count
                responses.append(_build_response(accepted_count, duplicate_count, rejections))
        return responses

    def _parse_lines(
        self, lines: Sequence[bytes], commit: CommitContext
    ) -> tuple[list[StoredReport], list[Rejection]]:
        reports, rejections = [], []
        numbered_lines = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        for number, line in numbered_lines or [(1, b"")]:
            message = None
            try:
                message = self._parse_message(line)
                reports.append(self._convert_message(message))
            except ReportRejectedError as error:
                rejections.append(protocol.build_rejection(number, error.code, error.message[:300]))
                claims = (message.id, message.collection, message.revision) if message else ()
                commit.rejections.append(RejectedReport(error.collection_name, error.code, *claims))
        return reports, rejections

    def _parse_message(self, line: bytes) -> Message:
        if not 0 < len(line) <= MAX_REPORT_BYTES:
            reason = f"a report must have 1 to {MAX_REPORT_BYTES:,} bytes, not {len(line):,}"
            raise ReportRejectedError("malformed", reason)
        try:
            return self._decode_message(line)
        except (msgspec.DecodeError, UnicodeError) as error:
            reason = f"not a report: {error}"
            if "trailing" in reason and b"\n" in line:
                reason += f"; send a batch as {protocol.JSON_LINES_MEDIA_TYPE}"
            raise ReportRejectedError("malformed", reason) from None

    def _convert_message(self, message: Message) -> StoredReport:
        answers = message.answers
        if message.headcount is not (answers is None):
            reason = 'not a report: give either `answers` or "headcount": true'
            raise ReportRejectedError("malformed", reason)
        cache_key = (
            message.collection,
            message.revision,
            message.period,
            message.headcount,
            *message.segments.items(),
        )
        if not (resolved := self._cell_cache.get(cache_key)):
            if len(self._cell_cache) >= _MAX_CACHED_CELLS:
                self._cell_cache.clear()
            resolved = self._cell_cache[cache_key] = self._resolve_cell(message)
        cell, collection = resolved
        try:
            report_id = bytes.fromhex(message.id)
        except ValueError:
            report_id = b""
        if len(report_id) != 16 or len(message.id) != 32:
            raise ReportRejectedError("malformed", "`id` must be 32 hex digits", cell.collection)
        if answers is None:
            return report_id, cell, None
        try:
            return report_id, cell, collection.counter_layout.get_counter_indexes(answers)
        except ValueError as error:
            raise ReportRejectedError("bad_answers", str(error), cell.collection) from None

    def _resolve_cell(self, message: Message) -> tuple[Cell, Collection]:
        """Validate all of `message` except its id and answers."""
        name, revision = message.collection, message.revision
        if name not in self.revisions_by_name:
            raise ReportRejectedError("unknown_collection", f"{name[:80]!r} is not served here")
        revisions = self.revisions_by_name[name]
        if revision not in revisions:
            reason = f"revision {revision[:40]!r} of {name} has never been served here"
            raise ReportRejectedError("unknown_revision", reason, name)
        collection = revisions[revision]
        if message.headcount and not collection.headcount:
            raise ReportRejectedError("bad_answers", f"{name} does not enable `headcount`", name)
        if not message.headcount and not collection.trust_model.exposes_reports:
            reason = f"{name} has a helper, so answers must be uploaded as DAP input shares"
            raise ReportRejectedError("bad_answers", reason, name)
        validate_segments(collection, message.segments, revisions.values())
        validate_period(collection, message.period, self.today, require_ended=not message.headcount)
        return Cell.from_values(name, revision, message.period, message.segments), collection
