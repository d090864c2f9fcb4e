"""Stored cells in columnar form, and selections of them by group."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from client_sdk.collection.schedule import Schedule
from client_sdk.privacy.attribute_types import OTHER

from ..attribute_types.names import REVISION
from ..inference.intervals import Booleans, Floats, Integers
from ..storage.cells import Cell
from ..storage.databases import Record

PERIOD = "period"

type GroupKey = tuple[str, ...]  # A group's values of the `by` columns.


class CellTable:
    """Message counts by cell, dictionary-encoded: many cells share few periods and segments."""

    def __init__(self, records: Sequence[Record], schedule: Schedule) -> None:
        self._records = records
        self.counts = np.fromiter(map(itemgetter(-1), records), np.int64, len(records))
        self.period_index, period_cells = _encode_fields(records, "period")
        self.periods = [cell.period for cell in period_cells]
        # One representative cell for each combination of revision and segment values.
        self.combination_index, self.combinations = _encode_fields(records, "revision", "segments")
        resolved = np.array([resolve_period(schedule, p) for p in self.periods], np.int64)
        # A weight is the number of devices that one message stands for.
        self.period_numbers, self.weights = resolved.reshape(-1, 2).T[:, self.period_index]

    def get_ids(self, indexes: Integers) -> list[int]:
        records = map(self._records.__getitem__, indexes.tolist())
        return list(map(itemgetter(Cell._fields.index("id")), records))

    def get_cells(self, indexes: Integers) -> list[Cell]:
        return [Cell._make(self._records[index][:-1]) for index in indexes.tolist()]


class Selection(NamedTuple):
    """A query's groups in order, and parallel arrays over the cells or batches that it selects."""

    keys: list[GroupKey]
    cell: Integers  # The index in the table of cells, or in the list of batches.
    group: Integers
    period: Integers  # The period's number.
    weight: Floats  # Of each message.
    revision_set: Integers  # An index into `revision_sets`.
    revision_sets: Sequence[frozenset[str]]  # A cell has one revision, and a batch any number.

    def slice_groups(self, start: int, stop: int) -> Selection:
        """Keep the groups from `start` up to `stop`, and renumber them from 0."""
        part = self.filter_cells((start <= self.group) & (self.group < stop))
        return part._replace(keys=self.keys[start:stop], group=part.group - start)

    def sum_by_group(self, cell_counts: Integers) -> Counter[GroupKey]:
        """Sum `cell_counts`, which is indexed like the table of cells, over each group."""
        totals = np.bincount(self.group, cell_counts[self.cell], len(self.keys))
        return Counter(dict(zip(self.keys, map(int, totals), strict=True)))

    def filter_cells(self, mask: Booleans) -> Selection:
        """Keep the cells where `mask` is true. A group can become empty."""
        fields = "cell", "group", "period", "weight", "revision_set"
        return self._replace(**{field: getattr(self, field)[mask] for field in fields})


def get_column_value(cell: Cell, column: str) -> str:
    """Return a cell's period, revision or segment value. A segment that it lacks is `other`."""
    if column == PERIOD:
        return cell.period
    if column == REVISION:
        return cell.revision
    return _parse_segments(cell.segments).get(column, OTHER)


@lru_cache(maxsize=20_000)
def resolve_period(schedule: Schedule, label: str) -> tuple[int, int]:
    """Return a period's number and sampling weight. Every query needs them for every period."""
    number = schedule.parse_period(label)
    return number, schedule.get_sampling_weight(number)


def make_field_getter(*fields: str) -> Callable[[Record], object]:
    """Return a function that reads these `Cell` fields from a database record."""
    return itemgetter(*map(Cell._fields.index, fields))


@lru_cache(maxsize=20_000)
def _parse_segments(text: str) -> dict[str, str]:
    return dict(json.loads(text))


def _encode_fields(records: Sequence[Record], *fields: str) -> tuple[Integers, list[Cell]]:
    """Return each record's index among the distinct values of `fields`, and a cell with each."""
    values = list(map(make_field_getter(*fields), records))
    representatives = dict(zip(values, records, strict=True))
    indexes = {value: index for index, value in enumerate(representatives)}
    encoded = np.fromiter(map(indexes.__getitem__, values), np.int64, len(values))
    return encoded, [Cell._make(record[:-1]) for record in representatives.values()]
