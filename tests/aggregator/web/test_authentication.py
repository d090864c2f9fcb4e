"""Bearer token authentication and sign-in codes."""

import pytest
from support.common import (
    TOKEN,
    make_collection,
)

from aggregator import create_app
from aggregator.errors import InputError
from aggregator.web.authentication import SIGN_IN_CODE_TTL_SECONDS, AccessToken

APP = make_collection({"dark_mode": "A description to keep private"})


def test_read_routes_require_token(make_app):
    app = make_app(APP)
    paths = {
        rule.rule.replace("<name>", "app")
        for rule in app.url_map.iter_rules()
        if "GET" in rule.methods and not rule.endpoint.endswith("static")
    }
    public = ("/healthz", "/openapi.json", "/favicon.ico", "/hpke_config", "/check")
    guarded = {path for path in paths if not path.endswith(public)}
    assert {"/metrics", "/v1/collections", "/v1/collections/app/crosstab"} <= guarded
    invalid_headers = [
        "",
        "Bearer",
        "Bearer ",
        TOKEN,
        f"Basic {TOKEN}",
        f"Bearer {TOKEN[:-1]}",
        "Bearer é",
    ]
    for path in guarded:
        for header in [*invalid_headers, f"Bearer {TOKEN}x"]:
            response = app.test_client().get(
                path, headers={"Authorization": header}, follow_redirects=True
            )
            assert response.status_code == 401, path
            assert b"dark_mode" not in response.data and b"keep private" not in response.data
    client = app.test_client()
    assert client.get(f"/v1/collections?token={TOKEN}").status_code == 401
    assert client.head("/metrics").headers["WWW-Authenticate"] == "Bearer"
    assert client.get("/v1/collections/unknown/estimates").status_code == 401
    assert client.get("/v1/collections", headers={"Authorization": f"bearer {TOKEN}"}).json


@pytest.mark.parametrize("token", [None, "", " padded", "naïve"])
def test_create_app_rejects_missing_or_invalid_token(tmp_path, token):
    with pytest.raises(InputError, match="token"):
        create_app(APP, tmp_path / "db", token)
    assert not any(tmp_path.iterdir())


def test_sign_in_code_is_single_use_and_expires():
    token, now = AccessToken(TOKEN), 1_000_000
    code = AccessToken(TOKEN).create_sign_in_code(now)
    assert not token.matches_secret(code) and TOKEN not in code
    for invalid_code in ("", "é", TOKEN, code[1:], AccessToken("another").create_sign_in_code(now)):
        assert not token.redeem_sign_in_code(invalid_code, now)
    assert not token.redeem_sign_in_code(code, now + SIGN_IN_CODE_TTL_SECONDS)
    assert [token.redeem_sign_in_code(code, now + 1) for _ in range(2)] == [True, False]
