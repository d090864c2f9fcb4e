"""Pools subgroups and estimates the groups in blocks, so that memory stays bounded."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..inference.intervals import Booleans, Integers
from .counts import AttributeCounts
from .estimates import EstimateArrays, Request

if TYPE_CHECKING:
    from .base import AttributeDecoder

MIN_SUSPECT_REPORTS = 16  # Fewer reports could all agree by chance.
_VALUES_PER_BLOCK = 1 << 17


def estimate_in_blocks(
    decoder: AttributeDecoder, parts: Sequence[AttributeCounts], request: Request
) -> EstimateArrays:
    """Call `decoder.estimate_rows` on each block. A row is suspect if it is in any subgroup."""
    rows, pooling, group_count, confidence, clip = request
    blocks = _iter_blocks(parts, pooling, group_count, _get_block_size(decoder, rows))
    arrays = EstimateArrays.concatenate(
        (decoder.estimate_rows(block, size, rows, confidence, clip) for size, block in blocks),
        np.vstack,
    )
    if len(pooling) > group_count:
        arrays.suspect[...] |= _find_suspect_subgroups(decoder, parts, rows, pooling, arrays)
    return arrays


def _find_suspect_subgroups(
    decoder: AttributeDecoder,
    parts: Sequence[AttributeCounts],
    rows: Sequence[object],
    pooling: Integers,
    arrays: EstimateArrays,
) -> Booleans:
    """Check each pooled subgroup separately, or honest periods could mask a poisoned one."""
    answer_counts = sum(
        np.bincount(part.group, part.n, len(pooling)) / part.decoder.counters_per_answer
        for part in parts
    )
    is_pooled = np.bincount(pooling)[pooling] > 1
    subgroups = np.flatnonzero(is_pooled & (answer_counts >= MIN_SUSPECT_REPORTS))
    renumbering = np.full(len(pooling), -1)
    renumbering[subgroups] = np.arange(len(subgroups))
    row_indexes = decoder.select_monitored_rows(arrays.unbiased)
    monitored = [rows[index] for index in row_indexes.tolist()]
    flags, offset = np.zeros_like(arrays.suspect), 0
    block_size = _get_block_size(decoder, monitored)
    for size, block in _iter_blocks(parts, renumbering, len(subgroups), block_size):
        impossible = decoder.find_impossible(block, size, monitored)
        subgroup, row = np.nonzero(np.broadcast_to(impossible, (size, len(monitored))))
        flags[pooling[subgroups[offset + subgroup]], row_indexes[row]] = True
        offset += size
    return flags


def _get_block_size(decoder: AttributeDecoder, rows: Sequence[object]) -> int:
    """Return how many groups to estimate at once."""
    return max(1, _VALUES_PER_BLOCK // decoder.get_values_per_group(len(rows)))


def _iter_blocks(
    parts: Sequence[AttributeCounts], pooling: Integers, group_count: int, block_size: int
) -> Iterator[tuple[int, list[AttributeCounts]]]:
    """Move each group g to `pooling[g]`, or drop it if that is −1, and split the result.

    Yields:
        Each block's number of groups, at most `block_size`, and its counts, sorted by group.
    """
    pooled = []
    for part in parts:
        max_weight = np.zeros(group_count + 1)  # The last element receives the dropped groups.
        np.maximum.at(max_weight, pooling, part.max_weight)
        part = part._replace(max_weight=max_weight[:-1], group=pooling[part.group])
        is_sorted = (part.group[1:] >= part.group[:-1]).all()
        pooled.append(
            part if is_sorted else part.select_entries(np.argsort(part.group, kind="stable"))
        )
    for start in range(0, max(group_count, 1), block_size):
        stop = min(start + block_size, group_count)
        yield stop - start, [_slice_groups(part, start, stop) for part in pooled]


def _slice_groups(part: AttributeCounts, start: int, stop: int) -> AttributeCounts:
    part = part.select_entries(slice(*part.group.searchsorted([start, stop])))
    return part._replace(group=part.group - start, max_weight=part.max_weight[start:stop])
