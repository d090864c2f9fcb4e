"""What attribute types that report a subset of symbols have in common."""

from collections.abc import Sequence
from typing import override

import numpy as np

from client_sdk.privacy.attribute_types import CategoricalAttribute
from client_sdk.privacy.attribute_types.clipped import PrivSetAttribute

from ..inference.intervals import Floats, Integers
from .base import RECORDED, AttributeDecoder, RowSets
from .variance import TrueMoments, VarianceTerms


class SubsetDecoder(AttributeDecoder):
    """One question, with a counter for each symbol. An answer is a subset of the symbols."""

    attribute: CategoricalAttribute | PrivSetAttribute

    @property
    @override
    def counters_per_question(self) -> int:
        return self.attribute.counter_count

    @property
    @override
    def counters_per_answer(self) -> int:
        return self.attribute.mechanism.subset_size

    @property
    @override
    def counter_probabilities(self) -> tuple[float, float]:
        true_positive, false_positive = self.attribute.mechanism.inclusion_probabilities
        return float(true_positive), float(false_positive)


class CategoricalDecoder(SubsetDecoder):
    """k-ary randomized response or subset selection, of a single true symbol."""

    attribute: CategoricalAttribute

    @override
    def decode_aggregate(
        self,
        totals: Integers,
        report_counts: Sequence[tuple[AttributeDecoder, Integers]],
        noise_variance: float,
    ) -> tuple[Floats, Floats]:
        # One-hot entries add up to the report count, so any excess is noise: subtract it evenly.
        entry_count = totals.shape[1]
        excess = totals.sum(axis=1) - sum(counts for _, counts in report_counts)
        variance = np.full(totals.shape, noise_variance * (1 - 1 / entry_count))
        return totals - excess[:, None] / entry_count, variance

    @override
    def _build_denominator_scores(self, row_sets: RowSets, numerator: Floats) -> Floats:
        scores = np.ones_like(numerator)
        scores[:, -1] = [not self.is_optional or RECORDED in rows for rows in row_sets]
        return scores

    @override
    def predict_variance(self, truth: TrueMoments) -> VarianceTerms:
        # To first order a row's error is the mean of Σc over the symbols in a report, where c is a
        # symbol's score minus the rate, and 0 for "no value".
        mechanism = self.attribute.mechanism
        n, k, p = mechanism.domain_size, mechanism.subset_size, mechanism.p
        true_positive, false_positive = self.counter_probabilities
        _, scores = self.get_score_vector(self.get_rows()[0])
        value_count, rate = n - self.is_optional, truth.rate
        sum_c = scores.sum() - rate * value_count
        sum_c2 = scores @ scores - 2 * rate * scores.sum() + rate**2 * value_count
        true_c2 = truth.spread * truth.recorded  # The mean c² of the true symbol. Its mean c is 0.
        # The probability that an answer holds a given pair, with or without the true symbol in it.
        random_pair = (1 - p) * k * (k - 1) / (n * (n - 1))
        true_pair = random_pair + p * (k - 1) / (n - 1)
        false_pair = random_pair + (p * (k - 1) * (k - 2) / ((n - 1) * (n - 2)) if k > 2 else 0)
        second_moment = true_positive * true_c2 + false_positive * (sum_c2 - true_c2)
        second_moment += false_pair * (sum_c**2 - sum_c2 + 2 * true_c2) - 2 * true_pair * true_c2
        scale = ((true_positive - false_positive) * truth.recorded) ** 2
        return VarianceTerms(
            (second_moment - (false_positive * sum_c) ** 2) / scale, (sum_c2 - sum_c**2 / n) / scale
        )


class OptionalSymbolDecoder(CategoricalDecoder):
    """In DAP mode, one-hot questions whose last symbol, "no value", has no vector entry."""

    predict_variance = AttributeDecoder.predict_variance  # Each entry is debiased alone.

    @property
    @override
    def counters_per_question(self) -> int:
        return self.attribute.mechanism.domain_size

    @override
    def decode_aggregate(
        self,
        totals: Integers,
        report_counts: Sequence[tuple[AttributeDecoder, Integers]],
        noise_variance: float,
    ) -> tuple[Floats, Floats]:
        entries = totals.reshape(len(totals), -1, self.counters_per_question - 1).astype(float)
        report_count = np.sum([counts for _, counts in report_counts], axis=0)
        missing_counts = report_count[:, None] - entries.sum(axis=2)
        counts = np.dstack([entries, missing_counts]).reshape(len(totals), -1)
        return counts, np.full(counts.shape, noise_variance)
