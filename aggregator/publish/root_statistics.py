"""A period's sufficient statistics at the root, from which the page pools several periods."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, override

import numpy as np

from client_sdk.privacy.attribute_types import OTHER, Attribute

from ..estimation.counts import BatchAggregates
from ..inference.intervals import Floats, Integers
from .allocation import PublishedRow, allocate_devices, build_row, compute_proportions
from .fitting import fit_to_totals, round_to_totals
from .hierarchy import Hierarchy
from .proportions import (
    NodeEstimates,
    NoisyRatio,
    VariantCounts,
    estimate_from_aggregates,
    estimate_from_variants,
)

type RootRows = dict[object, PublishedRow]  # By value. Index 0 of each array is the root.


@dataclass(frozen=True)
class RootStatistics(ABC):
    """What one period's measurement holds about one attribute or segment."""

    noise: float  # A standard error, relative to the span.
    device_count: int
    report_count: int  # The noisy number of reports or headcounts that the estimates use.

    @abstractmethod
    def pool_with(self, earlier: Sequence[Self]) -> tuple[RootRows, float]:
        """Return the rows and the noise of this period and the `earlier` ones together."""

    def _sum_devices(self, earlier: Sequence[Self]) -> Integers:
        return np.array([sum(period.device_count for period in (*earlier, self))])

    def _allocate_rows(
        self, estimates: NodeEstimates, earlier: Sequence[Self]
    ) -> tuple[RootRows, float]:
        rows = allocate_devices(Hierarchy({}), {"": estimates}, self._sum_devices(earlier))
        return {value: row for (_, value), row in rows.items()}, estimates.noise


@dataclass(frozen=True)
class VariantStatistics(RootStatistics):
    """An attribute's counters, in local mode."""

    variants: Sequence[VariantCounts]

    @override
    def pool_with(self, earlier: Sequence[Self]) -> tuple[RootRows, float]:
        variants = [variant for period in (*earlier, self) for variant in period.variants]
        return self._allocate_rows(estimate_from_variants(variants), earlier)


@dataclass(frozen=True)
class AggregateStatistics(RootStatistics):
    """An attribute and the aggregates that contain it, in DAP mode."""

    name: str
    attribute: Attribute
    aggregates: Sequence[BatchAggregates]

    @override
    def pool_with(self, earlier: Sequence[Self]) -> tuple[RootRows, float]:
        aggregates = [aggregate for period in (*earlier, self) for aggregate in period.aggregates]
        estimates = estimate_from_aggregates({self.name: self.attribute}, aggregates)
        return self._allocate_rows(estimates[self.name], earlier)


@dataclass(frozen=True)
class SegmentStatistics(RootStatistics):
    """A segment's device counts."""

    ratio_terms: Mapping[object, Floats]  # By value, the five fields of a NoisyRatio.

    @override
    def pool_with(self, earlier: Sequence[Self]) -> tuple[RootRows, float]:
        values, [total] = list(self.ratio_terms), self._sum_devices(earlier)
        terms = [period._align_terms(values) for period in (*earlier, self)]
        ratio = NoisyRatio(*np.sum(terms, axis=0).T)
        devices = round_to_totals(fit_to_totals(ratio.numerator, total), total)
        return build_segment_rows(values, devices, total, ratio), ratio.compute_max_stderr()

    def _align_terms(self, values: Sequence[object]) -> Floats:
        """Return the terms of `values`. One that was not listed yet has a numerator of 0."""
        is_denominator_term = [field.startswith("denominator") for field in NoisyRatio._fields]
        unlisted_terms = self.ratio_terms[OTHER] * is_denominator_term
        return np.array([self.ratio_terms.get(value, unlisted_terms) for value in values])


def build_segment_rows(
    values: Sequence[object], devices: Integers, total: int, ratio: NoisyRatio
) -> RootRows:
    """Return a row for each of a segment's `values`. `devices` and `ratio` are by value."""
    rows = build_row(devices, compute_proportions(devices, total), *ratio.compute_interval())
    return {
        value: PublishedRow._make(array[index : index + 1] for array in rows)
        for index, value in enumerate(values)
    }
