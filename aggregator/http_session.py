"""An HTTP session with a deadline for a whole request."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import requests
from requests.adapters import HTTPAdapter


class DeadlineSession(requests.Session):
    """Adds `enforce_deadline`: requests' timeouts restart at every byte that is received."""

    def __init__(self) -> None:
        super().__init__()
        self._adapter = _SocketTrackingAdapter()
        self.mount("http://", self._adapter)
        self.mount("https://", self._adapter)

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Follow no redirect. With only `allow_redirects=False`, requests still parses Location
        and buffers the whole body."""

    @contextmanager
    def enforce_deadline(self, timeout_seconds: float) -> Iterator[None]:
        """Abort the session's connections after `timeout_seconds`, and raise TimeoutError."""
        self._adapter.is_aborted = False
        timer = threading.Timer(timeout_seconds, self._adapter.abort_connections)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if self._adapter.is_aborted:  # Also without an error: the response may be truncated.
                raise TimeoutError


class _SocketTrackingAdapter(HTTPAdapter):
    """Records the socket of each connection that it opens."""

    def __init__(self) -> None:
        super().__init__()
        self.sockets: list[socket.socket] = []
        self.is_aborted = False

    def abort_connections(self) -> None:
        self.is_aborted = True
        for connection in self.sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        adapter = self

        class TrackedConnection(type(pool).ConnectionCls):  # type: ignore[misc]
            def connect(self) -> None:
                super().connect()
                adapter.sockets = [s for s in [*adapter.sockets, self.sock] if s.fileno() >= 0]
                if adapter.is_aborted:  # The deadline passed while it was connecting.
                    adapter.abort_connections()

        pool.ConnectionCls = TrackedConnection
        return pool
