"""The count source for DAP mode, in which answers are known only as noisy batch aggregates."""

from collections import Counter
from collections.abc import Collection as NameSet
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, override

import numpy as np

from client_sdk.privacy.attribute_types import Attribute

from ...attribute_types.names import POOLED, REVISION
from ...errors import InputError
from ...estimation.counts import BatchAggregates
from ...estimation.crosstabs import PairCounts
from ...storage.batches import AggregationProgress, BatchTable, CollectedBatch
from ..cell_table import PERIOD, GroupKey, Selection
from .base import AnswerCounts, CountSource

if TYPE_CHECKING:
    from ..grouping import Grouping


class DapCountSource(CountSource):
    """Reads aggregated batches. A batch has a column's value only if all its reports share it."""

    aggregation_delay = timedelta(days=7)  # The last batch closes when its period is finalized.
    supports_crosstabs = False
    mixed_values = (POOLED,)

    @cached_property
    @override
    def batches(self) -> Sequence[CollectedBatch]:
        with self._open_transaction() as tx:
            batches = BatchTable(tx.db).list_collected(self.current.name)
        return [
            b for b in batches if all(cell.revision in self.revisions for cell in b.report_counts)
        ]

    @cached_property
    @override
    def progress(self) -> Mapping[str, AggregationProgress]:
        with self._open_transaction() as tx:
            return {row.period: row for row in BatchTable(tx.db).get_progress(self.current.name)}

    @override
    def find_pending_periods(self) -> set[str]:
        with self._open_transaction() as tx:
            counts = BatchTable(tx.db).count_batchable(self.current.name, self.revisions)
        return {period for period, count in counts.items() if count}

    @override
    def can_split(self, segment: str) -> bool:
        return segment in self.current.trust_model.queryable_segments or any(
            segment in batch.segments for batch in self.batches
        )

    @override
    def can_filter(self, column: str, values: Sequence[str]) -> bool:
        return column == PERIOD or (self.can_split(column) and POOLED not in values)

    @override
    def count_aggregated(self, grouping: Grouping) -> tuple[Counter[GroupKey], Counter[GroupKey]]:
        counted, pooled = Counter[GroupKey](), Counter[GroupKey]()
        for batch in self.batches:
            batch_key = grouping.get_batch_key(batch)
            for cell, count in batch.report_counts.items():
                if (key := grouping.get_cell_key(cell)) is not None:
                    is_counted = grouping.get_batch_key(batch, [cell]) == batch_key
                    (counted if is_counted else pooled)[key] += count
        return counted, pooled

    @override
    def count_answers(self, grouping: Grouping, revisions: NameSet[str]) -> Counter[GroupKey]:
        counts = Counter[GroupKey]()
        for batch in self.batches:
            if (key := grouping.get_batch_key(batch)) is not None:
                counts[key] += sum(_count_revision_reports(batch, r) for r in revisions)
        return counts

    @override
    def iter_answer_counts(
        self, grouping: Grouping, attributes: Mapping[str, Attribute]
    ) -> Iterator[AnswerCounts]:
        for segment in sorted(grouping.columns - {PERIOD, REVISION}):
            if not self.can_split(segment):
                raise InputError(
                    "with a helper, answers can be split or filtered only by the segments in "
                    f'`split`; add "{segment}" there, under [helper], for future batches'
                )
        selection = self._select_batches(grouping)
        parts = [
            self._stack_batches(selection, index)
            for index in np.unique(selection.revision_set).tolist()
        ]
        partly_pooled = frozenset(self.count_aggregated(grouping)[1])
        yield AnswerCounts(selection, len(selection.keys), parts, selection.group, partly_pooled)

    @override
    def read_pair_counts(self, grouping: Grouping, names: Sequence[str]) -> list[PairCounts]:
        raise InputError("with a helper only each answer's total is known, so there is no crosstab")

    def _select_batches(self, grouping: Grouping) -> Selection:
        keys = {
            index: key
            for index, batch in enumerate(self.batches)
            if (key := grouping.get_batch_key(batch)) is not None
        }
        batches = [self.batches[index] for index in keys]
        ordered_keys = grouping.sort_keys(set(keys.values()))
        group_indexes = {key: index for index, key in enumerate(ordered_keys)}
        revisions = [frozenset(cell.revision for cell in b.report_counts) for b in batches]
        set_indexes = {members: index for index, members in enumerate(dict.fromkeys(revisions))}
        parse_period = self.current.schedule.parse_period
        selection = Selection(
            keys=ordered_keys,
            cell=np.array(list(keys), np.int64),
            group=np.array([group_indexes[key] for key in keys.values()], np.int64),
            period=np.array([parse_period(batch.period) for batch in batches], np.int64),
            weight=np.ones(len(batches)),
            revision_set=np.array([set_indexes[members] for members in revisions], np.int64),
            revision_sets=list(set_indexes),
        )
        return grouping.apply_period_weights(selection)

    def _stack_batches(self, selection: Selection, revision_set: int) -> BatchAggregates:
        """Combine the selected batches that hold one set of revisions. Each is a subgroup."""
        subgroups = np.flatnonzero(selection.revision_set == revision_set)
        batches = [self.batches[index] for index in selection.cell[subgroups].tolist()]
        report_counts = {
            self.revisions[revision]: np.array(
                [_count_revision_reports(batch, revision) for batch in batches]
            )
            for revision in sorted(selection.revision_sets[revision_set])
        }
        totals = np.array([batch.aggregate_result for batch in batches])
        return BatchAggregates(report_counts, totals, subgroups, weight=selection.weight[subgroups])


def _count_revision_reports(batch: CollectedBatch, revision: str) -> int:
    return sum(count for cell, count in batch.report_counts.items() if cell.revision == revision)
