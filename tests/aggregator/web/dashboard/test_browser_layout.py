"""Menus and narrow viewports, in both headless Chromium and Firefox."""

import pytest
from support.browsers import FIND_OVERFLOWING_WORDS, serve_app
from support.common import TOKEN, make_collection
from support.dashboard import COLLECTION_PATH, PAGE_PATHS
from support.servers import wait_until

pytestmark = pytest.mark.slow

# Returns the texts of headings and tabs whose boxes intersect.
FIND_OVERLAPPING_HEADINGS = """() => {
  const boxes = [...document.querySelectorAll("h1, h2, thead th, dt, .tabs a")]
    .filter(element => element.checkVisibility())
    .map(element => {
      const range = new Range();
      range.selectNodeContents(element);
      return [element.textContent, range.getBoundingClientRect()];
    });
  const intersect = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
  return boxes.flatMap(([text, a], index) =>
    boxes.slice(index + 1).filter(([, b]) => intersect(a, b)).map(([other]) => [text, other]));
}"""


def count_open_menus(user):
    return user.page.evaluate("document.querySelectorAll(':popover-open').length")


def test_menu_opens_under_its_button_and_closes(user):
    user.click(".menu", "CSV")
    menu, button = user.get_box("#menu-csv"), user.get_box(".menu", "CSV")
    assert 0 < menu["top"] - button["bottom"] < 10
    assert menu["right"] == pytest.approx(button["right"], abs=1)
    user.press_keys("Escape")
    wait_until(lambda: count_open_menus(user) == 0)
    user.press_keys("Enter")
    user.get_box("#menu-csv")
    user.click("h1")
    wait_until(lambda: count_open_menus(user) == 0)


def test_menu_is_hidden_while_the_focus_is_outside_it(user):
    """Only a script could close the popover, and the pages have none."""
    user.click(".menu", "CSV")
    for text in user.page.evaluate(
        "[...document.querySelectorAll('#menu-csv a')].map(e => e.text)"
    ):
        user.press_keys("Tab")
        user.wait_for_text("#menu-csv :focus", text)
    user.press_keys("Tab")
    wait_until(lambda: not user.is_visible("#menu-csv"))
    assert (
        user.page.evaluate("getComputedStyle(document.querySelector('#menu-csv')).pointerEvents")
        == "none"
    )
    user.page.evaluate("document.querySelector('#menu-csv a').focus()")
    user.wait_for_text("#menu-csv :focus")


def test_filter_can_be_set_by_keyboard(user):
    steps = [
        ("Tab", ".skip-link:focus"),
        ("Enter", "#main:target"),
        ("Tab", "[popovertarget=menu-of-version]:focus"),
        ("Enter", "#menu-of-version:popover-open"),
        ("Tab", "#menu-of-version > a:focus"),
        ("Tab", "#menu-of-version input:focus"),
        ("Tab", "#menu-of-version .menu-option a:focus"),
    ]
    for key, selector in steps:
        user.press_keys(key)
        user.get_box(selector)
    user.press_keys("Enter")
    user.wait_for_url("/?version=1.0")


def test_menu_forms_apply_filters(user):
    user.click(".menu", "version")
    for version in ("1.1", "1.2"):
        user.click("#menu-of-version label", version)
    user.click("#menu-of-version button")
    user.wait_for_url("/?version=1.1&version=1.2")
    user.wait_for_text(".menu.active", "1.1, 1.2")


@pytest.mark.parametrize("font_size", [16, 24])
def test_every_menu_fits_a_narrow_viewport(user, make_app, release_url, font_size):
    user.page.set_viewport_size({"width": 320, "height": 568})
    app = make_app(make_collection(), make_collection(name="second"))
    with serve_app(app) as other_url:
        for url, menu_count in ((release_url, 4), (f"{other_url}/?token={TOKEN}", 1)):
            user.page.goto(url)
            user.page.evaluate(f"document.documentElement.style.fontSize = '{font_size}px'")
            ids = user.page.evaluate("[...document.querySelectorAll('[popover]')].map(e => e.id)")
            assert len(ids) == menu_count
            for menu_id in ids:
                user.click(f"[popovertarget={menu_id}]")
                box = user.get_box(f"#{menu_id}")
                assert 0 <= box["left"] < box["right"] <= 320, menu_id
                assert 0 <= box["top"] < box["bottom"] <= 568, menu_id
                user.press_keys("Escape")
                wait_until(lambda: count_open_menus(user) == 0)
        user.page.goto("about:blank")


def test_every_attribute_type_fits_a_narrow_viewport(user, base_url):
    user.page.set_viewport_size({"width": 320, "height": 800})
    for path in PAGE_PATHS:
        user.page.goto(f"{base_url}{COLLECTION_PATH}{path}?token={TOKEN}")
        assert user.page.evaluate("document.documentElement.scrollWidth") <= 320, path
        assert user.page.evaluate(FIND_OVERLAPPING_HEADINGS) == [], path


@pytest.mark.parametrize(("width", "font_size"), [(320, 16), (320, 24), (768, 32)])
def test_tabs_and_headings_fit_with_large_text(user, release_url, width, font_size):
    page = user.page
    page.set_viewport_size({"width": width, "height": 800})
    for path in ("", "/releases", "/compare", "/privacy", "/health", "/attributes/seconds"):
        page.goto(release_url + COLLECTION_PATH + path)
        page.evaluate(f"document.documentElement.style.fontSize = '{font_size}px'")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
        assert page.evaluate(FIND_OVERFLOWING_WORDS) == [], path
        assert page.evaluate(FIND_OVERLAPPING_HEADINGS) == [], path
