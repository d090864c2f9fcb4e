"""The production server: the listening socket, uvicorn's configuration and graceful shutdown."""

import errno
import gc
import logging
import os
import signal
import socket
import sys
import threading
lazy import resource  # Not available on Windows.

import uvicorn
from flask import Flask

from ..errors import InputError
from . import http_protocol
from .asgi_app import AsgiApp
from .base_app import get_server_context
from .http_protocol import BoundedHttpProtocol

_MAX_OPEN_FILES = 10_000
_LISTEN_BACKLOG = 4096
_EXIT_TIMEOUT_SECONDS = 2


def create_listener(host: str, port: int) -> socket.socket:
    """Bind and listen. Call it first, so that an InputError leaves no database behind."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=_LISTEN_BACKLOG)
    except (OSError, UnicodeError) as error:
        error_number = getattr(error, "errno", None) or 0
        if error_number == errno.EADDRINUSE:
            raise InputError(
                f"port {port} is in use; free it, or pick another with --port"
            ) from None
        reason = os.strerror(error_number) if error_number > 0 else "unknown host name"
        raise InputError(f"cannot listen on {host} port {port}: {reason}") from None


def get_listener_url(listener: socket.socket) -> str:
    """Return the URL at which a client on this machine reaches `listener`."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_server(app: Flask, listener: socket.socket) -> None:
    """Serve `app` until SIGTERM or SIGINT. The process must exit after this returns.

    Uploads that have been received completely are committed and acknowledged first.
    """
    # A fifth of the file descriptors is reserved for the database and for bursts of connections.
    BoundedHttpProtocol.max_connection_count = _raise_open_file_limit() * 4 // 5
    BoundedHttpProtocol.asgi_app = asgi_app = AsgiApp(app)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    config = uvicorn.Config(
        asgi_app,
        http=BoundedHttpProtocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        backlog=_LISTEN_BACKLOG,
        # Log no request, valid or not: a log would link client addresses to upload times.
        access_log=False,
        log_config=None,
        log_level="error",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=http_protocol.SHUTDOWN_TIMEOUT_SECONDS + 1,
    )
    server = uvicorn.Server(config)
    # A large upload allocates many objects, and each full collection would scan every library.
    gc.freeze()
    gc.set_threshold(50_000)
    # uvicorn re-raises the signal after shutdown. With this handler the exit code is then 0.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, server.handle_exit)
    context = get_server_context(app)
    try:
        context.run_startup_callbacks()
        server.run([listener])
    finally:
        context.exit_stack.close()
    # At exit Python joins pool threads, which may be in a long crosstab or a hung database call.
    exit_timer = threading.Timer(_EXIT_TIMEOUT_SECONDS, os._exit, [0])
    exit_timer.daemon = True
    exit_timer.start()


def _raise_open_file_limit() -> int:
    """Raise the soft limit toward _MAX_OPEN_FILES, and return the number of usable descriptors."""
    if sys.platform == "win32":
        return _MAX_OPEN_FILES
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = hard_limit == resource.RLIM_INFINITY
    limit = _MAX_OPEN_FILES if is_unlimited else min(hard_limit, _MAX_OPEN_FILES)
    if 0 <= soft_limit < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return limit
