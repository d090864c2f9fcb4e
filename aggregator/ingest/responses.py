"""The response to an upload, independent of whether ASGI or WSGI sends it."""

from typing import NamedTuple, Self

import msgspec

from client_sdk.protocol import JSON_MEDIA_TYPE

RETRY_AFTER_SECONDS = 30
# Replaces the exception's message, which may disclose the database host to an anonymous client.
DATABASE_UNAVAILABLE_MESSAGE = "the database is unavailable; try again later"


class UploadResponse(NamedTuple):
    """An HTTP status and body, with an optional Retry-After in seconds."""

    status: int
    body: bytes
    retry_after: int | None = None
    content_type: str = JSON_MEDIA_TYPE

    @classmethod
    def from_error(cls, status: int, message: str, retry_after: int | None = None) -> Self:
        return cls(status, msgspec.json.encode({"error": message}), retry_after)

    @classmethod
    def for_oversized_body(cls, max_bytes: int) -> Self:
        return cls.from_error(413, f"the body exceeds {max_bytes:,} bytes; split it")

    @classmethod
    def for_overload(cls) -> Self:
        return cls.from_error(503, "the server is overloaded; try again later", RETRY_AFTER_SECONDS)

    @classmethod
    def for_database_outage(cls) -> Self:
        return cls.from_error(503, DATABASE_UNAVAILABLE_MESSAGE, RETRY_AFTER_SECONDS)
