"""Sign-in, sessions and path prefixes."""

import pytest
from itsdangerous.encoding import base64_encode
from support.common import AUTH_HEADERS, TOKEN, FakeClock, make_collection
from support.dashboard import (
    MIXED_COLLECTION,
    PAGE_PATHS,
    extract_urls,
    generate_four_months,
    make_client,
)

from aggregator import create_app
from aggregator.web.authentication import AccessToken
from aggregator.web.dashboard.authentication import SESSION_TTL_SECONDS


def create_session_cookie(app):
    """Return the `name=value` of a new session's cookie."""
    return app.test_client().get(f"/?token={TOKEN}").headers["Set-Cookie"].partition(";")[0]


def get_status_with_cookie(app, cookie, path="/"):
    client = app.test_client(use_cookies=False)
    return client.get(path, headers={"Cookie": cookie}).status_code


def test_pages_and_downloads_require_authentication(make_app):
    client = make_app(MIXED_COLLECTION).test_client()
    paths = [
        "/",
        "/collections/absent",
        *(f"/collections/app{page_path}" for page_path in PAGE_PATHS),
    ]
    for path in paths:
        for query in ("", "?format=csv", "?token=", "?token=wrong", "?token=é"):
            for response in (client.get(path + query), client.post(path + query)):
                assert response.status_code == 401
                assert 'type="password"' in response.text and "Rises" not in response.text
                assert "Set-Cookie" not in response.headers
    assert client.get("/", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert client.get("/", headers=AUTH_HEADERS).status_code == 200


def test_token_parameter_sets_cookie_and_is_removed_from_url(make_app):
    client = make_app(MIXED_COLLECTION).test_client()
    response = client.get(f"/collections/app?os=linux&token={TOKEN}")
    assert (response.status_code, response.location) == (303, "/collections/app?os=linux")
    assert TOKEN not in str(response.headers) + response.text
    cookie = client.get_cookie(response.headers["Set-Cookie"].partition("=")[0])
    assert (cookie.http_only, cookie.same_site, cookie.secure) == (True, "Lax", False)
    assert client.get("/").status_code == 200
    assert client.get("/v1/collections").status_code == 401
    client.post("/sign-out")
    assert client.get("/").status_code == 401


@pytest.mark.parametrize(
    "request_options",
    [
        {"base_url": "https://localhost"},
        {"headers": {"X-Forwarded-Proto": "https"}},
        {"headers": {"Forwarded": 'for=unknown;proto="https"'}},
        {"headers": {"Origin": "https://localhost"}},
    ],
)
def test_session_cookie_is_secure_over_https(make_app, request_options):
    response = (
        make_app(make_collection())
        .test_client()
        .post("/", data={"token": TOKEN}, **request_options)
    )
    assert "; Secure" in response.headers["Set-Cookie"]


def test_session_is_valid_on_replicas_until_it_expires(make_app, tmp_path):
    clock = FakeClock()
    cookie = create_session_cookie(make_app(make_collection(), clock=clock))
    replica = make_app(make_collection(), clock=clock)
    assert get_status_with_cookie(replica, cookie) == 200
    other_app = create_app(
        make_collection(), tmp_path / "twocoins.db", "another token", clock=clock
    )
    assert get_status_with_cookie(other_app, cookie) == 401
    name, _, session = cookie.partition("=")
    assert (
        not other_app.test_client()
        .get("/?token=another token")
        .headers["Set-Cookie"]
        .startswith(name)
    )
    expires, signature = session.split(".")
    later = base64_encode(str(2**40)).decode()
    for tampered_cookie in (f"{later}.{signature}", expires, TOKEN, "é", "9" * 5000 + ".0"):
        assert get_status_with_cookie(replica, f"{name}={tampered_cookie}") == 401
    clock.now += SESSION_TTL_SECONDS
    assert get_status_with_cookie(replica, cookie) == 401


def test_sign_in_rejects_oversized_form(make_app):
    response = make_app(make_collection()).test_client().post("/", data={"token": "x" * 100_000})
    assert response.status_code == 413


@pytest.mark.parametrize(
    "request_options",
    [{"base_url": "http://localhost/stats"}, {"headers": {"X-Forwarded-Prefix": "/stats"}}],
)
def test_urls_keep_the_path_prefix(make_app, request_options):
    client = make_client(make_app(MIXED_COLLECTION, trusted_proxies=1), generate_four_months())
    response = client.get(f"/?token={TOKEN}", **request_options)
    assert response.location == "/stats/" and "Path=/stats;" in response.headers["Set-Cookie"]
    for page_path in PAGE_PATHS:
        urls = extract_urls(client.get(f"/collections/app{page_path}", **request_options))
        assert len(urls) > 5 and all(url.startswith(("/stats/", "#")) for url in urls)


def test_sign_in_link_works_once_and_leaves_the_url(make_app):
    clock = FakeClock()
    app = make_app(make_collection(), clock=clock)
    path = f"/?sign-in={AccessToken(TOKEN).create_sign_in_code(clock())}"
    client = app.test_client()
    for _ in range(2):  # The second request has a session.
        response = client.get(path)
        assert (response.status_code, response.location) == (303, "/")
    assert client.get("/").status_code == 200
    replayed = app.test_client().get(path)
    assert replayed.status_code == 401 and "expired or was already used" in replayed.text
