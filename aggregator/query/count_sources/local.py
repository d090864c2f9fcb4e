"""The count source for local mode, in which each cell has running counts of its answers."""

from collections import Counter
from collections.abc import Collection as NameSet
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, override

import numpy as np

from client_sdk.privacy.attribute_types import Attribute

from ...attribute_types.blocks import MIN_SUSPECT_REPORTS
from ...errors import InputError
from ...estimation.counts import ReportCounts
from ...estimation.crosstabs import OUTCOMES, PairCounts
from ...inference.intervals import Integers
from ...storage.counts import read_counts
from ..cell_table import CellTable, GroupKey, Selection
from .base import AnswerCounts, CountSource

if TYPE_CHECKING:
    from ..grouping import Grouping

_MAX_COUNTS_IN_MEMORY = 100_000  # Unless a single group has more.


class LocalCountSource(CountSource):
    """Reads answers that were counted on arrival, by period, revision and segments."""

    aggregation_delay = timedelta(0)
    supports_crosstabs = True
    mixed_values = ()

    @override
    def can_split(self, segment: str) -> bool:
        return True

    @override
    def can_filter(self, column: str, values: Sequence[str]) -> bool:
        return True

    @override
    def count_aggregated(self, grouping: Grouping) -> tuple[Counter[GroupKey], Counter[GroupKey]]:
        return self.count_messages(grouping), Counter()

    @override
    def count_answers(self, grouping: Grouping, revisions: NameSet[str]) -> Counter[GroupKey]:
        table = self.get_cell_table(grouping.columns, grouping.where)
        selection = grouping.select_cells(table)
        is_asked = np.array([not s.isdisjoint(revisions) for s in selection.revision_sets], bool)
        return selection.filter_cells(is_asked[selection.revision_set]).sum_by_group(table.counts)

    @override
    def iter_answer_counts(
        self, grouping: Grouping, attributes: Mapping[str, Attribute]
    ) -> Iterator[AnswerCounts]:
        table = self.get_cell_table(grouping.columns, grouping.where)
        selection = grouping.select_cells(table)
        group_count = len(selection.keys)
        # An upper bound on the number of nonzero counters in each cell, and then in each group.
        answer_size = sum(attribute.mechanism.subset_size for attribute in attributes.values())
        width = sum(attribute.counter_count for attribute in attributes.values())
        cell_sizes = (table.counts[selection.cell] * answer_size).clip(0, width)
        group_sizes = np.bincount(selection.group, cell_sizes, group_count)
        offsets = np.flatnonzero(np.diff(group_sizes.cumsum() // _MAX_COUNTS_IN_MEMORY)) + 1
        for start, stop in pairwise([0, *offsets.tolist(), group_count]):
            chunk = selection.slice_groups(start, stop)
            yield AnswerCounts(chunk, group_count, *self._read_counts(table, chunk, [*attributes]))

    @override
    def read_pair_counts(self, grouping: Grouping, names: Sequence[str]) -> list[PairCounts]:
        asking = [c for c in self.revisions.values() if c.attributes.keys() >= set(names)]
        if not asking:
            raise InputError(f"no revision asks both {names[0]} and {names[1]}")
        paired = [c for c in asking if c.get_group(names[0]).answer_count > 1]
        if not paired:
            raise InputError(
                "at this ε a report holds one yes/no answer (k = 1), so no report shows two "
                "together; a crosstab needs a higher `epsilon`, or `p`"
            )
        table = self.get_cell_table(grouping.columns, grouping.where)
        selected = grouping.select_cells(table).cell
        revisions = np.array([cell.revision for cell in table.get_cells(selected)], str)
        parts = []
        with self._open_transaction() as tx:
            for collection in paired:
                indexes = selected[revisions == collection.revision]
                if not len(indexes):
                    continue
                counts = tx.get_pair_counts(collection, table.get_cells(indexes), *names)
                weights = table.weights[indexes]
                for weight in np.unique(weights).tolist():
                    totals = counts[weights == weight].sum(axis=0)
                    parts.append(PairCounts(collection, weight, [int(totals[o]) for o in OUTCOMES]))
        return parts

    def _read_counts(
        self, table: CellTable, selection: Selection, names: Sequence[str]
    ) -> tuple[list[ReportCounts], Integers]:
        """Return the counts by subgroup, and each subgroup's group.

        A subgroup is one period of a group. Periods with too few reports to be suspect alone are
        merged into one subgroup for each weight.
        """
        group, weight = selection.group, selection.weight
        _, group_period = np.unique(group << 32 | selection.period, return_inverse=True)
        report_counts = np.bincount(group_period, table.counts[selection.cell])[group_period]
        _, weight_index = np.unique(weight, return_inverse=True)
        subkey = np.where(
            report_counts >= MIN_SUSPECT_REPORTS, 2 * selection.period, 2 * weight_index + 1
        )
        _, first, subgroups = np.unique(
            group << 32 | subkey, return_index=True, return_inverse=True
        )
        parts, subgroup_weights = [], weight[first]
        with self._open_transaction() as tx:
            for index in np.unique(selection.revision_set).tolist():
                [revision] = selection.revision_sets[index]
                collection, is_member = self.revisions[revision], selection.revision_set == index
                starts, attributes = collection.counter_layout.offsets, collection.attributes
                ranges = [
                    range(starts[name], starts[name] + attributes[name].counter_count)
                    for name in names
                    if name in attributes
                ]
                if not ranges:
                    continue
                cell_ids, owners = table.get_ids(selection.cell[is_member]), subgroups[is_member]
                sums = read_counts(tx.db, dict(zip(cell_ids, owners.tolist(), strict=True)), ranges)
                # A zero count for each subgroup: reports without the answer still widen intervals.
                zeros = np.unique(owners) * np.array([[1], [0], [0]])
                owner, counter, n = map(np.concatenate, zip(zeros, sums, strict=True))
                parts.append(ReportCounts(collection, owner, counter, n, subgroup_weights[owner]))
        return parts, group[first]
