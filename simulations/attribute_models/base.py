"""The interface of an attribute model, and the distribution of true answers that it samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from numpy.random import Generator

from aggregator.attribute_types import AttributeDecoder, get_decoder
from aggregator.noise.vectorized import Array
lazy from aggregator.tabular.population import Population


class AnswerDistribution(NamedTuple):
    """The histogram of a population's true answers to one attribute."""

    decoder: AttributeDecoder
    codes: Array  # The distinct encoded answers.
    counts: Array  # The number of devices with each.
    # The number of devices that each trial draws with replacement. None uses the population as is.
    resample_size: int | None

    @classmethod
    def from_population(
        cls, population: Population, attribute_name: str, resample_size: int | None = None
    ) -> AnswerDistribution:
        codes, counts = np.unique(population.codes[attribute_name], return_counts=True)
        codes = codes if codes.dtype == object else codes.astype(np.uint64)
        decoder = get_decoder(population.collection.attributes[attribute_name])
        return cls(decoder, codes, counts, resample_size)

    @property
    def device_count(self) -> int:
        return self.resample_size or int(self.counts.sum())

    @property
    def proportions(self) -> Array:
        return np.asarray(self.counts / self.counts.sum())

    def freeze_sample(self) -> AnswerDistribution:
        """Replace resampling by one typical sample, which is the same in every trial."""
        cumulative = (self.proportions.cumsum() * self.device_count).round().astype(np.int64)
        return self._replace(counts=np.diff(cumulative, prepend=0), resample_size=None)

    def sample_sizes(
        self, probability: float, shape: int | tuple[int, ...], rng: Generator, fixed_size: int = 0
    ) -> Array:
        """Return how many devices answer, each with `probability`, unless `fixed_size` is set."""
        if fixed_size:
            return np.full(shape, fixed_size)
        return rng.binomial(self.device_count, probability, shape)

    def sample_codes(self, sizes: Array, rng: Generator) -> Array:
        """Return, for a sample of each of `sizes` devices, the number that have each code."""
        if self.resample_size:
            return rng.multinomial(sizes, self.proportions)
        if (sizes == self.device_count).all():
            return np.tile(self.counts, (len(sizes), 1))
        return np.array([rng.multivariate_hypergeometric(self.counts, size) for size in sizes])

    def compute_true_values(self, rows: Iterable[object]) -> list[float]:
        """Return the estimand of each row."""
        return [self.decoder.compute_true_value(row, self.codes, self.counts) for row in rows]


class AttributeModel(ABC):
    """The simulation of one attribute, under its calibrated mechanism."""

    has_range_unit = False  # Whether errors are fractions of a numeric range, not proportions.

    def __init__(self, decoder: AttributeDecoder) -> None:
        self.decoder = decoder

    @abstractmethod
    def sample_counts(
        self,
        distribution: AnswerDistribution,
        report_probability: float,
        trial_count: int,
        rng: Generator,
        report_count: int = 0,
    ) -> Array:
        """Return one row of counters per trial, without sampling individual reports.

        Each device answers with `report_probability`, unless `report_count` fixes how many do.
        Each estimate's counters have exactly the distribution that devices produce. Attributes
        and labels are sampled independently, so the counts are not valid for crosstabs.
        """

    @abstractmethod
    def get_truthful_counters(self, value: object) -> Any:
        """Return the counters that a truthful answer of `value` can increment."""

    def get_poisoned_counters(self, row: object) -> Array:
        """Return the counters of the valid answer that raises `row`'s estimate most."""
        counters, scores = self.decoder.get_score_vector(row)
        # A subset-valued answer must also include other symbols.
        poisoned = counters[scores.argmax()] - np.arange(self.decoder.counters_per_answer)
        return np.asarray(poisoned % self.decoder.attribute.counter_count)

    @property
    @abstractmethod
    def max_loss_probability(self) -> float:
        """The approximate probability of an output whose likelihood ratio is the maximum."""

    @property
    @abstractmethod
    def output_size(self) -> tuple[int, int, int]:
        """The bits reported, the symbols of the estimation grid, and the symbols not reported.

        None of the three falls as the attribute's ε rises.
        """

    def generate_values(self, rng: Generator) -> tuple[Sequence[object], list[float] | None]:
        """Return synthetic true values and their probabilities, or None if they are uniform."""
        values = self.decoder.get_example_values()
        return values, compute_zipf_probabilities(len(values))

    def get_audit_inputs(self, *, alternating: bool) -> tuple[object, object]:
        """Return two true values that differ as much as possible.

        With `alternating`, each holds both zeros and ones, which exposes correlated random bits.
        """
        values = self.decoder.attribute.get_example_values()
        return values[0], values[-1]

    def compute_score_variances(
        self, distribution: AnswerDistribution, true_values: Array, recorded_fraction: float
    ) -> tuple[Array, Array]:
        """Return each row's variance across devices, after and before quantization."""
        variance = true_values * (1 - true_values)
        return variance, variance

    def compute_clipping_bias(self, distribution: AnswerDistribution) -> float:
        """Return the most by which `max_labels` lowers a row's share."""
        return 0

    def estimate_trial_cost(self, distribution: AnswerDistribution) -> int:
        """Return the approximate number of random draws in one trial."""
        counter_count = self.decoder.attribute.counter_count
        return counter_count * min(self.decoder.counters_per_answer, 50) + len(distribution.codes)


def compute_zipf_probabilities(count: int) -> list[float]:
    weights = 1 / np.arange(1, count + 1)
    return list(weights / weights.sum())
