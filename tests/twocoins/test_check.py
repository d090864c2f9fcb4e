"""`twocoins check`."""

import threading
from contextlib import contextmanager

import pytest
from support.common import (
    DAP_SETTINGS,
    MONTHLY,
    TOKEN,
    UNREACHABLE_URL,
    make_collection,
    write_toml,
)
from support.servers import dump_tables
from werkzeug import Response
from werkzeug.serving import make_server
from werkzeug.utils import redirect

from aggregator.dap.keys import generate_key

SETTINGS = {"epsilon": 2, "budget": 8, **MONTHLY}
APP = make_collection(["dark"], **SETTINGS)


@contextmanager
def run_wsgi_app(app):
    with make_server("127.0.0.1", 0, app) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.port}"
        finally:
            server.shutdown()


@pytest.fixture
def invoke_check(invoke_cli, tmp_path):
    def check_collection(collection, url):
        return invoke_cli("check", write_toml(tmp_path / "t.toml", collection), "--url", url)

    return check_collection


def test_check_passes_and_stores_nothing(invoke_check, make_app, tmp_path):
    with run_wsgi_app(make_app(APP)) as url:
        tables = dump_tables(tmp_path / "twocoins.db")
        result = invoke_check(APP, f"{url}/v1/reports")
        assert result.exit_code == 0 and "ok     revision" in result.stdout
        assert dump_tables(tmp_path / "twocoins.db") == tables


@pytest.mark.parametrize(
    ("collection", "failed_check"),
    [
        (make_collection(["dark", "new"], **SETTINGS), "revision"),
        (make_collection(name="unserved"), "collection"),
    ],
)
def test_check_fails_for_unserved_file(invoke_check, make_app, collection, failed_check):
    with run_wsgi_app(make_app(APP)) as url:
        result = invoke_check(collection, url)
    assert result.exit_code == 1 and f"FAILED {failed_check}" in result.stdout


def test_check_fails_for_unreachable_helper(invoke_check, make_app, monkeypatch):
    monkeypatch.setenv("TWOCOINS_TOKEN", TOKEN)
    key = generate_key()
    collection = make_collection(**DAP_SETTINGS | {"key": key.public})
    with run_wsgi_app(make_app(collection, keys=[key], helper_token="t" * 22)) as url:
        result = invoke_check(collection, url)
    assert result.exit_code == 1 and "FAILED helper" in result.stdout


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (Response("Coming soon"), "status 200 and no check results"),
        (Response('{"service": "twocoins", "checks": [1]}'), "no check results"),
        (redirect(UNREACHABLE_URL), "devices do not follow redirects"),
    ],
)
def test_check_rejects_other_server(invoke_check, response, message):
    with run_wsgi_app(response) as url:
        result = invoke_check(APP, url)
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.parametrize(
    ("url", "message"),
    [(UNREACHABLE_URL, "Connection refused"), ("no-scheme", "must be like")],
    ids=["unreachable", "no-scheme"],
)
def test_check_reports_unusable_url(invoke_check, url, message):
    assert message in invoke_check(APP, url).stderr
