"""Models of `any_of` attributes with `max_labels`. Their estimands are shares after clipping."""

import math
from typing import cast, override

import numpy as np
lazy from numpy.random import Generator

from aggregator.noise.vectorized import Array, unpack_label_sets
from client_sdk.privacy.attribute_types.clipped import ClippedSetAttribute
from client_sdk.privacy.mechanisms import PrivSet, compute_intersection_probability

from .base import AnswerDistribution
from .binary import AnyOfModel


class ClippedAnyOfModel(AnyOfModel):
    """Binary randomized response on a clipped set."""

    _popularity_exponent = 1  # An app sets `max_labels` because most devices use few labels.

    @property
    def _attribute(self) -> ClippedSetAttribute:
        return cast(ClippedSetAttribute, self.decoder.attribute)

    @override
    def get_audit_inputs(self, *, alternating: bool) -> tuple[object, object]:
        """Neither set is clipped, since random clipping would hide part of the privacy loss."""
        labels, size = self.decoder.get_rows(), self._attribute.max_labels
        if alternating:
            return labels[::2][:size], labels[1::2][:size]
        return labels[size : 2 * size], labels[:size]

    @property
    @override
    def max_loss_probability(self) -> float:
        # The loss is complete only if the audit's inputs differ in every sampled bit.
        k, attribute = self._mechanism.k, self._attribute
        differing_count = min(2 * attribute.max_labels, len(attribute.labels))
        fraction = math.comb(differing_count, k) / math.comb(attribute.bit_count, k)
        return fraction * super().max_loss_probability

    @override
    def compute_score_variances(
        self, distribution: AnswerDistribution, true_values: Array, recorded_fraction: float
    ) -> tuple[Array, Array]:
        retention = self._compute_retention(distribution)[:, : len(true_values)]
        exact = distribution.proportions @ retention**2 - true_values**2
        return true_values * (1 - true_values), exact

    @override
    def compute_clipping_bias(self, distribution: AnswerDistribution) -> float:
        sets = unpack_label_sets(self._attribute, distribution.codes)
        return float(
            np.max(distribution.proportions @ (sets - self._compute_retention(distribution)))
        )

    @override
    def _sample_population_ones(
        self, distribution: AnswerDistribution, trial_count: int, rng: Generator
    ) -> Array:
        retention, counts = self._compute_retention(distribution), distribution.counts
        if distribution.resample_size:
            return np.asarray(counts @ retention)
        ones = np.zeros((trial_count, retention.shape[1]), np.int64)
        for probability in np.unique(retention):
            ones += rng.binomial(counts @ (retention == probability), probability, ones.shape)
        return ones

    def _compute_retention(self, distribution: AnswerDistribution) -> Array:
        """Return the probability, by [code, item], that the clipped set has the item."""
        attribute = self._attribute
        sets = unpack_label_sets(attribute, distribution.codes)
        sizes = sets.sum(axis=1, keepdims=True)
        retention = sets * (attribute.max_labels / np.maximum(sizes, attribute.max_labels))
        retention[:, attribute.truncated_index] = sizes[:, 0] > attribute.max_labels
        return np.asarray(retention)


class PrivSetModel(ClippedAnyOfModel):
    """PrivSet, with one counter for each label, for `truncated` and for each dummy."""

    @property
    def _privset(self) -> PrivSet:
        return cast(PrivSet, self._attribute.mechanism)

    @override
    def sample_counts(
        self,
        distribution: AnswerDistribution,
        report_probability: float,
        trial_count: int,
        rng: Generator,
        report_count: int = 0,
    ) -> Array:
        """The last dummy holds the remainder of the total, which gives the number of answers."""
        answer_counts, true_ones = self._sample_true_ones(
            distribution, report_probability, (trial_count, 1), rng, report_count
        )
        true_positive, false_positive = self.decoder.positive_probabilities
        counts = rng.binomial(true_ones, true_positive)
        counts += rng.binomial(answer_counts - true_ones, false_positive)
        counts[:, -self._privset.set_size :] = 0
        counts[:, -1] = answer_counts[:, 0] * self._privset.subset_size - counts.sum(axis=1)
        return np.asarray(counts)

    @override
    def get_truthful_counters(self, value: object) -> list[int]:
        attribute = self._attribute
        labels = attribute.decode_labels(attribute.encode_value(value))
        first_dummy = attribute.truncated_index + 1
        dummies = range(first_dummy, first_dummy + self._privset.set_size - len(labels))
        return [*map(attribute.index_by_label.__getitem__, labels), *dummies]

    @property
    @override
    def max_loss_probability(self) -> float:
        # The output must intersect the padded set of one audit input, and not the other's.
        mechanism = self._privset
        first, second = map(self.get_truthful_counters, self.get_audit_inputs(alternating=False))
        one, either = (
            compute_intersection_probability(mechanism.domain_size, size, mechanism.subset_size)
            for size in (mechanism.set_size, len({*first, *second}))
        )
        return float((either - one) * (1 - mechanism.p + mechanism.p / one))

    @property
    @override
    def output_size(self) -> tuple[int, int, int]:
        return 0, 0, self._privset.domain_size - self._privset.subset_size
