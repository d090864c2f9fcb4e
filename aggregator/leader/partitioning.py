"""Assigns waiting reports to batches by their `split` segments, so that none is left over.

A report's validity is known only once it is bound to a batch, and a batch with fewer than 100
valid reports cannot be collected. Batches are therefore opened one at a time, and each is first
filled to exactly 100 with a random sample of its reports. The sample gives a lower bound on the
valid reports that are still waiting. A further batch is opened only if that reserve alone could
fill it, so it reaches 100 even if all of its own reports are invalid.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import comb
from typing import NamedTuple

from client_sdk.collection.task import MIN_BATCH_SIZE

from ..storage.batches import Partition, get_partition
from ..storage.cells import Cell
from ..storage.queues import PendingBatch

# A sample overstates the valid reports with probability at most one in this many.
_INVERSE_ERROR_RATE = 10**9

type WaitingCounts = Mapping[Cell, int]


class Assignment(NamedTuple):
    """The reports to aggregate next, and their batch."""

    batch: PendingBatch | None  # None opens a new batch.
    new_partitions: list[Partition]  # From now on they belong to the batch.
    cells: list[Cell]
    max_count: int | None  # None takes every waiting report of `cells`.
    population_size: int = 0  # If the reports must be a random sample: the size of `cells`.


def plan_assignment(
    open_batches: Sequence[PendingBatch], waiting: WaitingCounts, split: Sequence[str]
) -> Assignment | None:
    """Return the next assignment of one batch group, or None if no report can be assigned."""
    unassigned = {
        cell: count
        for cell, count in waiting.items()
        if not any(batch.contains(cell) for batch in open_batches)
    }
    if not (waiting_count := sum(waiting.values())):
        return None
    collectable = [batch for batch in open_batches if not batch.missing_count]
    for batch in open_batches:
        if batch.missing_count and (batch.missing_count <= waiting_count or not collectable):
            return _fill_batch(batch, waiting, unassigned)
    reserve = sum(batch.min_valid_count - batch.report_count for batch in open_batches)
    if unassigned and (not open_batches or min(reserve, waiting_count) >= MIN_BATCH_SIZE):
        return _open_batch(waiting, unassigned, split)
    if unassigned:
        # Prefer a batch that is already pooled, then the partition with the fewest reports.
        batch = min(collectable, key=lambda b: (-len(b.partitions), _count_reports(b, waiting)))
        partitions = _list_partitions(unassigned, batch.split)
        return Assignment(batch, partitions, list(unassigned), None)
    for batch in collectable:
        if cells := list(filter(batch.contains, waiting)):
            return Assignment(batch, [], cells, None)
    return None


def compute_min_valid_count(population_size: int, sample_size: int, valid_count: int) -> int:
    """Return the hypergeometric lower confidence bound on a population's valid reports."""

    def is_plausible(total: int) -> bool:
        sample_count = sum(
            comb(total, count) * comb(population_size - total, sample_size - count)
            for count in range(valid_count, sample_size + 1)
        )
        return sample_count * _INVERSE_ERROR_RATE > comb(population_size, sample_size)

    return bisect_left(range(population_size), True, key=is_plausible)


def count_partitions(waiting: WaitingCounts, split: Sequence[str]) -> int:
    """Return the number of batches that `waiting` would form if every report were valid."""
    sizes = [sum(group.values()) for group in _group_by_partition(waiting, split)]
    large_count = sum(size >= MIN_BATCH_SIZE for size in sizes)
    return large_count + (large_count < len(sizes))


def _open_batch(
    waiting: WaitingCounts, unassigned: WaitingCounts, split: Sequence[str]
) -> Assignment:
    """Open a batch for the largest partition, or one pooled batch if all of them are small."""
    largest = _group_by_partition(unassigned, split)[-1]
    cells = list(largest if sum(largest.values()) >= MIN_BATCH_SIZE else unassigned)
    partitions = _list_partitions(cells, split)
    if len(cells) == len(waiting):
        return Assignment(None, partitions, cells, None)
    return Assignment(None, partitions, cells, MIN_BATCH_SIZE, sum(map(waiting.__getitem__, cells)))


def _fill_batch(
    batch: PendingBatch, waiting: WaitingCounts, unassigned: WaitingCounts
) -> Assignment:
    """Take the batch's own reports, else the smallest unassigned partition, else a surplus."""
    new_partitions = []
    if not (cells := list(filter(batch.contains, waiting))):
        if unassigned:
            cells = list(_group_by_partition(unassigned, batch.split)[0])
            new_partitions = _list_partitions(cells, batch.split)
        else:
            largest = _group_by_partition(waiting, batch.split)[-1]
            return Assignment(batch, [], list(largest), batch.missing_count)
    if len(cells) == len(waiting):
        return Assignment(batch, new_partitions, cells, None)
    population_size = 0 if batch.min_valid_count else sum(map(waiting.__getitem__, cells))
    return Assignment(batch, new_partitions, cells, batch.missing_count, population_size)


def _count_reports(batch: PendingBatch, waiting: WaitingCounts) -> int:
    return batch.report_count + sum(waiting[cell] for cell in filter(batch.contains, waiting))


def _group_by_partition(waiting: WaitingCounts, split: Sequence[str]) -> list[dict[Cell, int]]:
    """Return the counts of each partition, smallest partition first."""
    groups: dict[tuple[str, ...], dict[Cell, int]] = defaultdict(dict)
    for cell, count in sorted(waiting.items()):
        groups[*get_partition(cell, split).values()][cell] = count
    return sorted(groups.values(), key=lambda group: sum(group.values()))


def _list_partitions(cells: Iterable[Cell], split: Sequence[str]) -> list[Partition]:
    groups = _group_by_partition(dict.fromkeys(cells, 1), split)
    return [get_partition(next(iter(group)), split) for group in groups]
