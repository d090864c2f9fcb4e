"""Post-processing that moves estimates and intervals into the feasible set."""

import numpy as np

from .intervals import Floats


def clip_interval(
    estimate: Floats, low: Floats, high: Floats, stderr: Floats
) -> tuple[Floats, Floats]:
    """Clip an interval to [0, 1]. It still holds `estimate`, and is at least `stderr` wide."""
    low, high = np.fmin(low, 1 - stderr).clip(0, 1), np.fmax(high, stderr).clip(0, 1)
    return np.fmin(low, estimate), np.fmax(high, estimate)


def project_to_simplex(proportions: Floats) -> Floats:
    """Return the probability distribution nearest to each row of `proportions`."""
    descending = -np.sort(-proportions, axis=1)
    shifts = (descending.cumsum(axis=1) - 1) / np.arange(1, proportions.shape[1] + 1)
    return np.asarray((proportions - shifts.max(axis=1, keepdims=True)).clip(0, 1))
