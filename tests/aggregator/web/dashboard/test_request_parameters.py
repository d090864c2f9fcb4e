"""An invalid parameter gets an error message, and the other input is kept."""

import pytest
from support.dashboard import (
    COLLECTION_PATH,
    PAGE_PATHS,
    extract_alerts,
    extract_text,
    extract_urls,
    find_link,
    find_row,
)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("?from=2027-03&to=2027-01", "The range runs backwards: 2027-03 comes after 2027-01."),
        ("?from=March", "'March' is not a period like '2027-01'."),
        ("?os=beos", "'beos' is not one of linux"),
        ("?attributes=absent", "'absent' is not an attribute"),
        ('/attributes/home?candidates="a.org', "A double quote among the candidates is not closed"),
        (
            "/crosstab?attributes=rising&attributes=rising",
            "Choose two different yes/no attributes.",
        ),
        ("/compare?from=2027-04&to=2027-03", "The range runs backwards"),
        ("/compare?versus_from=2027-02&versus_to=2027-01", "The baseline runs backwards"),
        ("/compare?from=2027-01&versus_from=2027-02", "The two ranges overlap."),
        ("/compare?os=mac&versus.os=beos", "'beos' is not one of linux"),
        ("/compare?from=2027-04&to=&versus_from=&versus_to=", "The two ranges overlap."),
    ],
)
@pytest.mark.parametrize("download", ["", "&format=csv"])
def test_invalid_parameter_shows_an_error_and_keeps_filters(client, url, message, download):
    page = client.get(f"{COLLECTION_PATH}{url}&confidence=0.9{download}", follow_redirects=True)
    assert "format" not in page.request.args and 'name="format"' not in page.text
    [alert] = extract_alerts(page)
    assert page.status_code == 400 and message in alert and "versus_" not in alert
    assert "confidence=0.9" in find_link(page, "Health")


def test_oversized_candidate_list_stays_in_the_form(client):
    candidates_text = "\r\n".join(f"site-{index}.example" for index in range(400))
    page = client.post(
        f"{COLLECTION_PATH}/attributes/home?os=mac", data={"candidates": candidates_text}
    )
    assert (
        "limit of 3,200" in extract_alerts(page)[0] and "site-399.example</textarea>" in page.text
    )
    assert "Case matters" in page.text and "about 3,000 characters" in extract_text(page.text)


def test_unknown_parameter_and_trailing_slash_are_ignored(client):
    for page_path in PAGE_PATHS:
        page = client.get(f"{COLLECTION_PATH}{page_path}/?utm_source=x&page-no=two")
        assert page.status_code == 200 and not any("utm" in url for url in extract_urls(page))
    assert find_row(client.get("/?utm_source=x"), "Rises") == find_row(client.get("/"), "Rises")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("/nowhere", "Nothing is here"),
        (f"{COLLECTION_PATH}/nowhere", "Nothing is here"),
        ("/collections/absent", "No collection is named 'absent'"),
        (f"{COLLECTION_PATH}/attributes/absent", "'absent' is not an attribute"),
    ],
)
def test_unknown_path_renders_an_error_page(client, url, message):
    page = client.get(url)
    assert (page.status_code, page.mimetype) == (404, "text/html") and message in extract_text(
        page.text
    )


def test_empty_filter_result_keeps_the_page_title(client):
    page = client.get(f"{COLLECTION_PATH}/attributes/theme?os=other&value=dark")
    assert "<title>Theme · app" in page.text and "No reports match" in page.text
    assert find_link(page, "Clear the filters") == f"{COLLECTION_PATH}/attributes/theme?value=dark"


def test_clearing_the_filters_keeps_entered_candidates(client):
    page = client.get(f"{COLLECTION_PATH}/attributes/home?os=other&candidates=x.org&value=x.org")
    assert "1 candidate" in client.get(find_link(page, "Clear the filters")).text
