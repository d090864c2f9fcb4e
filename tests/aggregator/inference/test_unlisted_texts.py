"""The test for a frequent text that is no candidate. Each test is seeded."""

import numpy as np
import pytest
from scipy.stats import binom
from support.common import FALSE_FAILURE_RATE
from support.sketches import SITES, make_event_collection, simulate_sketch

from aggregator.attribute_types import get_decoder
from aggregator.estimation.detection import get_batch_significance
from aggregator.inference import unlisted_texts
from aggregator.inference.count_sketch import MAX_RUN_LENGTH


def count_findings(trial_count, listed_counts, unlisted_counts=(), report_count=1000, **settings):
    """Return the trials with a result, and the significance level: that of one run's alert."""
    collection, rng = make_event_collection(**settings), np.random.default_rng(1)
    decoder, finding_count = get_decoder(collection.attributes["crash_site"]), 0
    entries = decoder.get_candidate_entries()
    significance = get_batch_significance(collection, 0) / MAX_RUN_LENGTH
    for trial in range(trial_count):
        indexes = rng.choice(len(SITES), len(listed_counts), replace=False)
        counts = {SITES[index]: count for index, count in zip(indexes, listed_counts, strict=True)}
        counts |= {f"{trial} {index}": count for index, count in enumerate(unlisted_counts)}
        totals = simulate_sketch(collection, counts, rng, report_count)
        sketch = decoder.build_sketch(totals, report_count, [collection.task.noise])
        finding_count += bool(unlisted_texts.find_unlisted_text(sketch, entries, significance))
    return finding_count, significance


@pytest.mark.parametrize(
    ("listed_counts", "unlisted_counts", "settings"),
    [
        ([], [58], {}),
        ([], [58], {"candidates": []}),
        ([100] * 5, [70], {}),
        ([], [90] * 10, {}),
        ([], [85], {"noise": "laplace"}),
    ],
)
def test_unlisted_text_is_found_nine_times_in_ten(listed_counts, unlisted_counts, settings):
    finding_count, _ = count_findings(200, listed_counts, unlisted_counts, **settings)
    assert finding_count >= binom.ppf(FALSE_FAILURE_RATE, 200, 0.9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listed_counts", "settings"),
    [
        ([300, 40], {}),
        ([25] * 30, {}),
        ([15] * 60, {}),
        ([8] * 10, {"budget": 1000}),
        ([3000] * 20, {"report_count": 100_000}),
    ],
)
def test_listed_texts_cause_no_finding(listed_counts, settings):
    finding_count, significance = count_findings(1000, listed_counts, **settings)
    assert finding_count <= binom.isf(FALSE_FAILURE_RATE, 1000, significance)


def test_false_finding_check_detects_a_missing_margin(monkeypatch):
    monkeypatch.setattr(unlisted_texts, "_CUTOFF_MARGIN", 0)
    finding_count, significance = count_findings(200, [25] * 30)
    assert finding_count > binom.isf(FALSE_FAILURE_RATE, 1000, significance)
