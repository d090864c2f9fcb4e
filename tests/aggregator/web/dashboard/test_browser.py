"""Headless Chromium against a real server."""

import csv
import re
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from support.browsers import FIND_OVERFLOWING_WORDS, serve_app
from support.common import TOKEN, make_collection, make_report, read_code_blocks
from support.dashboard import (
    COLLECTION_PATH,
    LOW_NOISE_SETTINGS,
    MARKUP,
    MIXED_COLLECTION,
    PAGE_PATHS,
    encode_true_answers,
    make_client,
)
from support.servers import create_listener, run_nginx

pytestmark = pytest.mark.slow


def open_menu(page, label):
    page.get_by_role("button", name=label).click()
    return page.locator(":popover-open")


def test_browser_signs_in_and_out(page, base_url):
    page.goto("/collections/app?os=mac")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not this aggregator's token")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    assert page.url == f"{base_url}/collections/app?os=mac"
    assert page.evaluate("document.cookie") == ""
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_filters_are_in_the_url_and_apply_to_downloads(page, base_url):
    page.goto(f"/?token={TOKEN}")
    expect(page).to_have_url(f"{base_url}/")
    open_menu(page, "os").get_by_role("link", name="only linux").click()
    period_menu = open_menu(page, "All time")
    period_menu.get_by_label("From").select_option("2027-04")
    period_menu.get_by_role("button", name="Apply").click()
    expect(page).to_have_url(f"{base_url}/?os=linux&from=2027-04&to=")
    expect(page.locator("tr", has_text="Rises")).to_contain_text("40.0%")
    with page.expect_download() as download_info:
        open_menu(page, "CSV").get_by_role("link", name="by month").click()
    assert (
        download_info.value.suggested_filename
        == "app-estimates-by-period-os-linux-from-2027-04.csv"
    )
    rows = csv.DictReader(download_info.value.path().read_text("utf-8").splitlines())
    assert {(row["period"], row["reports"]) for row in rows} == {("2027-04", "100")}


def test_compare_crosstab_and_candidate_forms_submit(page):
    page.goto(f"/collections/app/compare?token={TOKEN}")
    for end in ("From", "To"):
        page.get_by_role("group", name="baseline").get_by_label(end).select_option("2027-01")
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("tr", has_text="Rises")).to_contain_text("+20.0 pts")

    page.get_by_role("link", name="Crosstab").click()
    page.get_by_label("Columns").select_option("rising")
    page.get_by_role("button", name="Show").click()
    expect(page.get_by_role("alert")).to_contain_text("two different yes/no attributes")

    page.goto("/collections/app/attributes/home")
    page.locator("textarea").fill('unnamed.org\n"with, comma"')
    page.get_by_role("button", name="Count them").click()
    expect(page.locator("#values tbody th")).to_have_text(["unnamed.org stands out", "with, comma"])


def test_form_error_is_shown_inline_and_keeps_input(page):
    page.goto(f"/?os=mac&token={TOKEN}")
    period_menu = open_menu(page, "All time")
    period_menu.get_by_label("From").select_option("2027-03")
    period_menu.get_by_label("To").select_option("2027-02")
    period_menu.get_by_role("button", name="Apply").click()
    form = page.locator("form", has=page.get_by_role("alert"))
    expect(form).to_contain_text("2027-03 comes after 2027-02")
    expect(form.get_by_label("From")).to_have_value("2027-03")
    form.get_by_label("To").select_option("2027-04")
    form.get_by_role("button", name="Apply").click()
    expect(page).to_have_url(re.compile(r"\?os=mac&from=2027-03&to=2027-04$"))

    page.get_by_role("link", name="name others").click()
    page.locator("textarea").fill('a.org\n"unclosed')
    page.get_by_role("button", name="Count them").click()
    expect(form.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator("textarea")).to_have_value('a.org\n"unclosed')
    assert "os=mac&from=2027-03" in page.url


def test_segment_menu_selects_two_values_and_closes_on_escape(page, base_url):
    page.goto(f"/?token={TOKEN}")
    expect(open_menu(page, "os")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    expect(page.locator(":popover-open")).to_have_count(0)
    os_menu = open_menu(page, "os")
    for value in ("linux", "mac"):
        os_menu.get_by_role("checkbox", name=value).check()
    os_menu.get_by_role("button", name="Apply").click()
    expect(page).to_have_url(f"{base_url}/?os=linux&os=mac")
    expect(open_menu(page, "os").get_by_role("checkbox", name="mac")).to_be_checked()


def test_links_and_searches_scroll_to_their_results(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(f"/?token={TOKEN}")
    page.get_by_role("link", name="name others").click()
    expect(page.locator("textarea")).to_be_in_viewport()
    page.locator("textarea").fill("\n".join(f"site{index}.org" for index in range(30)))
    page.get_by_role("button", name="Count them").click()
    expect(page.get_by_role("heading", name="of 30 candidates")).to_be_in_viewport()
    page.get_by_role("searchbox").fill("site29")
    page.keyboard.press("Enter")
    expect(page.locator("#values tbody th")).to_have_text(["site29.org"])
    expect(page.locator("#values tbody th")).to_be_in_viewport()
    page.get_by_role("link", name="Overview").click()
    page.get_by_role("link", name="See all").click()
    expect(page.locator("#values tbody th").first).to_be_in_viewport()


@pytest.mark.parametrize(("width", "scheme"), [(320, "dark"), (1280, "light")])
def test_pages_fit_the_viewport_and_escape_markup(page, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.goto(f"/?token={TOKEN}")
    expect(page.locator("#rates").get_by_role("link", name=MARKUP)).to_be_visible()
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 128) == (scheme == "dark")
    for page_path in PAGE_PATHS:
        response = page.goto(f"/collections/app{page_path}")
        assert response.ok and "default-src 'none'" in response.headers["content-security-policy"]
        assert page.evaluate("document.documentElement.scrollWidth") <= width, page_path
        assert page.locator("script, .injected").count() == 0
    assert page.request.get("/favicon.ico").ok


def test_long_names_and_large_numbers_fit_a_narrow_viewport(page, make_app):
    name = "internationalization_preference_panel_configuration"
    attributes = {
        name: f"Opened the {name}",
        "also": "Used telecommunications",
        "pick": {"description": name, "choices": [name, "org.example.plugins.spellchecker.Main"]},
        "flags": {"any_of": [f"--{'x' * length}" for length in range(1, 15)]},
        "size": {"range": [0, 4e9], "default": 0},
        "when": {"range": [1.5e9, 1.5e9 + 100], "default": 1.5e9},
    }
    settings = LOW_NOISE_SETTINGS | {"epsilon": 40, "budget": 40 * 24}
    collection = make_collection(attributes, **settings, segments={f"{name}_2": [name]})
    true_values = {name: True, "also": False, "pick": name, "size": 1.5e9, "when": 1.5e9 + 50}
    segments = {f"{name}_2": name}
    app = make_app(collection)
    flags = collection.attributes["flags"]
    longest = [
        2 * index + (index >= flags.bit_count - 4)
        for index in range(flags.bit_count)[-flags.mechanism.k :]
    ]
    answers = encode_true_answers(collection, true_values) | {"flags": flags.format_answer(longest)}
    make_client(
        app, [make_report(collection, answers, index % 2, segments) for index in range(300)]
    )
    page.set_viewport_size({"width": 320, "height": 800})
    with serve_app(app) as url:
        page.goto(f"{url}/?token={TOKEN}")
        for page_path in (
            *PAGE_PATHS[:5],
            *(f"/attributes/{attribute}" for attribute in (name, "pick", "when")),
        ):
            page.goto(f"{url}{COLLECTION_PATH}{page_path}?{name}_2={name}")
            assert page.evaluate("document.documentElement.scrollWidth") <= 320, page_path
            assert page.evaluate(FIND_OVERFLOWING_WORDS) == [], page_path
        page.close()


@contextmanager
def run_https_proxy(url, directory, program):
    """Run nginx over HTTPS, with the documented configuration for a path prefix."""
    openssl_arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t"
    command = [program("openssl"), *openssl_arguments.split(), "-keyout", "key", "-out", "cert"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    [location], listener = read_code_blocks("docs/results.md", "nginx"), create_listener()
    port = listener.getsockname()[1]
    server_blocks = (
        f"upstream twocoins {{ server {url.removeprefix('http://')}; }} server {{ "
        f"listen 127.0.0.1:{port} ssl; ssl_certificate cert; ssl_certificate_key key; {location} }}"
    )
    with run_nginx(program("nginx", "/usr/sbin/nginx"), directory, server_blocks, [listener]):
        yield f"https://127.0.0.1:{port}/stats"


def test_sign_in_behind_https_proxy_with_path_prefix(page, make_app, tmp_path, program):
    app = make_app(MIXED_COLLECTION, trusted_proxies=1)
    with serve_app(app) as upstream_url, run_https_proxy(upstream_url, tmp_path, program) as url:
        page.goto(url)
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("#snippet")).to_contain_text(f"'{url}'")
        [cookie] = page.context.cookies()
        assert (cookie["secure"], cookie["httpOnly"], cookie["path"]) == (True, True, "/stats")

        # The longest list of candidates passes nginx's limits on headers.
        make_client(app, [make_report(MIXED_COLLECTION, segments={"os": "mac"})])
        page.goto(f"{url}{COLLECTION_PATH}/attributes/home")
        page.locator("textarea").fill("\n".join(f"site-{index:03}.org" for index in range(208)))
        page.get_by_role("button", name="Count them").click()
        expect(page.get_by_role("heading", name="of 208 candidates")).to_be_visible()
        assert (
            page.url.startswith(f"{url}{COLLECTION_PATH}/attributes/home?") and len(page.url) > 3150
        )
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert (page.url, page.context.cookies()) == (f"{url}/", [])
        page.close()  # Otherwise a late request for the icon could arrive after nginx stops.
