"""Exchanges the token or a sign-in code for a signed session cookie that every replica accepts."""

import hmac
from hashlib import sha256

from flask import make_response, redirect, render_template, request, url_for
from itsdangerous import BadData, URLSafeSerializer
from werkzeug import Response

from ..service import get_aggregator
from .links import UrlBuilder

SESSION_TTL_SECONDS = 7 * 24 * 3600
CODE_PARAMETER = "sign-in"  # A segment name cannot contain a hyphen.
_SESSION_SALT = "twocoins_session"
_MAX_FORM_BYTES = 64 * 1024


def require_authentication() -> Response | None:
    """Return None for an authenticated request, and otherwise a redirect or the sign-in form.

    The form posts to the page that rendered it, so no redirect target comes from the request.
    """
    aggregator = get_aggregator()
    request.max_content_length = _MAX_FORM_BYTES
    if code := request.args.get(CODE_PARAMETER):
        if aggregator.token.redeem_sign_in_code(code, aggregator.clock()):
            return _start_session()
        if has_session():
            return redirect(_get_clean_url(), 303)
        return _render_form("That sign-in link has expired or was already used.")
    secret = (request.form if request.method == "POST" else request.args).get("token")
    if secret is not None:
        if aggregator.token.matches_secret(secret.strip()):
            return _start_session()
        return _render_form("That is not this aggregator's token.")
    if aggregator.token.authorizes_header(request.headers.get("Authorization", "")):
        return None
    return None if has_session() else _render_form()


def sign_out() -> Response:
    """Delete the session cookie, and redirect to the home page."""
    return _redirect_with_cookie(url_for("dashboard.home"), "")


def has_session() -> bool:
    """Return whether the request has a valid, unexpired session cookie."""
    try:
        expiry_time: int = _create_serializer().loads(request.cookies.get(_get_cookie_name(), ""))
    except BadData:
        return False
    return expiry_time > get_aggregator().clock()


def is_https_request() -> bool:
    """Trust these headers from any sender: a false one only makes its own cookie stricter."""
    headers = request.headers
    return (
        request.is_secure
        or "https" in headers.get("X-Forwarded-Proto", "").lower()
        or "proto=https" in headers.get("Forwarded", "").lower().replace('"', "")
        or headers.get("Origin", "").startswith("https:")
    )


def _start_session() -> Response:
    expiry_time = int(get_aggregator().clock()) + SESSION_TTL_SECONDS
    return _redirect_with_cookie(_get_clean_url(), _create_serializer().dumps(expiry_time))


def _get_cookie_name() -> str:
    """Derive the name from the token, since servers on different ports of a host share cookies."""
    digest = hmac.digest(get_aggregator().token.secret.encode(), b"cookie name", sha256)
    return f"twocoins_session_{digest[:4].hex()}"


def _create_serializer() -> URLSafeSerializer:
    # URLSafeTimedSerializer would read the system clock instead of the aggregator's.
    secret = get_aggregator().token.secret
    return URLSafeSerializer(secret, salt=_SESSION_SALT, signer_kwargs={"digest_method": sha256})


def _get_clean_url() -> str:
    """Return the current URL without its credentials."""
    urls = UrlBuilder(request.args.items(multi=True))
    return urls.build_current_url({"token": None, CODE_PARAMETER: None})


def _redirect_with_cookie(location: str, session: str) -> Response:
    response = redirect(location, 303)
    response.set_cookie(
        _get_cookie_name(),
        session,
        max_age=SESSION_TTL_SECONDS if session else 0,
        path=request.script_root or "/",
        secure=is_https_request(),
        httponly=True,
        samesite="Lax",  # Strict would require signing in again after any cross-site link.
    )
    return response


def _render_form(error: str = "") -> Response:
    page = render_template("sign_in.html", error=error, action=_get_clean_url())
    return make_response(page, 401, {"WWW-Authenticate": "Bearer"})
