"""Debiases a measurement's answers, with intervals that cover the device's noise and the added.

The number of answers is itself noisy, so in local mode each proportion is a ratio of noisy sums.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from client_sdk import Collection
from client_sdk.privacy.attribute_types import Attribute

from ..attribute_types import AttributeDecoder, count_rows, get_decoder
from ..attribute_types.base import RowSets
from ..estimation.counts import BatchAggregates
from ..estimation.estimator import estimate_attributes
from ..inference.intervals import Floats, compute_fieller_interval, compute_z_score
from .fitting import fit_to_totals, round_to_totals
from .hierarchy import Hierarchy
from .measurement import NoisyAggregates, NoisyCounts, list_tasks, list_variants

CONFIDENCE = 0.95
_MIN_ACTIVE_Z_SCORE = 3  # A revision with a lower report count is treated as having no reports.


class NodeEstimates(NamedTuple):
    """One attribute's estimates, in each row's own unit. Arrays are by [node, row]."""

    decoder: AttributeDecoder
    rows: Sequence[object]  # The main rows, then the summary rows.
    estimate: Floats  # Not clipped to the span. Undefined for a quantile.
    variance: Floats
    low: Floats
    high: Floats

    @property
    def main_row_count(self) -> int:
        return len(self.rows) - len(self.decoder.get_summary_rows())

    @property
    def noise(self) -> float:
        """The median standard error of the root's main rows, relative to the span."""
        return math.sqrt(np.median(self.variance[0, : self.main_row_count]))


class VariantCounts(NamedTuple):
    """The noisy counters of one attribute variant."""

    attribute: Attribute
    sampling_probability: float
    counts: Floats  # By [node, counter].
    noise_variance: Floats  # By node.

    def extract_root(self, sampling_weight: int) -> VariantCounts:
        """Return a copy of the root's counts, weighted for pooling with other periods."""
        probability = self.sampling_probability / sampling_weight
        root_counts, root_variance = self.counts[:1].copy(), self.noise_variance[:1]
        return VariantCounts(self.attribute, probability, root_counts, root_variance)


class NoisyRatio(NamedTuple):
    """Two noisy sums and their second moments."""

    numerator: Floats
    denominator: Floats
    numerator_variance: Floats
    covariance: Floats
    denominator_variance: Floats

    def estimate_proportions(self) -> tuple[Floats, Floats]:
        """Return each node's proportion and its variance.

        A plain ratio is unstable if noise dominates the denominator, so this shrinks to the root's.
        """
        denominator = np.maximum(self.denominator, 0)
        second_moment = denominator**2 + self.denominator_variance + 1e-9
        root = (self.numerator[0] * denominator[0] / second_moment[0]).clip(0, 1)
        residual = self.numerator - root * self.denominator
        residual_variance = self._compute_residual_variance(root)
        return root + residual * denominator / second_moment, (
            residual_variance + 1
        ) / second_moment

    def compute_max_stderr(self) -> float:
        """Return the largest standard error, at a proportion of one half."""
        residual_variance = self._compute_residual_variance(0.5)
        return float(np.max(np.sqrt(residual_variance) / np.maximum(self.denominator, 1)))

    def compute_interval(self) -> tuple[Floats, Floats]:
        return compute_fieller_interval(*self, CONFIDENCE)

    def _compute_residual_variance(self, proportion: Floats | float) -> Floats:
        """Return the variance of numerator − proportion · denominator."""
        slope = 2 * self.covariance - proportion * self.denominator_variance
        return self.numerator_variance - slope * proportion


def compute_half_width(variance: float) -> float:
    """Return the half-width of a normal interval at CONFIDENCE."""
    return compute_z_score(CONFIDENCE) * math.sqrt(variance)


def split_variants(
    revisions: Sequence[Collection], hierarchy: Hierarchy, answers: NoisyCounts
) -> dict[str, list[VariantCounts]]:
    """Return the counters of each attribute's variants that have reports, the latest first."""
    level_variances = [answers.variance] * len(hierarchy.level_slices)
    counts, variance = hierarchy.combine_levels(answers.to_array(), level_variances)
    variants_by_name = defaultdict(list)
    for name, attribute, probability, columns, _ in list_variants(revisions):
        variant = VariantCounts(attribute, probability, counts[:, columns], variance)
        variants_by_name[name].append(variant)
    return {
        name: _select_active(variants, map(_compute_total_z_score, variants))
        for name, variants in variants_by_name.items()
    }


def estimate_from_variants(variants: Sequence[VariantCounts]) -> NodeEstimates:
    """Estimate each row that one of `variants` lists. No report can hold any other label."""
    attributes = sorted((variant.attribute for variant in variants), key=count_rows, reverse=True)
    decoder = get_decoder(attributes[0])

    def compute_ratio(row_sets: RowSets) -> NoisyRatio:
        return NoisyRatio(*np.sum([_compute_ratio(variant, row_sets) for variant in variants], 0))

    main_rows = dict.fromkeys(row for a in attributes for row in get_decoder(a).get_rows())
    rows = [*main_rows, *decoder.get_summary_rows()]
    estimate, variance, low, high = np.full((4, len(variants[0].counts), len(rows)), np.nan)
    indexes = [index for index, row in enumerate(rows) if row not in decoder.quantiles]
    ratio = compute_ratio([[rows[index]] for index in indexes])
    minimum, maximum = np.array([decoder.get_span(rows[index]) for index in indexes]).T
    proportion, variance[:, indexes] = ratio.estimate_proportions()
    estimate[:, indexes], low[:, indexes], high[:, indexes] = (
        minimum + (maximum - minimum) * value for value in (proportion, *ratio.compute_interval())
    )
    quantile_bounds = decoder.bound_quantiles(lambda sets: compute_ratio(sets).compute_interval())
    for row, bounds in quantile_bounds.items():
        low[:, rows.index(row)], high[:, rows.index(row)] = bounds
    return NodeEstimates(decoder, rows, estimate, variance, low, high)


def split_tasks(
    revisions: Sequence[Collection], answers: NoisyAggregates
) -> tuple[dict[str, Attribute], list[BatchAggregates]]:
    """Return the publishable attributes with a batch, and one aggregate for each such task."""
    noisy_counts = answers.report_counts.to_array()[0]
    total = np.maximum(noisy_counts.sum(), 1)
    fitted_counts = round_to_totals(fit_to_totals(noisy_counts * 1.0, total), total)
    report_counts = dict(zip(revisions, fitted_counts, strict=True))
    # An error in a report count moves a proportion no more than the same error in a total does.
    added_variance = answers.totals.variance + len(revisions) * answers.report_counts.variance
    count_stddev = math.sqrt(answers.report_counts.variance)
    attributes: dict[str, Attribute] = {}
    aggregates, offset = [], 0
    for task, batch_count in zip(list_tasks(revisions), answers.batch_counts, strict=True):
        totals = answers.totals.to_array()[:, offset : offset + task.length]
        offset += task.length
        if not batch_count:
            continue
        members = [revision for revision in revisions if revision.get_task().id == task.id]
        # Only the batches' sum was measured, so they form one aggregate with the noise of all.
        batch_variance = (batch_count - 1) * members[0].trust_model.aggregate_noise_variance
        counts = {revision: np.array([report_counts[revision]]) for revision in members}
        group = np.zeros(1, np.int64)
        aggregates.append(BatchAggregates(counts, totals, group, added_variance + batch_variance))
        # A label gets a row only if a revision with reports lists it.
        for revision in _select_active(members, (report_counts[m] / count_stddev for m in members)):
            for name, attribute in revision.attributes.items():
                if get_decoder(attribute).is_publishable:
                    previous = attributes.get(name, attribute)
                    attributes[name] = max(attribute, previous, key=count_rows)
    return attributes, aggregates


def estimate_from_aggregates(
    attributes: Mapping[str, Attribute], aggregates: Sequence[BatchAggregates]
) -> dict[str, NodeEstimates]:
    """Estimate `attributes` at the root, with the dashboard's estimator."""
    results = {}
    for estimates in estimate_attributes(attributes, aggregates, confidence=CONFIDENCE):
        decoder = get_decoder(attributes[estimates.attribute])
        minimum, maximum = np.array([decoder.get_span(row) for row in estimates.values]).T
        results[estimates.attribute] = NodeEstimates(
            decoder,
            estimates.values,
            estimate=np.nan_to_num(estimates.estimate),
            variance=np.fmin(estimates.noise, 1) ** 2,
            # An undefined interval is the whole span.
            low=np.where(np.isnan(estimates.low), minimum, estimates.low),
            high=np.where(np.isnan(estimates.high), maximum, estimates.high),
        )
    return results


def count_aggregated_reports(name: str, aggregates: Sequence[BatchAggregates]) -> int:
    """Return the noisy number of aggregated reports that hold the attribute `name`."""
    return sum(
        int(counts.sum())
        for aggregate in aggregates
        for revision, counts in aggregate.reports.items()
        if name in revision.attributes
    )


def _select_active[T](items: Sequence[T], z_scores: Iterable[float]) -> list[T]:
    """Keep the items whose report count is significant, and always the largest.

    A revision that has not shipped yet, or is out of use, would contribute only noise.
    """
    scores = list(z_scores)
    threshold = min(_MIN_ACTIVE_Z_SCORE, max(scores))
    return [item for item, score in zip(items, scores, strict=True) if score >= threshold]


def _compute_total_z_score(variant: VariantCounts) -> float:
    total_variance = variant.attribute.counter_count * variant.noise_variance[0]
    return float(variant.counts[0].sum() / np.sqrt(total_variance))


def _compute_ratio(variant: VariantCounts, row_sets: RowSets) -> NoisyRatio:
    """Return the sums for the proportion of each of `row_sets`, by [node, set]."""
    decoder, counts = get_decoder(variant.attribute), variant.counts
    numerator, denominator = (
        scores / variant.sampling_probability for scores in decoder.compute_ratio_scores(row_sets)
    )
    # Each count's variance. Adding 1 keeps it positive, and the finite population correction
    # accounts for an answer that is a subset, drawn without replacement.
    domain_size, subset_size = decoder.counters_per_question, decoder.counters_per_answer
    variance = (np.maximum(counts, 0) + 1) * (domain_size - subset_size) / (domain_size - 1)
    variance += variant.noise_variance[:, None]
    return NoisyRatio(
        counts @ numerator,
        counts @ denominator,
        variance @ (numerator * numerator),
        variance @ (numerator * denominator),
        variance @ (denominator * denominator),
    )
