"""Post-processes one period's measurement into consistent integer device counts."""

import math

import numpy as np
from numpy.typing import NDArray

from ..inference.intervals import Floats, Integers
from ..query.periods import MIN_COMPLETENESS
from .allocation import PublishedRow, allocate_devices, build_row, compute_proportions
from .hierarchy import Hierarchy
from .measurement import Measurement, NoisyAggregates, NoisyCounts, build_hierarchy
from .proportions import (
    NoisyRatio,
    compute_half_width,
    count_aggregated_reports,
    estimate_from_aggregates,
    estimate_from_variants,
    split_tasks,
    split_variants,
)
from .root_statistics import (
    AggregateStatistics,
    RootRows,
    RootStatistics,
    SegmentStatistics,
    VariantStatistics,
    build_segment_rows,
)

DEVICES = "(devices)"  # The `attribute` of the device counts. It is not a valid attribute name.
REPORTING, ACTIVE = "reporting", "active"  # The populations: senders of reports, of headcounts.


class PeriodTable:
    """The published rows of the period named `label`."""

    def __init__(self, measurement: Measurement, label: str) -> None:
        self.revisions, self.label = measurement.parse_revisions(), label
        schedule = self.revisions[-1].schedule
        self.period = schedule.parse_period(label)
        self.sampling_weight = schedule.get_sampling_weight(self.period)
        self.hierarchy = build_hierarchy(self.revisions)
        self.rows: dict[tuple[str, object], PublishedRow] = {}  # By attribute and value.
        self.statistics: dict[str, RootStatistics] = {}  # By attribute.
        self.is_incomplete = False  # Significantly over 5% of the reports were not aggregated.

        level_variances = [measurement.devices.variance] * len(self.hierarchy.level_slices)
        counts, self._noise_variance = self.hierarchy.combine_levels(
            measurement.devices.to_array(), level_variances
        )
        self._unfitted_devices: dict[str, Floats] = {}
        for population, noisy in zip((REPORTING, ACTIVE), counts.T, strict=False):
            self._add_population(population, noisy)
        match measurement.answers:
            case NoisyAggregates():
                self._add_aggregated_answers(measurement.answers)
            case NoisyCounts():
                self._add_local_answers(measurement.answers)

    @property
    def report_count(self) -> int:
        """The noisy number of valid reports."""
        return self.get_device_count(REPORTING) // self.sampling_weight

    def get_device_count(self, population: str) -> int:
        """Return the number of REPORTING or ACTIVE devices at the root."""
        return int(self.rows[DEVICES, population].devices[0])

    def compute_device_half_width(self, population: str) -> float:
        """Return the half-width of the interval on `get_device_count(population)`."""
        return compute_half_width(self._compute_root_variance(self.get_device_count(population)))

    def summarize_segment(self, name: str, population: str) -> tuple[RootRows, SegmentStatistics]:
        """Return the proportion of `population` with each value of the segment `name`."""
        values, total = self.hierarchy.segments[name], self.get_device_count(population)
        level = self.hierarchy.level_slices[list(self.hierarchy.segments).index(name) + 1]
        unfitted = self._unfitted_devices[population]

        def sum_by_value[T: np.number](array: NDArray[T]) -> NDArray[T]:
            return np.asarray(array[level].reshape(-1, len(values)).sum(axis=0))

        devices = sum_by_value(self.rows[DEVICES, population].devices)
        ratio = self._build_device_ratio(devices, total, sum_by_value(self._noise_variance))
        # Pool the unfitted counts: the fit biases small counts upward, which would accumulate.
        unbiased = ratio._replace(numerator=sum_by_value(unfitted), denominator=unfitted[0])
        terms = dict(zip(values, np.transpose(np.broadcast_arrays(*unbiased)), strict=True))
        message_count = total // self.sampling_weight
        statistics = SegmentStatistics(ratio.compute_max_stderr(), total, message_count, terms)
        return build_segment_rows(values, devices, total, ratio), statistics

    def _add_population(self, population: str, noisy: Floats) -> None:
        self._unfitted_devices[population] = noisy * self.sampling_weight
        devices = self.hierarchy.fit_integer_counts(noisy) * self.sampling_weight
        ratio = self._build_device_ratio(devices, devices[0], self._noise_variance)
        row = build_row(
            devices, compute_proportions(devices, devices[0]), *ratio.compute_interval()
        )
        row.low[0] = row.high[0] = 1
        self.rows[DEVICES, population] = row

    def _add_local_answers(self, answers: NoisyCounts) -> None:
        estimates, total = {}, self.get_device_count(REPORTING)
        for name, variants in split_variants(self.revisions, self.hierarchy, answers).items():
            estimates[name] = estimate_from_variants(variants)
            report_count = math.ceil(self.report_count * variants[0].sampling_probability)
            roots = [variant.extract_root(self.sampling_weight) for variant in variants]
            noise = estimates[name].noise
            self.statistics[name] = VariantStatistics(noise, total, report_count, roots)
        devices = self.rows[DEVICES, REPORTING].devices
        self.rows |= allocate_devices(self.hierarchy, estimates, devices)

    def _add_aggregated_answers(self, answers: NoisyAggregates) -> None:
        attributes, aggregates = split_tasks(self.revisions, answers)
        estimates = estimate_from_aggregates(attributes, aggregates)
        total = self.get_device_count(REPORTING)
        for name in estimates:
            # The two counts have independent noise, and a part must not exceed the whole.
            report_count = max(
                min(count_aggregated_reports(name, aggregates), self.report_count), 1
            )
            self.statistics[name] = AggregateStatistics(
                estimates[name].noise, total, report_count, name, attributes[name], aggregates
            )
        self.rows |= allocate_devices(Hierarchy({}), estimates, np.array([total]))
        aggregated = answers.report_counts.to_array()
        variance = self._noise_variance[0] + aggregated.size * answers.report_counts.variance
        upper_bound = aggregated.sum() + compute_half_width(variance)
        self.is_incomplete = bool(upper_bound < MIN_COMPLETENESS * total)

    def _build_device_ratio(
        self, devices: Integers, total: int, noise_variance: Floats
    ) -> NoisyRatio:
        """Segments are not randomized, so the only other error is from sampling periods."""
        counts, weight = devices.astype(np.float64), self.sampling_weight
        sampling_variance = (weight - 1) * counts
        return NoisyRatio(
            numerator=counts,
            denominator=np.array(total, np.float64),
            numerator_variance=sampling_variance + weight**2 * noise_variance,
            covariance=sampling_variance,
            denominator_variance=np.array(self._compute_root_variance(total)),
        )

    def _compute_root_variance(self, device_count: int) -> float:
        weight = self.sampling_weight
        return float((weight - 1) * device_count + weight**2 * self._noise_variance[0])
