import numpy as np
import pandas as pd
import pytest
from support.common import make_collection

from aggregator import estimate_table
from aggregator.errors import InputError
from aggregator.estimation.rows import ESTIMATE_COLUMNS
from simulations import randomize_table

COLLECTION = make_collection(["x"], p=0.5)


@pytest.mark.parametrize(
    "column",
    [
        [1, 1, None, 0, 1],
        [True, "yes", float("nan"), "N", 1.0],
        np.array([1, 1, np.nan, 0, 1]),
        np.array(["yes", "y", "", "no", "yes"]),
        np.array(["y", "n", "y", "y", "", "y", "n", "n", "y", "y"])[::2],
        np.array([b"1", b"1", b"", b"0", b"1"]),
        np.ma.MaskedArray([1, 1, 7, 0, 1], [0, 0, 1, 0, 0]),
        np.ma.MaskedArray([True, True, True, False, True], [0, 0, 1, 0, 0]),
        pd.Series([True, True, None, False, True], dtype="boolean"),
        pd.Series([1, 1, None, 0, 1], dtype="Int8", index=range(5, 10)),
        pd.Series(["y", "y", None, "n", "y"], dtype="category"),
        pd.Series(["y", "y", None, "n", "y"]),
    ],
)
def test_column_container_types(column):
    [row] = estimate_table(COLLECTION, {"x": column})
    assert tuple(row) == ESTIMATE_COLUMNS
    assert (row["value"], row["reports"], row["devices"], row["unbiased"]) == (True, 4, 4, 1)
    almost_true = make_collection(["x"], p=1 - 1e-12)
    assert randomize_table(almost_true, {"x": column})["x"].tolist() == [1, 1, 0, 0, 1]


@pytest.mark.parametrize("function", [estimate_table, randomize_table])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"x": [0, 2], "y": [0, 1]}, "row 1: x must be 1/0"),
        ({"x": np.array([0, -1]), "y": [0, 1]}, "row 1: x must be 1/0"),
        ({"x": [0.5], "y": [0]}, "not '0.5'"),
        ({"x": [0]}, "there is no column 'y'"),
        ({"x": [0], "y": [0, 1]}, "differ in length"),
        ({"x": np.zeros((1, 1)), "y": [0]}, "flat list"),
        ([[0, 1]], "a dict of arrays or a pandas DataFrame"),
    ],
)
def test_invalid_table_error_names_cause(function, table, message):
    with pytest.raises(InputError, match=message):
        function(make_collection(["x", "y"]), table)


def test_data_frame_round_trip():
    """Each interval has a false-failure rate of 1e-9."""
    collection = make_collection(["x", "y", "z"], epsilon=2)
    frame = pd.DataFrame({"x": True, "y": np.arange(30_000) % 4 == 0, "z": 1, "email": "a"})
    noisy = randomize_table(collection, frame)
    assert list(noisy) == ["x", "y", "z"]
    assert (sum(~column.mask for column in noisy.values()) == 2).all()
    assert not noisy["x"].data[noisy["x"].mask].any()  # Masked cells hold no true answer.
    rows = estimate_table(collection, noisy, confidence=1 - 1e-9)
    assert rows == estimate_table(collection, pd.DataFrame(noisy), confidence=1 - 1e-9)
    for row, truth in zip(rows, (1, 0.25, 1), strict=True):
        assert row["low"] <= truth <= row["high"] < row["low"] + 0.1


def test_empty_table_has_no_estimate():
    collection = make_collection({"x": "", "c": {"choices": list("abcdefgh")}}, epsilon=0.5)
    rows = estimate_table(collection, randomize_table(collection, {"x": [], "c": []}))
    assert {(row["reports"], row["estimate"]) for row in rows} == {(0, None)}


def test_booleans_match_true_and_false_labels():
    collection = make_collection(["x"], segments={"paid": ["true", "false"]})
    noisy = randomize_table(collection, pd.DataFrame({"x": 1, "paid": [True, False]}))
    assert noisy["paid"].tolist() == ["true", "false"]


def test_randomize_table_blank_skip_masks_cell():
    noisy = randomize_table(COLLECTION, {"x": [1, None, 0]}, blank="skip")
    assert noisy["x"].mask.tolist() == [False, True, False]


def test_estimate_table_groups_by_other_columns():
    table = pd.DataFrame({"x": [1, 0, 1], "os": ["mac", "linux", "mac"]})
    actual = [(row["os"], row["reports"]) for row in estimate_table(COLLECTION, table, by="os")]
    assert actual == [("linux", 1), ("mac", 2)]
    with pytest.raises(InputError, match="grouping by it would bias"):
        estimate_table(COLLECTION, table, by="x")
