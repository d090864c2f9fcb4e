"""Error models: each adds a source of error that the reports' sample variance does not show."""

import math
from dataclasses import dataclass
from typing import Any, Self, override

import numpy as np

from client_sdk.privacy.aggregate_noise import AggregateNoise

from .intervals import HIGH, LOW, Floats, Side, WeightedSums, compute_z_score

# Standardized tails get no heavier with more draws, so capping their number is conservative.
_MAX_DRAW_COUNT = 64


class ErrorModel:
    """Randomized response alone, all of whose noise is in the sample variance."""

    def __add__(self, other: Self) -> Self:
        """Return the model for the union of two sets of reports."""
        return self

    def compute_extra_variance(self, sums: WeightedSums) -> Any:
        """Return what this source adds to the variance of the mean."""
        return 0

    def compute_stderr(self, sums: WeightedSums) -> Floats:
        return sums.compute_stderr(self.compute_extra_variance(sums))

    def compute_bound(self, sums: WeightedSums, side: Side, confidence: float) -> Floats:
        return sums.compute_bound(side, confidence)

    def compute_interval(self, sums: WeightedSums, confidence: float) -> tuple[Floats, Floats]:
        return self.compute_bound(sums, LOW, confidence), self.compute_bound(sums, HIGH, confidence)


class FinitePopulationModel(ErrorModel):
    """Values that are sent without noise: the only error is from devices that were not sampled."""

    @override
    def compute_stderr(self, sums: WeightedSums) -> Floats:
        return sums.compute_stderr() * self._compute_correction(sums)

    @override
    def compute_bound(self, sums: WeightedSums, side: Side, confidence: float) -> Floats:
        half_width = sums.compute_bound(side, confidence) - sums.mean
        return sums.mean + half_width * self._compute_correction(sums)

    @staticmethod
    def _compute_correction(sums: WeightedSums) -> Floats:
        """Return the finite population correction, which is zero if every device reports."""
        return np.asarray(np.sqrt(1 - sums.sum_w / sums.sum_w2))


@dataclass(frozen=True)
class CollisionModel(ErrorModel):
    """Hash collisions between texts. This error does not decrease with more reports."""

    stddev: Floats  # Of its contribution to Σw·y.
    mean_collision_count: float  # The number of hash functions under which two texts collide.

    @override
    def __add__(self, other: Self) -> Self:
        # Revisions share their hash functions, so their collision errors are fully correlated.
        collision_count = min(self.mean_collision_count, other.mean_collision_count)
        return type(self)(self.stddev + other.stddev, collision_count)

    @override
    def compute_extra_variance(self, sums: WeightedSums) -> Any:
        return (self.stddev / sums.sum_w) ** 2

    @override
    def compute_bound(self, sums: WeightedSums, side: Side, confidence: float) -> Floats:
        variance = self.compute_extra_variance(sums) * self.compute_skew_factor(confidence)
        return sums.compute_bound(side, confidence, variance)

    def compute_skew_factor(self, confidence: float) -> float:
        """Return the variance inflation that covers the Poisson tail of one frequent text."""
        return (1 + compute_z_score(confidence) / 6 / math.sqrt(self.mean_collision_count)) ** 2


@dataclass(frozen=True)
class AggregateNoiseModel(ErrorModel):
    """The noise that both DAP aggregators add to each entry of each batch."""

    variance: Floats  # What all the draws add to the variance of Σw·y.
    specifications: frozenset[AggregateNoise]  # Tasks may differ in their noise.
    max_step: Floats | float  # The largest change in Σw·y from a change of 1 in an entry.

    @override
    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.variance + other.variance,
            self.specifications | other.specifications,
            np.maximum(self.max_step, other.max_step),
        )

    @override
    def compute_extra_variance(self, sums: WeightedSums) -> Any:
        return self.variance / sums.sum_w**2

    @override
    def compute_bound(self, sums: WeightedSums, side: Side, confidence: float) -> Floats:
        # Noise can give a total that no reports could. The error of randomized response is
        # evaluated at the nearest feasible total, and the two errors are added in quadrature.
        limits = sums.sum_w * sums.min_value, sums.sum_w * sums.max_value
        feasible = sums._replace(sum_wy=np.clip(sums.sum_wy, *limits))
        local_error = feasible.compute_bound(side, confidence) - feasible.mean
        stddev = np.sqrt(self.compute_extra_variance(sums))
        aggregate_error = self._get_critical_values(confidence) * stddev
        aggregate_error += self.max_step / sums.sum_w  # Continuity correction: totals are integers.
        return np.asarray(sums.mean + side * np.hypot(local_error, aggregate_error))

    def _get_critical_values(self, confidence: float) -> Floats:
        """Treat the noise as a sum of equal draws of the largest variance: the heaviest tails."""
        draw_variance = max(noise.variance for noise in self.specifications)
        ratio = np.nan_to_num(self.variance / (draw_variance * self.max_step**2) + 1e-9)
        draw_counts = ratio.clip(1, _MAX_DRAW_COUNT).astype(int)
        table = np.zeros(_MAX_DRAW_COUNT + 1)
        for count in np.flatnonzero(np.bincount(draw_counts.ravel())).tolist():
            table[count] = max(n.get_critical_value(count, confidence) for n in self.specifications)
        return np.asarray(table[draw_counts])
