"""What attribute types made of yes/no questions have in common."""

from collections.abc import Sequence
from typing import override

import numpy as np

from ..inference.intervals import Floats, Integers
from .base import AttributeDecoder, RowSets


class BinaryDecoder(AttributeDecoder):
    """Binary randomized response. Each question has a counter for no, then one for yes."""

    @property
    @override
    def counters_per_question(self) -> int:
        return 2

    @property
    @override
    def counters_per_answer(self) -> int:
        return 1

    @property
    @override
    def counter_probabilities(self) -> tuple[float, float]:
        p = self.attribute.mechanism.p
        return (1 + p) / 2, (1 - p) / 2

    @override
    def decode_aggregate(
        self,
        totals: Integers,
        report_counts: Sequence[tuple[AttributeDecoder, Integers]],
        noise_variance: float,
    ) -> tuple[Floats, Floats]:
        # A revision that lacks a label randomizes a no in its entry, which is treated as noise.
        listing_count, lacking_count = np.zeros((2, *totals.shape))
        for decoder, counts in report_counts:
            # The entries are the labels, then padding that they grow into, then any summary rows.
            is_listed = np.ones(totals.shape[1], bool)
            is_listed[
                len(decoder.get_rows()) : len(is_listed) - len(decoder.get_summary_rows())
            ] = 0
            listing_count += np.outer(counts, is_listed)
            lacking_count += np.outer(counts, ~is_listed)
        false_positive, is_asked = self.counter_probabilities[1], listing_count > 0
        yes_count = np.where(is_asked, totals - false_positive * lacking_count, 0)
        lacking_variance = false_positive * (1 - false_positive) * lacking_count
        variance = np.where(is_asked, noise_variance + lacking_variance, 0)
        interleaved = np.stack([listing_count - yes_count, yes_count], axis=2)
        return interleaved.reshape(len(totals), -1), variance.repeat(2, axis=1)

    @override
    def _build_denominator_scores(self, row_sets: RowSets, numerator: Floats) -> Floats:
        # A label is a proportion of its own question's noes and yeses.
        return numerator + np.roll(numerator, -1, axis=1)
