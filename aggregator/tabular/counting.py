"""Counts the noisy answers in a table's columns, optionally grouped by other columns."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from client_sdk.privacy.attribute_types import Attribute

from ..attribute_types import get_decoder
from ..errors import InputError
from ..noise.vectorized import get_answer_size
from ..query.csv_export import unescape_formula
from .columns import Column
from .subset_parser import SubsetParser

type IntArray = NDArray[np.int64]

MAX_GROUP_COUNT = 10_000
_MAX_COUNTER_COUNT = 1 << 25
_CELLS_PER_CHUNK = 1 << 16


class RowGrouper:
    """Assigns an index to each distinct combination of values in the `by` columns."""

    def __init__(self, by: Sequence[str]) -> None:
        self._by = by
        self._group_indexes: dict[tuple[str, ...], int] = {} if by else {(): 0}

    def __len__(self) -> int:
        return len(self._group_indexes)

    def get_labels(self) -> list[dict[str, str]]:
        return [dict(zip(self._by, key, strict=True)) for key in self._group_indexes]

    def assign_groups(self, columns: Sequence[Column]) -> IntArray | None:
        """Return each row's group index, or None if there are no `by` columns."""
        if not columns:
            return None
        chunk_groups = np.zeros(len(columns[0].indexes), np.int64)
        for column in columns:
            keys = chunk_groups * len(column.cells) + column.indexes
            _, first_rows, chunk_groups = np.unique(keys, return_index=True, return_inverse=True)
        groups = []
        for row in first_rows.tolist():
            key = tuple(
                unescape_formula(column.cells[column.indexes[row]].strip()) for column in columns
            )
            groups.append(self._group_indexes.setdefault(key, len(self)))
            if len(self) > MAX_GROUP_COUNT:
                raise InputError(f"--by makes over {MAX_GROUP_COUNT:,} groups; use fewer values")
        return np.array(groups, np.int64).take(chunk_groups)


class AnswerCounter:
    """Accumulates one attribute's `counts`, with a row per group and a column per counter."""

    def __init__(self, attribute: Attribute) -> None:
        self._attribute, self._decoder = attribute, get_decoder(attribute)
        self._subset_parser = SubsetParser(attribute) if get_answer_size(attribute) > 1 else None
        self.counts = np.zeros((0, attribute.counter_count), np.int64)
        self.answer_count = 0

    def add_chunk(self, column: Column, groups: IntArray | None, group_count: int) -> None:
        width = self._attribute.counter_count
        if group_count > len(self.counts):
            if group_count * width > _MAX_COUNTER_COUNT:
                raise InputError(f"--by makes too many groups for {column.name}; use fewer values")
            new_rows = np.zeros((group_count - len(self.counts), width), np.int64)
            self.counts = np.concatenate([self.counts, new_rows])
        # Find each distinct (cell, group) pair and its frequency, ordered by cell.
        if groups is None:
            frequencies = column.count_cells()
            cells = np.flatnonzero(frequencies)
            frequencies, groups = frequencies[cells], np.zeros_like(cells)
        else:
            keys = column.indexes.astype(np.int64) * group_count + groups
            pairs, frequencies = np.unique(keys, return_counts=True)
            cells, groups = np.divmod(pairs, group_count)
        flat_counts = self.counts.reshape(-1)
        chunk_size = self._subset_parser.chunk_size if self._subset_parser else _CELLS_PER_CHUNK
        for start in range(0, len(cells), chunk_size):
            chunk = slice(start, start + chunk_size)
            sizes, counters = self._parse_cells(column, cells[chunk].tolist())
            indexes = counters + (groups[chunk] * width).repeat(sizes)
            np.add.at(flat_counts, indexes, frequencies[chunk].repeat(sizes))
            self.answer_count += int(frequencies[chunk] @ (sizes > 0))

    def _parse_cells(self, column: Column, indexes: list[int]) -> tuple[IntArray, IntArray]:
        """Return how many counters each cell increments, and those counters concatenated."""
        if self._subset_parser:
            cells = [column.cells[index] for index in indexes]
            if (rows := self._subset_parser.parse_cells(list(filter(None, cells)))) is not None:
                return np.array(list(map(bool, cells))) * rows.shape[1], rows.reshape(-1)
        counters = [column.parse_cell(index, self._parse_cell) or () for index in indexes]
        sizes = np.fromiter(map(len, counters), np.int64, len(counters))
        return sizes, np.fromiter(chain.from_iterable(counters), np.int64)

    def _parse_cell(self, cell: str) -> Sequence[int]:
        return self._attribute.get_counter_indexes(
            self._decoder.parse_answer(unescape_formula(cell))
        )
