"""The overview, attribute, crosstab and privacy pages, and their downloads."""

import csv
import html
import io
import random
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import (
    AUTH_HEADERS,
    FakeClock,
    make_collection,
    make_report,
    read_code_blocks,
    run_serve_command,
)
from support.dashboard import (
    COLLECTION_PATH,
    FORMULA,
    LOW_NOISE_SETTINGS,
    MARKUP,
    MIXED_COLLECTION,
    PAGE_PATHS,
    encode_true_answers,
    extract_rows,
    extract_text,
    extract_urls,
    find_link,
    find_row,
    generate_four_months,
    make_client,
    make_yes_no_reports,
)
from werkzeug.http import parse_options_header


@pytest.mark.parametrize("filters", ["", "os=linux", "from=2027-02&to=2027-03&confidence=0.99"])
def test_overview_matches_the_api(client, filters):
    api = client.get(f"/v1{COLLECTION_PATH}/estimates?{filters}").json["estimates"]
    api_rows = {(row["attribute"], row["value"]): row for row in api}
    page = client.get(f"/?{filters}")
    for label, key in [("Rises", ("rising", True)), ("dark", ("theme", "dark"))]:
        share, low, high = (api_rows[key][name] for name in ("estimate", "low", "high"))
        assert find_row(page, label) == f"{label} {share:.1%} {low * 100:.1f}–{high:.1%}"
    assert re.search(rf"{api_rows['rating', 'mean']['estimate']:.1f}\d? 9", extract_text(page.text))


def test_trend_lists_each_period_and_shades_provisional_ones(client):
    page = client.get(f"{COLLECTION_PATH}/attributes/rising")
    assert find_row(page, "2027-04").startswith("2027-04 provisional 200 40.0%")
    assert find_row(page, "2027-01").startswith("2027-01 200 ")
    assert 'class="provisional-region" x="83.33%"' in page.text
    assert (
        "provisional-region"
        not in client.get(f"{COLLECTION_PATH}/attributes/rising?to=2027-03").text
    )


def test_attribute_page_splits_by_segment(client):
    page = client.get(f"{COLLECTION_PATH}/attributes/steady")
    assert find_row(page, "linux").startswith("linux 100.0%")
    assert find_row(page, "mac").startswith("mac 0.0%")


def test_crosstab_shows_joint_and_conditional_rates(client):
    page = client.get(f"{COLLECTION_PATH}/crosstab")
    assert re.fullmatch(r"Rises: yes 12.5% \S+ 12.5% \S+", extract_rows(page)[0])
    assert find_row(page, f"{MARKUP}: yes").split()[-2] == "25.0%"


def test_crosstab_explains_why_it_is_unavailable(make_app):
    collection = make_collection(8, epsilon=1)
    page = make_client(make_app(collection), [make_report(collection)]).get(
        f"{COLLECTION_PATH}/crosstab"
    )
    assert page.status_code == 200 and "no report shows two together" in page.text


@pytest.mark.parametrize(
    ("page_path", "route", "query"),
    [
        ("", "estimates", "by=period&os=mac"),
        ("/attributes/theme", "estimates", "attributes=theme"),
        ("/compare", "compare", "from=2027-04&versus_to=2027-01"),
        ("/crosstab", "crosstab", "attributes=steady,rising"),
    ],
)
def test_download_matches_the_api_csv(client, page_path, route, query):
    download = client.get(f"{COLLECTION_PATH}{page_path}?format=csv&{query}")
    assert download.text == client.get(f"/v1{COLLECTION_PATH}/{route}?format=csv&{query}").text
    assert download.headers["Content-Disposition"].startswith("attachment")


def test_download_filename_and_rows_follow_the_query(client):
    def download(url):
        response = client.get(f"{COLLECTION_PATH}{url}&format=csv")
        values = [row["value"] for row in csv.DictReader(io.StringIO(response.text))]
        return parse_options_header(response.headers["Content-Disposition"])[1]["filename"], values

    assert download("?find-text=rises") == ("app-rising-rises.csv", ["true"])
    assert download("?find-text=absent") == ("app-estimates-absent.csv", [])
    assert download("/attributes/theme?find-text=DARK") == ("app-theme-DARK.csv", ["dark"])
    assert download("/compare?find-text=rises") == (
        "app-comparison-rises-2027-03-against-2027-02.csv",
        ["true"],
    )
    assert download("?find-text=深色")[0] == "app-estimates-深色.csv"
    assert download("/compare?os=mac&versus.os=linux&attributes=rising")[0] == (
        "app-rising-comparison-os-mac-against-linux.csv"
    )
    filename = download(f"?by=period&os=mac&os={MARKUP[:-6]}%22%26amp;&from=2027-02")[0]
    assert re.fullmatch(r"app-estimates-by-period-os-mac-\w+-from-2027-02\.csv", filename)


def test_summary_shows_returning_devices_without_headcounts(client):
    page = client.get("/")
    assert "Returning devices 200" in extract_text(page.text) and "Active" not in page.text
    assert find_row(page, "2027-04") == "2027-04 provisional 200 200"
    assert "An estimate is about returning devices" in extract_text(page.text)
    download = client.get(find_link(client.get("/?os=mac"), "Download this table"))
    assert [row["reports"] for row in csv.DictReader(io.StringIO(download.text))] == ["100"] * 4


def test_privacy_page_lists_retired_segments(make_app):
    earlier = make_collection(**LOW_NOISE_SETTINGS, segments={"os": ["linux"], "plan": ["pro"]})
    make_client(
        make_app(earlier), make_yes_no_reports(earlier, 1, 0, 0, {"os": "linux", "plan": "pro"})
    )
    page = make_client(
        make_app(make_collection(**LOW_NOISE_SETTINGS, segments={"os": ["linux"]}))
    ).get(f"{COLLECTION_PATH}/privacy")
    assert (find_row(page, "os"), find_row(page, "plan")) == (
        "os linux, other",
        "plan retired pro, other",
    )


@pytest.mark.slow
def test_pages_are_identical_on_postgresql(client, make_app, postgres):
    app = make_app(MIXED_COLLECTION, db=postgres.new_database(), clock=FakeClock("2027-05-03"))
    other_client = make_client(app, generate_four_months())
    for page_path in PAGE_PATHS:
        for filters in ("", "?os=linux&from=2027-02"):
            page = other_client.get(COLLECTION_PATH + page_path + filters)
            assert (page.status_code, page.text) == (
                200,
                client.get(COLLECTION_PATH + page_path + filters).text,
            )


def test_download_escapes_formulas(client):
    values = {r["value"] for r in csv.DictReader(io.StringIO(client.get("/?format=csv").text))}
    assert f"'{FORMULA}" in values and FORMULA not in values


def test_pages_escape_markup(client):
    for page_path in PAGE_PATHS:
        for keys in (["candidates", "value"], ["find-text"], ["from"], [MARKUP]):
            page = client.get(COLLECTION_PATH + page_path, query_string=dict.fromkeys(keys, MARKUP))
            assert "<script" not in page.text and 'class="injected' not in page.text
    assert MARKUP in extract_text(client.get(f"{COLLECTION_PATH}/privacy").text)


def test_estimate_is_suppressed_for_few_reports(make_app):
    collection = make_collection()
    client = make_client(make_app(collection), make_yes_no_reports(collection, 3, 2))
    assert find_row(client.get("/"), "Has dark_mode") == "Has dark_mode too few reports"
    make_client(client.application, make_yes_no_reports(collection, 297, 198))
    assert find_row(client.get("/"), "Has dark_mode").startswith("Has dark_mode 63.3% ")


def test_estimate_is_suppressed_if_interval_is_narrow_by_chance(make_app):
    collection = make_collection(p=0.2)
    client = make_client(make_app(collection), make_yes_no_reports(collection, 3, 57))
    assert client.get(f"/v1{COLLECTION_PATH}/estimates").json["estimates"][0]["high"] < 0.4
    assert find_row(client.get("/"), "Has dark_mode") == "Has dark_mode too few reports"


def test_extreme_estimate_is_suppressed_for_few_reports(make_app):
    collection = make_collection(["x"])
    client = make_client(make_app(collection), make_yes_no_reports(collection, 0, 30))
    assert find_row(client.get("/"), "Has x") == "Has x too few reports"


def test_impossible_counts_in_one_period_are_suspect(make_app):
    collection = make_collection(["a"], **LOW_NOISE_SETTINGS | {"epsilon": 1})
    client = make_client(make_app(collection), make_yes_no_reports(collection, 1000, 1000))
    assert "suspect" not in extract_text(client.get("/").text)
    make_client(client.application, make_yes_no_reports(collection, 300, 0, period=1))
    assert find_row(client.get("/"), "Has a").startswith("Has a suspect ")
    assert "twocoins forget app --day" in client.get("/").text
    page = client.get(f"{COLLECTION_PATH}/attributes/a")
    assert "suspect" in find_row(page, "2027-02") and "suspect" not in find_row(page, "2027-01")


def test_retired_attribute_is_marked_and_sorted_last(make_app):
    earlier, later = (
        make_collection(["old", "kept"], **LOW_NOISE_SETTINGS),
        make_collection(["kept", "new"], **LOW_NOISE_SETTINGS),
    )
    make_client(make_app(earlier), make_yes_no_reports(earlier, 100, 100))
    rows = extract_rows(make_client(make_app(later)).get("/"))[1:]
    assert rows[1] == "Has new no reports" and rows[2].startswith("Has old retired 50.0%")


def test_candidates_parameter_replaces_the_list(client):
    page = client.get(
        f"{COLLECTION_PATH}/attributes/home", query_string={"candidates": "unnamed.org\r\nx"}
    )
    [api] = client.get(
        f"/v1{COLLECTION_PATH}/estimates?attributes=home&candidates=unnamed.org"
    ).json["estimates"]
    assert find_row(page, "unnamed.org").startswith(f"unnamed.org stands out {api['estimate']:.1%}")
    assert "stands out" not in find_row(page, "x ") and "a.org" not in extract_text(page.text)


def test_candidates_parameter_applies_to_one_attribute(make_app):
    texts = {name: {"text": True, "candidates": [f"{name}.org"]} for name in ("home", "search")}
    collection = make_collection(texts, epsilon=16)
    true_values = {"home": "named.org", "search": "search.org"}
    client = make_client(
        make_app(collection),
        [make_report(collection, encode_true_answers(collection, true_values)) for _ in range(99)],
    )
    overview = client.get(
        find_link(client.get(f"{COLLECTION_PATH}/attributes/home?candidates=named.org"), "Overview")
    )
    assert [row.split()[0] for row in extract_rows(overview)] == ["named.org", "search.org"]
    assert find_row(client.get(find_link(overview, "search")), "search.org")


def test_selected_value_persists_across_filters(make_app):
    collection = make_collection(
        {"pick": {"choices": ["a", "b"]}}, epsilon=8, segments={"os": ["x", "y"]}
    )
    reports = [make_report(collection, {"pick": "a"}, 0, {"os": "x"}) for _ in range(90)]
    reports += [make_report(collection, {"pick": "b"}, 0, {"os": "y"}) for _ in range(60)]
    client = make_client(make_app(collection), reports)
    page = client.get(f"{COLLECTION_PATH}/attributes/pick")
    filtered = extract_text(client.get(find_link(page, "y")).text)
    assert re.search("a Share of devices[^·]*· 60 reports 0.0%", filtered)
    assert '<input type="hidden" name="value" value="a">' in page.text
    unknown = client.get(f"{COLLECTION_PATH}/attributes/pick?value=c")
    assert unknown.status_code == 400 and "“c” is not a choice of pick" in unknown.text
    assert 'id="selected"' not in unknown.text and len(extract_rows(unknown)) == 3


def test_only_true_candidates_are_significant_among_5000(make_app):
    """The draws are seeded. Without correction, dozens of unused candidates would pass."""
    names = [f"site{index}" for index in range(5000)]
    collection = make_collection({"home": {"text": True, "candidates": names}}, epsilon=4)
    attribute, generator = collection.attributes["home"], random.Random(5)
    noisy = [
        encode_true_answers(collection, {"home": names[index % 3]}, generator)
        if generator.random() < attribute.mechanism.p
        else {"home": generator.randrange(attribute.counter_count)}
        for index in range(3000)
    ]
    client = make_client(
        make_app(collection), [make_report(collection, answers) for answers in noisy]
    )
    assert (
        sum(
            row["low"] > 0
            for row in client.get(f"/v1{COLLECTION_PATH}/estimates").json["estimates"]
        )
        > 30
    )
    page = client.get(f"{COLLECTION_PATH}/attributes/home")
    assert {row.split()[0] for row in extract_rows(page) if "stands out" in row} == set(names[:3])
    assert "3 of 5,000 candidates stand out" in page.text and len(extract_rows(page)) == 20


def test_overview_paginates_and_searches_256_attributes(make_app):
    collection = make_collection(256)
    client = make_client(make_app(collection), [make_report(collection)])
    names, url = [], "/"
    while url:
        page = client.get(url)
        names += [row.split()[1] for row in extract_rows(page)]
        next_link = re.search(r'rel="next" href="(.*?)#', page.text)
        url = next_link and html.unescape(next_link[1])
    assert sorted(names) == list(collection.attributes)
    assert len(extract_rows(client.get("/?find-text=A25"))) == 6
    assert "No attribute matches" in client.get("/?find-text=absent").text


def test_any_of_1024_choices_can_be_selected(make_app):
    choices = [f"c{index}" for index in range(1024)]
    collection = make_collection(
        {"pick": {"choices": choices}}, **LOW_NOISE_SETTINGS | {"epsilon": 12}
    )
    reports = [make_report(collection, {"pick": "c700"}, index % 2) for index in range(200)]
    client = make_client(make_app(collection), reports)
    assert len(rows := extract_rows(client.get("/"))[2:]) == 6 and rows[0].startswith("c700 100.0%")
    page = client.get(f"{COLLECTION_PATH}/attributes/pick?value=c9&page-no=999")
    assert (
        find_row(page, "2027-02").startswith("2027-02 100 0.0%") and "1,021–1,025 of" in page.text
    )


def test_segment_names_do_not_collide_with_url_arguments(make_app):
    names = ["name", "page", "endpoint", "_external", "_anchor", "items"]
    collection = make_collection(segments={name: ["x"] for name in names})
    client = make_client(
        make_app(collection), make_yes_no_reports(collection, 30, 30, 0, dict.fromkeys(names, "x"))
    )
    for name in names:
        page = client.get(f"{COLLECTION_PATH}?{name}=x")
        assert "50.0%" in find_row(
            page, "Has dark_mode"
        ) and f"{COLLECTION_PATH}/health?{name}=x" in extract_urls(page)
        assert "No reports match" in client.get(f"{COLLECTION_PATH}?{name}=other").text


@pytest.mark.slow
def test_empty_page_snippet_sends_a_report(tmp_path, monkeypatch):
    attributes = {"a": "A", "b": {"choices": ["x"]}, "c": {"text": True}, "d": {"any_of": ["x"]}}
    attributes |= {"e": {"buckets": [1]}, "f": {"range": [0, 1]}}
    collection = make_collection(attributes, epsilon=2, segments={"os": ["it's"], "plan": ["pro"]})
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with run_serve_command(tmp_path, collection) as server:
        blocks = re.findall(r"(?s)<pre.*?<code>(.*?)</code>", server.get("/").text)
        command, code = map(html.unescape, blocks)
        [path] = tmp_path.glob("*.toml")
        assert command == f"twocoins check {path.name} --url {server.url}"
        (tmp_path / "app.py").write_text(code + "\nassert telemetry.flush(60)")
        subprocess.run([sys.executable, "-W", "error", tmp_path / "app.py"], cwd="/", check=True)
        assert server.get_report_count() == 1
        assert server.get(f"/v1{COLLECTION_PATH}/estimates", os="it's", plan="pro", by="os").json()[
            "estimates"
        ]
        assert "A text is counted only against candidates" in server.get("/").text


def test_empty_collection_renders_every_page(make_app):
    client = make_client(make_app(MIXED_COLLECTION))
    assert {client.get(COLLECTION_PATH + page_path).status_code for page_path in PAGE_PATHS} == {
        200
    }
    assert "telemetry.record(" in client.get("/").text


def test_outage_page_does_not_reveal_the_database_path(make_app, tmp_path):
    (directory := tmp_path / "private").mkdir()
    client = make_client(make_app(make_collection(), db=directory / "twocoins.db"))
    directory.rename(tmp_path / "moved")
    page = client.get("/")
    assert page.status_code == 503 and page.headers["Retry-After"]
    assert "The database is unavailable" in page.text and "private" not in page.text


PERIODS = st.sampled_from(["2027-01", "2027-04", "2026-01", "0001-01", "9999-12", ""])
PARAMETERS = {
    **dict.fromkeys(("from", "to", "versus_from", "versus_to", "period"), PERIODS),
    "confidence": st.sampled_from(["1e-300", "0.5", "0.9999999999999999", "nan"]),
    "attributes": st.sampled_from(["rising", "rising,theme", "rising,steady,rating", "home"]),
    "page-no": st.sampled_from(["-1", "2", "9" * 30]),
    "format": st.just("csv"),
    "os": st.sampled_from(["mac", "other"]),
    **dict.fromkeys(("candidates", "value", "find-text"), st.text(max_size=4)),
}


@given(st.lists(st.sampled_from([*PARAMETERS]), max_size=3), st.data())
@pytest.mark.slow
def test_query_strings_never_cause_a_server_error(client, keys, data):
    query = [(key, data.draw(PARAMETERS[key])) for key in keys]
    page_path = data.draw(st.sampled_from(PAGE_PATHS))
    assert client.get(COLLECTION_PATH + page_path, query_string=query).status_code in (
        200,
        303,
        400,
    )


def test_documented_urls_render(client):
    [block] = read_code_blocks("docs/results.md", "text")
    for url in block.split():
        assert extract_rows(client.get(url, headers=AUTH_HEADERS)), url
