"""The DAP upload route: validates a report without decrypting it, and queues it."""

from collections.abc import Container, Sequence
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import msgspec

from client_sdk import Collection, protocol
from client_sdk.collection.schedule import get_utc_date
from client_sdk.collection.task import Task
from client_sdk.dap.codec import DecodeError, decode_base64url, encode_base64url
from client_sdk.dap.hpke import ENC_SIZE, TAG_SIZE
from client_sdk.dap.messages import (
    DAP_PATH_PREFIX,
    DapReport,
    encode_plaintext_input_share,
    parse_upload_prefix,
)
from client_sdk.privacy.attribute_types import OTHER
from client_sdk.vdaf.prio3 import Prio3

from ..dap.problems import PROBLEM_MEDIA_TYPE, DapProblemError, ProblemType
from ..ingest.rejections import RejectedReport
from ..ingest.responses import UploadResponse
from ..ingest.uploads import CommitContext, UploadRoute
from ..ingest.validation import ReportRejectedError, validate_period, validate_segments
from ..ingest.writer import PendingUpload
from ..storage.catalog import RevisionsByName
from ..storage.cells import Cell
from ..storage.queues import ReportQueues
from ..storage.waiting import REPORT_ID_SIZE

MAX_REPORT_BYTES = 64 * 1024  # A report of the longest vector has about 41,000.
_UPLOAD_PATH = "/tasks/<task>/reports"
_MAX_CACHED_SHAPES = 20_000
_MAX_TIMESTAMP = 1 << 37  # Some centuries before `date.max`.

# The DAP problem type for each rejection code. A device retries on all but invalidMessage and
# reportRejected.
_PROBLEM_TYPES: frozendict[str, ProblemType] = frozendict(
    malformed="invalidMessage",
    bad_period="reportRejected",
    bad_segments="reportRejected",
    period_not_over="reportTooEarly",
    unknown_revision="unrecognizedTask",
    unknown_key="outdatedConfig",
)


def _build_acknowledgement(*, is_new: bool) -> UploadResponse:
    _, body = protocol.build_response(int(is_new), int(not is_new), [])
    return UploadResponse(201, msgspec.json.encode(body))


_ACCEPTED = _build_acknowledgement(is_new=True)
_DUPLICATE = _build_acknowledgement(is_new=False)


def create_upload_route(public_keys: Container[str]) -> UploadRoute:
    """Return the route. `public_keys` are those whose private keys this server holds."""
    handler = _UploadHandler({}, date.min, public_keys)

    def store_uploads(
        commit: CommitContext, uploads: Sequence[PendingUpload]
    ) -> list[UploadResponse]:
        nonlocal handler
        if handler.catalog is not commit.revisions_by_name or handler.today != commit.today:
            handler = _UploadHandler(commit.revisions_by_name, commit.today, public_keys)
        return handler.store_uploads(commit, uploads)

    paths = [_UPLOAD_PATH, f"{DAP_PATH_PREFIX}/<path:prefix>{_UPLOAD_PATH}"]
    return UploadRoute("dap", "PUT", paths, MAX_REPORT_BYTES, store_uploads)


def index_revisions_by_task(catalog: RevisionsByName) -> dict[str, dict[str, Collection]]:
    """Return each task's revisions, newest last, by the task id that appears in a URL."""
    index: dict[str, dict[str, Collection]] = {}
    for revisions in catalog.values():
        for revision, collection in revisions.items():
            for task in collection.trust_model.tasks:
                for task_id in _list_wire_task_ids(task):
                    index.setdefault(task_id, {})[revision] = collection
    return index


@lru_cache(256)
def _list_wire_task_ids(task: Task) -> list[str]:
    return [encode_base64url(period_task.id) for period_task in task.list_period_tasks()]


class _AcceptedReport(NamedTuple):
    id: bytes
    cell: Cell
    data: bytes


class _ReportShape(NamedTuple):
    """What all reports with one upload path and day have in common."""

    cell: Cell
    config_ids: tuple[int, ...]
    sizes: tuple[int, ...]


class _UploadHandler:
    """Validates uploads against one catalog version on one day, so it can cache the results."""

    def __init__(self, catalog: RevisionsByName, today: date, public_keys: Container[str]) -> None:
        self.catalog, self.today, self._public_keys = catalog, today, public_keys
        self._revisions_by_task = index_revisions_by_task(catalog)
        self._get_shape = lru_cache(_MAX_CACHED_SHAPES)(self._compute_shape)

    def store_uploads(
        self, commit: CommitContext, uploads: Sequence[PendingUpload]
    ) -> list[UploadResponse]:
        results = [self._validate_upload(commit, upload) for upload in uploads]
        # Reversed, so that the first of two reports with one id is stored.
        reports = {r.id: r for r in reversed(results) if isinstance(r, _AcceptedReport)}
        day = self.today.isoformat()
        new_ids = commit.tx.add_reports({r.id: (r.id, r.cell, []) for r in reports.values()}, day)
        ReportQueues(commit.tx.db).add_reports([reports[new_id] for new_id in new_ids], day)

        def acknowledge_report(report: _AcceptedReport) -> UploadResponse:
            is_new = report.id in new_ids
            new_ids.discard(report.id)
            commit.outcomes[report.cell.collection, "accepted" if is_new else "duplicate"] += 1
            return _ACCEPTED if is_new else _DUPLICATE

        return [acknowledge_report(r) if isinstance(r, _AcceptedReport) else r for r in results]

    def _validate_upload(
        self, commit: CommitContext, upload: PendingUpload
    ) -> _AcceptedReport | UploadResponse:
        """Return the report or, if it is invalid, the error response."""
        task_id, prefix = upload.path_arguments["task"], upload.path_arguments.get("prefix", "")
        try:
            return self._parse_report(task_id, prefix, upload.lines[0])
        except DecodeError as error:
            code, message = "malformed", f"not a report of this task: {error}"
        except ReportRejectedError as error:
            code, message = error.code, error.message
        revisions = self._revisions_by_task.get(task_id, {})
        name = next((collection.name for collection in revisions.values()), "")
        report_id, revision = upload.lines[0][:REPORT_ID_SIZE].hex(), prefix.partition("/")[0]
        commit.rejections.append(RejectedReport(name, code, report_id, name, revision))
        problem = DapProblemError(_PROBLEM_TYPES[code], message[:300], task_id if name else None)
        return UploadResponse(problem.status, problem.encode(), content_type=PROBLEM_MEDIA_TYPE)

    def _parse_report(self, task_id: str, prefix: str, body: bytes) -> _AcceptedReport:
        if task_id not in self._revisions_by_task:
            raise ReportRejectedError("unknown_revision", "no registered revision has this task")
        metadata, leader_share, helper_share = DapReport.decode(body)
        shape = self._get_shape(task_id, prefix, get_utc_date(min(metadata.time, _MAX_TIMESTAMP)))
        if (leader_share.config_id, helper_share.config_id) != shape.config_ids:
            message = "the input shares are not encrypted to this task's keys"
            raise ReportRejectedError("unknown_key", message)
        sizes = (
            len(metadata.public_share),
            *(len(leader_share.enc), len(leader_share.payload)),
            *(len(helper_share.enc), len(helper_share.payload)),
        )
        if sizes != shape.sizes:
            raise DecodeError("a share has the wrong size")
        return _AcceptedReport(metadata.id, shape.cell, body)

    def _compute_shape(self, task_id: str, prefix: str, day: date) -> _ReportShape:
        revisions = self._revisions_by_task[task_id]
        revision, path_segments = parse_upload_prefix(prefix) if prefix else ([*revisions][-1], {})
        if revision not in revisions:
            message = f"revision {revision[:40]!r} of this task is not registered"
            raise ReportRejectedError("unknown_revision", message)
        collection = revisions[revision]
        task = collection.get_task()
        if task.leader_key not in self._public_keys:
            raise ReportRejectedError("unknown_key", "this server lacks the task's private key")
        segments = dict.fromkeys(collection.segments, OTHER) | path_segments
        validate_segments(collection, segments, self.catalog[collection.name].values())
        period = self._get_period_label(collection, task_id, day)

        prio3 = Prio3(task.length, task.chunk_length)
        overhead = len(encode_plaintext_input_share(b"")) + TAG_SIZE
        return _ReportShape(
            Cell.from_values(collection.name, revision, period, segments),
            tuple(decode_base64url(key)[0] for key in (task.leader_key, task.helper_key)),
            (
                prio3.public_share_size,
                *(ENC_SIZE, prio3.leader_share_size + overhead),
                *(ENC_SIZE, prio3.helper_share_size + overhead),
            ),
        )

    def _get_period_label(self, collection: Collection, task_id: str, day: date) -> str:
        if day > self.today:
            raise ReportRejectedError("period_not_over", "the report's time is in the future")
        period = collection.schedule.get_period_index(day)
        label = collection.schedule.format_period(period)
        validate_period(collection, label, self.today)
        if encode_base64url(collection.get_task().get_period_task(period).id) != task_id:
            raise ReportRejectedError("bad_period", f"this task does not cover period {label}")
        return label
