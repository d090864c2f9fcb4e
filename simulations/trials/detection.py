"""Measures how often the real decoder names a text that few devices report, and a wrong one."""

import numpy as np
from numpy.random import Generator

from aggregator.attribute_types import get_decoder
from client_sdk import Collection

from ..attribute_models import AnswerDistribution, get_attribute_model
from ..planning.detection import DetectionLimit, predict_detection_limits
from ..planning.strategy import get_planning_strategy
from .accuracy import Row
from .counts import estimate_batches

_DEFAULT_TRIAL_COUNT = 200
_MAX_CHUNK_ROWS = 100_000


def measure_detection(
    collection: Collection, device_count: int, trial_count: int | None, rng: Generator
) -> list[Row]:
    """Test each predicted detection limit of the collection on single batches.

    A row's `named` is the fraction of trials that named the reported text, and `false_names` the
    fraction that named any other candidate.
    """
    report_count = round(
        get_planning_strategy(collection).predict_counts(device_count).report_count
    )
    trial_count = trial_count or _DEFAULT_TRIAL_COUNT
    return [
        {"budget": collection.budget, **limit._asdict(), "trials": trial_count}
        | _run_trials(collection, limit, report_count, trial_count, rng)
        for limit in predict_detection_limits(collection, report_count)
        if report_count
    ]


def _run_trials(
    collection: Collection,
    limit: DetectionLimit,
    report_count: int,
    trial_count: int,
    rng: Generator,
) -> Row:
    """Decode batches in which exactly `limit.detectable_count` devices report one candidate."""
    name, attribute = limit.attribute, collection.attributes[limit.attribute]
    # Only hashes are decoded, so synthetic candidates behave as the real ones do.
    candidates = [f"candidate {index}" for index in range(limit.candidates)]
    codes = np.array([attribute.encode_value(candidates[0]), attribute.default_code], np.uint64)
    affected_count = min(limit.detectable_count, report_count)
    counts = np.array([affected_count, report_count - affected_count])
    distribution = AnswerDistribution(get_decoder(attribute), codes, counts, None)
    model, named_count, false_count = get_attribute_model(attribute), 0, 0
    chunk_size = max(1, _MAX_CHUNK_ROWS // limit.candidates)
    for start in range(0, trial_count, chunk_size):
        table = model.sample_counts(distribution, 1, min(chunk_size, trial_count - start), rng)
        estimates = estimate_batches({collection: report_count}, name, table, 1, rng, candidates)
        assert estimates.detected is not None
        detected = estimates.detected[:, : limit.candidates]
        named_count += int(detected[:, 0].sum())
        false_count += int(detected[:, 1:].any(axis=1).sum())
    return {"named": named_count / trial_count, "false_names": false_count / trial_count}
