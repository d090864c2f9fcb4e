"""The discrete Gaussian distribution: P(n) is proportional to exp(−n² / 2σ²) for integers n.

The samplers follow Canonne, Kamath and Steinke (2020). They are exact: every step compares uniform
integers, and none uses floating point. `sample_gaussian_vector` takes any rational σ², as a DAP
task requires. `DiscreteGaussianSampler` is vectorized for large tables, and so must round σ² up
until its arithmetic fits 64 bits.
"""

import math
import os
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from client_sdk.privacy.accounting import convert_epsilon_to_rho
from client_sdk.privacy.mechanisms import to_exact_fraction

from ..errors import InputError
from . import laplace
from .vectorized import Mask, RandomSource, sample_uniform_ints

Int64Array = NDArray[np.int64]

# Within these limits a square overflows 63 bits only beyond 3,000σ: a probability below e^−3000.
_MAX_SIGMA = 10**6
_RESOLUTION = 1 << 16
_MAX_CHUNK_SIZE = 1 << 18


def sample_gaussian_vector(count: int, sigma_squared: Fraction) -> list[int]:
    """Return `count` samples, by rejection from a discrete Laplace distribution."""
    scale = Fraction(math.isqrt(math.floor(sigma_squared)) + 1)
    samples: list[int] = []
    while len(samples) < count:
        proposal = laplace.sample_laplace(scale)
        exponent = (abs(proposal) - sigma_squared / scale) ** 2 / (2 * sigma_squared)
        if laplace.sample_bernoulli_exp(exponent, laplace.SECURE_RANDOM):
            samples.append(proposal)
    return samples


def convert_release_epsilon(epsilon: float) -> Fraction:
    """Validate a release's `epsilon` and return the largest zCDP ρ that meets it at δ = 10⁻⁹."""
    if not 0.001 <= epsilon <= 1000:
        raise InputError(f"epsilon must be from 0.001 to 1000, not {epsilon:g}")
    return convert_epsilon_to_rho(to_exact_fraction(epsilon))


class DiscreteGaussianSampler:
    """Noise under which a query of squared L2 sensitivity `squared_sensitivity` is `rho`-zCDP."""

    def __init__(self, squared_sensitivity: int, rho: Fraction) -> None:
        min_variance = Fraction(squared_sensitivity) / (2 * rho)
        if min_variance > _MAX_SIGMA**2:
            raise InputError("at this ε the noise would be millions of devices; increase epsilon")
        # Round σ² up to laplace_scale·center_numerator/denominator, so that integers stay small.
        self._laplace_scale = math.isqrt(math.floor(min_variance)) + 1
        self._denominator = max(1, _RESOLUTION // self._laplace_scale)
        self._center_numerator = math.ceil(min_variance * self._denominator / self._laplace_scale)
        self.sigma_squared = Fraction(
            self._laplace_scale * self._center_numerator, self._denominator
        )

    def add_noise(self, counts: Int64Array, source: RandomSource = os.urandom) -> Int64Array:
        noise, filled_count = np.empty(counts.size, np.int64), 0
        while missing_count := counts.size - filled_count:
            # Each proposal is accepted independently, so the accepted ones are i.i.d.
            accepted = self._sample_accepted(source, min(3 * missing_count + 16, _MAX_CHUNK_SIZE))[
                :missing_count
            ]
            noise[filled_count : filled_count + len(accepted)] = accepted
            filled_count += len(accepted)
        return counts + noise.reshape(counts.shape)

    def _sample_accepted(self, source: RandomSource, count: int) -> Int64Array:
        proposals = _sample_laplace(source, self._laplace_scale, count)
        distances = (np.abs(proposals) * self._denominator - self._center_numerator) ** 2
        denominator = 2 * self._center_numerator * self._laplace_scale * self._denominator
        return proposals[_sample_bernoulli_exp(source, distances, denominator)]


def _sample_laplace(source: RandomSource, scale: int, proposal_count: int) -> Int64Array:
    """Return the discrete Laplace samples that are accepted out of `proposal_count`."""
    remainders = sample_uniform_ints(source, scale, proposal_count).astype(np.int64)
    remainders = remainders[_sample_bernoulli_exp_unit(source, remainders, scale)]
    magnitudes = remainders + scale * _sample_geometric(source, len(remainders))
    is_negative = sample_uniform_ints(source, 2, len(magnitudes)) == 1
    # Reject −0, which would double the probability of 0.
    return np.asarray(
        np.where(is_negative, -magnitudes, magnitudes)[(magnitudes > 0) | ~is_negative]
    )


def _sample_geometric(source: RandomSource, count: int) -> Int64Array:
    """Return samples with P(X ≥ n) = exp(−n)."""
    quotients, active = np.zeros(count, np.int64), np.arange(count)
    while len(active):
        active = active[_sample_bernoulli_exp_unit(source, np.ones(len(active), np.int64), 1)]
        quotients[active] += 1
    return quotients


def _sample_bernoulli_exp(source: RandomSource, numerators: Int64Array, denominator: int) -> Mask:
    """Return samples that are True with probability exp(−numerator/denominator)."""
    quotients, remainders = np.divmod(numerators, denominator)
    outcomes = _sample_bernoulli_exp_unit(source, remainders, denominator)
    above_one = np.flatnonzero(outcomes & (quotients > 0))
    outcomes[above_one] = _sample_geometric(source, len(above_one)) >= quotients[above_one]
    return outcomes


def _sample_bernoulli_exp_unit(
    source: RandomSource, numerators: Int64Array, denominator: int
) -> Mask:
    """Like `_sample_bernoulli_exp`, for ratios of at most 1."""
    outcomes, active, trial_count = np.ones(len(numerators), bool), np.arange(len(numerators)), 1
    while len(active):
        active = active[
            sample_uniform_ints(source, denominator * trial_count, len(active)) < numerators[active]
        ]
        trial_count += 1
        outcomes[active] = trial_count % 2 == 1
    return outcomes
