"""The predicted variance of an estimate. Rates and errors are fractions of an attribute's span."""

import math
from typing import Any, NamedTuple

from aggregator.attribute_types import AttributeDecoder, get_decoder
from aggregator.attribute_types.variance import TrueMoments
from aggregator.errors import InputError
from client_sdk import Collection

from .strategy import ExpectedCounts

_MIN_SIGNAL = 1e-12  # A smaller gap between the positive probabilities is lost to rounding.


class EstimateVariance(NamedTuple):
    """The components of an estimate's variance. Each is a scalar, or an array by rate or row."""

    per_report: Any  # From randomized response and attribute sampling.
    per_batch: Any  # From the aggregate noise of both servers.
    collision: Any  # From hash collisions. It does not depend on the number of reports.

    def compute_total(self, counts: ExpectedCounts) -> Any:
        report_count, batch_count = counts
        if not report_count:
            return self.per_report + math.inf
        batch_variance = self.per_batch * batch_count / report_count**2
        return self.per_report / report_count + batch_variance + self.collision


def predict_variance(
    collection: Collection, attribute_name: str, moments: TrueMoments
) -> EstimateVariance:
    """Return the variance of a main row of the attribute, given its true `moments`."""
    decoder = get_decoder(collection.attributes[attribute_name])
    validate_signal(decoder)
    terms = decoder.predict_variance(moments)
    return EstimateVariance(
        terms.per_report / collection.get_sampling_probability(attribute_name),
        terms.per_entry_noise * collection.trust_model.aggregate_noise_variance,
        terms.collision,
    )


def predict_worst_variance(
    collection: Collection, attribute_name: str, rate: Any
) -> EstimateVariance:
    """Assume that numbers lie at the ends of their range, and that all other texts are equal."""
    moments = TrueMoments(rate, rate * (1 - rate), (1 - rate) ** 2)
    return predict_variance(collection, attribute_name, moments)


def validate_signal(decoder: AttributeDecoder) -> None:
    true_positive, false_positive = decoder.positive_probabilities
    if true_positive - false_positive < _MIN_SIGNAL:
        raise InputError("this setting is so noisy that nothing can be estimated; raise p or ε")
