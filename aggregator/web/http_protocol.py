"""An HTTP/1.1 protocol with resource limits. This is the only use of uvicorn's internals."""

from collections import OrderedDict
from functools import partial
from itertools import chain
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from ..ingest.responses import UploadResponse
from .asgi_app import AsgiApp, encode_headers
from .base_app import SMALL_BODY_BYTES

STALL_TIMEOUT_SECONDS = 10
SHUTDOWN_TIMEOUT_SECONDS = 10
_MAX_FRAMING_BYTES = 64 * 1024  # Consecutive non-body bytes: a URL and headers, or chunk framing.
_MAX_HEADER_COUNT = 100
_MAX_PIPELINED_REQUESTS = 32


class BoundedHttpProtocol(HttpToolsProtocol):
    """Limits the resources that a stalled client can hold, which no uvicorn setting does.

    uvicorn's keep-alive timeout starts only after a response and is cancelled by the next byte,
    and `limit_connection_max_age` acts only on a response, so headers have no timeout. Its
    httptools parser buffers headers and pipelined requests without limit. `limit_concurrency`
    refuses the new client and not the stalled one. A wrapper around the protocol would see the
    bytes, but not the request boundaries.
    """

    # Set once by `run_server`.
    asgi_app: ClassVar[AsgiApp]
    max_connection_count: ClassVar[int]

    _open_connections: ClassVar[OrderedDict[BoundedHttpProtocol, None]] = OrderedDict()
    _is_parsing = False
    _deferred_cycle: RequestResponseCycle | None = None
    _framing_bytes = 0
    _earlier_cycles: tuple[RequestResponseCycle, ...] = ()  # Pipelined ahead of `self.cycle`.
    _idle_state: tuple[object, int] | None = None  # The state at the last stall check.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._check_stalled()
        connections = self._open_connections
        connections[self] = None
        if len(connections) > self.max_connection_count:
            # Evict the oldest. Refusing the new one would leave the server to stalled clients.
            oldest = next(c for c in connections if c is self or not c._is_awaiting_response())
            del connections[oldest]
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stall_timer.cancel()
        self._open_connections.pop(self, None)
        # uvicorn marks only the last request, and the earlier ones would log write errors.
        for cycle in self._earlier_cycles:
            cycle.disconnected = True
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._framing_bytes += len(data)
        self._deferred_cycle, self._is_parsing = None, True
        super().data_received(data)
        self._is_parsing = False
        if self._deferred_cycle and not self._try_fast_path(self._deferred_cycle):
            super()._start_asgi_task(self._deferred_cycle, self.app)
        exceeds_limit = (
            self._framing_bytes > _MAX_FRAMING_BYTES or len(self.headers or ()) > _MAX_HEADER_COUNT
        )
        if exceeds_limit and not self.transport.is_closing():
            self.send_400_response("The URL or the headers are too long.")

    def on_headers_complete(self) -> None:
        # A request that arrives in one read would start before `data_received` checks its size.
        # uvicorn responds with 400 to an exception from this callback.
        size = len(self.url) + sum(map(len, chain.from_iterable(self.headers)))
        if size > _MAX_FRAMING_BYTES or len(self.headers) > _MAX_HEADER_COUNT:
            raise ValueError(f"{len(self.headers)} headers of {size} bytes exceed the limit")
        # uvicorn appends trailers to this list, where one could spoof a proxy's X-Forwarded-For.
        self.scope["headers"] = self.headers.copy()
        if self.cycle and not self.cycle.response_complete:
            unfinished = (cycle for cycle in self._earlier_cycles if not cycle.response_complete)
            self._earlier_cycles = (*unfinished, self.cycle)
            if len(self._earlier_cycles) > _MAX_PIPELINED_REQUESTS:
                raise ValueError(f"more than {_MAX_PIPELINED_REQUESTS} pipelined requests")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing_bytes = 0
        super().on_message_complete()

    def shutdown(self) -> None:
        if self.cycle and self.cycle.more_body:
            self.transport.abort()  # Nothing was acknowledged, so the client will retry.
        else:
            super().shutdown()
            # Abort before uvicorn's own deadline, at which it would respond with 500.
            self.loop.call_later(SHUTDOWN_TIMEOUT_SECONDS, self.transport.abort)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        if self._is_parsing:  # The body may follow in the same read.
            self._deferred_cycle = cycle
        else:
            super()._start_asgi_task(cycle, app)

    def _try_fast_path(self, cycle: RequestResponseCycle) -> bool:
        """Submit a small, complete upload without an ASGI task. This saves a fifth of its CPU."""
        if cycle.more_body or len(cycle.body) > SMALL_BODY_BYTES:
            return False
        if self.transport.get_write_buffer_size():  # Only a task can wait on backpressure.
            return False
        on_response = partial(self._write_response, cycle)
        return self.asgi_app.try_submit_upload(cycle.scope, bytes(cycle.body), on_response)

    def _write_response(self, cycle: RequestResponseCycle, response: UploadResponse) -> None:
        if self.transport.is_closing():
            return
        headers = self.server_state.default_headers + encode_headers(response)
        if not cycle.keep_alive:
            headers.append((b"connection", b"close"))
        lines = [STATUS_LINE[response.status], *(b"%b: %b\r\n" % header for header in headers)]
        self.transport.write(b"".join([*lines, b"\r\n", response.body]))
        cycle.response_started = cycle.response_complete = True
        if not cycle.keep_alive:
            self.transport.close()
        self.on_response_complete()

    def _is_awaiting_response(self) -> bool:
        return bool(self.cycle and not self.cycle.more_body and not self.cycle.response_started)

    def _check_stalled(self) -> None:
        """Abort the connection if it is waiting on the client, unchanged since the last check."""
        unsent_bytes = self.transport.get_write_buffer_size()
        is_processing = self.cycle and not self.cycle.response_complete and not unsent_bytes
        if not is_processing and self._idle_state == (self.cycle, unsent_bytes):
            self.transport.abort()
        self._idle_state = None if is_processing else (self.cycle, unsent_bytes)
        self._stall_timer = self.loop.call_later(STALL_TIMEOUT_SECONDS, self._check_stalled)
