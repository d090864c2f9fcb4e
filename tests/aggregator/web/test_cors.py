"""Cross-origin requests may upload, and nothing else."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright
from support.common import (
    AUTH_HEADERS,
    UNREACHABLE_URL,
    make_collection,
    make_report,
    read_code_blocks,
)
from support.dap import LEADER_KEY, make_dap_collection, write_key_file
from support.leader import make_uploads
from support.servers import run_aggregator

from client_sdk.dap.messages import REPORT_MEDIA_TYPE
from client_sdk.protocol import REPORTS_PATH

APP = make_collection(name="plain")
# The status and Retry-After, or what the browser throws when it hides the reply.
FETCH = """([url, {body, ...rest}]) => fetch(url, {...rest, body: body && new Uint8Array(body)})
    .then(reply => [reply.status, reply.headers.get("Retry-After")], error => error.name)"""


@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser, tmp_path):
    """A browser page on a different origin from the aggregator."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as origin_server,
        browser.new_page() as page,
    ):
        threading.Thread(target=origin_server.serve_forever, args=[0.01], daemon=True).start()
        page.goto(f"http://127.0.0.1:{origin_server.server_port}/")
        yield page
        origin_server.shutdown()


@pytest.mark.slow
def test_browser_can_read_only_upload_responses(tmp_path, page):
    def fetch_in_browser(path, method="GET", body=None, **headers):
        options = {"method": method, "headers": headers, "body": body and list(body)}
        return page.evaluate(FETCH, [server.url + path, options])

    source = make_dap_collection(url=UNREACHABLE_URL)
    options = {"key": write_key_file(tmp_path, LEADER_KEY), "rate-limit": 4, "trusted-proxies": 1}
    with run_aggregator(tmp_path, APP, source, options=options) as server:
        [example] = read_code_blocks("docs/protocol.md", "js")
        script = f"async ([url, report]) => {{ {example} return accepted; }}"
        assert page.evaluate(script, [server.url, make_report(APP)]) == 1
        [(path, body)], as_dap = make_uploads(source, 1), {"Content-Type": REPORT_MEDIA_TYPE}
        assert fetch_in_browser(path, "PUT", body, **as_dap) == [201, None]
        assert fetch_in_browser(path, "PUT", b"junk", **as_dap) == [400, None]
        assert fetch_in_browser(path, "PUT", b" " * 66_000, **as_dap) == [413, None]
        assert fetch_in_browser(REPORTS_PATH, "POST", b"junk") == [422, None]
        status, retry_after = fetch_in_browser(REPORTS_PATH, "POST", b"junk")
        assert status == 429 and int(retry_after) > 0

        assert fetch_in_browser(REPORTS_PATH, "POST", b"junk", **AUTH_HEADERS) == "TypeError"
        assert fetch_in_browser("/v1/collections", **AUTH_HEADERS) == "TypeError"
        assert fetch_in_browser("/v1/collections/app/collect", "POST") == "TypeError"
        for path in (REPORTS_PATH, "/", "/healthz", "/metrics", "/openapi.json"):
            assert fetch_in_browser(path) == "TypeError"
        assert server.get_report_count() == 2


def test_wsgi_app_sets_cors_headers_only_on_uploads(make_app):
    app = make_app(
        make_dap_collection(url=UNREACHABLE_URL),
        keys=LEADER_KEY,
        helper_token="shared-authentication-token",
    )
    allowed = {
        (method, rule.endpoint)
        for rule in app.url_map.iter_rules()
        for method in rule.methods
        if "Access-Control-Allow-Origin"
        in app.test_client().open(re.sub("<.*?>", "x", rule.rule), method=method).headers
    }
    assert allowed == {
        ("POST", "reports"),
        ("OPTIONS", "reports"),
        ("PUT", "dap"),
        ("OPTIONS", "dap"),
        # The first step of an upload, for DAP clients that fetch the key.
        ("GET", "leader.get_hpke_config"),
        ("HEAD", "leader.get_hpke_config"),
    }
