"""The response types that the OpenAPI document describes, besides the result rows."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from client_sdk import protocol
from client_sdk.collection.schedule import PERIOD_UNITS

from ..estimation.rows import Count


class ErrorResponse(Struct):
    """The body of an error response."""

    error: str


class ProblemDetails(Struct):
    """A DAP error, as RFC 9457 problem details."""

    type: str
    status: int
    detail: str
    taskid: str = ""


class LineRejection(Struct):
    """Why one line of an upload was rejected."""

    line: Annotated[int, Meta(ge=1)]
    code: Annotated[str, Meta(extra_json_schema={"enum": list(protocol.RETRYABLE_BY_CODE)})]
    message: str
    retry: Annotated[bool, Meta(description="A later retry can succeed.")]


class UploadSummary(Struct):
    """The outcome of an upload."""

    accepted: Count
    duplicates: Count
    rejected: list[LineRejection]


class RevisionSummary(Struct):
    """One revision of a collection."""

    revision: str
    reports: Count
    definition: Annotated[dict[str, Any], Meta(description="The collection file.")]
    resolved: Annotated[
        dict[str, Any], Meta(description="The hashed form. Its thresholds need 64 bits.")
    ]


class CollectionSummary(Struct):
    """A collection, described by its current revision."""

    name: str
    period: Annotated[str, Meta(extra_json_schema={"enum": list(PERIOD_UNITS)})]
    epsilon: Annotated[
        float, Meta(description="One report's privacy loss, without aggregate noise.")
    ]
    budget: float
    revision: Annotated[str, Meta(description="The most recently served revision.")]
    reports: Count
    meanings: Annotated[dict[str, str], Meta(description="What each attribute estimates.")]
    revisions: list[RevisionSummary]
