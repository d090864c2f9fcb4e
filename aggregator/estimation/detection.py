"""How many devices a count sketch needs to detect a text, and the significance level of alerts."""

import numpy as np

from client_sdk import Collection

from ..attribute_types import get_decoder
from ..attribute_types.sketch import SketchDecoder
from ..errors import InputError
from ..inference.count_sketch import compute_min_detectable_count
from ..inference.significance import get_spending_fraction

ALERT_SIGNIFICANCE = 0.05  # For each kind of alert, over a collection's life.
_LATE_BATCHES_PER_WINDOW = 2  # Reports of a window keep arriving after it ends.
_BATCH_RESERVE = 0.05  # The part of ALERT_SIGNIFICANCE for batches beyond the expected number.


def compute_detectable_count(
    collection: Collection,
    name: str,
    report_count: float,
    candidate_count: int,
    power: float = 0.9,
    significance: float = 0.05,
    batch_count: int = 1,
) -> int:
    """Return how many devices must report a text for it to be detected.

    Args:
        collection: A collection with a helper.
        name: One of its `text` attributes.
        report_count: The number of reports in each batch.
        candidate_count: The number of listed candidates.
        power: The probability of detection.
        significance: The probability of detecting any candidate that no device reported.
        batch_count: The number of batches that the devices are spread over.

    Raises:
        InputError: If the attribute is not a count sketch.
    """
    decoder = get_decoder(collection.attributes[name])
    if not isinstance(decoder, SketchDecoder):
        raise InputError(f"{name} is not a `text` attribute of a collection with a helper")
    noises = [collection.get_task().noise] * batch_count
    total = decoder.build_sketch(np.zeros(0), batch_count * report_count, noises)
    return compute_min_detectable_count(total, max(candidate_count, 1), significance, power)


def get_batch_significance(collection: Collection, batch_index: int) -> float:
    """Return the significance level that alerts spend on one batch of an event collection."""
    late_count = _LATE_BATCHES_PER_WINDOW * (collection.max_events or 0)
    expected_count = collection.schedule.period_count + late_count
    return ALERT_SIGNIFICANCE * get_spending_fraction(batch_index, expected_count, _BATCH_RESERVE)
