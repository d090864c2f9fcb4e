"""Models of the attributes that use binary randomized response: yes/no and `any_of`."""

from collections.abc import Sequence
from itertools import compress
from typing import ClassVar, cast, override

import numpy as np
lazy from numpy.random import Generator

from aggregator.noise.vectorized import Array, unpack_label_sets
from client_sdk.privacy.mechanisms import BinaryRandomizedResponse

from .base import AnswerDistribution, AttributeModel

_LABEL_SET_COUNT = 1000  # In a synthetic population.


class YesNoModel(AttributeModel):
    """Each bit has two counters: the zeros, then the ones."""

    @property
    def _mechanism(self) -> BinaryRandomizedResponse:
        return cast(BinaryRandomizedResponse, self.decoder.attribute.mechanism)

    @override
    def sample_counts(
        self,
        distribution: AnswerDistribution,
        report_probability: float,
        trial_count: int,
        rng: Generator,
        report_count: int = 0,
    ) -> Array:
        shape, p = (trial_count, self.decoder.attribute.bit_count), self._mechanism.p
        sampled, true_ones = self._sample_true_ones(
            distribution, report_probability, shape, rng, report_count
        )
        noisy_ones = rng.binomial(true_ones, (1 + p) / 2)
        noisy_ones += rng.binomial(sampled - true_ones, (1 - p) / 2)
        return np.stack([sampled - noisy_ones, noisy_ones], axis=2).reshape(trial_count, -1)

    @override
    def get_truthful_counters(self, value: object) -> list[int]:
        attribute = self.decoder.attribute
        code = attribute.encode_value(value)
        return [2 * bit + (code >> bit & 1) for bit in range(attribute.bit_count)]

    @property
    @override
    def max_loss_probability(self) -> float:
        p, k = self._mechanism.p, self._mechanism.k
        return float(p + (1 - p) / 2**k if self._mechanism.shared else ((1 + p) / 2) ** k)

    @property
    @override
    def output_size(self) -> tuple[int, int, int]:
        return self._mechanism.k, 0, 0

    def _sample_true_ones(
        self,
        distribution: AnswerDistribution,
        report_probability: float,
        shape: tuple[int, int],
        rng: Generator,
        report_count: int,
    ) -> tuple[Array, Array]:
        """Return the answer counts, in `shape`, and the true ones among them by [trial, bit]."""
        ones = self._sample_population_ones(distribution, shape[0], rng)
        total = distribution.counts.sum()
        sizes = distribution.sample_sizes(report_probability, shape, rng, report_count)
        if distribution.resample_size:
            return sizes, rng.binomial(sizes, ones / total)
        if (sizes == total).all():
            return sizes, np.broadcast_to(ones, (shape[0], ones.shape[-1]))
        return sizes, rng.hypergeometric(ones, total - ones, sizes)

    def _sample_population_ones(
        self, distribution: AnswerDistribution, trial_count: int, rng: Generator
    ) -> Array:
        """Return the number of the population's devices that have each bit, by [..., bit]."""
        bits = unpack_label_sets(self.decoder.attribute, distribution.codes)
        return np.asarray(distribution.counts @ bits)


class AnyOfModel(YesNoModel):
    """One bit per label."""

    _popularity_exponent: ClassVar[float] = 0.5

    @override
    def generate_values(self, rng: Generator) -> tuple[Sequence[object], None]:
        """The label at index i has probability 0.6 / (i + 1)^`_popularity_exponent`."""
        labels = self.decoder.get_rows()
        probabilities = 0.6 / (1 + np.arange(len(labels))) ** self._popularity_exponent
        is_used = rng.random((_LABEL_SET_COUNT, len(labels))) < probabilities
        return [list(compress(labels, row)) for row in is_used.tolist()], None

    @override
    def get_audit_inputs(self, *, alternating: bool) -> tuple[object, object]:
        labels = self.decoder.get_rows()
        return (labels[::2], labels[1::2]) if alternating else ((), labels)
