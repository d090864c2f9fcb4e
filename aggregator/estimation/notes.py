"""Captions and notes that every view of a collection's estimates shares."""

import math

from client_sdk import Collection
from client_sdk.privacy.attribute_types import Attribute
from client_sdk.privacy.attribute_types.clipped import TRUNCATED
from client_sdk.privacy.attribute_types.listed import MAX_LABEL_COUNT

from ..attribute_types import get_decoder
from ..attribute_types.variance import TrueMoments

EVENT_MEANING = (
    "number of devices whose first event in the window was this one; more may have been affected"
)
MAX_TRUNCATED_PROPORTION = 0.1
_TYPICAL_LABEL = TrueMoments(rate=0.1, spread=0.09, other_mass=0)


def describe_meaning(collection: Collection, attribute: Attribute) -> str:
    """Return what the main rows of one of the attributes of `collection` estimate."""
    return EVENT_MEANING if collection.max_events else get_decoder(attribute).meaning


def describe_unlisted_text(name: str) -> str:
    """Return the note on a sketch whose `(unexplained)` row is detected."""
    return (
        f"{name} holds a frequent text that is not among its candidates. Add it to them; for crash "
        "sites, run `twocoins sync` on each release's source. Then restart `twocoins serve`."
    )


def describe_truncation(
    collection: Collection, name: str, low: float | None, report_count: float
) -> str:
    """Return a note if `max_labels` clips clearly over 10% of the devices, and otherwise "".

    Args:
        collection: The current revision.
        name: An attribute with `max_labels`.
        low: The `low` of its `(truncated)` row, as a proportion.
        report_count: The collection's reports in a typical period.
    """
    attribute = collection.attributes.get(name)
    if not (attribute and attribute.max_labels) or low is None or low <= MAX_TRUNCATED_PROPORTION:
        return ""
    source, higher_bound = collection.to_dict(), min(2 * attribute.max_labels, MAX_LABEL_COUNT)
    source["attributes"][name]["max_labels"] = higher_bound
    before, after = (
        _predict_stderr(c, name, max(report_count, 1))
        for c in (collection, Collection.from_dict(source))
    )
    return (
        f"At least {math.floor(100 * low)}% of devices used over {attribute.max_labels} labels of "
        f"{name}, so a label's true share may be higher by up to {TRUNCATED}. `max_labels = "
        f"{higher_bound}` would make its margins {after / before:.2f} times as wide, and needs a "
        "new attribute name."
    )


def _predict_stderr(collection: Collection, name: str, report_count: float) -> float:
    terms = get_decoder(collection.attributes[name]).predict_variance(_TYPICAL_LABEL)
    answer_count = report_count * collection.get_sampling_probability(name)
    noise_variance = terms.per_entry_noise * collection.trust_model.aggregate_noise_variance
    return math.sqrt(terms.per_report / answer_count + noise_variance / answer_count**2)
