"""The arrays that a decoder estimates, and their computation for plain proportions."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..inference.intervals import MAX_INTERVAL_WIDTH, Booleans, Floats, Integers
from ..inference.projection import clip_interval
from .debiasing import DebiasedSums


class Request(NamedTuple):
    """What a decoder is to estimate."""

    rows: Sequence[object]  # A subsequence of its main, summary and comparison rows.
    pooling: Integers  # The group of each subgroup in the counts, such as a period or a batch.
    group_count: int
    confidence: float
    clip: bool = True  # Otherwise intervals may extend beyond the span.


class EstimateArrays(NamedTuple):
    """Arrays by [group, row], NaN where undefined. A second dimension of 1 applies to every row."""

    reports: Floats
    devices: Floats
    estimate: Floats
    unbiased: Floats
    stderr: Floats
    low: Floats
    high: Floats
    noise: Floats  # The standard error at the worst-case rate, as a fraction of the row's span.
    suspect: Booleans
    misfit: Booleans  # The whole interval was outside the span.
    detected: Booleans | bool = False  # A candidate is significant among all the candidates.
    upper_bound: Floats | float = math.nan  # On a label's proportion before clipping.

    def select_rows(self, index: Integers | slice) -> EstimateArrays:
        return EstimateArrays(*(array[:, index] for array in self._broadcast_fields()))

    def mark_detected(self, is_significant: Booleans) -> EstimateArrays:
        """Set `detected` for the significant rows that are precise enough to show."""
        noise = np.maximum(self.noise, self.stderr)
        is_precise = np.maximum(self.high - self.low, 4 * noise) <= MAX_INTERVAL_WIDTH
        return self._replace(detected=is_significant & is_precise)

    def convert_to_counts(self) -> EstimateArrays:
        """Return these estimates of proportions as numbers of devices."""
        fields = "estimate", "unbiased", "stderr", "low", "high", "upper_bound"
        return self._replace(**{field: getattr(self, field) * self.devices for field in fields})

    @classmethod
    def concatenate(
        cls, parts: Iterable[EstimateArrays], stack: Callable[[Sequence[Any]], Any]
    ) -> EstimateArrays:
        """Join `parts` by group with `np.vstack`, or by row with `np.hstack`."""
        return cls(*map(stack, zip(*map(cls._broadcast_fields, parts), strict=True)))

    def _broadcast_fields(self) -> list[Any]:
        return [np.broadcast_to(np.asarray(array), self.estimate.shape) for array in self]


def estimate_proportions(
    debiased: DebiasedSums,
    estimate: Floats,
    max_report_stddev: float,
    confidence: float,
    clip: bool,
) -> EstimateArrays:
    """Add standard errors, intervals and flags to the point `estimate` of proportions."""
    report_count, sums, model = debiased
    stderr = model.compute_stderr(sums)
    low, high = model.compute_interval(sums, confidence)
    misfit = (high < 0) | (low > 1)
    if clip:
        low, high = clip_interval(estimate, low, high, stderr)
    max_variance = max_report_stddev**2 * sums.sum_w2 / sums.sum_w**2
    return EstimateArrays(
        reports=report_count,
        devices=sums.sum_w,
        estimate=estimate,
        unbiased=sums.mean,
        stderr=stderr,
        low=low,
        high=high,
        noise=np.sqrt(max_variance + model.compute_extra_variance(sums)),
        suspect=debiased.find_impossible(),
        misfit=misfit,
    )
