"""The Flask base of the aggregator and the helper: health, metrics, errors, security headers."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from flask import Flask, Response, current_app, request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from werkzeug.exceptions import HTTPException, Unauthorized

from ..errors import CollectionNotFoundError, DatabaseUnavailableError, InputError
from ..ingest.metrics import ServerMetrics
from ..ingest.responses import DATABASE_UNAVAILABLE_MESSAGE, RETRY_AFTER_SECONDS, UploadResponse
from ..ingest.uploads import UploadService
from ..ingest.write_monitor import WriteMonitor
from ..storage.schema import VersionedStorage

MONITORING_PATHS = ("/healthz", "/metrics")
MISSING_TOKEN_MESSAGE = "send the header `Authorization: Bearer TOKEN`"
SMALL_BODY_BYTES = 64 * 1024
_JSON_PATH_PREFIXES = ("/v1/", "/openapi.json", *MONITORING_PATHS)
# No scripts, no inline styles and no resources from another origin.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'"
)


@dataclass
class ServerContext:
    """The components and lifecycle hooks that the production server needs from an app."""

    storage: VersionedStorage[Any]
    authorizes_header: Callable[[str], bool]  # Takes the value of the Authorization header.
    metrics: ServerMetrics = field(default_factory=ServerMetrics)
    max_body_bytes: int = SMALL_BODY_BYTES  # For every route except those of `uploads`.
    uploads: UploadService | None = None
    render_error_page: Callable[[int, str], Response] | None = None  # For HTML routes.
    # Each runs once, in the serving process: a WSGI server may fork after `create_flask_app`.
    startup_callbacks: list[Callable[[], object]] = field(default_factory=list)
    exit_stack: ExitStack = field(default_factory=ExitStack)  # Closed when the server stops.
    _startup_lock: Lock = field(default_factory=Lock)

    def __post_init__(self) -> None:
        self.write_monitor = (
            self.uploads.write_monitor if self.uploads else WriteMonitor(self.storage)
        )

    def create_flask_app(self) -> Flask:
        app = Flask(__name__, static_folder=None)
        app.extensions["site"] = self
        app.get("/healthz")(_check_health)
        app.get("/metrics")(_export_metrics)
        for error_class in (HTTPException, InputError, DatabaseUnavailableError):
            app.register_error_handler(error_class, _handle_error)
        app.before_request(self.run_startup_callbacks)
        app.after_request(_add_security_headers)
        app.wsgi_app = self.storage.reuse_connections()(app.wsgi_app)  # type: ignore[method-assign]
        return app

    def run_startup_callbacks(self) -> None:
        with self._startup_lock:
            while self.startup_callbacks:
                self.startup_callbacks.pop(0)()


def get_server_context(app: Flask = current_app) -> ServerContext:
    context: ServerContext = app.extensions["site"]
    return context


def require_token() -> None:
    """Raise Unauthorized unless the current request has a valid bearer token."""
    if not get_server_context().authorizes_header(request.headers.get("Authorization", "")):
        raise Unauthorized(MISSING_TOKEN_MESSAGE)


def to_flask_response(response: UploadResponse) -> Response:
    headers = {"Retry-After": str(response.retry_after)} if response.retry_after else {}
    return Response(response.body, response.status, headers, content_type=response.content_type)


def _check_health() -> Response:
    context = get_server_context()
    with context.storage.begin_transaction():  # Beginning a transaction reads the schema version.
        pass
    context.write_monitor.check_writable()
    return to_flask_response(UploadResponse(200, b'{"status":"ok"}'))


def _export_metrics() -> Response:
    require_token()
    body = generate_latest(get_server_context().metrics.registry)
    return Response(body, content_type=CONTENT_TYPE_LATEST)


def _handle_error(error: Exception) -> Response:
    context = get_server_context()
    if isinstance(error, HTTPException):
        status, message = error.code or 500, error.description or error.name
    elif isinstance(error, DatabaseUnavailableError):
        context.storage.log_availability(error)
        status, message = 503, DATABASE_UNAVAILABLE_MESSAGE
    else:
        status, message = 404 if isinstance(error, CollectionNotFoundError) else 400, str(error)
    if context.render_error_page and not request.path.startswith(_JSON_PATH_PREFIXES):
        response = context.render_error_page(status, message)
    else:
        response = to_flask_response(UploadResponse.from_error(status, message))
    if status == 503:
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    response.allow.update(getattr(error, "valid_methods", None) or ())
    return response


def _add_security_headers(response: Response) -> Response:
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
    response.headers["Referrer-Policy"] = "same-origin"
    response.headers.setdefault("Cache-Control", "no-store")
    return response
