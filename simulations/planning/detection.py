"""How many devices must report a text, in one batch of a DAP collection, for it to be named."""

from functools import partial
from typing import NamedTuple

from aggregator.estimation.detection import compute_detectable_count, get_batch_significance
from aggregator.inference.count_sketch import MAX_RUN_LENGTH
from aggregator.storage.candidates import inline_candidates_files
from client_sdk import Collection
from client_sdk.privacy.attribute_types.sketch import SketchAttribute

ASSUMED_CANDIDATE_COUNT = 5000  # For a text that lists no candidates yet.


class DetectionLimit(NamedTuple):
    """One text's detection limit. The field names are keys of the plan's JSON."""

    attribute: str
    candidates: int
    detectable_count: int  # A text that this many devices report is named 9 times in 10.
    alert_count: int | None  # The same for an alert, which only an event collection sends.


def count_candidates(collection: Collection) -> dict[str, int]:
    """Return the number of candidates of each text that is reported as a count sketch."""
    return {
        name: len(attribute.candidates) or ASSUMED_CANDIDATE_COUNT
        for name, attribute in inline_candidates_files(collection).attributes.items()
        if isinstance(attribute, SketchAttribute)
    }


def predict_detection_limits(collection: Collection, report_count: float) -> list[DetectionLimit]:
    limits = []
    for name, candidate_count in count_candidates(collection).items():
        compute_count = partial(
            compute_detectable_count, collection, name, report_count, candidate_count
        )
        alert_count = None
        if collection.max_events:  # The runs that end at a batch share its significance level.
            significance = get_batch_significance(collection, 0) / MAX_RUN_LENGTH
            alert_count = compute_count(significance=significance)
        limits.append(DetectionLimit(name, candidate_count, compute_count(), alert_count))
    return limits
