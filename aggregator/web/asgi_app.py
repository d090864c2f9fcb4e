"""The ASGI app of the production server.

It reads request bodies on the event loop, so that a stalled client holds no thread. Uploads go
directly to the writer, and all other requests go to Flask.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from a2wsgi import WSGIMiddleware
from flask import Flask
from werkzeug.exceptions import HTTPException

from client_sdk.protocol import MAX_REQUEST_BYTES

from ..ingest.rate_limit import HTTP_VERSION_KEY
from ..ingest.responses import UploadResponse
from ..ingest.uploads import UploadRoute
from .base_app import MISSING_TOKEN_MESSAGE, MONITORING_PATHS, SMALL_BODY_BYTES, get_server_context
from .upload_views import CORS_HEADERS

type Scope = Any
type Receive = Callable[[], Awaitable[Any]]
type Send = Callable[[Any], Awaitable[None]]
type RawHeaders = Sequence[tuple[bytes, bytes]]
type ResponseCallback = Callable[[UploadResponse], object]

BODY_TIMEOUT_SECONDS = 30
# Only bodies over SMALL_BODY_BYTES count, so stalled large ones cannot block a device's report.
_MAX_BUFFERED_BYTES = 8 * MAX_REQUEST_BYTES
_MAX_POOL_REQUESTS = 256  # Running or queued in one thread pool.
_DRAIN_TIMEOUT_SECONDS = 10
_RAW_CORS_HEADERS = [(k.lower().encode(), v.encode()) for k, v in CORS_HEADERS.items()]


class _RequestRefusedError(Exception):
    """The request is refused before it reaches the writer or Flask."""

    def __init__(self, response: UploadResponse, *, has_unread_body: bool = True) -> None:
        self.response = response
        self.has_unread_body = has_unread_body


class _WsgiPool:
    """A thread pool that runs the Flask app, and its number of running or queued requests."""

    def __init__(self, app: Flask, thread_count: int) -> None:
        self.handle_request = WSGIMiddleware(app, workers=thread_count)  # type: ignore[arg-type]
        self.request_count = 0


class AsgiApp:
    """Wraps a Flask app that was built by `ServerContext.create_flask_app`."""

    def __init__(self, app: Flask) -> None:
        self._context = get_server_context(app)
        self._routes = self._context.uploads.routes if self._context.uploads else {}
        self._url_adapter = app.url_map.bind("")
        self._static_routes = {
            (route.method, rule): route
            for route in self._routes.values()
            for rule in route.rules
            if "<" not in rule
        }
        self._default_pool = _WsgiPool(app, 8)
        # Separate pools, so that slow reads do not fail a health check or delay a browser upload.
        self._monitoring_pools = {path: _WsgiPool(app, 2) for path in MONITORING_PATHS}
        self._preflight_pool = _WsgiPool(app, 1)
        # These routes wait for the helper, also after their client has disconnected.
        self._helper_pool = _WsgiPool(app, 2)
        self._buffered_bytes = 0
        self._ready_responses: deque[tuple[ResponseCallback, UploadResponse]] = deque()
        self._is_dispatch_scheduled = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = _decode_headers(scope)
        route, path_arguments = self._match_upload_route(scope["method"], scope["path"])
        uploads = self._context.uploads
        cors_headers = _RAW_CORS_HEADERS if route and "origin" in headers else ()
        try:
            body = await self._read_body(receive, headers, self._get_body_limit(route, headers))
            if route and body == b"" and "upgrade" in headers:
                # The parser skipped the body. A `malformed` rejection would lose the report.
                message = "send reports over HTTP/1.1, with no Upgrade header"
                response = UploadResponse.from_error(400, message)
                raise _RequestRefusedError(response, has_unread_body=False)
        except _RequestRefusedError as error:
            (uploads if route and uploads else self._context.metrics).count_refusal(error.response)
            await _send_refusal(receive, send, error, cors_headers)
            return
        if body is None:
            return
        if not (route and uploads):
            await self._forward_to_flask(scope, body, send)
            return
        future: asyncio.Future[UploadResponse] = asyncio.get_running_loop().create_future()
        callback = self._bind_to_loop(
            lambda result: None if future.done() else future.set_result(result)
        )
        uploads.submit_upload(route, path_arguments, _get_peer(scope), headers, body, callback)
        await _send_response(send, await future, cors_headers)

    def try_submit_upload(self, scope: Scope, body: bytes, on_response: ResponseCallback) -> bool:
        """Submit a fully received request without an ASGI task.

        Returns False unless the request is an upload that has a body and needs no CORS headers.
        """
        route, path_arguments = self._match_upload_route(scope["method"], scope["path"])
        headers, uploads = _decode_headers(scope), self._context.uploads
        if not (route and uploads and body) or "origin" in headers:
            return False
        callback = self._bind_to_loop(on_response)
        uploads.submit_upload(route, path_arguments, _get_peer(scope), headers, body, callback)
        return True

    def _get_body_limit(self, route: UploadRoute | None, headers: Mapping[str, str]) -> int:
        max_bytes = (route or self._context).max_body_bytes
        if route or max_bytes <= SMALL_BODY_BYTES:
            return max_bytes
        # Except in an upload, only an authenticated client may make the server buffer a large body.
        if self._context.authorizes_header(headers.get("authorization", "")):
            return max_bytes
        if _get_content_length(headers) > SMALL_BODY_BYTES:
            raise _RequestRefusedError(UploadResponse.from_error(401, MISSING_TOKEN_MESSAGE))
        return SMALL_BODY_BYTES

    def _match_upload_route(
        self, method: str, path: str
    ) -> tuple[UploadRoute | None, Mapping[str, str]]:
        """Return the upload route of a request, if any, and its path arguments."""
        if route := self._static_routes.get((method, path)):
            return route, {}
        try:
            endpoint, path_arguments = self._url_adapter.match(path, method)
        except HTTPException:
            return None, {}
        route = self._routes.get(endpoint)
        return route if route and route.method == method else None, path_arguments

    def _select_pool(self, method: str, path: str) -> _WsgiPool:
        if method == "OPTIONS":
            return self._preflight_pool
        if path.endswith(("/collect", "/check")):
            return self._helper_pool
        return self._monitoring_pools.get(path, self._default_pool)

    async def _forward_to_flask(self, scope: Scope, body: bytes, send: Send) -> None:
        pool = self._select_pool(scope["method"], scope["path"])
        counted_bytes = len(body) if len(body) > SMALL_BODY_BYTES else 0
        is_buffer_full = (
            counted_bytes and self._buffered_bytes + counted_bytes > _MAX_BUFFERED_BYTES
        )
        if pool.request_count >= _MAX_POOL_REQUESTS or is_buffer_full:
            await _send_response(send, UploadResponse.for_overload(), ())
            return

        async def replay_body() -> Any:
            return {"type": "http.request", "body": body, "more_body": False}

        pool.request_count += 1
        self._buffered_bytes += counted_bytes
        try:
            # Only a shutdown cancels the task, and it has already closed the connection.
            with suppress(asyncio.CancelledError):
                await pool.handle_request(scope, replay_body, send)
        finally:
            pool.request_count -= 1
            self._buffered_bytes -= counted_bytes

    async def _read_body(
        self, receive: Receive, headers: Mapping[str, str], max_bytes: int
    ) -> bytes | None:
        """Return the request body, or None if the client has disconnected."""
        if _get_content_length(headers) > max_bytes:
            raise _RequestRefusedError(UploadResponse.for_oversized_body(max_bytes))
        body, counted_bytes = bytearray(), 0
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while (event := await receive())["type"] == "http.request":
                    body += event["body"]
                    if len(body) > max_bytes:
                        response = UploadResponse.for_oversized_body(max_bytes)
                        raise _RequestRefusedError(response, has_unread_body=event["more_body"])
                    if not event["more_body"]:
                        return bytes(body)
                    if len(body) > SMALL_BODY_BYTES:
                        self._buffered_bytes += len(body) - counted_bytes
                        counted_bytes = len(body)
                        if self._buffered_bytes > _MAX_BUFFERED_BYTES:
                            raise _RequestRefusedError(UploadResponse.for_overload())
        except TimeoutError:
            message = f"the body was not received within {BODY_TIMEOUT_SECONDS} seconds"
            response = UploadResponse.from_error(408, message)
            raise _RequestRefusedError(response, has_unread_body=False) from None
        finally:
            self._buffered_bytes -= counted_bytes
            body.clear()  # An exception's traceback would retain it while the rest is drained.
        return None

    def _bind_to_loop(self, callback: ResponseCallback) -> ResponseCallback:
        """Return a thread-safe function that runs `callback` on the current event loop."""
        return partial(self._enqueue_response, asyncio.get_running_loop(), callback)

    def _enqueue_response(
        self, loop: asyncio.AbstractEventLoop, callback: ResponseCallback, response: UploadResponse
    ) -> None:
        """Runs on the writer thread, and wakes the event loop once for each commit group."""
        self._ready_responses.append((callback, response))
        if not self._is_dispatch_scheduled and not loop.is_closed():
            self._is_dispatch_scheduled = True
            loop.call_soon_threadsafe(self._dispatch_responses)

    def _dispatch_responses(self) -> None:
        self._is_dispatch_scheduled = False
        while self._ready_responses:
            callback, response = self._ready_responses.popleft()
            callback(response)


def encode_headers(response: UploadResponse) -> list[tuple[bytes, bytes]]:
    headers = [
        (b"content-type", response.content_type.encode()),
        (b"content-length", b"%d" % len(response.body)),
    ]
    if response.retry_after:
        headers.append((b"retry-after", b"%d" % response.retry_after))
    return headers


def _decode_headers(scope: Scope) -> dict[str, str]:
    headers = {HTTP_VERSION_KEY: scope["http_version"]}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    return headers


def _get_content_length(headers: Mapping[str, str]) -> int:
    # The parser allows any number of leading zeros, but `int` limits the number of digits.
    return int(headers.get("content-length", "").lstrip("0") or 0)


def _get_peer(scope: Scope) -> str:
    return str(scope["client"][0]) if scope["client"] else ""


async def _send_headers(send: Send, response: UploadResponse, extra_headers: RawHeaders) -> None:
    headers = [*encode_headers(response), *extra_headers]
    await send({"type": "http.response.start", "status": response.status, "headers": headers})


async def _send_response(send: Send, response: UploadResponse, extra_headers: RawHeaders) -> None:
    await _send_headers(send, response, extra_headers)
    await send({"type": "http.response.body", "body": response.body})


async def _send_refusal(
    receive: Receive, send: Send, error: _RequestRefusedError, extra_headers: RawHeaders
) -> None:
    """Send the error's response, drain the request body and close the connection."""
    await _send_headers(send, error.response, [*extra_headers, (b"connection", b"close")])
    await send({"type": "http.response.body", "body": error.response.body, "more_body": True})
    # Closing with unread data resets the connection, and the client would not see the response.
    has_unread_body = error.has_unread_body
    with suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
            while has_unread_body:
                has_unread_body = (await receive()).get("more_body", False)
    await send({"type": "http.response.body"})
