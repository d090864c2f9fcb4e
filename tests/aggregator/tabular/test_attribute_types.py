"""Lists of labels, buckets and numbers with no default, through CSVs and DataFrames."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import DAP_SETTINGS, make_collection

from aggregator import estimate_table
from aggregator.errors import InputError
from aggregator.tabular.estimating import estimate_csv
from aggregator.tabular.population import from_csv, from_table
from aggregator.tabular.randomizing import randomize_table, write_randomized_csv
from aggregator.tabular.subset_parser import SubsetParser

LABELS = make_collection({"x": {"any_of": ["add", "drop", "Yes, often", "--all"]}}, epsilon=4)
CONFIDENCE = 1 - 1e-9


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        *((cell, "add drop") for cell in ("add|drop", "drop, Add", "add;drop;", "add\ndrop")),
        *((cell, "add drop") for cell in ("['add', 'drop']", '["add","drop"]', "{add,drop}")),
        *((cell, "add drop") for cell in (["add", "drop"], {"add", "drop"}, ("drop", "add"))),
        (np.array(["add", "drop"]), "add drop"),
        ("['add' 'drop']", "add drop"),
        ("add, yes, often,--all", "--all Yes, often add"),
        (["Yes, often"], "Yes, often"),
        ("add|nonesuch", "add other"),
        *((cell, "") for cell in ([], "[]", "", None, "NA")),
    ],
)
def test_label_list_formats(tmp_path, cell, labels):
    frame, path = pd.DataFrame({"id": "r", "x": [cell, "add"]}), tmp_path / "x.csv"
    frame.to_csv(path, index=False)
    for population in (
        from_table(LABELS, frame),
        from_table(LABELS, {"x": [cell]}),
        from_csv(path, LABELS),
    ):
        assert (
            " ".join(LABELS.attributes["x"].decode_labels(int(population.codes["x"][0]))) == labels
        )
        assert bool(population.blanks) == (not labels and str(cell) != "[]")


def test_missing_choice_is_blank_rather_than_other():
    collection = make_collection({"x": {"choices": ["a", "none"]}}, epsilon=1)
    population = from_table(collection, {"x": ["a", "NA", "None", "z"]})
    assert population.blanks["x"].tolist() == [False, True, False, False]


@pytest.mark.parametrize("epsilon", [0.5, 16])
def test_round_trip_for_labels_buckets_and_range(tmp_path, epsilon):
    """Each interval has a false-failure rate of 1e-9."""
    tables = {
        "used": {"any_of": [f"--flag{number}" for number in range(70)], "weight": 3},
        "seconds": {"buckets": [1, 2, 3, 4, 5]},
        "stars": {"range": [0, 10]},
    }
    collection, path = make_collection(tables, epsilon=epsilon), tmp_path / "x.csv"
    frame = pd.DataFrame(
        {
            "used": [["--flag1", "--flag69"], ["--flag69"]] * 4000,
            "seconds": [1.5, None] * 4000,
            "stars": [9, 9, 9, None] * 2000,
        }
    )
    frame.to_csv(path, index=False)
    output = io.StringIO()
    write_randomized_csv(from_csv(path, collection, blank=None), output)  # No value is not a blank.
    path.write_text(output.getvalue())
    noisy = pd.DataFrame(randomize_table(collection, frame, blank="skip"))
    truth = {"--flag1": 0.5, "--flag69": 1, "1 to 2": 1, "mean": 9, "p50": 1.5, "p90": 1.5}
    truth |= {"p95": 1.5, ("seconds", "recorded"): 0.5, ("stars", "recorded"): 0.75}
    for rows in (
        estimate_csv(path, collection, confidence=CONFIDENCE),
        estimate_table(collection, noisy, confidence=CONFIDENCE),
    ):
        assert len(rows) == 71 + 10 + 2
        for row in rows:
            true = truth.get(row["value"], truth.get((row["attribute"], row["value"]), 0))
            if row["estimate"] is not None:
                assert (row["low"] or 0) <= true <= (row["high"] or 99), row
            assert epsilon < 1 or abs(row["estimate"] - true) < 0.5, row


@pytest.mark.parametrize("key", ["choices", "any_of"])
@given(st.data())
def test_subset_parser_agrees_with_attribute(key, data):
    labels = ["a", "é", "eight888", "eight8889", "x" * 17, "x" * 16 + "y"]
    attribute = make_collection(
        {"x": {key: labels}}, epsilon=0.5 if key == "choices" else 2
    ).attributes["x"]
    tokens = [attribute.format_answer([counter]) for counter in range(attribute.counter_count)]
    invalid_tokens = ["", "A", "a\0", "eight88", "x" * 18, "a\né"]
    pair = st.lists(st.sampled_from(tokens), min_size=2, max_size=2).map(sorted)
    cell = (pair | st.lists(st.sampled_from(tokens + invalid_tokens), max_size=4)).map("|".join)
    cells = data.draw(st.lists(cell, min_size=1, max_size=3))
    try:
        expected = [list(attribute.get_counter_indexes(item)) for item in cells]
    except ValueError:
        expected = None
    actual = SubsetParser(attribute).parse_cells(cells)
    assert expected == (None if actual is None else actual.tolist())


def test_non_canonical_subset_is_parsed_or_rejected():
    collection = make_collection({"x": {"choices": list("abcdef")}}, epsilon=0.5)
    assert estimate_table(collection, {"x": ["a|b|c", " A|c|d", None]})[0]["reports"] == 2
    with pytest.raises(InputError, match="row 1: x must be 3 different choices"):
        estimate_table(collection, {"x": ["a|b|c", "a|a|b"]})


@pytest.mark.parametrize(
    "privacy",
    [{"epsilon": 0.8}, {"epsilon": 4}, {"epsilon": 20}, DAP_SETTINGS],
    ids=["low", "medium", "high", "dap"],
)
def test_round_trip_for_max_labels(tmp_path, privacy):
    labels = ["1", "-v", "Yes, often", *"abcdefghi"]
    collection = make_collection({"x": {"any_of": labels, "max_labels": 2}}, **privacy)
    table = {"x": [["1"], ["1", "-v", "a", "b"], [], ["Yes, often", "1"]] * 5000}
    expected = {"1": 0.625, "-v": 0.125, "Yes, often": 0.25, "c": 0, "(truncated)": 0.25}
    with open(path := tmp_path / "noisy.csv", "w") as output:
        write_randomized_csv(from_table(collection, table), output)
    noisy_frame = pd.DataFrame(randomize_table(collection, table))
    for rows in (
        estimate_csv(path, collection, confidence=CONFIDENCE),
        estimate_table(collection, noisy_frame, confidence=CONFIDENCE),
    ):
        intervals = {row["value"]: (row["low"], row["high"]) for row in rows}
        assert intervals.keys() == {*labels, "other", "(truncated)"}
        assert all(intervals[key][0] <= rate <= intervals[key][1] for key, rate in expected.items())
        assert intervals["1"][0] > intervals["c"][1]


def test_round_trip_for_sketch_with_candidates_file(tmp_path):
    (tmp_path / "sites.txt").write_text("common\nunused\n")
    table = {"text": True, "candidates_file": str(tmp_path / "sites.txt")}
    collection = make_collection({"x": table}, **DAP_SETTINGS)
    noisy = randomize_table(collection, {"x": ["common", "", "", ""] * 500})
    common, unused, *_ = estimate_table(collection, noisy, confidence=CONFIDENCE)
    assert (common["value"], common["detected"], unused["detected"]) == ("common", True, False)
    assert common["low"] <= 0.25 <= common["high"]
