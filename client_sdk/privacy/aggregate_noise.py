"""Specifications of the noise that each DAP server adds to each entry of an aggregate share.

Only a specification and its sampler, in `aggregator.noise`, know the distribution.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from decimal import localcontext
from fractions import Fraction
from functools import cached_property, lru_cache

from ..typing_shim import TYPE_CHECKING, Self
from .accounting import DECIMAL_CONTEXT, ROUNDING_MARGIN, convert_epsilon_to_rho, to_decimal

if TYPE_CHECKING:
    from typing import ClassVar

_SCALE_DENOMINATOR = 1000  # A calibrated parameter is a multiple of 1/1000.
# From this σ², a discrete Gaussian's moments equal the continuous ones to double precision.
_MIN_CONTINUOUS_VARIANCE = 4
_NARROW_SUPPORT = range(-20, 21)  # Covers 10σ below that σ².
# A sum of more draws is treated as a sum of this many, whose standardized tails are heavier.
_MAX_TAIL_DRAW_COUNT = 64


class AggregateNoise(ABC):
    """A zero-mean distribution on the integers. Instances are immutable and compare by value."""

    sampler: ClassVar[str]  # Selects the sampler, which takes `parameters` as keyword arguments.
    scale: Fraction  # The distribution's conventional scale parameter.

    @classmethod
    @abstractmethod
    def calibrate(cls, budget: Fraction, sensitivity: int, window_count: int) -> Self:
        """Return the least noise at which `window_count` contributions cost (`budget`, DELTA).

        `sensitivity` is the number of entries in which two contributions can differ, each by 1.
        """

    @property
    @abstractmethod
    def parameters(self) -> dict[str, Fraction]:
        """The sampler's exact parameters."""

    @property
    @abstractmethod
    def variance(self) -> float:
        """The variance of one draw."""

    @property
    @abstractmethod
    def rho(self) -> Fraction:
        """The zCDP loss of one entry that a device can change by 1."""

    @abstractmethod
    def get_probability(self, value: int) -> float:
        """Return the probability that one draw equals `value`."""

    @abstractmethod
    def get_pure_epsilon(self, shift: int) -> float:
        """Return the ε, at δ = 0, of an L1 change of `shift`. It may be infinite."""

    @abstractmethod
    def get_critical_value(self, draw_count: int, confidence: float) -> float:
        """Return the half-width, in standard deviations, of an interval on a sum of draws.

        The interval is two-sided. The result is never below the normal distribution's.
        """

    @abstractmethod
    def describe(self) -> str:
        """Name the distribution and its scale, as a noun phrase."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.parameters == other.parameters

    def __hash__(self) -> int:
        return hash((self.sampler, *self.parameters.values()))

    def __repr__(self) -> str:
        return f"<{self.describe()}>"


class DiscreteLaplaceNoise(AggregateNoise):
    """P(x) is proportional to exp(−|x| / scale)."""

    sampler = "discrete_laplace"

    def __init__(self, scale: Fraction) -> None:
        self.scale = scale

    @classmethod
    def calibrate(cls, budget: Fraction, sensitivity: int, window_count: int) -> Self:
        return cls(_calibrate_laplace_scale(budget, sensitivity * window_count))

    @classmethod
    def calibrate_pure(cls, budget: Fraction, sensitivity: int) -> Self:
        """Return the least noise at which one report costs `budget` with δ = 0."""
        return cls(_round_up(sensitivity / budget))

    @property
    def parameters(self) -> dict[str, Fraction]:
        return {"scale": self.scale}

    @property
    def variance(self) -> float:
        return 2 * math.exp(-1 / self.scale) / math.expm1(-1 / self.scale) ** 2

    @property
    def rho(self) -> Fraction:
        # tanh(1/2b)/b, for scale b.
        with localcontext(DECIMAL_CONTEXT):
            decay = to_decimal(-1 / self.scale).exp()
            return Fraction((1 - decay) / (1 + decay)) / self.scale * (1 + ROUNDING_MARGIN)

    def get_probability(self, value: int) -> float:
        return math.tanh(1 / (2 * self.scale)) * math.exp(-abs(value) / self.scale)

    def get_pure_epsilon(self, shift: int) -> float:
        return float(shift / self.scale)

    def get_critical_value(self, draw_count: int, confidence: float) -> float:
        return _compute_laplace_critical_value(min(draw_count, _MAX_TAIL_DRAW_COUNT), confidence)

    def describe(self) -> str:
        return f"discrete Laplace noise of scale {float(self.scale):g}"


class DiscreteGaussianNoise(AggregateNoise):
    """P(x) is proportional to exp(−x² / 2σ²)."""

    sampler = "discrete_gaussian"

    def __init__(self, sigma_squared: Fraction) -> None:
        self.sigma_squared = sigma_squared
        self.scale = Fraction(math.sqrt(sigma_squared))  # Approximate; no sampler uses it.

    @classmethod
    def calibrate(cls, budget: Fraction, sensitivity: int, window_count: int) -> Self:
        return cls(_round_up(sensitivity * window_count / (2 * convert_epsilon_to_rho(budget))))

    @property
    def parameters(self) -> dict[str, Fraction]:
        return {"sigma_squared": self.sigma_squared}

    @property
    def variance(self) -> float:
        if self.sigma_squared >= _MIN_CONTINUOUS_VARIANCE:
            return float(self.sigma_squared)
        return sum(value**2 * self.get_probability(value) for value in _NARROW_SUPPORT)

    @property
    def rho(self) -> Fraction:
        return 1 / (2 * self.sigma_squared)

    def get_probability(self, value: int) -> float:
        return self._get_weight(value) / self._total_weight

    def get_pure_epsilon(self, shift: int) -> float:
        return math.inf if shift else 0.0

    def get_critical_value(self, draw_count: int, confidence: float) -> float:
        return _compute_normal_critical_value(confidence)

    def describe(self) -> str:
        return f"discrete Gaussian noise with σ = {float(self.scale):.4g}"

    @cached_property
    def _total_weight(self) -> float:
        if self.sigma_squared >= _MIN_CONTINUOUS_VARIANCE:
            return math.sqrt(2 * math.pi * self.sigma_squared)
        return sum(map(self._get_weight, _NARROW_SUPPORT))

    def _get_weight(self, value: int) -> float:
        return math.exp(-(value**2) / (2 * float(self.sigma_squared)))


def _round_up(parameter: Fraction) -> Fraction:
    return Fraction(math.ceil(parameter * _SCALE_DENOMINATOR), _SCALE_DENOMINATOR)


def _compute_normal_critical_value(confidence: float) -> float:
    from statistics import NormalDist  # Deferred: only servers compute intervals.

    return -NormalDist().inv_cdf((1 - confidence) / 2)


@lru_cache(maxsize=256)
def _calibrate_laplace_scale(budget: Fraction, entry_count: int) -> Fraction:
    """Return the smallest scale at which changing `entry_count` entries by 1 is within `budget`."""
    max_rho = convert_epsilon_to_rho(budget) / entry_count
    # tanh(x) < x, so ρ < 1/(2b²), which makes `high` sufficient.
    low, high = 0, (math.isqrt(math.ceil(1 / (2 * max_rho))) + 1) * _SCALE_DENOMINATOR
    while high - low > 1:
        middle = (low + high) // 2
        if DiscreteLaplaceNoise(Fraction(middle, _SCALE_DENOMINATOR)).rho <= max_rho:
            high = middle
        else:
            low = middle
    return Fraction(high, _SCALE_DENOMINATOR)


@lru_cache(maxsize=1024)
def _compute_laplace_critical_value(draw_count: int, confidence: float) -> float:
    # A sum of unit-scale Laplace draws exceeds x with probability Σ coefficientᵢ·xⁱ·exp(−x).
    terms = [math.comb(draw_count - 1 + j, j) / 2 ** (draw_count + j) for j in range(draw_count)]
    coefficients = [sum(terms[: draw_count - i]) / math.factorial(i) for i in range(draw_count)]
    tail_probability = (1 - confidence) / 2
    low, high = 0.0, 200.0
    for _ in range(24):
        x = (low + high) / 2
        survival = sum(factor * x**i for i, factor in enumerate(coefficients)) * math.exp(-x)
        low, high = (x, high) if survival > tail_probability else (low, x)
    return max(high / math.sqrt(2 * draw_count), _compute_normal_critical_value(confidence))
