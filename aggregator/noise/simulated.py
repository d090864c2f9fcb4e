"""Fast, seedable draws of any aggregate noise, for simulations only.

These use floating-point arithmetic and an insecure generator. Servers use `sampling`.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from client_sdk.privacy.aggregate_noise import AggregateNoise

_SUPPORT_DEVIATIONS = 20
_MAX_HALF_GRID_SIZE = 2000


def simulate_noise_sums(
    noise: AggregateNoise, draw_count: int, shape: tuple[int, ...], rng: Generator
) -> NDArray[np.int64]:
    """Return an array in which each entry is the sum of `draw_count` draws of `noise`.

    It inverts the distribution's tabulated CDF. Above a standard deviation of 100, values are
    tabulated in bins of about a hundredth of one, and are uniform within a bin.
    """
    bin_starts, bin_width, cdf = _tabulate_cdf(noise)
    draws = bin_starts[cdf.searchsorted(rng.random((draw_count, *shape)))]
    return np.asarray((draws + rng.integers(bin_width, size=draws.shape)).sum(axis=0))


def compute_noise_cdf(noise: AggregateNoise, values: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the probability that one draw is at most each of `values`, as tabulated."""
    bin_starts, bin_width, cdf = _tabulate_cdf(noise)
    return np.asarray(np.interp(values, bin_starts + bin_width - 1, cdf, left=0))


@lru_cache(maxsize=64)
def _tabulate_cdf(noise: AggregateNoise) -> tuple[NDArray[np.int64], int, NDArray[np.float64]]:
    radius = math.ceil(_SUPPORT_DEVIATIONS * max(math.sqrt(noise.variance), 1))
    bin_width = math.ceil(radius / _MAX_HALF_GRID_SIZE) | 1  # Odd, so that bins are symmetric.
    centers = np.arange(-(radius // bin_width), radius // bin_width + 1) * bin_width
    cdf = np.cumsum([noise.get_probability(center) for center in centers.tolist()])
    return centers - bin_width // 2, bin_width, cdf / cdf[-1]
