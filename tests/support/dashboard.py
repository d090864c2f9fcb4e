"""Collections, reports and HTML extractors for the dashboard's tests."""

import html
import random
import re

from client_sdk import protocol
from support.common import (
    AUTH_HEADERS,
    JSON_LINES_HEADERS,
    MONTHLY,
    encode_batch,
    make_collection,
    make_report,
)

MARKUP = '<script>alert(1)</script><b class="injected">"&amp;'
FORMULA = "=1+1"
ATTRIBUTES = {
    "rising": "Rises",
    "steady": MARKUP,
    "theme": {"description": "Theme", "choices": ["light", "dark", FORMULA, MARKUP]},
    "rating": {"description": "Rating", "range": [-10, 10], "default": 0},
    "home": {"description": "Home page", "text": True, "candidates": ["a.org", "b.org", MARKUP]},
}
# Every report answers everything, with almost no noise.
LOW_NOISE_SETTINGS = {"epsilon": 32, "budget": 32 * 24, **MONTHLY}
MIXED_COLLECTION = make_collection(
    ATTRIBUTES, **LOW_NOISE_SETTINGS, segments={"os": ["linux", "mac", MARKUP]}
)
RELEASE_COLLECTION = make_collection(
    {
        "failed": {"description": "A run failed", "keep": "random"},
        "seconds": {"description": "Duration", "buckets": [0.1, 1], "keep": "random"},
    },
    **LOW_NOISE_SETTINGS,
    headcount=True,
    segments={"version": ["1.0", "1.1", "1.2", "1.3"], "language": ["中文"]},
)
COLLECTION_PATH = "/collections/app"
PAGE_PATHS = ["", "/compare", "/crosstab", "/privacy", "/health"]
PAGE_PATHS += [f"/attributes/{name}" for name in (*ATTRIBUTES, "os")] + ["/releases"]


def encode_true_answers(collection, true_values, salt_generator=random):
    """Return the answers of a report in which randomization kept every true value."""
    answers = {}
    for name, value in true_values.items():
        attribute = collection.attributes[name]
        if isinstance(value, bool):
            answers[name] = int(value)
        elif isinstance(value, list):
            answers[name] = "|".join(
                f"{label}={int(label in value)}" for label in attribute.padded_labels
            )
        else:
            salt = salt_generator.randrange(attribute.salt_count)
            answers[name] = attribute.format_answer(
                [
                    attribute.get_counter_index(
                        attribute.get_symbol(attribute.encode_value(value), salt), salt
                    )
                ]
            )
    return answers


def generate_four_months():
    """200 reports a month. `rising` is 10%, 20%, 30% and 40%; `steady` is true on Linux alone."""
    salt_generator = random.Random(1)
    for period in range(4):
        for index in range(200):
            true_values = {
                "rising": index < 20 * (period + 1),
                "steady": index % 2 == 0,
                "theme": "dark" if index % 4 else FORMULA,
                "rating": 5,
                "home": "a.org" if index % 5 else "unnamed.org",
            }
            segments = {"os": "mac" if index % 2 else "linux"}
            yield make_report(
                MIXED_COLLECTION,
                encode_true_answers(MIXED_COLLECTION, true_values, salt_generator),
                period,
                segments,
            )


def make_headcounts(collection, count, period, segments):
    return [
        protocol.build_headcount_request(collection, period, segments).body.decode()
        for _ in range(count)
    ]


def generate_releases():
    """Months 0 to 2 each have two versions. 1.2 fails more, and 1.3 has only headcounts so far."""
    salt_generator = random.Random(1)
    for period, versions in enumerate([("1.0", "1.1"), ("1.1", "1.2"), ("1.1", "1.2")]):
        for version in versions:
            segments = {"version": version, "language": "中文"}
            yield from make_headcounts(RELEASE_COLLECTION, 100, period, segments)
            for index in range(100):
                true_values = {"failed": index < (40 if version == "1.2" else 5), "seconds": 0.5}
                answers = encode_true_answers(RELEASE_COLLECTION, true_values, salt_generator)
                yield make_report(RELEASE_COLLECTION, answers, period, segments)
    for version, count in (("1.2", 50), ("1.3", 150)):
        segments = {"version": version, "language": "中文"}
        yield from make_headcounts(RELEASE_COLLECTION, count, 3, segments)


def make_yes_no_reports(collection, yes, no, period=0, segments=None):
    """Return `yes` reports whose randomized answers are all 1, and `no` with all 0."""
    bits = [1] * yes + [0] * no
    return [
        make_report(collection, dict.fromkeys(collection.attributes, b), period, segments)
        for b in bits
    ]


def make_client(app, reports=()):
    """Return an authenticated test client, after uploading `reports`."""
    client = app.test_client()
    client.environ_base["HTTP_AUTHORIZATION"] = AUTH_HEADERS["Authorization"]
    if body := encode_batch(reports):
        assert (
            client.post(protocol.REPORTS_PATH, data=body, headers=JSON_LINES_HEADERS).json[
                "rejected"
            ]
            == []
        )
    return client


def extract_text(markup):
    """Return the visible text of `markup`, without its SVG elements."""
    stripped = re.sub(r"<[^>]*>", " ", re.sub(r"(?s)<svg.*?</svg>|<wbr>", "", markup))
    return " ".join(html.unescape(stripped).split())


def extract_percentage(text):
    return float(re.search(r"([\d.]+)%", text)[1])


def extract_rows(response):
    """Return the text of each table row that has a row header."""
    rows = re.findall(r"(?s)<tr\b.*?</tr>", response.text)
    return [extract_text(row) for row in rows if 'scope="row"' in row]


def find_row(response, start):
    [match] = [row for row in extract_rows(response) if row.startswith(start)]
    return match


def extract_alerts(response):
    return list(map(extract_text, re.findall(r'(?s)<p [^>]*role="alert">.*?</p>', response.text)))


def find_link(response, text):
    """Return the URL of the first link whose text is `text`."""
    links = re.findall(r'(?s)<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', response.text)
    return next(html.unescape(url) for url, content in links if extract_text(content) == text)


def extract_urls(response):
    return [html.unescape(url) for url in re.findall(r'(?:href|src|action)="(.*?)"', response.text)]
