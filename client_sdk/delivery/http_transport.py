"""Sends one message as one HTTP request, with no identifying headers.

This module imports `requests`, so it is loaded only when a message is due.
"""

# `http.client` and `typing` would import `email.parser` and `inspect` on the upload thread.
import email.parser  # noqa: F401
import encodings.idna
import inspect  # noqa: F401
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPConnection
from typing import Any
from urllib.request import getproxies_environment

import requests
from requests.adapters import HTTPAdapter
from requests.utils import should_bypass_proxies

from ..protocol import UploadOutcome, UploadRequest, parse_response
from ..runtime.deadline import UploadDeadline
from ..runtime.threads import start_nested_thread

encodings.idna.getregentry()  # `getaddrinfo` would import this codec on the upload thread.

# The limits for each of a host's addresses. They leave time for the next, as when IPv6 is broken.
_MAX_CONNECT_SECONDS, _MAX_CONNECT_FRACTION = 2, 0.75
_MAX_RESPONSE_BYTES = 16_384
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_ROUTING_HEADERS = (b"host", b"proxy-authorization")  # `requests` derives these from URLs.


def send_message(
    url: str, message: UploadRequest, on_connected: Callable[[], None], deadline: UploadDeadline
) -> UploadOutcome:
    """Send `message`, and close the connection by `deadline`.

    `on_connected` is called just before the request is written. If it raises, nothing is sent.
    """
    headers = {
        "Accept-Encoding": "identity",
        "Content-Length": str(len(message.body)),
        "Content-Type": message.content_type,
        "User-Agent": "twocoins",
    }
    try:
        # `Session.request` would add .netrc credentials and follow redirects.
        request = requests.Request(message.method, url + message.path, headers, data=message.body)
        deadline.start_stage()
        connect_timeout = _MAX_CONNECT_FRACTION * deadline.get_remaining_seconds()
        adapter = _StrictAdapter(headers, message.body, on_connected, deadline)
        with (
            closing(adapter),
            adapter.send(
                request.prepare(),
                stream=True,
                timeout=(min(_MAX_CONNECT_SECONDS, connect_timeout), None),
                verify=next(filter(None, map(os.environ.get, _CA_VARIABLES)), True),
                proxies=_get_proxies(url),
            ) as response,
        ):
            body = response.raw.read(_MAX_RESPONSE_BYTES, decode_content=False)
            return parse_response(response.status_code, body, _parse_retry_after(response))
    except Exception as error:  # For example, a bad CA path raises OSError.
        return UploadOutcome.from_exception(error)


class _StrictAdapter(HTTPAdapter):
    """Writes only the given headers, and closes the connection at a deadline.

    Tracing libraries add headers by patching every layer from `requests` to `http.client`, so the
    request head is rebuilt at the socket.
    """

    def __init__(
        self,
        headers: dict[str, str],
        body: bytes,
        on_connected: Callable[[], None],
        deadline: UploadDeadline,
    ) -> None:
        super().__init__()
        self._header_lines = [f"{name}: {value}".encode() for name, value in headers.items()]
        self._body, self._on_connected = body, on_connected
        self._deadline, self._closed = deadline, threading.Event()

    def close(self) -> None:
        self._closed.set()
        super().close()

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Install the connection class. Every version of `requests` passes its pool to this."""

        def write_request(connection: HTTPConnection, data: bytes) -> None:
            if connection.sock is None:
                connection.connect()
            self._deadline.start_stage()
            connection.sock.sendall(
                data if data == self._body else self._rebuild_request_head(data)
            )

        base_class = conn.ConnectionCls

        def open_socket(connection: HTTPConnection) -> socket.socket:
            sock: socket.socket = base_class._new_conn(connection)
            sock.settimeout(None)  # The watchdog enforces the deadline from here on.
            with suppress(TimeoutError):  # The watchdog closes a connection that came too late.
                self._deadline.start_stage()
            self._start_watchdog(sock.dup())  # Wrapping `sock` in TLS detaches it.
            return sock

        methods = {"send": write_request, "_new_conn": open_socket}
        conn.ConnectionCls = type("Connection", (base_class,), methods)
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]

    def _start_watchdog(self, sock: socket.socket) -> None:
        try:
            start_nested_thread(lambda: self._shut_down_at_deadline(sock))
        except RuntimeError:  # The process is exiting, which closes the connection.
            sock.close()

    def _shut_down_at_deadline(self, sock: socket.socket) -> None:
        """Enforce the deadline. A socket timeout restarts with each byte that a server sends."""
        with sock, suppress(OSError):
            self._deadline.wait_for_event(self._closed)
            sock.shutdown(socket.SHUT_RDWR)

    def _rebuild_request_head(self, head: bytes) -> bytes:
        request_line, *lines = head.splitlines()
        header_lines = [
            line for line in lines if line.partition(b":")[0].lower() in _ROUTING_HEADERS
        ]
        if not request_line.startswith(b"CONNECT "):  # CONNECT only opens a proxy tunnel.
            self._on_connected()
            header_lines += self._header_lines
        return b"\r\n".join([request_line, *header_lines, b"", b""])


def _get_proxies(url: str) -> dict[str, str]:
    """Read proxies from the environment only: macOS's system lookup can crash a forked child."""
    proxies = getproxies_environment()
    return proxies if proxies and not should_bypass_proxies(url, None) else {}


def _parse_retry_after(response: requests.Response) -> float:
    """Return the delay in seconds. urllib3's parser would cap it at six hours."""
    value = response.headers.get("Retry-After", "").strip()
    if retry_date := parsedate_tz(value):
        return max(0, mktime_tz(retry_date) - time.time())
    return float(value) if value.isdecimal() else 0
