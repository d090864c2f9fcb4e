"""The interface of a count source, and the message counts that every trust model stores."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection as NameSet
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from client_sdk import Collection
from client_sdk.privacy.attribute_types import Attribute

from ...attribute_types.names import REVISION
from ...estimation.counts import BatchAggregates, ReportCounts
from ...estimation.crosstabs import PairCounts
from ...inference.intervals import Integers
from ...storage.batches import AggregationProgress, CollectedBatch
from ...storage.cells import Cell, SegmentFilters, read_records
from ...storage.store import Store, Transaction
from ..cell_table import PERIOD, CellTable, GroupKey, Selection, make_field_getter

if TYPE_CHECKING:
    from ..grouping import Grouping


class AnswerCounts(NamedTuple):
    """The estimator's input for some or all of a query's groups."""

    selection: Selection
    total_group_count: int  # In the whole query.
    parts: Sequence[ReportCounts | BatchAggregates]  # Their groups are single periods or batches.
    pooling: Integers  # The query's group for each of those.
    partly_pooled: frozenset[GroupKey] = frozenset()


class CountSource(ABC):
    """Reads one collection's stored counts. It caches what it reads, so make one per request."""

    aggregation_delay: ClassVar[timedelta]  # From a period's finalization to its final counts.
    supports_crosstabs: ClassVar[bool]
    mixed_values: ClassVar[tuple[str, ...]]  # What a column holds for reports that differ in it.

    def __init__(self, database: Store | Transaction, revisions: Mapping[str, Collection]) -> None:
        self._database, self.revisions = database, revisions
        self.current = [*revisions.values()][-1]
        self._cell_tables: dict[tuple[bool, Hashable], CellTable] = {}
        self._message_counts: dict[tuple[Grouping, bool], Counter[GroupKey]] = {}

    def load_totals(self, tx: Transaction) -> None:
        """Read the totals by period and revision within `tx`, so that they are consistent."""
        for headcounts in (False, True):
            self._cell_tables[headcounts, frozenset()] = self._read_cells(tx, (), headcounts)

    def get_cell_table(
        self,
        columns: NameSet[str] = (),
        where: SegmentFilters = frozendict(),
        *,
        headcounts: bool = False,
    ) -> CellTable:
        """Return the reports or headcounts, in the fewest cells that distinguish `columns`.

        The table may omit the cells that the filters in `where` exclude.
        """
        segments = frozenset(columns) - {PERIOD, REVISION}
        filters = frozendict({name: tuple(where[name]) for name in segments & where.keys()})
        key = headcounts, (filters if len(segments) > 1 else segments)
        if key not in self._cell_tables:
            with self._open_transaction() as tx:
                self._cell_tables[key] = self._read_cells(tx, segments, headcounts, filters)
        return self._cell_tables[key]

    def read_cell_counts(self, *, headcounts: bool = False) -> dict[Cell, int]:
        """Return the number of valid reports, or of headcounts, in each cell."""
        with self._open_transaction() as tx:
            table = self._read_cells(tx, None, headcounts)
        cells = table.get_cells(np.arange(len(table.counts)))
        return dict(zip(cells, table.counts.tolist(), strict=True))

    def count_messages(self, grouping: Grouping, *, headcounts: bool = False) -> Counter[GroupKey]:
        """Return the number of valid reports, or of headcounts, in each group."""
        key = grouping, headcounts
        if key not in self._message_counts:
            table = self.get_cell_table(grouping.columns, grouping.where, headcounts=headcounts)
            self._message_counts[key] = grouping.select_cells(table).sum_by_group(table.counts)
        return self._message_counts[key]

    @property
    def batches(self) -> Sequence[CollectedBatch]:
        """The batches that have been aggregated."""
        return []

    @property
    def progress(self) -> Mapping[str, AggregationProgress]:
        """The state of aggregation by period. It is empty if reports are counted on arrival."""
        return {}

    def find_pending_periods(self) -> set[str]:
        """Return the periods with reports that can still be aggregated without another upload."""
        return set()

    @abstractmethod
    def can_split(self, segment: str) -> bool:
        """Return whether answers are counted separately for each value of `segment`."""

    @abstractmethod
    def can_filter(self, column: str, values: Sequence[str]) -> bool:
        """Return whether both answers and message counts can be filtered to these `values`."""

    @abstractmethod
    def count_aggregated(self, grouping: Grouping) -> tuple[Counter[GroupKey], Counter[GroupKey]]:
        """Count each group's reports that its estimates use, and those pooled with other groups."""

    @abstractmethod
    def count_answers(self, grouping: Grouping, revisions: NameSet[str]) -> Counter[GroupKey]:
        """Count each group's reports of `revisions` that its estimates use."""

    @abstractmethod
    def iter_answer_counts(
        self, grouping: Grouping, attributes: Mapping[str, Attribute]
    ) -> Iterator[AnswerCounts]:
        """Yield the counts of `attributes` for consecutive ranges of groups.

        Raises:
            InputError: If answers cannot be grouped or filtered as `grouping` requires.
        """

    @abstractmethod
    def read_pair_counts(self, grouping: Grouping, names: Sequence[str]) -> list[PairCounts]:
        """Return the joint counts of two yes/no attributes.

        Raises:
            InputError: If no report can hold both.
        """

    def _open_transaction(self) -> AbstractContextManager[Transaction]:
        database = self._database
        return (
            database.begin_transaction() if isinstance(database, Store) else nullcontext(database)
        )

    def _read_cells(
        self,
        tx: Transaction,
        segments: NameSet[str] | None,
        headcounts: bool,
        filters: SegmentFilters = frozendict(),
    ) -> CellTable:
        if headcounts and not self.current.headcount:
            return CellTable([], self.current.schedule)
        column = "heads" if headcounts else "reports"
        records = read_records(tx.db, self.current.name, segments, column, filters)
        # Skip any revision that was registered after this source was created.
        get_revision = make_field_getter("revision")
        records = [record for record in records if get_revision(record) in self.revisions]
        return CellTable(records, self.current.schedule)
