"""The entry point for queries about one stored collection."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import cache
from typing import Any

import msgspec

from client_sdk.privacy.attribute_types import Attribute
from client_sdk.privacy.attribute_types.clipped import TRUNCATED

from ..attribute_types import get_decoder
from ..attribute_types.sketch import UNEXPLAINED
from ..errors import InputError
from ..estimation.crosstabs import describe_unit, estimate_crosstab
from ..estimation.estimator import Row, check_row_count, estimate_attributes
from ..estimation.notes import describe_truncation, describe_unlisted_text
from ..estimation.rows import ComparisonRow, Crosstab, DeviceCountRow, EstimateRow, flatten_row
from ..storage.catalog import Catalog
from ..storage.store import Store
from .collection_data import CollectionData
from .comparisons import RowComparer
from .count_sources import AnswerCounts
from .csv_export import escape_formula
from .device_counts import count_devices, estimate_segment
from .grouping import Grouping
from .metadata import RowFlags, annotate_estimates
from .ordering import get_detection_key, get_upper_bound_key, sort_rows
from .parameters import Query
from .periods import PeriodStatus


class QueryEngine:
    """Answers queries as of `today`. It caches what it reads, so create one for each request.

    Every method that takes a query raises InputError if the query is invalid for the collection.
    """

    def __init__(self, store: Store, catalog: Catalog, name: str, today: date) -> None:
        self.data = data = CollectionData(store, catalog, name)
        self._status = PeriodStatus(data, today)
        self.revisions, self.current, self.source = data.revisions, data.current, data.source
        self.attributes, self.segments = data.attributes, data.segments
        self.schedule = data.schedule
        self.periods = sorted(self._status.report_counts)  # Those that have reports.
        self.report_count = self._status.report_counts.total()
        self._cached_counts: tuple[object, AnswerCounts] | None = None

    @property
    def splittable_segments(self) -> Mapping[str, Sequence[str]]:
        """The segments by which answers can be filtered or split, and their values."""
        return self.data.splittable_segments

    def is_provisional(self, period: str) -> bool:
        return self._status.is_provisional(period)

    def is_open(self, period: str) -> bool:
        return self._status.is_open(period)

    def is_partial(self, period: str) -> bool:
        return period in self._status.partial

    def check_query(self, query: Query) -> None:
        """Validate `query` without running it."""
        Grouping(self.data, query)
        self._resolve_names(query)

    def get_row_values(self, name: str, query: Query) -> list[object]:
        """Return the `value` of each row of an attribute or a segment."""
        if self.data.is_segment(name):
            return list(self.segments[name])
        decoder = get_decoder(self.attributes[name])
        return [*decoder.get_rows(query.get_candidates(name)), *decoder.get_summary_rows()]

    def find_row_value(self, name: str, text: str, query: Query) -> object | None:
        """Return the `value` of the row that `text` names, as the API or the CSV spells it."""
        values = self.get_row_values(name, query)
        if text in values:
            return text
        return next((v for v in values if text in (str(v), escape_formula(v))), None)

    def get_group_columns(self, query: Query) -> list[str]:
        """Return the columns by which estimates are grouped: `by`, after any event window."""
        return Grouping(self.data, query, split_windows=True).by

    def get_row_note(self, row: EstimateRow) -> str:
        """Return the note on a high `(truncated)` or a detected `(unexplained)` row, or ""."""
        if row.value == UNEXPLAINED and row.detected:
            return describe_unlisted_text(row.attribute)
        if row.value != TRUNCATED or row.low is None:
            return ""
        low = row.low / row.devices if self.current.max_events else row.low
        report_count = self.report_count / max(len(self.periods), 1)
        return describe_truncation(self.current, row.attribute, low, report_count)

    def estimate_rows(
        self,
        query: Query,
        *,
        only: Sequence[object] | None = None,
        top_k: int | None = None,
        for_comparison: bool = False,
    ) -> list[EstimateRow]:
        """Estimate the attributes and segments that `query` selects.

        Args:
            query: The filters, groups and names.
            only: If given, estimate only the rows with these values.
            top_k: If given, return only this many of a text's candidates, highest first.
            for_comparison: Return the intervals that a difference needs: unclipped, and for
                segments without the finite population correction.

        Returns:
            For each group in order, the attributes' rows and then the segments'. An event
            collection is also grouped by window, and its estimates are numbers of devices.
        """
        data, status = self.data, self._status
        grouping = Grouping(data, query, split_windows=True)
        attributes, segments = self._resolve_names(query)
        rows: list[EstimateRow] = []
        for counts in self._iter_answer_counts(query, grouping, attributes):
            estimates = estimate_attributes(
                attributes,
                counts.parts,
                len(counts.selection.keys),
                query.confidence,
                {name: query.get_candidates(name) for name in attributes},
                only=only,
                top_k=top_k,
                approximate_top_k=query.approximate_top_k,
                for_comparison=for_comparison,
                pooling=counts.pooling,
            )
            check_row_count(counts.total_group_count * sum(len(e.values) for e in estimates))
            flags = RowFlags(
                status.provisional, status.partial, status.incomplete, counts.partly_pooled
            )
            rows += annotate_estimates(data, grouping, counts.selection, estimates, flags)
        for name in segments:
            values = [value for value in self.segments[name] if only is None or value in only]
            selection, proportions = estimate_segment(
                data, status, grouping, name, values, query.confidence, for_comparison
            )
            flags = RowFlags(status.provisional_for_segments, status.partial)
            rows += annotate_estimates(data, grouping, selection, [proportions], flags)
            check_row_count(len(rows))
        if segments and query.by:
            get_sort_key = cache(grouping.get_sort_key)
            rows.sort(key=lambda row: get_sort_key(tuple(row.by.values())))
        decoders = {name: get_decoder(attribute) for name, attribute in attributes.items()}
        keys = dict.fromkeys(attributes if query.sort_by else (), get_upper_bound_key)
        keys |= {n: get_detection_key for n, d in decoders.items() if d.lists_detected_first}
        return sort_rows(rows, keys)

    def compare_rows(self, query: Query) -> list[ComparisonRow]:
        """Return each estimate minus its baseline in `query.versus` or `query.versus_where`."""

        def estimate_side(side: Query, only: Sequence[object] | None) -> list[EstimateRow]:
            return self.estimate_rows(side, only=only, for_comparison=True)

        comparer = RowComparer(self.data, query, estimate_side)
        attributes, segments = self._resolve_names(query)
        return comparer.compare_rows([*attributes, *segments])

    def estimate_crosstab(self, query: Query) -> Crosstab:
        """Return the joint and conditional rates of the two yes/no `query.attributes`."""
        grouping, (attributes, _) = Grouping(self.data, query), self._resolve_names(query)
        names = query.attributes
        if query.by:
            raise InputError("a crosstab can't be split with `by`; filter it instead")
        shapes = [get_decoder(attribute).shape for attribute in attributes.values()]
        if self.source.supports_crosstabs and (len(names) != 2 or shapes != ["rate", "rate"]):
            raise InputError("`attributes` must name two different yes/no attributes, as in a,b")
        pair_counts = self.source.read_pair_counts(grouping, names)
        crosstab = estimate_crosstab(names, pair_counts, query.confidence)
        first, second = self.estimate_rows(query)
        crosstab.provisional = first.provisional and second.provisional
        crosstab.partial = first.partial and second.partial
        crosstab.suspect = first.suspect or second.suspect
        describe_unit(crosstab, list(attributes.values()))
        return crosstab

    def count_devices(self, query: Query) -> list[DeviceCountRow]:
        """Return the device counts of each period, within each group."""
        return count_devices(self.data, self._status, query)

    def get_api_comparisons(self, query: Query) -> list[Row]:
        """Return `compare_rows` in the API's format."""
        return list(map(flatten_row, self.compare_rows(query)))

    def get_api_crosstab(self, query: Query) -> dict[str, Any]:
        """Return `estimate_crosstab` in the API's format."""
        return dict(msgspec.to_builtins(self.estimate_crosstab(query)))

    def _resolve_names(self, query: Query) -> tuple[dict[str, Attribute], list[str]]:
        """Return the attributes and the segments that `query` selects."""
        for name in (*query.attributes, *query.candidates_for):
            if name not in self.attributes and name not in self.segments:
                raise InputError(f"{name[:80]!r} is not an attribute of {self.current.name}")
        # The proportions of a segment that the query splits or filters by would be trivial.
        free_segments = [name for name in self.segments if name not in (*query.by, *query.where)]
        names = query.attributes or list(dict.fromkeys([*self.attributes, *free_segments]))
        is_segment = self.data.is_segment
        attributes = {name: self.attributes[name] for name in names if not is_segment(name)}
        return attributes, list(filter(is_segment, names))

    def _iter_answer_counts(
        self, query: Query, grouping: Grouping, attributes: Mapping[str, Attribute]
    ) -> Iterator[AnswerCounts]:
        """Read the counts, and cache the last ones: a page often needs them twice in a row."""
        key = (
            query.by,
            query.periods,
            query.where,
            query.windows,
            query.period_weights,
            [*attributes],
        )
        if self._cached_counts and self._cached_counts[0] == key:
            yield self._cached_counts[1]
        elif attributes:
            for counts in self.source.iter_answer_counts(grouping, attributes):
                is_complete = len(counts.selection.keys) == counts.total_group_count
                self._cached_counts = (key, counts) if is_complete else None
                yield counts
