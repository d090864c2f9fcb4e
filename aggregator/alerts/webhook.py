"""Posts to the webhook. Its URL is a credential, so no message or log record may contain it."""

import logging
from contextvars import ContextVar

import requests

from client_sdk.protocol import JSON_MEDIA_TYPE

from ..errors import InputError
from ..http_session import DeadlineSession

TIMEOUT_SECONDS = 10  # For a whole request.

_is_posting = ContextVar("is_posting", default=False)
for _logger_name in "urllib3.connection", "urllib3.connectionpool":  # Both log request paths.
    logging.getLogger(_logger_name).addFilter(lambda _: not _is_posting.get())


class WebhookError(Exception):
    """The receiver did not acknowledge a request."""


class Webhook:
    """An HTTP endpoint that receives JSON."""

    def __init__(self, url: str) -> None:
        try:
            self._url = requests.Request("POST", url.strip()).prepare().url or ""
        except ValueError:
            self._url = ""
        if not self._url.startswith(("https://", "http://")):
            raise InputError("TWOCOINS_WEBHOOK_URL must be a URL that starts with https://")

    def post_json(self, document: str) -> None:
        """Raise WebhookError unless the response has a 2xx status. Its body is not read."""
        try:
            with (
                _is_posting.set(True),
                DeadlineSession() as session,
                session.enforce_deadline(TIMEOUT_SECONDS),
                session.post(
                    self._url,
                    document.encode(),
                    headers={"Content-Type": JSON_MEDIA_TYPE},
                    timeout=TIMEOUT_SECONDS,
                    allow_redirects=False,
                    stream=True,
                ) as response,
            ):
                status = response.status_code
        except (OSError, ValueError) as error:
            raise WebhookError(type(error).__name__) from None
        if not 200 <= status < 300:
            raise WebhookError(f"HTTP {status}")
