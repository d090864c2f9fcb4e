"""Non-negative least squares under sum constraints, and rounding that preserves the sums."""

import numpy as np
from numpy.typing import ArrayLike

from ..inference.intervals import Floats, Integers

_CONVERGENCE_TOLERANCE = 0.01  # In devices. Rounding then makes the sums exact.
_MAX_ITERATIONS = 200
_PRIOR_VARIANCE_FACTORS = 4.0 ** np.arange(-3, 9)  # From identical rows to unrelated ones.


def fit_to_totals(noisy: Floats, totals: ArrayLike, variances: ArrayLike = 1.0) -> Floats:
    """Return the non-negative weighted least-squares fit whose last axis sums to `totals`."""
    weights = np.broadcast_to(np.asarray(variances, np.float64), noisy.shape)
    return np.asarray(np.maximum(noisy + weights * _solve_multiplier(noisy, totals, weights), 0))


def shrink_counts(noisy: Floats, totals: Integers, variance: float) -> tuple[Floats, Floats]:
    """Shrink each row toward the distribution of all rows. Return the counts and their variances.

    The prior variance is chosen by empirical Bayes. No count moves by more than two standard
    deviations of its noise, so that a true outlier remains visible.
    """
    pooled = np.maximum(noisy.sum(axis=0), 0) + 1
    prior_mean = totals[:, None] * (pooled / pooled.sum())
    prior_scale, squared_residuals = (prior_mean + 1) ** 1.5, (noisy - prior_mean) ** 2

    def compute_deviance(factor: float) -> float:
        marginal_variance = factor * prior_scale + variance
        return float(np.sum(np.log(marginal_variance) + squared_residuals / marginal_variance))

    prior_variance = min(_PRIOR_VARIANCE_FACTORS, key=compute_deviance) * prior_scale
    data_weight, max_shift = prior_variance / (prior_variance + variance), 2 * variance**0.5
    shift = ((prior_mean - noisy) * (1 - data_weight)).clip(-max_shift, max_shift)
    return noisy + shift, data_weight * variance


def fit_to_margins(
    noisy: Floats, variances: Floats, row_totals: Integers, column_totals: Integers
) -> Floats:
    """Like `fit_to_totals`, for a stack of tables with both row and column totals.

    It alternates between the column and row multipliers, which is coordinate ascent on the dual.
    """
    variances = np.broadcast_to(variances, noisy.shape)
    row_multiplier = np.zeros((*row_totals.shape, 1))
    for _ in range(_MAX_ITERATIONS):
        transposed = (noisy + variances * row_multiplier).mT
        column_multiplier = _solve_multiplier(transposed, column_totals, variances.mT).mT
        adjusted = noisy + variances * column_multiplier
        row_multiplier = _solve_multiplier(adjusted, row_totals, variances)
        fitted = np.maximum(noisy + variances * (column_multiplier + row_multiplier), 0)
        if np.abs(fitted.sum(axis=-2) - column_totals).max() < _CONVERGENCE_TOLERANCE:
            break
    return np.asarray(fitted)


def round_to_totals(fitted: Floats, totals: Integers) -> Integers:
    """Round by the largest remainder method, so that the last axis sums to `totals`."""
    rounded = np.floor(fitted).astype(np.int64)
    ranks = np.argsort(rounded - fitted, axis=-1, kind="stable").argsort(axis=-1)
    return np.asarray(rounded + (ranks < (totals - rounded.sum(axis=-1))[..., None]))


def round_to_margins(fitted: Floats, row_totals: Integers, column_totals: Integers) -> Integers:
    """Round a stack of tables to exact row and column totals, even if the fit did not converge."""
    column_sums = np.maximum(fitted.sum(axis=-2), 1e-300)
    fitted = fitted * np.minimum(column_totals / column_sums, 1)[..., None, :]
    rounded: Integers = np.floor(fitted).astype(np.int64)
    flat_shape = -1, fitted.shape[-2] * fitted.shape[-1]
    orders = np.argsort((rounded - fitted).reshape(flat_shape), kind="stable")
    row_deficits = (row_totals - rounded.sum(axis=-1)).reshape(len(orders), -1)
    column_deficits = (column_totals - rounded.sum(axis=-2)).reshape(len(orders), -1)
    tables = zip(orders.tolist(), row_deficits.tolist(), column_deficits.tolist(), strict=True)
    return rounded + np.reshape([_distribute_deficits(*table) for table in tables], fitted.shape)


def _solve_multiplier(noisy: Floats, totals: ArrayLike, variances: Floats) -> Floats:
    """Return λ such that max(noisy + λ·variances, 0) sums to `totals` along the last axis."""
    order = np.argsort(-noisy / variances, axis=-1, kind="stable")
    order += np.arange(0, order.size, order.shape[-1]).reshape(*order.shape[:-1], 1)
    # The last axis is short, and numpy is much faster along a long, contiguous one.
    order = np.ascontiguousarray(np.moveaxis(order, -1, 0))
    sums, variance_sums = noisy.take(order).cumsum(axis=0), variances.take(order).cumsum(axis=0)
    return np.asarray(((np.asarray(totals) - sums) / variance_sums).min(axis=0)[..., None])


def _distribute_deficits(
    order: list[int], row_deficits: list[int], column_deficits: list[int]
) -> list[int]:
    """Return each cell's increment, so that a table meets its totals. `order` has flat indexes."""
    increments, width = [0] * len(order), len(column_deficits)
    # The first pass adds at most 1 to each cell. The second assigns any remaining deficit.
    for max_increment in (1, sum(row_deficits)):
        for index in order if any(row_deficits) else ():
            row, column = divmod(index, width)
            if row_deficits[row] and column_deficits[column]:
                increment = min(row_deficits[row], column_deficits[column], max_increment)
                increments[index] += increment
                row_deficits[row] -= increment
                column_deficits[column] -= increment
    return increments
