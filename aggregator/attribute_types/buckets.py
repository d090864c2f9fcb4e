"""The decoder for `buckets` attributes: a row per bucket, then quantiles and `recorded`."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import override

import numpy as np

from client_sdk.privacy.attribute_types import BucketsAttribute

from ..inference.intervals import Booleans, Floats
from ..inference.projection import project_to_simplex
from .base import PROPORTION_SPAN, RECORDED, Ints, RowSets, Span
from .estimates import EstimateArrays
from .numeric import ConditionalEstimator, NumericDecoder

DISTRIBUTION = "distribution"  # The mean bucket index, which tests a histogram for a shift.


class BucketsDecoder(NumericDecoder):
    """Decodes a histogram, and its quantiles to the resolution of a bucket."""

    attribute: BucketsAttribute
    shape = "histogram"
    is_exclusive = is_optional = True
    quantiles = frozendict(p50=0.5, p90=0.9, p95=0.95)
    comparison_rows = (DISTRIBUTION,)
    headline_row = DISTRIBUTION

    def __init__(self, attribute: BucketsAttribute) -> None:
        super().__init__(attribute)
        self.edges = attribute.edges
        edges = [repr(edge).removesuffix(".0") for edge in attribute.edges]
        inner_labels = [f"{low} to {high}" for low, high in pairwise(edges)]
        self._labels: list[object] = [f"up to {edges[0]}", *inner_labels, f"over {edges[-1]}"]

    @override
    def get_rows(self, candidates: Sequence[str] | None = None) -> Sequence[object]:
        return self._labels

    @override
    def is_proportion(self, row: object) -> bool:
        return row not in self.quantiles and row != DISTRIBUTION

    @override
    def get_span(self, row: object) -> Span:
        if self.is_proportion(row):
            return PROPORTION_SPAN
        if row == DISTRIBUTION:
            return 0, len(self.edges)
        first, last = self.edges[0], self.edges[-1]
        return (first, last) if first < last else (first, first + (abs(first) or 1))

    @override
    def score_codes(self, row: object, code: Ints) -> Ints:
        if row == RECORDED:
            return code != self.attribute.missing_code
        return code == self._labels.index(row)

    @override
    def compute_true_value(self, row: object, codes: Ints, device_counts: Ints) -> float:
        if self.is_proportion(row):
            return super().compute_true_value(row, codes, device_counts)
        histogram = [self.compute_true_value(label, codes, device_counts) for label in self._labels]
        return interpolate_quantile(self.edges, histogram, self.quantiles[str(row)])

    @override
    def get_counter_scores(self, row: object, hashes: Ints) -> tuple[Ints, Sequence[float] | float]:
        buckets = list(range(len(self._labels)))
        if row == DISTRIBUTION:
            return buckets, [bucket / buckets[-1] for bucket in buckets]
        return buckets if row == RECORDED else [self._labels.index(row)], 1.0

    @override
    def describe_row(self, row: object) -> str:
        return super().describe_row(row).replace(DISTRIBUTION, "mean bucket index", 1)

    @override
    def bound_quantiles(
        self, compute_interval: Callable[[RowSets], tuple[Floats, Floats]]
    ) -> dict[str, tuple[Floats, Floats]]:
        low, high = compute_interval([self._labels[:stop] for stop in range(1, len(self._labels))])
        return {
            row: self._select_edges(high < rank, low > rank) for row, rank in self.quantiles.items()
        }

    @override
    def _project_ratios(self, ratios: Floats) -> Floats:
        return project_to_simplex(ratios)

    @override
    def _estimate_quantiles(
        self, estimator: ConditionalEstimator, distribution: Floats, rows: Sequence[object]
    ) -> list[EstimateArrays]:
        columns = []
        for rank in (self.quantiles[str(row)] for row in rows if row in self.quantiles):
            _, sums, model = estimator.debias_residuals(
                self._labels[:-1], np.array(rank), cumulative=True
            )
            residual_low, residual_high = model.compute_interval(sums, estimator.confidence)
            low, high = self._select_edges(residual_high < 0, residual_low > 0)
            points = [interpolate_quantile(self.edges, row, rank) for row in distribution.tolist()]
            estimate = np.array(points).clip(low, high)
            noise = model.compute_stderr(sums).max(axis=1, keepdims=True) / estimator.denominator
            columns.append(
                estimator.build_arrays(estimate[:, None], low[:, None], high[:, None], noise)
            )
        return columns

    def _select_edges(self, is_below: Booleans, is_above: Booleans) -> tuple[Floats, Floats]:
        """Return Woodruff's interval on a quantile, for each group.

        The arguments say, by [group, edge], where the cumulative proportion is significantly below
        or above the rank. Edges are excluded from the outside in, so the interval misses only if
        the test of the nearest edge is wrong.
        """
        edges = np.array([-np.inf, *self.edges, np.inf])
        below_count = is_below.cumprod(axis=1).sum(axis=1)
        above_count = is_above[:, ::-1].cumprod(axis=1).sum(axis=1)
        return edges[below_count], edges[-1 - above_count]


def interpolate_quantile(
    edges: Sequence[float], proportions: Sequence[float], rank: float
) -> float:
    """Interpolate linearly within a bucket. In an open-ended bucket the result is its edge."""
    for index, cumulative in enumerate(accumulate(proportions)):
        if cumulative >= rank:
            low, high = edges[max(index - 1, 0)], edges[min(index, len(edges) - 1)]
            return high - (high - low) * (cumulative - rank) / proportions[index]
    return math.nan  # The proportions are NaN.
