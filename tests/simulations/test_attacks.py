import math
import re

import pytest
from support.common import make_collection
from support.simulations import (
    CLIPPED_LABELS,
    HOME,
    LABELS,
    SURVEY_ATTRIBUTES,
    TOOL_ATTRIBUTES,
    compute_z_threshold,
    make_paced_settings,
    run_command,
)

from aggregator.attribute_types import get_decoder
from aggregator.errors import InputError
from simulations import Odds, averaging, poisoning, reconstruction, with_helper

# Each accuracy is a mean of at least 4,000 guesses.
TOLERANCE = compute_z_threshold(20) * 0.5 / math.sqrt(4000)
TRUTH_PROBABILITY = math.e / (1 + math.e)


def test_averaging_matches_closed_form():
    *answer_rows, change_row = averaging(seed=1).rows
    assert answer_rows[-1]["fresh"] == 1
    assert answer_rows[-1]["memoized"] == pytest.approx(TRUTH_PROBABILITY, abs=TOLERANCE)
    # A majority of four with random tie-breaking equals a majority of three.
    majority_probability = TRUTH_PROBABILITY**2 * (3 - 2 * TRUTH_PROBABILITY)
    assert answer_rows[-1]["paced"] == pytest.approx(majority_probability, abs=TOLERANCE)
    change_probability = TRUTH_PROBABILITY**2 + (1 - TRUTH_PROBABILITY) ** 2
    assert change_row["memoized"] == pytest.approx(change_probability, abs=TOLERANCE)
    assert change_row["memoized"] > 3 * change_row["limit"]
    assert all(row["paced"] < row["limit"] + TOLERANCE for row in [*answer_rows, change_row])


def test_averaging_follows_collection_schedule():
    result = averaging(make_collection(3, **make_paced_settings(0.5, 6)), seed=1)
    assert (result.facts["reports"], result.facts["budget"]) == (6, 3)
    assert result.rows[-1]["launches"] == 24


def test_reconstruction_stays_within_limit():
    rows = reconstruction(seed=1).rows
    assert rows[0]["exact"] < 0.7 and rows[-1]["exact"] == 1
    assert rows[-1]["randomized"] == pytest.approx(TRUTH_PROBABILITY, abs=TOLERANCE)
    assert all(max(row["laplace"], row["randomized"]) < row["limit"] + TOLERANCE for row in rows)
    assert rows[-1]["limit"] == pytest.approx(TRUTH_PROBABILITY)


def test_poisoning_shift_grows_as_p_falls():
    for row in poisoning(share=0.05, seed=1).rows:
        p = row["value"]
        assert row["shift"] == pytest.approx(0.05 * ((1 + p) / (2 * p) - row["true"]), rel=1e-3)


def test_poisoning_is_amplified_by_sampling_for_every_type():
    attributes = SURVEY_ATTRIBUTES | {"labels": LABELS | {"weight": 2}, "set": CLIPPED_LABELS}
    collection = make_collection(attributes, **make_paced_settings(2.0, 4))
    rows = poisoning(collection, seed=1).rows
    assert [row["attribute"] for row in rows] == [name for name in attributes if name != "b"]
    for row in rows:
        decoder = get_decoder(collection.attributes[row["attribute"]])
        true_positive, false_positive = decoder.positive_probabilities
        honest_fraction = 0.99 * collection.get_sampling_probability(row["attribute"]) / 6
        poisoned_score = (1 - false_positive) / (true_positive - false_positive)
        expected_shift = 0.01 / (0.01 + honest_fraction) * (poisoned_score - row["true"])
        assert row["shift"] == pytest.approx(expected_shift, rel=0.02)


def test_dishonest_leader_stays_within_budget():
    collection = with_helper(make_collection(3, **make_paced_settings(1.0, 2)))
    *answer_rows, change_row = averaging(collection, seed=1).rows
    assert answer_rows[-1]["colluding"] == 1 and change_row["colluding"] > change_row["limit"]
    assert answer_rows[-1]["limit"] == pytest.approx(1 / (1 + math.exp(-2)))
    assert all(row["isolated"] < row["limit"] for row in [*answer_rows, change_row])
    # One report with the whole budget: correct if both mechanisms keep the bit, or both flip it.
    text = run_command("attack", "reconstruction", "--helper", "--seed", 1)
    isolated = float(re.search(r" 400 \S+ \S+ (\S+)%", text)[1]) / 100
    expected = 0.95 * TRUTH_PROBABILITY + 0.05 * (1 - TRUTH_PROBABILITY)
    assert isolated == pytest.approx(expected, abs=TOLERANCE)


def test_poisoning_in_dap_mode_is_barely_amplified():
    attributes = TOOL_ATTRIBUTES | {"set": CLIPPED_LABELS, "home": HOME}
    collection = with_helper(make_collection(attributes, **make_paced_settings(2.0, 4)))
    rows = poisoning(collection, seed=1).rows
    assert [row["attribute"] for row in rows] == list(attributes)
    assert all(1 < row["shift"] / row["without_noise"] < 1.2 for row in rows)


@pytest.mark.parametrize("share", [0, 1, 5, math.nan])
def test_poisoning_rejects_invalid_share(share):
    with pytest.raises(InputError, match="share must"):
        poisoning(Odds("p", 0.5), share=share)
