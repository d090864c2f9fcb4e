"""Applies a query's filters and `by` columns, to assign each cell or batch to a group."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..attribute_types.names import POOLED, REVISION
from ..errors import InputError
from ..inference.intervals import Integers
from ..storage.batches import CollectedBatch
from ..storage.cells import Cell
from .cell_table import PERIOD, CellTable, GroupKey, Selection, get_column_value
from .parameters import PeriodRange, Query

if TYPE_CHECKING:
    from .collection_data import CollectionData

WINDOW = "window"  # Only an event collection has this column, and it has no segments.


class Grouping:
    """A validated query's filters and groups."""

    def __init__(self, data: CollectionData, query: Query, *, split_windows: bool = False) -> None:
        """Raise InputError if `query` names a column, value or period that cannot exist.

        With `split_windows`, an event collection's batches are also grouped by window.
        """
        self._data, self._query = data, query
        self._event_windows = data.current.event_windows if split_windows else None
        self.by = [WINDOW, *query.by] if self._event_windows else list(query.by)
        self.columns, self.where = {*query.by, *query.where}, query.where
        self._check_columns("`by`", query.by)
        self._check_columns("a filter", query.where)
        self._first_period, self._last_period = parse_period_range(data, query.periods)
        for column, values in query.where.items():
            self._check_values(column, values)
        self._get_period_label: Callable[[str], str | None] = cache(self._find_period_label)
        self._value_ranks = [
            {value: rank for rank, value in enumerate(data.segments.get(column, ()))}
            for column in self.by
        ]
        self._windows = {
            " to ".join(map(data.schedule.format_period, sorted({window[0], window[-1]}))): window
            for window in query.windows
        }
        self._window_labels = {n: label for label, window in self._windows.items() for n in window}

    def select_cells(self, table: CellTable) -> Selection:
        """Filter and group `table`. Without `by` there is one group, even if it is empty."""
        labels = list(map(self._get_period_label, table.periods))
        if PERIOD not in self.by:
            labels = [label and "" for label in labels]
        partial_keys = [
            self._build_key("", partial(get_column_value, cell)) for cell in table.combinations
        ]
        label_codes, distinct_labels = _encode_values(labels)
        key_codes, distinct_keys = _encode_values(partial_keys)
        label_code, key_code = label_codes[table.period_index], key_codes[table.combination_index]
        selected = np.flatnonzero((label_code >= 0) & (key_code >= 0))
        pairs, group = np.unique(
            label_code[selected] * len(distinct_keys) + key_code[selected], return_inverse=True
        )
        unordered_keys = [
            tuple(
                distinct_labels[label_index] if column == PERIOD else value
                for column, value in zip(self.by, distinct_keys[key_index], strict=True)
            )
            for label_index, key_index in (divmod(p, len(distinct_keys)) for p in pairs.tolist())
        ]
        ranks, keys = _encode_values(unordered_keys, self.get_sort_key)
        revision_codes, revisions = _encode_values([cell.revision for cell in table.combinations])
        selection = Selection(
            keys=keys if self.by else [()],
            cell=selected,
            group=ranks[group],
            period=table.period_numbers[selected],
            weight=table.weights[selected].astype(float),
            revision_set=revision_codes[table.combination_index[selected]],
            revision_sets=[frozenset([revision]) for revision in revisions],
        )
        return self.apply_period_weights(selection)

    def apply_period_weights(self, selection: Selection) -> Selection:
        """Apply the query's `period_weights`, if it has any."""
        if (weights := self._query.period_weights) is None:
            return selection
        pairs = zip(selection.group.tolist(), selection.period.tolist(), strict=True)
        weight = np.array([weights.get((selection.keys[g], period), 0.0) for g, period in pairs])
        return selection._replace(weight=weight).filter_cells(weight > 0)

    def get_cell_key(self, cell: Cell) -> GroupKey | None:
        """Return the key of a cell's group, or None if a filter excludes it."""
        return self._build_key(self._get_period_label(cell.period), partial(self._get_value, cell))

    def get_batch_key(self, batch: CollectedBatch, cells: Iterable[Cell] = ()) -> GroupKey | None:
        """Like `get_cell_key`, for all of a batch's reports, or for those in `cells`.

        A column in which they differ is `pooled`. The period is the batch's: in an event
        collection, the one in which they arrived.
        """

        def get_value(column: str) -> str:
            first, *others = {self._get_value(c, column) for c in cells or batch.report_counts}
            return POOLED if others else first

        return self._build_key(self._get_period_label(batch.period), get_value)

    def get_sort_key(self, key: GroupKey) -> list[tuple[int, str]]:
        """Order a segment's values as the collection data lists them, and other columns as text."""
        pairs = zip(self._value_ranks, key, strict=True)
        return [(ranks.get(value, len(ranks)), value) for ranks, value in pairs]

    def sort_keys(self, keys: Iterable[GroupKey]) -> list[GroupKey]:
        """Return the groups in order. Without `by` there is always exactly one."""
        return sorted(keys, key=self.get_sort_key) if self.by else [()]

    def get_labels(self, key: GroupKey) -> dict[str, str]:
        """Return a group's `by` columns."""
        return dict(zip(self.by, key, strict=True))

    def get_window(self, labels: Mapping[str, str]) -> range | None:
        """Return the periods that a group pools, if the query has windows."""
        return self._windows.get(labels.get(PERIOD, ""))

    def _get_value(self, cell: Cell, column: str) -> str:
        if (windows := self._event_windows) and column == WINDOW:
            return windows.format_window(
                windows.get_window_index(self._data.parse_period(cell.period))
            )
        return get_column_value(cell, column)

    def _build_key(
        self, period_label: str | None, get_value: Callable[[str], str]
    ) -> GroupKey | None:
        filters = (item for item in self._query.where.items() if item[0] != PERIOD)
        if period_label is None or any(get_value(name) not in values for name, values in filters):
            return None
        return tuple(period_label if name == PERIOD else get_value(name) for name in self.by)

    def _find_period_label(self, period: str) -> str | None:
        """Return the label of a period or of its window, or None if a filter excludes it."""
        number, query = self._data.parse_period(period), self._query
        is_in_range = self._first_period <= number <= self._last_period
        if not is_in_range or period not in query.where.get(PERIOD, [period]):
            return None
        return self._window_labels.get(number) if query.windows else period

    def _check_columns(self, parameter: str, columns: Iterable[str]) -> None:
        valid = [PERIOD, REVISION, *self._data.segments]
        for column in columns:
            if column not in valid:
                raise InputError(f"{parameter} takes {', '.join(valid)}; not {column[:80]!r}")

    def _check_values(self, column: str, values: Sequence[str]) -> None:
        data = self._data
        if column == PERIOD:
            for value in values:
                parse_period_range(data, (value, value))
            return
        revisions = [*data.revisions, *data.source.mixed_values]
        valid = data.splittable_segments.get(column) or data.segments.get(column) or revisions
        for value in values:
            if value not in valid:
                raise InputError(f"{column} {value[:80]!r} is not one of {', '.join(valid)}")


def parse_period_range(data: CollectionData, labels: PeriodRange) -> tuple[float, float]:
    """Return the numbers of a range's first and last period. An open end is infinite."""
    try:
        first = -math.inf if labels[0] is None else data.parse_period(labels[0])
        last = math.inf if labels[1] is None else data.parse_period(labels[1])
    except ValueError as error:
        raise InputError(str(error)) from None
    if first > last:
        raise InputError(f"the range from {labels[0]} to {labels[1]} runs backwards")
    return first, last


def _encode_values[T: (str, GroupKey)](
    values: Sequence[T | None], sort_key: Callable[[T], Any] = lambda value: value
) -> tuple[Integers, list[T]]:
    """Return each value's index among the sorted distinct values (−1 for None), and those."""
    distinct = sorted({value for value in values if value is not None}, key=sort_key)
    indexes: dict[T | None, int] = {value: index for index, value in enumerate(distinct)}
    return np.array([indexes.get(value, -1) for value in values], np.int64), distinct
