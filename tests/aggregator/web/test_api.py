"""The read API, and the OpenAPI document against a running server."""

import csv
import io
import json
import re
from urllib.parse import quote

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from support.common import (
    AUTH_HEADERS,
    JSON_LINES_HEADERS,
    UNREACHABLE_URL,
    FakeClock,
    encode_batch,
    make_collection,
    make_report,
)
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.leader import make_uploads
from support.servers import ALL_ATTRIBUTE_TYPES, PAST_SCHEDULE, run_aggregator

from aggregator.web import openapi
from client_sdk import protocol
from client_sdk.protocol import REPORTS_PATH

SPEC = openapi.build_document()
SEGMENTS = {"os": ["linux", "=cmd()"]}
APP = make_collection(
    ALL_ATTRIBUTE_TYPES, segments=SEGMENTS, **PAST_SCHEDULE | {"epsilon": 16, "budget": 192}
)
SURVEY = make_collection(name="survey")
# January: 10 on Linux. February: 20 on Linux, and 5 others. March: 40 others.
CELLS = [(0, "linux", 10), (1, "linux", 20), (1, "=cmd()", 5), (2, "other", 40)]
REPORTS = [make_report(APP, None, period, {"os": os}) for period, os, n in CELLS for _ in range(n)]
ESTIMATES, DEVICES, COMPARE, CROSSTAB = (
    f"/v1/collections/{{name}}/{end}" for end in ("estimates", "devices", "compare", "crosstab")
)


@pytest.fixture
def get(make_app, db):
    client = make_app(APP, db=db, clock=FakeClock("2020-04-20")).test_client()
    assert (
        client.post(REPORTS_PATH, data=encode_batch(REPORTS), headers=JSON_LINES_HEADERS).json[
            "accepted"
        ]
        == 75
    )
    return lambda query: client.get(f"/v1/collections/app/estimates?{query}", headers=AUTH_HEADERS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_aggregator(tmp_path_factory.mktemp("api"), APP, SURVEY) as server:
        assert server.post_reports(REPORTS).ok
        yield server


def test_estimates_applies_by_and_filters(get):
    def get_columns(query, *columns):
        rows = get(f"attributes=rating&{query}").json["estimates"]
        return [tuple(row[column] for column in (*columns, "reports")) for row in rows]

    assert (
        get_columns("")
        == get_columns("from=&os=")
        == get_columns(f"revision={APP.revision}")
        == [(75,)]
    )
    assert get_columns("by=period", "period", "provisional") == [
        ("2020-01", False, 10),
        ("2020-02", False, 25),
        ("2020-03", True, 40),
    ]
    assert get_columns("from=2020-02") == [(65,)] and get_columns("to=2020-02") == [(35,)]
    assert get_columns("from=2020-02&to=2020-02") == get_columns("period=2020-02") == [(25,)]
    assert get_columns("os=linux&os=other&from=2020-02") == [(60,)]
    assert get_columns("by=os,revision&to=2020-02", "os") == [("linux", 30), ("=cmd()", 5)]
    assert get_columns("from=2020-06", "estimate", "low") == [(None, None, 0)]
    default_row, strict_row = (get(q).json["estimates"][0] for q in ("", "confidence=0.999"))
    assert strict_row["high"] > default_row["high"]


def test_csv_escapes_candidates_and_labels(get):
    query = "attributes=home&by=os&candidates=" + quote('@SUM(1), "a, b",é')
    rows, response = get(query).json["estimates"], get(f"{query}&format=csv")
    assert [row["value"] for row in rows[:3]] == ["@SUM(1)", "a, b", "é"]
    csv_rows = list(csv.DictReader(io.StringIO(response.text)))
    assert response.mimetype == "text/csv" and list(csv_rows[0]) == list(rows[0])
    assert (csv_rows[3]["os"], csv_rows[0]["value"], csv_rows[1]["value"]) == (
        "'=cmd()",
        "'@SUM(1)",
        "a, b",
    )
    assert [float(line["unbiased"]) for line in csv_rows] == [row["unbiased"] for row in rows]
    assert get("by=os&from=2020-06&format=csv").text == ",".join(rows[0]) + "\n"


@pytest.mark.parametrize(
    ("query", "expected_error"),
    [
        ("by=colour", "`by` takes period, revision, os"),
        ("platform=linux", "not 'platform'"),
        ("os=Linux", "is not one of linux"),
        ("from=January", "is not a period like '2020-01'"),
        ("from=2020-03&to=2020-01", "runs backwards"),
        ("to=2020-03&to=2020-01", "more than once"),
        ("confidence=95", "between 0 and 1"),
        ("confidence=nan", "between 0 and 1"),
        ("confidence=high", "one number"),
        ("format=xml", "json or csv"),
        ("attributes=missing", "not an attribute"),
        ('candidates="a,b', "not a list"),
        ("versus_to=2020-01", "only for /compare"),
    ],
)
def test_invalid_query_returns_reason(server, query, expected_error):
    response = server.get(f"/v1/collections/app/estimates?{query}")
    assert response.status_code == 400 and expected_error in response.json()["error"]


def test_metrics_use_bounded_labels(make_app):
    client, report = make_app(SURVEY).test_client(), make_report(SURVEY)
    client.post(
        REPORTS_PATH,
        data=encode_batch([report, report, report | {"collection": "invented"}]),
        headers=JSON_LINES_HEADERS,
    )
    client.post(REPORTS_PATH, data="x\n" * 10_001, headers=JSON_LINES_HEADERS)
    text = client.get("/metrics", headers=AUTH_HEADERS).text
    for line in (
        'twocoins_reports_total{collection="survey",outcome="accepted"} 1.0',
        'twocoins_reports_total{collection="survey",outcome="duplicate"} 1.0',
        'twocoins_reports_total{collection="",outcome="unknown_collection"} 1.0',
        'twocoins_refused_uploads_total{status="413"} 1.0',
        'twocoins_refused_uploads_total{status="503"} 0.0',
        "twocoins_commit_seconds_count 1.0",
    ):
        assert line in text.splitlines()
    assert "invented" not in text


def validate_schema(schema, value):
    Draft202012Validator(schema | {"components": SPEC["components"]}).validate(value)


def validate_response(path, response):
    """Check the status, headers and body against the document, and return the status."""
    responses = SPEC["paths"][path][response.request.method.lower()]["responses"]
    assert str(response.status_code) in responses, response.text
    expected = responses[str(response.status_code)]
    assert all(header in response.headers for header in expected.get("headers", ()))
    media_type = response.headers["Content-Type"].partition(";")[0]
    body = response.json() if media_type == protocol.JSON_MEDIA_TYPE else response.text
    validate_schema(expected["content"][media_type]["schema"], body)
    return response.status_code


def test_openapi_document_is_valid_and_complete(server, make_app):
    validate(SPEC)
    assert server.get("/openapi.json").json() == SPEC
    routes = {
        re.sub(r"<(?:path:)?(\w+)>", r"{\1}", rule.rule): rule.methods - {"HEAD", "OPTIONS"}
        for rule in make_app(
            make_dap_collection(), keys=LEADER_KEY, helper_token=HELPER_TOKEN
        ).url_map.iter_rules()
        if not rule.endpoint.startswith(("dashboard.", "assets.", "presentation."))
    }
    assert routes == {
        path: {method.upper() for method in item.keys() - {"parameters"}}
        for path, item in SPEC["paths"].items()
    }
    rejection = SPEC["components"]["schemas"]["Rejection"]
    assert rejection["properties"]["code"]["enum"] == list(protocol.RETRYABLE_BY_CODE)


def test_read_routes_match_openapi(server):
    required_parameters = {COMPARE: {"from": "2020-02", "versus_to": "2020-01", "by": "os"}}
    required_parameters[CROSSTAB] = {"attributes": "dark,sync"}
    for path in (p for p, item in SPEC["paths"].items() if "get" in item and "hpke" not in p):
        url, query = path.format(name="app"), required_parameters.get(path, {})
        assert validate_response(path, server.get(url, **query)) == 200
        public = SPEC["paths"][path]["get"].get("security") == []
        assert validate_response(path, requests.get(server.url + url)) == (200 if public else 401)
        if "{name}" in path and not public:
            assert validate_response(path, server.get(url, format="csv", **query)) == 200
            assert validate_response(path, server.get(url, **query | {"from": "2020-09"})) == 200
            assert validate_response(path, server.get(url, to="x")) == 400
            assert validate_response(path, server.get(path.format(name="missing"))) == 404
    wrong_method = requests.get(server.url + REPORTS_PATH)
    assert wrong_method.status_code == 405 and "POST" in wrong_method.headers["Allow"]


def test_upload_route_matches_openapi(server):
    def post_batch(reports):
        headers = JSON_LINES_HEADERS | {"X-Forwarded-For": "192.0.2.1"}
        return validate_response(
            REPORTS_PATH,
            requests.post(server.url + REPORTS_PATH, encode_batch(reports), headers=headers),
        )

    for report in (REPORTS[0], make_report(SURVEY)):
        validate_schema(SPEC["components"]["schemas"]["Message"], report)
    uploads = [REPORTS[0], "x"], ["x"], ["x"] * 10_001, ["x"] * 1000
    assert list(map(post_batch, uploads)) == [200, 422, 413, 429]


@pytest.mark.slow
def test_dap_routes_match_openapi(make_app):
    collection = make_dap_collection(url=UNREACHABLE_URL)
    client = make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN).test_client()
    [(path, body)], upload = make_uploads(collection, 1), "/v1/dap/{prefix}/tasks/{task}/reports"
    collect = "/v1/collections/{name}/collect"
    for template, response, status in (
        ("/hpke_config", client.get("/hpke_config"), 200),
        ("/hpke_config", client.get("/hpke_config?task_id=x"), 400),
        (upload, client.put(path, data=body), 201),
        (upload, client.put(path, data=b"x"), 400),
        (collect, client.post(collect.format(name="app"), headers=AUTH_HEADERS), 502),
        (collect, client.post(collect.format(name="app")), 401),
        (collect, client.post(collect.format(name="missing"), headers=AUTH_HEADERS), 404),
    ):
        assert response.status_code == status
        expected = SPEC["paths"][template][response.request.method.lower()]["responses"][
            str(status)
        ]
        validate_schema(expected["content"][response.mimetype]["schema"], response.json)


PLAUSIBLE_VALUES = {
    "by": ["period", "os", "revision,os", "period,period"],
    "from": ["2020-02", "9999-12", "once"],
    "to": ["2020-03", "0001-01", "once"],
    "versus_from": ["2019-01"],
    "versus_to": ["2020-01"],
    "filters": ["linux"],
    "attributes": ["dark,sync", "home", "os", "dark,os", "dark,theme", "dark_mode,screen_reader"],
    "candidates": ["a,b", '""', "\0"],
    "confidence": ["0.5", "5e-324", "0.9999999999999999", "inf"],
    "format": ["csv", "json"],
    "sort-by": ["upper_bound"],
    "revision": ["0"],
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from([*ALL_ATTRIBUTE_TYPES, "os"]), inner)
    ),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data())
def test_fuzzed_reads_match_openapi(server, data):
    path = data.draw(st.sampled_from([ESTIMATES, DEVICES, COMPARE, CROSSTAB]))
    names = [item["name"] for item in SPEC["paths"][path]["get"]["parameters"]]
    query = {COMPARE: {"from": "2020-02", "versus_to": "2020-01"}, ESTIMATES: {}, DEVICES: {}}.get(
        path, {"attributes": "dark,sync"}
    )
    for name in data.draw(st.lists(st.sampled_from(names), max_size=3)):
        key = (
            data.draw(st.sampled_from(["os", "candidates.home"]) | st.text())
            if name == "filters"
            else name
        )
        query[key] = data.draw(st.sampled_from(PLAUSIBLE_VALUES[name]) | st.text() | st.binary())
    name = data.draw(st.sampled_from(["app"] * 6 + ["survey", "%00", "%ff", "a%0Ab"]))
    validate_response(
        path, requests.get(server.url + path.format(name=name), query, headers=AUTH_HEADERS)
    )


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.lists(
        st.binary()
        | st.dictionaries(st.sampled_from(list(REPORTS[0])), JSON, max_size=2).map(
            lambda changes: json.dumps(REPORTS[0] | changes).encode()
        ),
        max_size=4,
    ),
    st.sampled_from(
        [protocol.JSON_MEDIA_TYPE, protocol.JSON_LINES_MEDIA_TYPE, "", "multipart/form-data"]
    ),
)
def test_fuzzed_uploads_match_openapi(server, lines, media_type):
    response = requests.post(
        server.url + REPORTS_PATH, b"\n".join(lines), headers={"Content-Type": media_type}
    )
    assert validate_response(REPORTS_PATH, response) in (200, 422)
