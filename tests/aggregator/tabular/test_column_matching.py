"""Matching of column headers to attributes, and of cells to segment values."""

import pytest
from support.common import make_collection

from aggregator import estimate_table
from aggregator.errors import InputError
from simulations import Odds, from_csv, from_table

FORM = make_collection({"is_the_cache_on": "Uses the cache", "offline": "Do you work offline?"})
EXPECTED_CODES = {"is_the_cache_on": [1, 1, 0], "offline": [0, 1, 0]}
ROWS = "9:00,Yes,No\n9:05,Yes,Yes\n9:10,No,No\n"


@pytest.fixture
def read_codes(tmp_path):
    def read_file(text, collection=FORM):
        (path := tmp_path / "form.csv").write_text(text)
        return {name: codes.tolist() for name, codes in from_csv(path, collection).codes.items()}

    return read_file


@pytest.mark.parametrize("title", ["", "Do you work offline?\n", "Survey,,\n\n"])
@pytest.mark.parametrize(
    "header",
    [
        "Time,Is the cache on?,Do you work offline?",
        "Time,IS THE CACHE ON?,do you  work OFFLINE?",
        "Time,Uses the cache,Offline?",
    ],
)
def test_from_csv_matches_derived_names_and_descriptions(read_codes, title, header):
    assert read_codes(f"{title}{header}\n{ROWS}") == EXPECTED_CODES


def test_tables_match_derived_names_and_descriptions():
    table = {"Is the cache on?": [1, 1, 0], "Do you work offline?": [0, 1, 0]}
    assert {n: c.tolist() for n, c in from_table(FORM, table).codes.items()} == EXPECTED_CODES
    assert estimate_table(FORM, table) == estimate_table(FORM, EXPECTED_CODES)


def test_name_takes_precedence_over_description(read_codes):
    collection = make_collection({"a": "b", "b": "a"})
    assert read_codes("a,b\n1,0\n", collection) == {"a": [1], "b": [0]}


def test_title_that_repeats_a_description_is_not_the_header(read_codes):
    collection = make_collection({"offline": "Do you work offline?"})
    assert read_codes("Do you work offline?\nid,offline\nr,1\n", collection) == {"offline": [1]}


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"c": "Uses C"}, r"2 columns match 'c' \(C\+\+, C#\)"),
        ({"a": "C#", "b": "C#"}, "column C# matches both 'a' and 'b'"),
    ],
)
def test_ambiguous_match_is_rejected(read_codes, attributes, message):
    with pytest.raises(InputError, match=message):
        read_codes("C++,C#\n1,0\n", make_collection(attributes))


def test_collection_derived_from_headers_reads_the_same_file(read_codes):
    collection = Odds("p", 0.5).build_collection(["C++", "C#"])
    assert read_codes("C#,C++\n0,1\n", collection) == {"C": [1], "C_2": [0]}


def test_segment_values_match_as_in_the_sdk():
    collection = make_collection(["x"], segments={"channel": ["Dev", "dev", "-v", "beta"]})
    cells = ["DEV", "-V", "Dev", "dev", "-v", "BETA"]
    population = from_table(collection, {"x": [1] * len(cells), "channel": cells})
    expected = ["other", "other", "Dev", "dev", "-v", "beta"]
    assert population.segments["channel"].tolist() == expected
    assert [collection.match_segments({"channel": cell})["channel"] for cell in cells] == expected
