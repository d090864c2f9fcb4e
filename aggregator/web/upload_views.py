"""Upload endpoints for WSGI servers. `twocoins serve` uses the faster ones in asgi_app.py."""

from functools import partial
from queue import SimpleQueue

from flask import Flask, Response, request

from ..ingest.rate_limit import HTTP_VERSION_KEY
from ..ingest.responses import UploadResponse
from ..ingest.uploads import UploadRoute, UploadService
from .base_app import to_flask_response

# Any origin may upload and read the response, which discloses nothing about other reports.
CORS_HEADERS = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "Retry-After"}


def register_upload_views(app: Flask, uploads: UploadService) -> None:
    for route in uploads.routes.values():
        view = partial(_handle_upload, uploads, route)
        for rule in route.rules:
            app.add_url_rule(rule, route.name, view, methods=[route.method, "OPTIONS"])


def _handle_upload(
    uploads: UploadService, route: UploadRoute, /, **path_arguments: str
) -> Response:
    if request.method == "OPTIONS":
        response = Response(status=204)
        response.access_control_allow_methods = [route.method]  # type: ignore[assignment]
        # Not Authorization: a page that embedded the token would disclose it to every visitor.
        response.access_control_allow_headers = ["Content-Type"]  # type: ignore[assignment]
        response.access_control_max_age = 86_400
    elif isinstance(body := _read_body(route.max_body_bytes), UploadResponse):
        response = to_flask_response(uploads.count_refusal(body))
    else:
        headers = {name.lower(): value for name, value in request.headers}
        headers[HTTP_VERSION_KEY] = request.environ["SERVER_PROTOCOL"].removeprefix("HTTP/")
        responses: SimpleQueue[UploadResponse] = SimpleQueue()
        peer_address = request.remote_addr or ""
        uploads.submit_upload(route, path_arguments, peer_address, headers, body, responses.put)
        response = to_flask_response(responses.get())
    response.headers.update(CORS_HEADERS)
    return response


def _read_body(max_bytes: int) -> bytes | UploadResponse:
    """Return the request body, or the response that refuses it."""
    if (request.content_length or 0) > max_bytes:
        return UploadResponse.for_oversized_body(max_bytes)
    if request.content_length is None and "wsgi.input_terminated" not in request.environ:
        return UploadResponse.from_error(411, "this server requires a Content-Length header")
    # Read one byte more, or an oversized chunked body would be truncated and seem complete.
    request.max_content_length = max_bytes + 1
    try:
        body = request.get_data(cache=False)
    except Exception:  # Each WSGI server raises its own exception types for invalid chunks.
        body = None
    if body is None or len(body) < (request.content_length or 0):
        # Not the `malformed` rejection, after which the client would discard a valid report.
        return UploadResponse.from_error(400, "the body is truncated; send it again")
    return body
