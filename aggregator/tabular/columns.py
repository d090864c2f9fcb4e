"""Dictionary-encoded table columns.

A column stores its distinct cells and one index per row, so each distinct cell is validated once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .column_names import Descriptions, find_columns, format_column_name, require_columns

# How statistics packages spell a missing value. They are blank only where they fail to parse.
MISSING_MARKERS = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "<na>"})
_MAX_LOW_CARDINALITY = 8
_SMALL_INTEGER_CELLS = [str(number) for number in range(256)]
_LABEL_CONTAINERS = (list, tuple, set, frozenset, np.ndarray)
_BOOLEAN_TYPES = (bool, np.bool_)


class Column(NamedTuple):
    """One column, in which row `r` holds `cells[indexes[r]]`."""

    name: str
    cells: Sequence[str]  # "" is an empty cell. Some may be unused.
    indexes: NDArray[np.integer[Any]]
    describe_row: Callable[[int], str] = "row {}".format

    @classmethod
    def from_strings(cls, name: str, strings: Sequence[str]) -> Column:
        cell_indexes: dict[str, int] = defaultdict(count().__next__)
        indexes = np.fromiter(map(cell_indexes.__getitem__, strings), np.intp, len(strings))
        return cls(name, list(cell_indexes), indexes)

    @classmethod
    def from_array(cls, name: str, values: Any) -> Column:
        """Encode a list, an array, a masked array or a pandas Series."""
        if hasattr(values, "isna") and not isinstance(values.dtype, np.dtype):
            values = values.to_numpy(object, na_value=None)
        if isinstance(values, list | tuple):
            # Use the object dtype: numpy would convert a NaN among strings to the string "nan".
            values = np.fromiter(values, object, len(values))
        array = np.asarray(values)
        if array.ndim != 1:
            raise InputError(f"column {name!r} must be a flat list of values")
        indexes: NDArray[Any]
        if (dtype := array.dtype.kind) == "b":
            cells, indexes = ["false", "true"], array.view(np.uint8)
        elif dtype in "iu" and 0 <= array.min(initial=0) <= (high := array.max(initial=0)) < 255:
            cells, indexes = _SMALL_INTEGER_CELLS[: high + 1], array.astype(np.uint8, copy=False)
        elif dtype in "iuf":
            distinct, indexes = np.unique(array, return_inverse=True)
            cells = list(map(_format_cell if dtype == "f" else str, distinct.tolist()))
        elif dtype in "US" and (encoded := encode_low_cardinality(_view_as_integers(array))):
            first_rows, indexes = encoded
            cells = list(map(_format_cell, array[first_rows].tolist()))
        else:
            column = cls._from_objects(name, array.tolist())
            cells, indexes = list(column.cells), column.indexes
        if np.ma.is_masked(values):
            blank_index = np.array(len(cells), indexes.dtype)
            # `blank_index` exceeds every other index, and `maximum` is much faster than `where`.
            cells, indexes = [*cells, ""], np.maximum(indexes, values.mask * blank_index)
        return cls(name, cells, indexes)

    @classmethod
    def _from_objects(cls, name: str, objects: Sequence[Any]) -> Column:
        with suppress(TypeError):  # Lists are unhashable.
            column = cls.from_strings(name, objects)
            if all(type(cell) is str for cell in column.cells):
                return column
        return cls.from_strings(name, list(map(_format_cell, objects)))

    def count_cells(self) -> NDArray[np.int64]:
        """Return the number of rows that hold each cell."""
        if len(self.cells) > 4:
            return np.bincount(self.indexes, minlength=len(self.cells))
        # For so few cells, comparisons are several times faster than `bincount`.
        counts = [np.count_nonzero(self.indexes == index) for index in range(1, len(self.cells))]
        return np.array([len(self.indexes) - sum(counts), *counts], np.int64)

    def parse_cells[T](self, parse: Callable[[str], T]) -> Iterator[tuple[int, T | None]]:
        """Yield the index and parsed value of each cell that some row holds."""
        for index in np.flatnonzero(self.count_cells()).tolist():
            yield index, self.parse_cell(index, parse)

    def parse_cell[T](self, index: int, parse: Callable[[str], T]) -> T | None:
        """Return the parsed cell, or None if it is blank."""
        cell = self.cells[index].strip()
        try:
            return parse(cell) if cell else None
        except ValueError as error:
            if cell.lower() in MISSING_MARKERS:
                return None
            raise InputError(f"{self.locate_cell(index)} {error}, not {cell[:60]!r}") from None

    def locate_cell(self, index: int) -> str:
        """Describe the first occurrence of a cell, as in "line 4: plugins"."""
        row = int(np.argmax(self.indexes == index))
        return f"{self.describe_row(row)}: {format_column_name(self.name)}"


def read_table_columns(
    table: Any,
    required: Iterable[str],
    optional: Iterable[str] = (),
    descriptions: Descriptions = frozendict(),
) -> dict[str, Column]:
    """Read the named columns of a dict of arrays or a pandas DataFrame."""
    if not hasattr(table, "keys"):
        raise InputError("a table must be a dict of arrays or a pandas DataFrame")
    header, required = list(table.keys()), list(required)
    indexes = find_columns([*required, *optional], header, descriptions)
    require_columns(required, indexes, header)
    columns = {name: Column.from_array(name, table[header[i]]) for name, i in indexes.items()}
    lengths = {len(column.indexes): name for name, column in columns.items()}
    if len(lengths) > 1:
        sizes = " and ".join(f"{name} has {length:,} rows" for length, name in lengths.items())
        raise InputError(f"the columns differ in length: {sizes}")
    return columns


def encode_low_cardinality(
    keys: Sequence[NDArray[Any]],
) -> tuple[list[int], NDArray[np.uint8]] | None:
    """Return the first row of each distinct key and every row's index, or None if there are many.

    A few whole-array comparisons are much faster than hashing or sorting every cell.
    """
    first_rows: list[int] = []
    indexes, unassigned = np.zeros(len(keys[0]), np.uint8), np.ones(len(keys[0]), bool)
    while unassigned.any():
        if len(first_rows) == _MAX_LOW_CARDINALITY:
            return None
        first_rows.append(int(unassigned.argmax()))
        unassigned &= reduce(np.logical_or, (key != key[first_rows[-1]] for key in keys))
        indexes += unassigned
    return first_rows, indexes


def load_uint64_words(
    buffer: bytes, starts: NDArray[Any], lengths: NDArray[Any], max_length: int
) -> NDArray[np.uint64]:
    """Return the first `max_length` bytes of each slice of `buffer`, as a row of padded words."""
    size = -(-max_length // 8) * 8
    if len(buffer) < int(starts.max(initial=0)) + size:
        buffer += bytes(size)
    # One gather of whole rows, since numpy is slow to gather each unaligned item.
    rows = np.ndarray(len(buffer) - size + 1, f"V{size}", buffer, strides=1)[starts]
    words: NDArray[np.uint64] = rows.view("<u8").reshape(len(starts), -1)
    words &= _build_prefix_masks(size).take(lengths, axis=0, mode="clip")
    return words


@lru_cache(maxsize=16)
def _build_prefix_masks(size: int) -> NDArray[np.uint64]:
    """Return, for each length up to `size`, the words that keep only that many bytes."""
    return (np.tri(size + 1, size, -1, np.uint8) * 0xFF).view("<u8")


def _view_as_integers(strings: NDArray[Any]) -> list[NDArray[Any]]:
    """View short strings as columns of code points, which compare faster."""
    if strings.dtype.kind != "U" or strings.itemsize > 32:
        return [strings]
    return list(np.ascontiguousarray(strings).view(np.uint32).reshape(-1, strings.itemsize // 4).T)


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, _LABEL_CONTAINERS):
        return repr([_format_cell(label) for label in value])
    text = str(value).lower() if isinstance(value, _BOOLEAN_TYPES) else str(value)
    # pandas converts an integer column with missing values to floats.
    if isinstance(value, float) and text.endswith(".0"):
        return text[:-2]
    return "" if text in ("None", "nan", "<NA>", "--") else text
