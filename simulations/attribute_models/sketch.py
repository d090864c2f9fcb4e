"""The model of a `text` attribute in DAP mode."""

from collections.abc import Sequence
from typing import cast, override

import numpy as np
lazy from numpy.random import Generator

from aggregator.noise.vectorized import Array
from client_sdk.privacy.attribute_types.sketch import SketchAttribute

from .base import AnswerDistribution, AttributeModel, compute_zipf_probabilities

# Of a synthetic population.
_TEXT_COUNT, _RECORDED_FRACTION = 5, 0.25


class SketchModel(AttributeModel):
    """A count sketch, whose rows are randomized independently."""

    @property
    def _attribute(self) -> SketchAttribute:
        return cast(SketchAttribute, self.decoder.attribute)

    @override
    def sample_counts(
        self,
        distribution: AnswerDistribution,
        report_probability: float,
        trial_count: int,
        rng: Generator,
        report_count: int = 0,
    ) -> Array:
        mechanism = self._attribute.mechanism
        answer_counts = distribution.sample_sizes(
            report_probability, trial_count, rng, report_count
        )
        by_code = distribution.sample_codes(answer_counts, rng)
        # By [trial, code, row].
        truthful = rng.binomial(by_code[..., None].repeat(mechanism.row_count, 2), mechanism.p)
        uniform = np.full(mechanism.domain_size, 1 / mechanism.domain_size)
        counts = rng.multinomial(answer_counts[:, None] - truthful.sum(axis=1), uniform)
        counts = counts.reshape(trial_count, -1)
        counters = self._get_counters(distribution.codes.astype(np.int64)[:, None])
        np.add.at(counts.T, counters.ravel(), truthful.reshape(trial_count, -1).T)
        return counts

    @override
    def get_truthful_counters(self, value: object) -> Array:
        return self._get_counters(self._attribute.encode_value(value))

    @override
    def get_poisoned_counters(self, row: object) -> Array:
        return self.get_truthful_counters(row)

    @property
    @override
    def max_loss_probability(self) -> float:
        mechanism = self._attribute.mechanism
        return float(mechanism.inclusion_probabilities[0] ** mechanism.row_count)

    @property
    @override
    def output_size(self) -> tuple[int, int, int]:
        return 0, 0, 0

    @override
    def generate_values(self, rng: Generator) -> tuple[Sequence[object], list[float]]:
        """Most devices have no text, as with crash sites."""
        texts = [text for text in self._attribute.get_example_values() if text][:_TEXT_COUNT]
        probabilities = [_RECORDED_FRACTION * p for p in compute_zipf_probabilities(len(texts))]
        return [*texts, ""], [*probabilities, 1 - _RECORDED_FRACTION]

    def _get_counters(self, code: Array | int) -> Array:
        mechanism = self._attribute.mechanism
        rows = np.arange(mechanism.row_count)
        return np.asarray(self._attribute.get_symbol(code, rows) + rows * mechanism.domain_size)
