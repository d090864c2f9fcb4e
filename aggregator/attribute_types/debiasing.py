"""Debiasing: gives each report a value y whose expectation is the device's true value."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from operator import add
from typing import TYPE_CHECKING, NamedTuple, override

import numpy as np

from ..inference.error_models import AggregateNoiseModel, ErrorModel
from ..inference.intervals import Booleans, Floats, Integers, WeightedSums
from .counts import AttributeCounts

if TYPE_CHECKING:
    from .base import AttributeDecoder

SUSPECT_CONFIDENCE = 1 - 1e-9


class DebiasedSums(NamedTuple):
    """Arrays are indexed by [group, row]. A second dimension of 1 applies to every row."""

    report_count: Floats
    sums: WeightedSums
    error_model: ErrorModel

    def find_impossible(self) -> Booleans:
        """Flag proportions whose interval at `SUSPECT_CONFIDENCE` lies outside [0, 1]."""
        mean = self.sums.mean
        flags = np.abs(mean - mean.clip(0, 1)) > 3 * self.error_model.compute_stderr(self.sums)
        if flags.any():
            low, high = self.error_model.compute_interval(self.sums, SUSPECT_CONFIDENCE)
            flags &= (high < 0) | (low > 1)
        return np.asarray(flags)


class CountTable:
    """The dense sums of counts that are sorted by group, each computed on first use."""

    def __init__(self, counts: AttributeCounts, group_count: int) -> None:
        self.counts, self.group_count, self.decoder = counts, group_count, counts.decoder
        self.max_weight = counts.max_weight[:, None]

    @cached_property
    def question_sums(self) -> list[Floats]:
        """The number of reports, Σw and Σw², by [group, question]."""
        counts, stride = self.counts, self.decoder.counters_per_question
        question_count = self.decoder.attribute.counter_count // stride
        weighted = counts.n * counts.weight
        terms = counts.n, weighted, weighted * counts.weight
        if question_count == 1:
            sums = [self.sum_by_group(values) for values in terms]
        else:
            index = counts.group * question_count + counts.counter // stride
            sums = [np.bincount(index, v, self.group_count * question_count) for v in terms]
        return [s.reshape(-1, question_count) / self.decoder.counters_per_answer for s in sums]

    @cached_property
    def counter_w(self) -> Floats:
        """Σw by [group, counter]."""
        return self._sum_by_counter(self.counts.n * self.counts.weight)

    @cached_property
    def counter_w2(self) -> Floats:
        """Σw² by [group, counter]."""
        return self._sum_by_counter(self.counts.n * self.counts.weight**2)

    @cached_property
    def noise_variance(self) -> Floats:
        """The variance of the aggregate noise in Σw, by [group, counter]."""
        assert self.counts.noise_variance is not None
        return self._sum_by_counter(self.counts.noise_variance * self.counts.weight**2)

    @cached_property
    def group_offsets(self) -> Integers:
        """The index of each group's first entry, and then the number of entries."""
        return self.counts.group.searchsorted(np.arange(self.group_count + 1))

    def sum_by_group(self, terms: Floats) -> Floats:
        """Sum one term for each entry. On sorted groups this is ten times as fast as `bincount`."""
        starts, sums = self.group_offsets[:-1], np.zeros(self.group_count)
        has_entries = starts < self.group_offsets[1:]
        sums[has_entries] = np.add.reduceat(terms, starts[has_entries])
        return sums

    def _sum_by_counter(self, terms: Floats) -> Floats:
        width = self.decoder.attribute.counter_count
        index = self.counts.group * width + self.counts.counter
        return np.bincount(index, terms, self.group_count * width).reshape(-1, width).astype(float)


class Debiaser(ABC):
    """Debiases one attribute's reports, each revision's with its own parameters, and pools them."""

    def __init__(self, parts: Sequence[AttributeCounts], group_count: int) -> None:
        self._group_count = group_count
        self._tables = [CountTable(part, group_count) for part in parts]

    def debias_rows(self, rows: Sequence[object]) -> DebiasedSums:
        """Return the sums for the mean score of each of `rows`, among all devices."""
        return self._pool_parts([self._debias_table(t, rows) for t in self._tables], len(rows))

    @abstractmethod
    def _debias_table(self, table: CountTable, rows: Sequence[object]) -> DebiasedSums:
        """Debias the reports under one set of mechanism parameters."""

    def _pool_parts(self, parts: Sequence[DebiasedSums], row_count: int) -> DebiasedSums:
        if not parts:
            column = np.zeros((self._group_count, 1))
            table = np.zeros((self._group_count, row_count))
            sums = WeightedSums(column, column, table, table, table, 0, 0, 1)
            return DebiasedSums(column, sums, ErrorModel())
        report_counts, all_sums, models = zip(*parts, strict=True)
        return DebiasedSums(
            reduce(add, report_counts), WeightedSums.pool(all_sums), reduce(add, models)
        )


class CounterDebiaser(Debiaser):
    """For attributes that have one counter for each row."""

    @override
    def _debias_table(self, table: CountTable, rows: Sequence[object]) -> DebiasedSums:
        decoder = table.decoder
        counters = np.array([[*decoder.get_counter_scores(row, 0)[0], -1][0] for row in rows])
        is_listed, question_sums, max_weight = counters >= 0, table.question_sums, table.max_weight
        if not decoder.is_exclusive:  # A revision that lacks a label never asked about it.
            questions = counters // decoder.counters_per_question
            question_sums = [sums[:, questions] * is_listed for sums in question_sums]
            max_weight = max_weight * is_listed
        report_count, w, w2 = question_sums
        hit_w, hit_w2 = table.counter_w[:, counters], table.counter_w2[:, counters].clip(0, w2)
        sums = debias_hits(decoder, w, w2, hit_w, hit_w2, max_weight)
        if not is_listed.all():  # A choice that a revision lacks has y = 0 in all of its reports.
            fields = "sum_wy", "sum_w2y", "sum_w2y2", "min_variance"
            sums = sums._replace(**{field: getattr(sums, field) * is_listed for field in fields})
        model = ErrorModel()
        if noise := table.counts.noise:
            true_positive, false_positive = decoder.positive_probabilities
            gap = true_positive - false_positive
            variance = table.noise_variance[:, counters] * is_listed / gap**2
            model = AggregateNoiseModel(variance, frozenset([noise]), table.max_weight / gap)
        return DebiasedSums(report_count, sums, model)


class SymbolDebiaser(Debiaser):
    """For attributes whose rows are linear combinations of a subset selection's symbols."""

    def debias_scores(
        self, get_scores: Callable[[AttributeDecoder], Floats], row_count: int
    ) -> DebiasedSums:
        """Return the sums for the means of quantities that `get_scores` gives by [..., symbol]."""
        parts = [_debias_symbols(table, get_scores(table.decoder)) for table in self._tables]
        return self._pool_parts(parts, row_count)

    @override
    def _debias_table(self, table: CountTable, rows: Sequence[object]) -> DebiasedSums:
        return _debias_symbols(table, table.decoder.build_score_matrix(rows))


def debias_hits(
    decoder: AttributeDecoder,
    w: Floats,
    w2: Floats,
    hit_w: Floats,
    hit_w2: Floats,
    max_weight: Floats,
) -> WeightedSums:
    """Debias binary outcomes, given Σw and Σw² over all reports and over those that hit a row."""
    true_positive, false_positive = decoder.positive_probabilities
    gap = true_positive - false_positive
    hit_y, miss_y = (1 - false_positive) / gap, -false_positive / gap
    min_variance = min(p * (1 - p) for p in (true_positive, false_positive)) / gap**2
    sums = WeightedSums(
        sum_w=w,
        sum_w2=w2,
        sum_wy=(hit_w - false_positive * w) / gap,
        sum_w2y=(hit_w2 - false_positive * w2) / gap,
        sum_w2y2=hit_w2 * hit_y**2 + (w2 - hit_w2) * miss_y**2,
        max_weight=max_weight,
        min_value=min(hit_y, miss_y),
        max_value=max(hit_y, miss_y),
        min_variance=w2 * min_variance,
    )
    return _mask_empty_groups(sums)


def _debias_symbols(table: CountTable, scores: Floats) -> DebiasedSums:
    mechanism, noise = table.decoder.attribute.mechanism, table.counts.noise
    size, symbol_count = mechanism.subset_size, mechanism.domain_size
    y = table.decoder.debias_scores(scores)  # A report's y is the sum over the symbols in it.
    report_count, w, w2 = table.question_sums
    symbol_w, symbol_w2 = table.counter_w[:, None], table.counter_w2.clip(0)[:, None]
    if noise:  # Clipping the negative counts raised their total, so rescale them.
        total = np.maximum(symbol_w2.sum(axis=-1, keepdims=True), 1e-9)
        symbol_w2 = symbol_w2 * w2[..., None] / total
    w2y, w2y2 = (y * symbol_w2).sum(axis=-1), (y**2 * symbol_w2).sum(axis=-1)
    if size > 1:
        # Pairs of symbols are not counted, but their expected counts follow from the marginals.
        y_total = y.sum(axis=-1)
        pair_total = y_total**2 - (y**2).sum(axis=-1)
        cross_terms = 2 * (y_total * w2y - w2y2) - size / (symbol_count - 1) * w2 * pair_total
        w2y2 = w2y2 + (size - 1) / (symbol_count - 2) * cross_terms
    sorted_y, y_variance = np.sort(y, axis=-1), y.var(axis=-1)
    subset_variance = size * (symbol_count - size) / (symbol_count - 1) * y_variance
    sums = WeightedSums(
        sum_w=w,
        sum_w2=w2,
        sum_wy=(y * symbol_w).sum(axis=-1),
        sum_w2y=w2y,
        sum_w2y2=w2y2,
        max_weight=table.max_weight,
        min_value=sorted_y[..., :size].sum(axis=-1),
        max_value=sorted_y[..., -size:].sum(axis=-1),
        min_variance=w2 * (1 - mechanism.p) * subset_variance,
    )
    model = ErrorModel()
    if noise:
        max_step = np.abs(y - y.mean(axis=-1, keepdims=True)).max(axis=-1) * table.max_weight
        variance = table.noise_variance[:, :1] * y_variance * symbol_count**2 / (symbol_count - 1)
        model = AggregateNoiseModel(variance, frozenset([noise]), max_step)
    return DebiasedSums(report_count, _mask_empty_groups(sums), model)


def _mask_empty_groups(sums: WeightedSums) -> WeightedSums:
    """Keep a revision from widening the range of y in groups where it has no reports."""
    has_reports = sums.max_weight > 0
    return sums._replace(
        min_value=np.where(has_reports, sums.min_value, np.inf),
        max_value=np.where(has_reports, sums.max_value, -np.inf),
    )
