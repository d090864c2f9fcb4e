"""Models of the attributes that use subset selection: choices, buckets, ranges and text."""

from typing import Any, cast, override

import numpy as np
lazy from numpy.random import Generator

from aggregator.noise.vectorized import Array
from client_sdk.privacy.attribute_types import CategoricalAttribute

from .base import AnswerDistribution, AttributeModel


class CategoricalModel(AttributeModel):
    """Each code maps to one symbol or, by randomized rounding, to one of two adjacent symbols."""

    @property
    def _attribute(self) -> CategoricalAttribute:
        return cast(CategoricalAttribute, self.decoder.attribute)

    @override
    def sample_counts(
        self,
        distribution: AnswerDistribution,
        report_probability: float,
        trial_count: int,
        rng: Generator,
        report_count: int = 0,
    ) -> Array:
        p, counter_count = self._attribute.mechanism.p, self._attribute.counter_count
        sizes = distribution.sample_sizes(report_probability, trial_count, rng, report_count)
        if distribution.resample_size and self._prefers_multinomial(sizes.mean()):
            truthful = self._compute_truthful_probabilities(distribution)
            mixture = p * truthful + (1 - p) * np.full(counter_count, 1 / counter_count)
            return rng.multinomial(sizes, mixture / mixture.sum())
        by_code = distribution.sample_codes(sizes, rng)
        truthful_counts = rng.binomial(by_code, p)
        random_counts = (by_code - truthful_counts).sum(axis=1)
        return self._sample_counters(distribution, truthful_counts, random_counts, rng)

    @override
    def get_truthful_counters(self, value: object) -> Any:
        salts = np.arange(self.decoder.hash_count, dtype=np.uint64)
        codes = np.full(len(salts), self._attribute.encode_value(value), np.uint64)
        return self._get_counters(codes, salts)

    @property
    @override
    def max_loss_probability(self) -> float:
        mechanism = self._attribute.mechanism
        included = mechanism.p + (1 - mechanism.p) * mechanism.subset_size / mechanism.domain_size
        return included * (1 - self._overlap_probability)

    @property
    @override
    def output_size(self) -> tuple[int, int, int]:
        mechanism = self._attribute.mechanism
        return 0, mechanism.domain_size, mechanism.domain_size - mechanism.subset_size

    @property
    def _overlap_probability(self) -> float:
        """The probability that an output which matches one input also matches another."""
        has_one_symbol = self._attribute.mechanism.subset_size == 1
        return 0 if has_one_symbol else self.decoder.positive_probabilities[1]

    def _prefers_multinomial(self, report_count: float) -> bool:
        """Whether to draw the counters of resampled devices from a single multinomial."""
        return self._attribute.mechanism.subset_size == 1

    def _compute_truthful_probabilities(self, distribution: AnswerDistribution) -> Array:
        """Return the probability that a truthful answer increments each counter."""
        lower, upper, round_up = self._get_rounding(distribution.codes)
        proportions, size = distribution.proportions, self._attribute.counter_count
        rounded_down = np.bincount(lower, proportions * (1 - round_up), size)
        return np.asarray(rounded_down + np.bincount(upper, proportions * round_up, size))

    def _sample_counters(
        self,
        distribution: AnswerDistribution,
        truthful_counts: Array,
        random_counts: Array,
        rng: Generator,
    ) -> Array:
        """Convert each trial's truthful answers by code, and its random answers, to counters."""
        size, subset_size = self._attribute.counter_count, self._attribute.mechanism.subset_size
        lower, upper, round_up = self._get_rounding(distribution.codes)
        counts = np.zeros((len(random_counts), size), np.int64)
        rounded_up = rng.binomial(truthful_counts, round_up)
        np.add.at(counts.T, lower, (truthful_counts - rounded_up).T)
        np.add.at(counts.T, upper, rounded_up.T)
        if subset_size == 1:
            return counts + rng.multinomial(random_counts, np.full(size, 1 / size))
        is_resampled = distribution.resample_size
        probabilities = self._compute_truthful_probabilities(distribution) if is_resampled else None
        return _sample_subset_counts(subset_size, counts, random_counts, probabilities, rng)

    def _get_counters(self, codes: Array, salts: Array) -> Array:
        symbols = self._attribute.get_symbol(codes, salts)
        return np.asarray(self._attribute.get_counter_index(symbols, salts), np.intp)

    def _get_rounding(self, codes: Array) -> tuple[Array, Array, Array]:
        """Return each code's lower counter, its upper counter, and the upper one's probability."""
        salt_count = self._attribute.salt_count
        last_salts = np.zeros_like(codes)  # Bisects for the last salt that gives the lower counter.
        lower = self._get_counters(codes, last_salts)
        for bit in reversed(range((salt_count - 1).bit_length())):
            salts = last_salts + (1 << bit)
            last_salts = np.where(self._get_counters(codes, salts) == lower, salts, last_salts)
        upper = self._get_counters(codes, last_salts | salt_count - 1)
        return lower, upper, 1 - (last_salts + 1) / salt_count


class RangeModel(CategoricalModel):
    """A number, whose values lie anywhere in its range and are rounded to a grid."""

    has_range_unit = True

    @override
    def compute_score_variances(
        self, distribution: AnswerDistribution, true_values: Array, recorded_fraction: float
    ) -> tuple[Array, Array]:
        [row] = self.decoder.get_rows()
        counters, scores = self.decoder.get_score_vector(row)
        quantized = self._compute_truthful_probabilities(distribution)[counters] @ scores**2
        exact = distribution.proportions @ self.decoder.score_codes(row, distribution.codes) ** 2
        return (
            quantized / recorded_fraction - true_values**2,
            exact / recorded_fraction - true_values**2,
        )


class TextModel(CategoricalModel):
    """A text, which each report hashes with a randomly chosen salt."""

    @override
    def estimate_trial_cost(self, distribution: AnswerDistribution) -> int:
        report_count = 0 if distribution.resample_size else distribution.device_count
        return super().estimate_trial_cost(distribution) + report_count

    @property
    @override
    def output_size(self) -> tuple[int, int, int]:
        return 0, 0, super().output_size[2]  # Hash buckets are not an estimation grid.

    @property
    @override
    def _overlap_probability(self) -> float:
        return self.decoder.positive_probabilities[1]

    @override
    def _prefers_multinomial(self, report_count: float) -> bool:
        return report_count > self._attribute.counter_count

    @override
    def _compute_truthful_probabilities(self, distribution: AnswerDistribution) -> Array:
        probabilities = np.zeros(self._attribute.counter_count)
        salts = np.arange(self._attribute.salt_count, dtype=np.uint64)
        codes = distribution.codes[:, None]
        for code, proportion in zip(codes, distribution.proportions, strict=True):
            probabilities[self._get_counters(code, salts)] += proportion / len(salts)
        return probabilities

    @override
    def _sample_counters(
        self,
        distribution: AnswerDistribution,
        truthful_counts: Array,
        random_counts: Array,
        rng: Generator,
    ) -> Array:
        """Sample each report, which is cheaper while reports are fewer than counters."""
        size, trials = self._attribute.counter_count, []
        for truthful, random_count in zip(truthful_counts, random_counts, strict=True):
            codes = np.repeat(distribution.codes, truthful)
            salts = rng.integers(self._attribute.salt_count, size=len(codes), dtype=np.uint64)
            counters = [self._get_counters(codes, salts), rng.integers(size, size=random_count)]
            trials.append(np.bincount(np.concatenate(counters), minlength=size))
        return np.array(trials)


def _sample_subset_counts(
    subset_size: int,
    truthful_counts: Array,
    random_counts: Array,
    probabilities: Array | None,
    rng: Generator,
) -> Array:
    """Return the symbol counts of subset-valued answers, by sequential sampling over the symbols.

    Devices are grouped by how many random symbols they have yet to select. `pending` holds the
    truthful devices whose true symbol, which is always included, has not been reached; `free`
    holds the rest. `probabilities`, or else `truthful_counts`, decides which reach it next.
    """
    trial_count, symbol_count = truthful_counts.shape
    counts = np.zeros_like(truthful_counts)
    free, pending = np.zeros((2, trial_count, subset_size + 1), np.int64)
    free[:, subset_size], pending[:, subset_size - 1] = random_counts, truthful_counts.sum(axis=1)
    for symbol in range(symbol_count):
        occupied = np.flatnonzero((free | pending).any(axis=0))
        if not len(occupied):
            break
        remaining = np.arange(occupied[0], occupied[-1] + 1)
        if probabilities is None:
            trials = zip(pending[:, remaining], truthful_counts[:, symbol], strict=True)
            reached = np.array([rng.multivariate_hypergeometric(*trial) for trial in trials])
        else:
            hazard = probabilities[symbol] / (probabilities[symbol:].sum() or 1)
            reached = rng.binomial(pending[:, remaining], hazard)
        pending[:, remaining] -= reached
        symbols_left = symbol_count - symbol
        for pool, available in ((free, symbols_left), (pending, symbols_left - 1)):
            selected = rng.binomial(
                pool[:, remaining], np.minimum(remaining / max(available, 1), 1)
            )
            pool[:, remaining] -= selected
            pool[:, remaining - 1] += selected  # Index −1 gains nothing: group 0 never selects.
            counts[:, symbol] += selected.sum(axis=1)
        free[:, remaining] += reached
        counts[:, symbol] += reached.sum(axis=1)
    return counts
