import re
from collections.abc import Mapping
from contextlib import closing

import pytest
from flask import Flask
from jinja2 import FileSystemBytecodeCache, Undefined, UndefinedError
from jinja2.utils import missing
from playwright.sync_api import expect, sync_playwright
from support.browsers import CHROMIUM_FLAGS, BrowserUser, serve_app
from support.common import TOKEN, FakeClock
from support.dashboard import (
    MIXED_COLLECTION,
    RELEASE_COLLECTION,
    generate_four_months,
    generate_releases,
    make_client,
)
lazy from support.firefox import FirefoxPage, run_firefox

from aggregator import create_app
from aggregator.web.base_app import get_server_context


class CheckedUndefined(Undefined):
    """Raises for a missing attribute or macro, which Jinja would render as nothing."""

    def __init__(self, hint=None, obj=missing, name=None, **options):
        if obj is not missing and not isinstance(obj, Mapping | list | tuple):
            raise UndefinedError(f"{type(obj).__name__} has no attribute {name!r}")
        super().__init__(hint, obj, name, **options)


@pytest.fixture(scope="session", autouse=True)
def _configure_templates(tmp_path_factory):
    """Cache bytecode, or each test would spend most of its time compiling templates."""
    cache = FileSystemBytecodeCache(tmp_path_factory.mktemp("templates"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Flask, "jinja_options", {"bytecode_cache": cache, "undefined": CheckedUndefined}
        )
        yield


def _yield_read_only_app(tmp_path_factory, collection, messages, today):
    db = tmp_path_factory.mktemp("dashboard") / "twocoins.db"
    app = create_app(collection, db, TOKEN, clock=FakeClock(today))
    make_client(app, messages)
    yield app
    get_server_context(app).exit_stack.close()


@pytest.fixture(scope="session")
def populated_app(tmp_path_factory):
    """April has just ended, so it is provisional."""
    messages = generate_four_months()
    yield from _yield_read_only_app(tmp_path_factory, MIXED_COLLECTION, messages, "2027-05-03")


@pytest.fixture(scope="session")
def release_app(tmp_path_factory):
    """April has only headcounts."""
    messages = generate_releases()
    yield from _yield_read_only_app(tmp_path_factory, RELEASE_COLLECTION, messages, "2027-04-20")


@pytest.fixture
def client(populated_app):
    return make_client(populated_app)


@pytest.fixture(scope="session")
def base_url(populated_app):
    with serve_app(populated_app) as url:
        yield url


@pytest.fixture(scope="module")
def browser(program):
    expect.set_options(timeout=30_000)
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, base_url):
    """Fails the test on a console error, a dialog, or a request to another host."""
    page, errors = browser.new_page(base_url=base_url, ignore_https_errors=True), []
    # Chromium logs a page's own status: 401 with the sign-in form, 400 with an invalid parameter.
    # Its request for the icon can also arrive after a test's server has stopped.
    expected = r"status of 40[01]|ERR_CONNECTION.*icon\.(svg|ico)"
    page.on(
        "console",
        lambda m: re.search(expected, f"{m.text} {m.location['url']}") or errors.append(m.text),
    )
    page.on("dialog", lambda dialog: errors.append(dialog.message))
    page.on("request", lambda r: "://127.0.0.1:" in r.url or errors.append(r.url))
    yield page
    page.context.close()
    assert errors == []


@pytest.fixture(scope="module")
def firefox(program, tmp_path_factory):
    with run_firefox(
        program("firefox-esr", "firefox"), tmp_path_factory.mktemp("profile")
    ) as session:
        yield session


@pytest.fixture(scope="module")
def release_url(release_app):
    with serve_app(release_app) as url:
        yield url


@pytest.fixture
def chromium_page(page, tmp_path):
    page.on("download", lambda download: (tmp_path / download.suggested_filename).touch())
    return page


@pytest.fixture
def firefox_page(firefox, tmp_path):
    with closing(FirefoxPage(firefox, tmp_path)) as page:
        yield page


@pytest.fixture(params=["chromium", "firefox"])
def user(request, release_url):
    """A signed-in user on the overview of `release_app`. Downloads appear in `tmp_path`."""
    page = request.getfixturevalue(f"{request.param}_page")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"{release_url}/?token={TOKEN}")
    return BrowserUser(page)
