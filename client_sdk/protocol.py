"""The JSON wire format: reports, responses and rejection codes. docs/protocol.md specifies it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

from .dap.version import PROBLEM_TYPE_PREFIX
from .privacy.attribute_types import Answer
from .typing_shim import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .collection.collection import Collection

REPORTS_PATH = "/v1/reports"
JSON_MEDIA_TYPE = "application/json"
JSON_LINES_MEDIA_TYPE = "application/x-ndjson"
MAX_REQUEST_BYTES = 16 * 1024 * 1024
MAX_REPORTS_PER_REQUEST = 10_000
# After any other DAP error, the device resends the same bytes later.
_PERMANENT_PROBLEM_TYPES = ("invalidMessage", "reportRejected")
_MAX_ERROR_LENGTH = 300

RETRYABLE_BY_CODE = {
    "malformed": False,
    "unknown_collection": True,
    "unknown_revision": True,
    "bad_period": False,
    "period_not_over": True,
    "bad_segments": False,
    "bad_answers": False,
}


class UploadRequest(NamedTuple):
    """A complete HTTP request. `path` is relative to the aggregator's URL."""

    method: str
    path: str
    content_type: str
    body: bytes


class UploadOutcome(NamedTuple):
    """The result of one attempt to upload one report."""

    is_final: bool  # The aggregator has accepted the report, or never will.
    error: str | None = None
    retry_after: float = 0
    is_from_aggregator: bool = True

    @classmethod
    def from_exception(cls, error: Exception) -> UploadOutcome:
        message = f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH]
        return cls(False, message, is_from_aggregator=False)


def build_json_request(body: str) -> UploadRequest:
    return UploadRequest("POST", REPORTS_PATH, JSON_MEDIA_TYPE, body.encode())


def encode_report(
    collection: Collection,
    answers: Mapping[str, Answer],
    period: int = 0,
    segments: Mapping[str, str] | None = None,
) -> str:
    """Return a JSON report, with a new random id, of `answers` that are already randomized."""
    return _encode_message({"answers": answers}, collection, period, segments)


def build_headcount_request(
    collection: Collection, period: int, segments: Mapping[str, str]
) -> UploadRequest:
    """Return the headcount for a sampled period. Its id is independent of the report's."""
    return build_json_request(_encode_message({"headcount": True}, collection, period, segments))


def build_rejection(line: int, code: str, message: str) -> dict[str, Any]:
    return {"line": line, "code": code, "message": message, "retry": RETRYABLE_BY_CODE[code]}


def build_response(
    accepted: int, duplicates: int, rejected: list[Any]
) -> tuple[int, dict[str, Any]]:
    """Return the HTTP status and body of the response to an upload."""
    status = 422 if rejected and not accepted and not duplicates else 200
    return status, {"accepted": accepted, "duplicates": duplicates, "rejected": rejected}


def parse_response(status: int, body: bytes, retry_after: float = 0) -> UploadOutcome:
    """Interpret a response. Only the aggregator's own can be final, not a captive portal's 200."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    match status, document:
        case 200 | 201, {
            "accepted": int(accepted),
            "duplicates": int(duplicates),
            "rejected": [],
        } if accepted + duplicates == 1:
            return UploadOutcome(is_final=True)
        case 400, {"type": str(problem_uri)} if problem_uri.startswith(PROBLEM_TYPE_PREFIX):
            problem_type = problem_uri.removeprefix(PROBLEM_TYPE_PREFIX)
            is_final = problem_type in _PERMANENT_PROBLEM_TYPES
            reason = f"{problem_type}: {document.get('detail', '')}"
        case 422, {"accepted": 0, "rejected": [{"message": str(reason), "retry": bool(retry)}]}:
            is_final = not retry
        case _:
            error = f"HTTP {status} without an acknowledgement"
            return UploadOutcome(False, error, retry_after, is_from_aggregator=False)
    return UploadOutcome(is_final, f"rejected: {reason[:_MAX_ERROR_LENGTH]}", retry_after)


def _encode_message(
    content: dict[str, object],
    collection: Collection,
    period: int,
    segments: Mapping[str, str] | None,
) -> str:
    message = content | {
        "collection": collection.name,
        "id": os.urandom(16).hex(),
        "period": collection.schedule.format_period(period),
        "revision": collection.revision,
    }
    if segments:
        message["segments"] = segments
    return json.dumps(message, sort_keys=True, separators=(",", ":"))
