"""Detection and estimation of texts in a count sketch. Each test is seeded."""

import numpy as np
import pytest
from scipy.stats import binom
from support.common import FALSE_FAILURE_RATE, MONTHLY
from support.dap import make_dap_collection
from support.sketches import SITES, make_event_collection, simulate_sketch

from aggregator.attribute_types import get_decoder
from aggregator.attribute_types.sketch import UNEXPLAINED
from aggregator.estimation.detection import compute_detectable_count
from aggregator.estimation.estimator import BatchAggregates, estimate_attributes
from aggregator.inference.count_sketch import Sketch, detect_candidates
from client_sdk.privacy.attribute_types.sketch import hash_text

TRIAL_COUNT = 400
# With random seeds, a true rate of 90% or of 5% passes these with probability 1 − 1e-6.
MIN_DETECTED_COUNT = binom.ppf(FALSE_FAILURE_RATE, TRIAL_COUNT, 0.9)
MAX_FALSE_COUNT = binom.isf(FALSE_FAILURE_RATE, TRIAL_COUNT, 0.05)
UNLISTED = "2.0 app.module:unlisted"


def estimate_batches(collection, batches, pooling=None, report_count=1000, **options):
    """Estimate a group for each of `batches`, or as `pooling` assigns them."""
    rng, subgroups = np.random.default_rng(1), np.arange(len(batches))
    totals = np.array([simulate_sketch(collection, batch, rng, report_count) for batch in batches])
    part = BatchAggregates({collection: np.full(len(batches), report_count)}, totals, subgroups)
    pooling = subgroups if pooling is None else np.array(pooling)
    arguments = collection.attributes, [part], pooling.max() + 1
    return estimate_attributes(*arguments, pooling=pooling, **options)[0]


def count_outcomes(collection, counts):
    """Return the trials that detect the first site, and those that detect one that nobody hit."""
    result = estimate_batches(collection, [counts] * TRIAL_COUNT, top_k=TRIAL_COUNT * 2)
    is_absent = [value not in (*counts, UNEXPLAINED) for value in result.values]
    is_first = [value == SITES[0] for value in result.values]
    return result.detected[:, is_first].sum(), result.detected[:, is_absent].any(axis=1).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "counts"),
    [
        ("gaussian", {SITES[0]: 25}),
        ("gaussian", {SITES[0]: 25, SITES[1]: 300}),
        ("gaussian", {SITES[0]: 25, UNLISTED: 300}),
        ("laplace", {SITES[0]: 40}),
    ],
)
def test_site_is_detected_nine_times_in_ten_with_few_false_names(noise, counts):
    detected_count, false_count = count_outcomes(make_event_collection(noise=noise), counts)
    assert detected_count >= MIN_DETECTED_COUNT and false_count <= MAX_FALSE_COUNT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "counts"),
    [({"budget": 1000}, {}), ({}, {f"{UNLISTED}{index}": 25 for index in range(8)})],
    ids=["randomized response alone", "many unlisted texts"],
)
def test_false_names_stay_rare_when_errors_are_not_normal(settings, counts):
    assert count_outcomes(make_event_collection(**settings), counts)[1] <= MAX_FALSE_COUNT


@pytest.mark.slow
def test_false_names_stay_rare_beside_a_few_unlisted_texts():
    collection, rng, trial_count = make_event_collection(), np.random.default_rng(1), 1500
    decoder, false_count = get_decoder(collection.attributes["crash_site"]), 0
    entries = decoder.get_candidate_entries()
    for trial in range(trial_count):
        totals = simulate_sketch(collection, {f"{trial} {i}": 35 for i in range(3)}, rng)
        sketch = decoder.build_sketch(totals, 1000, [collection.task.noise])
        false_count += bool(detect_candidates(sketch, entries, 0.05))
    # The rate is 2.5%. Without the test for outliers it is 7%, which exceeds this limit.
    assert false_count <= binom.isf(FALSE_FAILURE_RATE, trial_count, 0.03)


@pytest.mark.slow
def test_false_name_check_detects_a_low_threshold(monkeypatch):
    monkeypatch.setattr(Sketch, "compute_threshold", lambda *_: 1.6)
    assert count_outcomes(make_event_collection(), {})[1] > MAX_FALSE_COUNT


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["gaussian", "laplace"])
def test_detectable_count_has_the_stated_power(noise):
    collection = make_event_collection(noise=noise)
    count = compute_detectable_count(collection, "crash_site", 1000, len(SITES))
    assert count <= {"gaussian": 25, "laplace": 40}[noise]
    counts = [count_outcomes(collection, {SITES[0]: n})[0] for n in (count, count * 3 // 4)]
    assert counts[0] >= MIN_DETECTED_COUNT > counts[1]


def test_texts_that_share_an_entry_are_decoded_jointly():
    first, *others = SITES
    second, third = [site for site in others if hash_text(site)[0] == hash_text(first)[0]][:2]
    result = estimate_batches(make_event_collection(), [{first: 400, second: 200}], top_k=2)
    assert result.values == [first, second, UNEXPLAINED]
    assert result.detected.tolist() == [[True, True, False]]
    assert result.estimate[0, :2] == pytest.approx([400, 200], abs=20)
    # An unlisted text can't be subtracted, so its row is left out.
    collection = make_event_collection([third])
    result = estimate_batches(collection, [{first: 400}])
    assert result.detected.tolist() == [[False, True]]
    assert result.high[0, 0] < 25 and result.low[0, 1] > 300


def test_site_is_detected_in_a_run_of_batches():
    batches = [{}] * 5 + [{SITES[0]: 20}] * 3 + [{}] * 4 + [{SITES[1]: 40}]
    result = estimate_batches(make_event_collection(), batches, [0] * 13, only=SITES[:3])
    assert result.detected.tolist() == [[True, True, False]] and (result.low[0, :2] > 0).all()


@pytest.mark.slow
def test_proportions_are_unbiased_and_covered():
    collection = make_dap_collection({"x": {"text": True, "candidates": SITES}}, p=0.9, **MONTHLY)
    counts = {SITES[0]: 8000, SITES[1]: 500, SITES[2]: 10, SITES[3]: 0, UNLISTED: 1000}
    result = estimate_batches(
        collection, [counts] * TRIAL_COUNT, report_count=20_000, only=[*SITES[:4], UNEXPLAINED]
    )
    truth = np.array([8000, 500, 10, 0, 1010]) / 20_000
    covered_counts = ((result.low <= truth) & (truth <= result.high)).sum(axis=0)
    assert covered_counts.min() >= binom.ppf(FALSE_FAILURE_RATE / 5, TRIAL_COUNT, 0.95)
    errors = result.unbiased - truth
    assert (abs(errors.mean(axis=0)) < 0.3 * errors.std(axis=0)).all()
    assert result.detected[:, [0, 1, 4]].mean() > 0.95 and not result.suspect.any()
