"""Reads a period's counts and adds noise. No other module of this package reads reports.

The queries and their noise depend only on the served revisions. Together they satisfy ρ-zCDP for
adding or removing one device.
"""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from typing import override

import numpy as np

from client_sdk import Collection
from client_sdk.privacy.attribute_types import OTHER

from ..attribute_types import get_decoder
from ..errors import InputError
from ..noise.vectorized import get_answer_size
from ..query.count_sources import CountSource
from ..storage.cells import Cell
from ..storage.store import Transaction
from .measurement import (
    AttributeVariant,
    Measurement,
    NoisyAggregates,
    NoisyCounts,
    build_hierarchy,
    list_tasks,
    list_variants,
)

MAX_COUNTS_PER_PERIOD = 10_000_000
# The allocation of ρ. In DAP mode, the counts by revision are paid from the answers' part.
_DEVICE_RHO_FRACTION = Fraction(1, 4)
_ANSWER_RHO_FRACTION = Fraction(3, 4)
_REVISION_RHO_FRACTION = Fraction(1, 20)


class PeriodMeasurer(ABC):
    """Measures one collection's periods, from the true counts in one transaction."""

    def __init__(self, tx: Transaction, source: CountSource) -> None:
        """Read the message counts from `source`, which must use `tx`.

        Raises:
            InputError: If a period would have over MAX_COUNTS_PER_PERIOD counts.
        """
        self._tx, self._source = tx, source
        self._revisions = list(source.revisions.values())
        self._hierarchy = build_hierarchy(self._revisions)
        node_count = sum(self._hierarchy.level_sizes)
        if node_count * (self._counters_per_node + 2) > MAX_COUNTS_PER_PERIOD:
            raise InputError(
                f"the segments and attributes of {source.current.name} need over "
                f"{MAX_COUNTS_PER_PERIOD:,} counts per period, which is too many to publish"
            )
        self._leaf_indexes = {leaf: i for i, leaf in enumerate(self._hierarchy.list_leaves())}
        # The reports, and then any headcounts.
        self._message_counts = [_group_by_period(source.read_cell_counts())]
        if source.current.headcount:
            self._message_counts.append(_group_by_period(source.read_cell_counts(headcounts=True)))

    def measure_period(self, period: str, rho: Fraction) -> Measurement:
        """Return the counts of `period`, with new noise that costs `rho`."""
        hierarchy, message_type_count = self._hierarchy, len(self._message_counts)
        devices = np.zeros((hierarchy.level_sizes[-1], message_type_count), np.int64)
        for column, counts_by_period in enumerate(self._message_counts):
            for cell, count in counts_by_period.get(period, {}).items():
                devices[self._get_leaf_index(cell), column] += count
        # For each message type, a device adds 1 to one node of each level.
        squared_sensitivity = len(hierarchy.level_slices) * message_type_count
        return Measurement(
            definitions=[json.dumps(revision.to_dict()) for revision in self._revisions],
            devices=NoisyCounts.from_counts(
                hierarchy.aggregate_leaves(devices), squared_sensitivity, rho * _DEVICE_RHO_FRACTION
            ),
            answers=self._measure_answers(period, rho),
        )

    def find_deferred_periods(self) -> set[str]:
        """Return the periods to leave for a later run, since a measurement cannot be repeated.

        Like batch formation itself, this reveals whether reports reached the minimum batch size.
        """
        return self._source.find_pending_periods()

    @property
    def _counters_per_node(self) -> int:
        return 0

    @abstractmethod
    def _measure_answers(self, period: str, rho: Fraction) -> NoisyCounts | NoisyAggregates:
        """Return the noisy answers of `period`, spending _ANSWER_RHO_FRACTION of `rho`."""

    def _get_leaf_index(self, cell: Cell) -> int:
        values = json.loads(cell.segments)
        return self._leaf_indexes[
            tuple(values.get(name, OTHER) for name in self._hierarchy.segments)
        ]


class LocalMeasurer(PeriodMeasurer):
    """Measures each variant's counters at every node."""

    @cached_property
    def _variants(self) -> list[AttributeVariant]:
        return list_variants(self._revisions)

    @property
    @override
    def _counters_per_node(self) -> int:
        return sum(variant.attribute.counter_count for variant in self._variants)

    @override
    def _measure_answers(self, period: str, rho: Fraction) -> NoisyCounts:
        hierarchy = self._hierarchy
        counts = np.zeros((hierarchy.level_sizes[-1], self._counters_per_node), np.int64)
        period_cells = self._message_counts[0].get(period, {})
        for revision in self._revisions:
            cells = [cell for cell in period_cells if cell.revision == revision.revision]
            offsets = revision.counter_layout.offsets
            # For each variant: its offset in the revision, its length, and its offset in `counts`.
            spans = sorted(
                (offsets[variant.name], variant.attribute.counter_count, variant.columns.start)
                for variant in self._variants
                if revision in variant.revisions
            )
            if not cells or not spans:
                continue
            ranges = [range(offset, offset + length) for offset, length, _ in spans]
            leaves = list(map(self._get_leaf_index, cells))
            leaf, counter, sums = self._tx.sum_counters(cells, leaves, ranges)
            source_offsets, _, target_offsets = np.array(spans).T
            span = np.searchsorted(source_offsets, counter, "right") - 1
            np.add.at(counts, (leaf, counter - source_offsets[span] + target_offsets[span]), sums)
        max_increments = max(map(_count_max_increments, self._revisions))
        squared_sensitivity = len(hierarchy.level_slices) * max_increments
        return NoisyCounts.from_counts(
            hierarchy.aggregate_leaves(counts), squared_sensitivity, rho * _ANSWER_RHO_FRACTION
        )


class DapMeasurer(PeriodMeasurer):
    """Measures the sum of each task's batches, at the root only."""

    @override
    def find_deferred_periods(self) -> set[str]:
        schedule = self._source.current.schedule
        if schedule.repeats:
            return super().find_deferred_periods()
        # Before the first batch, a measurement would spend ε on a page with no answers.
        return set() if self._source.batches else {schedule.format_period(0)}

    @override
    def _measure_answers(self, period: str, rho: Fraction) -> NoisyAggregates:
        tasks = list_tasks(self._revisions)
        totals = {task.id: np.zeros(task.length, np.int64) for task in tasks}
        batch_counts = dict.fromkeys(totals, 0)
        report_counts = {revision.revision: 0 for revision in self._revisions}
        for batch in self._source.batches:
            if batch.period == period:
                totals[batch.task_id] += batch.aggregate_result
                batch_counts[batch.task_id] += 1
                for cell, count in batch.report_counts.items():
                    report_counts[cell.revision] += count
        # The Hamming weight of an honest report's vector, at most. `max_labels` does not lower
        # it, since randomized response follows the clipping and can set every entry.
        max_weight = max(
            sum(field.max_randomized_ones for field in task.fields if not field.row_count)
            for task in tasks
        )
        # A count sketch is never published, so it is zeroed and costs nothing.
        fields = [field for task in tasks for field in task.fields]
        is_measured = np.repeat([not f.row_count for f in fields], [f.length for f in fields])
        entries = np.hstack(list(totals.values())) * is_measured
        totals_rho = rho * (_ANSWER_RHO_FRACTION - _REVISION_RHO_FRACTION)
        return NoisyAggregates(
            NoisyCounts.from_counts(entries[None], max_weight, totals_rho),
            NoisyCounts.from_counts(
                np.array([list(report_counts.values())]), 1, rho * _REVISION_RHO_FRACTION
            ),
            list(batch_counts.values()),
        )


_MEASURER_TYPES: Mapping[str, type[PeriodMeasurer]] = frozendict(
    local=LocalMeasurer, dap=DapMeasurer
)


def create_measurer(tx: Transaction, source: CountSource) -> PeriodMeasurer:
    """Return the measurer for the trust model of `source`."""
    return _MEASURER_TYPES[source.current.trust_model.name](tx, source)


def _group_by_period(cell_counts: Mapping[Cell, int]) -> dict[str, dict[Cell, int]]:
    by_period: dict[str, dict[Cell, int]] = defaultdict(dict)
    for cell, count in cell_counts.items():
        by_period[cell.period][cell] = count
    return by_period


def _count_max_increments(revision: Collection) -> int:
    """Return the most measured counters that one report increments. Each increment is 1."""
    group_sizes = []
    for group in revision.groups:
        attribute = revision.attributes[group.names[0]]
        is_measured = get_decoder(attribute).is_publishable
        group_sizes.append(group.answer_count * get_answer_size(attribute) if is_measured else 0)
    return sum(sorted(group_sizes)[-revision.groups_per_report :])
