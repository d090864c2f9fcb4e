"""Running counts of answers. A row holds the nonzero counters of one cell in a range of blocks.

The range starts at the row's `block` and ends before that of the cell's next row. A row is split
between blocks when it outgrows _MAX_ROW_ENTRIES, so a text's million sparse counters need few rows,
and an upload rewrites few bytes. Both of a row's arrays are little-endian:

- `counters`: offsets from the start of `block`, as uint16, or as uint32 followed by one zero byte.
- `n`: the counts, as signed integers of the least width that holds them all.
"""

from collections.abc import Sequence
from itertools import batched, compress
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .cells import RollupPlan
from .databases import Database, Record

type Integers = NDArray[np.int64]

BLOCK_SIZE = 1024
_SIGNED_INTEGER_LIMITS = np.array([1 << 7, 1 << 15, 1 << 31])
_CELL_CHUNK_SIZE = 250
_MERGE_CHUNK_SIZE = 25  # Cells, each with up to millions of counters.
_MAX_UNSUMMED_ENTRIES = 1 << 18
_MAX_ROW_ENTRIES = 256  # A single block can exceed it.
_MAX_NARROW_OFFSET = 0xFFFF
# The key of the row whose range holds block `{block}` of `requested.cell`.
_ROW_KEY_SQL = (
    "(SELECT coalesce(max(block), 0) FROM counts AS earlier "
    "WHERE earlier.cell = requested.cell AND earlier.block <= {block})"
)


class SparseCounts(NamedTuple):
    """A sparse matrix of counts by group and counter, in coordinate format."""

    groups: Integers  # Small indexes, each of which stands for a cell or a group of cells.
    counters: Integers  # Below 2³².
    counts: Integers

    @classmethod
    def concatenate(cls, parts: Sequence[SparseCounts]) -> SparseCounts:
        parts = [part for part in parts if len(part.counts)]
        if len(parts) < 2:
            return parts[0] if parts else EMPTY_COUNTS
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def sum_duplicates(self) -> SparseCounts:
        """Return the entries sorted, with equal coordinates summed and zeros removed."""
        keys = self.groups << 32 | self.counters
        if (keys[1:] > keys[:-1]).all() and self.counts.all():
            return self
        order = np.argsort(keys, kind="stable")  # This sort merges runs that are already sorted.
        keys = keys[order]
        run_starts = _find_run_starts(keys)
        sums = np.add.reduceat(self.counts[order], run_starts)
        keys = keys[run_starts[sums != 0]]
        return SparseCounts(keys >> 32, keys & 0xFFFF_FFFF, sums[sums != 0])

    def expand_to_rollups(self, plan: RollupPlan) -> SparseCounts:
        """Regroup sorted entries from the source indexes of `plan` to its target indexes."""
        sources = plan.source_indexes
        if len(sources) == sources[-1] + 1:  # Each cell is its own rollup.
            return self
        bounds = self.groups.searchsorted(np.arange(sources[-1] + 2))
        sizes = (bounds[1:] - bounds[:-1])[sources]
        offsets = bounds[sources] - sizes.cumsum() + sizes
        indexes = np.arange(sizes.sum()) + offsets.repeat(sizes)
        groups = np.repeat(plan.target_indexes, sizes)
        return SparseCounts(groups, self.counters[indexes], self.counts[indexes]).sum_duplicates()


EMPTY_COUNTS = SparseCounts(*np.zeros((3, 0), np.int64))


def get_integer_widths(max_values: Integers) -> list[int]:
    """Return the size in bytes of the smallest signed integer that holds each value."""
    exponents = _SIGNED_INTEGER_LIMITS.searchsorted(max_values, "right")
    return [1 << exponent for exponent in exponents.tolist()]


def add_counts(db: Database, plan: RollupPlan, increments: SparseCounts) -> None:
    """Add `increments`, which are sorted and grouped by source index, to cells and rollups.

    The caller must hold the lock on each cell.
    """
    _add_to_cells(db, plan.index_by_id, increments.expand_to_rollups(plan))


def merge_sparse_rows(db: Database) -> None:
    """Rewrite the cells that have several rows. Schema 2 stored one row for each block."""
    cell_ids = db.execute("SELECT cell FROM counts GROUP BY cell HAVING count(*) > 1")
    for id_rows in batched(cell_ids, _MERGE_CHUNK_SIZE, strict=False):
        index_by_id = {cell_id: index for index, (cell_id,) in enumerate(id_rows)}
        entries = read_counts(db, index_by_id, [range(1 << 32)])
        db.execute_with_rows("DELETE FROM counts WHERE cell IN ({rows})", id_rows)
        _add_to_cells(db, index_by_id, entries)


def read_counts(
    db: Database, group_by_cell_id: dict[int, int], counter_ranges: Sequence[range]
) -> SparseCounts:
    """Sum the counters in `counter_ranges` over the cells of each group."""
    spans = _merge_ranges(counter_ranges)
    id_rows = [(key,) for key in sorted(group_by_cell_id, key=group_by_cell_id.__getitem__)]
    total, parts = EMPTY_COUNTS, []
    for blocks in _merge_ranges(list(map(_get_block_range, spans))):
        block_spans = [span for span in spans if span.start // BLOCK_SIZE in blocks]
        first_key = _ROW_KEY_SQL.format(block=blocks.start) if blocks.start else 0
        for chunk in batched(id_rows, _CELL_CHUNK_SIZE, strict=False):
            rows = db.execute_with_rows(
                "WITH requested (cell) AS ({rows}) SELECT counts.* FROM requested "
                "CROSS JOIN counts WHERE counts.cell = requested.cell "
                f"AND block BETWEEN {first_key} AND {blocks[-1]}",
                chunk,
            )
            parts.append(_select_spans(_decode_rows(rows, group_by_cell_id), block_spans))
            if sum(len(p.counts) for p in parts) > max(_MAX_UNSUMMED_ENTRIES, len(total.counts)):
                total, parts = SparseCounts.concatenate([total, *parts]).sum_duplicates(), []
    return SparseCounts.concatenate([total, *parts]).sum_duplicates()


def _add_to_cells(db: Database, index_by_id: dict[int, int], increments: SparseCounts) -> None:
    """Add sorted `increments`, whose groups are the values of `index_by_id`, in its order."""
    cell_ids, block_keys = list(index_by_id), _get_block_keys(increments)
    stored_rows = db.execute_with_rows(
        "WITH requested (cell, block) AS ({rows}) SELECT counts.* FROM requested CROSS JOIN counts "
        "WHERE counts.cell = requested.cell AND counts.block = "
        + _ROW_KEY_SQL.format(block="requested.block"),
        _unpack_keys(cell_ids, block_keys[_find_run_starts(block_keys)]),
    )
    rows_by_key = {row[:2]: row for row in stored_rows}
    stored = _decode_rows(list(rows_by_key.values()), index_by_id)
    totals = SparseCounts.concatenate([stored, increments]).sum_duplicates()
    # An entry that precedes all of its cell's rows starts a row at block 0.
    row_keys = [index << 32 for index in range(len(cell_ids))]
    row_keys += [index_by_id[cell_id] << 32 | block for cell_id, block in rows_by_key]
    rows = _encode_rows(cell_ids, totals, np.sort(row_keys))
    db.execute_with_rows(
        "INSERT INTO counts {rows} "
        "ON CONFLICT (cell, block) DO UPDATE SET counters = excluded.counters, n = excluded.n",
        rows,
    )
    db.execute_with_rows(
        "DELETE FROM counts WHERE (cell, block) IN (SELECT * FROM ({rows}) AS emptied)",
        sorted(rows_by_key.keys() - {row[:2] for row in rows}),
    )


def _split_rows(entries: SparseCounts, row_keys: Integers) -> tuple[Integers, Integers]:
    """Return each row's key and first entry, after splitting the oversized rows of `row_keys`."""
    block_keys = _get_block_keys(entries)
    block_starts = _find_run_starts(block_keys)
    block_keys = block_keys[block_starts]
    owner_keys = row_keys[row_keys.searchsorted(block_keys, "right") - 1]
    first_blocks = _find_run_starts(owner_keys)
    block_counts = np.diff(first_blocks, append=len(block_keys))
    row_starts = block_starts[first_blocks]
    row_sizes = np.diff(row_starts, append=len(entries.counts))
    # Each piece is about half full, so that it has room to grow.
    piece_sizes = np.where(row_sizes > _MAX_ROW_ENTRIES, _MAX_ROW_ENTRIES // 2, _MAX_ROW_ENTRIES)
    pieces = (block_starts - row_starts.repeat(block_counts)) // piece_sizes.repeat(block_counts)
    is_first = np.diff(pieces, prepend=0) > 0
    is_first[first_blocks] = True
    return np.where(pieces, block_keys, owner_keys)[is_first], block_starts[is_first]


def _encode_rows(
    cell_ids: Sequence[int], entries: SparseCounts, row_keys: Integers
) -> list[Record]:
    """Return the rows that hold `entries`, given the sorted keys of the ranges that exist."""
    keys, starts = _split_rows(entries, row_keys)
    bounds = [*starts.tolist(), len(entries.counts)]
    offsets = entries.counters - ((keys & 0xFFFF_FFFF) * BLOCK_SIZE).repeat(np.diff(bounds))
    is_wide = np.maximum.reduceat(offsets, starts) > _MAX_NARROW_OFFSET
    offset_blobs = _encode_integers(offsets, bounds, (2 + 2 * is_wide).tolist(), "u")
    count_widths = get_integer_widths(np.maximum.reduceat(entries.counts, starts))
    count_blobs = _encode_integers(entries.counts, bounds, count_widths, "i")
    return [
        (*key, offset_blob + bytes(padding), count_blob)
        for key, offset_blob, padding, count_blob in zip(
            _unpack_keys(cell_ids, keys), offset_blobs, is_wide.tolist(), count_blobs, strict=True
        )
    ]


def _decode_rows(rows: Sequence[Record], group_by_cell_id: dict[int, int]) -> SparseCounts:
    if not rows:
        return EMPTY_COUNTS
    # Not `zip(*rows)`, which allocates an iterator for each row and so triggers the GC.
    cell_ids, blocks, offset_blobs, count_blobs = (list(map(itemgetter(i), rows)) for i in range(4))
    groups = np.array(list(map(group_by_cell_id.__getitem__, cell_ids)))
    offset_lengths = np.array(list(map(len, offset_blobs)))
    offset_widths = 2 + 2 * (offset_lengths & 1)
    sizes = offset_lengths // offset_widths
    count_widths = np.array(list(map(len, count_blobs))) // sizes
    offset_blobs = [blob[:-1] if len(blob) & 1 else blob for blob in offset_blobs]
    counters = _decode_integers(offset_blobs, sizes, offset_widths, "u")
    counters += (np.array(blocks) * BLOCK_SIZE).repeat(sizes)
    counts = _decode_integers(count_blobs, sizes, count_widths, "i")
    return SparseCounts(groups.repeat(sizes), counters, counts)


def _encode_integers(
    values: Integers, bounds: Sequence[int], widths: Sequence[int], kind: str
) -> list[bytes]:
    """Encode each slice between `bounds` at its width in bytes. `kind` is numpy's "i" or "u"."""
    data = {width: values.astype(f"<{kind}{width}").tobytes() for width in set(widths)}
    slices = zip(widths, bounds, bounds[1:], strict=False)
    return [data[width][width * start : width * stop] for width, start, stop in slices]


def _decode_integers(
    blobs: Sequence[bytes], sizes: Integers, widths: Integers, kind: str
) -> Integers:
    """Invert `_encode_integers`, given the number of values in each blob."""
    values = np.empty(sizes.sum(), np.int64)
    for width in np.flatnonzero(np.bincount(widths)).tolist():
        is_width = widths == width
        data = np.frombuffer(b"".join(compress(blobs, is_width.tolist())), f"<{kind}{width}")
        values[slice(None) if is_width.all() else is_width.repeat(sizes)] = data
    return values


def _select_spans(entries: SparseCounts, spans: Sequence[range]) -> SparseCounts:
    """Keep the entries whose counter is in one of the sorted, disjoint `spans`."""
    is_selected = (entries.counters >= spans[0].start) & (entries.counters < spans[-1].stop)
    if len(spans) > 1:
        edges = [edge for span in spans for edge in (span.start, span.stop)]
        is_selected = np.searchsorted(edges, entries.counters, "right") % 2 == 1
    return entries if is_selected.all() else SparseCounts(*(c[is_selected] for c in entries))


def _get_block_range(span: range) -> range:
    return range(span.start // BLOCK_SIZE, (span.stop - 1) // BLOCK_SIZE + 1)


def _get_block_keys(entries: SparseCounts) -> Integers:
    """Return each entry's group and block, packed so that they sort together."""
    return entries.groups << 32 | entries.counters // BLOCK_SIZE


def _unpack_keys(cell_ids: Sequence[int], keys: Integers) -> list[Record]:
    """Convert packed groups and blocks to (cell id, block)."""
    return [(cell_ids[key >> 32], key & 0xFFFF_FFFF) for key in keys.tolist()]


def _find_run_starts(keys: Integers) -> Integers:
    """Return the index at which each run of equal keys starts."""
    is_start = np.ones(len(keys), bool)
    is_start[1:] = keys[1:] != keys[:-1]
    return is_start.nonzero()[0]


def _merge_ranges(ranges: Sequence[range]) -> list[range]:
    """Return the union of `ranges` as sorted, disjoint ranges."""
    merged: list[range] = []
    for span in sorted(filter(None, ranges), key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged
