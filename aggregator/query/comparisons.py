"""Pairs the rows of two queries, bounds the bias from a changed list, and tests the differences."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from client_sdk.privacy.attribute_types import OTHER
from client_sdk.privacy.attribute_types.clipped import TRUNCATED

from ..attribute_types import get_decoder
from ..attribute_types.base import PROPORTION_SPAN
from ..attribute_types.buckets import DISTRIBUTION
from ..estimation.comparisons import Difference, make_empty_estimate
from ..estimation.rows import ComparisonRow, EstimateRow
from ..inference.significance import Interval, compute_discovery_threshold, get_strict_confidence
from .baselines import QueryPair, split_comparison
from .cell_table import GroupKey
from .collection_data import CollectionData
from .grouping import Grouping
from .parameters import Query

type _RowKey = tuple[GroupKey, str, object]
type _RowIndex = dict[_RowKey, EstimateRow]
# Returns a query's rows with unclipped intervals: all of them, or those with the given values.
type RowEstimator = Callable[[Query, Sequence[object] | None], list[EstimateRow]]


class RowComparer:
    """Compares estimates across revisions whose lists of labels or segment values may differ."""

    def __init__(self, data: CollectionData, query: Query, estimate_rows: RowEstimator) -> None:
        self._data, self._query, self._estimate_rows = data, query, estimate_rows
        self._grouping = Grouping(data, query)
        self._get_labels = cache(self._read_labels)
        self._decoders = {
            name: get_decoder(attribute)
            for name, attribute in data.attributes.items()
            if not data.is_segment(name)
        }

    def compare_rows(self, names: Sequence[str]) -> list[ComparisonRow]:
        """Compare these attributes and segments, at a false discovery rate of 1 − confidence."""
        query = self._query
        differences: dict[_RowKey, Difference] = {}
        p_values: dict[_RowKey, float] = {}
        for pair in split_comparison(self._data, query, names):
            part = self._subtract_sides(pair)
            testable = {key: d for key, d in part.items() if self._has_p_value(d)}
            p_values |= self._compute_p_values(pair, testable)
            differences |= part
        threshold = compute_discovery_threshold([*p_values.values()], 1 - query.confidence)
        signs = {key: differences[key].sign for key, p in p_values.items() if p <= threshold}
        name_ranks = {name: rank for rank, name in enumerate(names)}
        get_group_rank = cache(self._grouping.get_sort_key)
        rows = []
        for key in sorted(differences, key=lambda k: (get_group_rank(k[0]), name_ranks[k[1]])):
            difference = differences[key]
            # A quantile has no p-value, so it needs a verdict on its whole distribution.
            sign = signs.get((*key[:2], DISTRIBUTION) if difference.is_quantile else key)
            is_significant, is_biased = sign == difference.sign != 0, self._is_biased(difference)
            rows.append(difference.to_row(p_values.get(key), is_significant, is_biased))
        return rows

    def _is_biased(self, difference: Difference) -> bool:
        """Fewer events happen in a partial period, which matters unless both sides share it."""
        is_partial = difference.row.partial or difference.baseline.partial
        return is_partial and not self._query.versus_where

    def _has_p_value(self, difference: Difference) -> bool:
        is_valid = difference.is_testable and not self._is_biased(difference)
        return is_valid and not difference.is_quantile

    def _subtract_sides(self, pair: QueryPair) -> dict[_RowKey, Difference]:
        """A row that only one side has is paired with an empty estimate."""
        sides = [_index_rows(self._estimate_rows(side, None)) for side in pair]
        differences = {}
        for key, any_row in (sides[0] | sides[1]).items():
            group, name, value = key
            row, versus = (side.get(key) or make_empty_estimate(any_row) for side in sides)
            revisions, decoder = row.revisions | versus.revisions, self._decoders.get(name)
            span = decoder.get_span(value) if decoder else PROPORTION_SPAN
            # Clipping can bias every label, so allow for it only where it could explain a change.
            is_clipped = bool(
                decoder and decoder.attribute.max_labels and Difference(row, versus, span).sign
            )
            (low, high), (versus_low, versus_high) = (
                self._bound_bias(value, side.get((group, name, OTHER)), revisions, is_clipped)
                for side in sides
            )
            differences[key] = Difference(row, versus, span, (low - versus_high, high - versus_low))
        return differences

    def _compute_p_values(
        self, pair: QueryPair, differences: dict[_RowKey, Difference]
    ) -> dict[_RowKey, float]:
        """Estimate the rows that exclude zero again, at a strict level, to measure their tails."""
        confidence, strict = self._query.confidence, dict(differences)
        if keys := [key for key, difference in differences.items() if difference.sign]:
            _, names, values = (list(dict.fromkeys(column)) for column in zip(*keys, strict=True))
            strict_confidence = get_strict_confidence(confidence)
            queries = (replace(q, attributes=names, confidence=strict_confidence) for q in pair)
            rows, baseline = (_index_rows(self._estimate_rows(q, values)) for q in queries)
            for key in keys:
                span, bias = differences[key].span, differences[key].bias
                strict[key] = Difference(rows[key], baseline[key], span, bias)
        return {key: d.compute_p_value(strict[key], confidence) for key, d in differences.items()}

    def _bound_bias(
        self,
        value: object,
        other_row: EstimateRow | None,
        compared_revisions: frozenset[str],
        is_clipped: bool,
    ) -> Interval:
        """Bound how one side's proportion of `value` would differ if all revisions had one list.

        A revision counts a label that it lacks under `other`. So any part of `other_row` may
        belong to a label that only some of `compared_revisions` list. If `is_clipped`, those
        labels would also count toward `max_labels` and displace others, by at most `other_row`.
        """
        if other_row is None or not other_row.reports:
            return 0, 0
        name = other_row.attribute
        decoder = self._decoders.get(name)
        if decoder is None and not other_row.estimate:  # Segments are sent without noise.
            return 0, 0
        missing = self._get_labels(name, compared_revisions)[0]
        missing -= self._get_labels(name, other_row.revisions)[1]
        limit = min(max(other_row.high or 0, other_row.stderr or 0), 1)
        if missing and value == OTHER:
            return -limit, 0
        if missing and is_clipped:
            return (0, limit) if value == TRUNCATED else (-limit, 0)
        # A label of an `any_of` is estimated only from the reports whose revision lists it.
        is_exclusive = decoder is None or decoder.is_exclusive
        return (0, limit) if is_exclusive and value in missing else (0, 0)

    def _read_labels(
        self, name: str, revisions: frozenset[str]
    ) -> tuple[frozenset[object], frozenset[object]]:
        """Return the labels that any of `revisions` lists, and those that all of them list."""
        collections = [self._data.revisions[revision] for revision in revisions]
        if name in self._decoders:
            lists = [get_decoder(c.attributes[name]).get_rows(()) for c in collections]
        else:
            lists = [c.segments.get(name, [OTHER]) for c in collections]
        union = frozenset[object]().union(*lists)
        return union, union.intersection(*lists)


def _index_rows(rows: Sequence[EstimateRow]) -> _RowIndex:
    return {(tuple(row.by.values()), row.attribute, row.value): row for row in rows}
