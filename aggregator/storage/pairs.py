"""Joint counts of pairs of yes/no answers, for crosstabs.

A cell has one array, with four counts for each pair of attributes. Its size is quadratic in the
number of attributes, so above MAX_PAIRED_ATTRIBUTES none is stored and a crosstab scans the
reports.
"""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from client_sdk import Collection
from client_sdk.privacy.groups import YesNoGroup

from . import cells
from .cells import Cell, RollupPlan
from .counts import Integers, get_integer_widths
from .databases import Database

MAX_PAIRED_ATTRIBUTES = 32  # Part of the storage format.


class PairCounter:
    """Computes, stores and reads the joint counts of one revision."""

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        groups = [g for g in collection.groups if isinstance(g, YesNoGroup) and g.answer_count > 1]
        names = groups[0].names if groups and collection.trust_model.exposes_reports else ()
        offsets = collection.counter_layout.offsets
        self.yes_no_counters = {offsets[name] + bit for name in names for bit in (0, 1)}
        # The counter of each column. The last column collects those of other attribute types.
        self._column_counters = np.array([*sorted(self.yes_no_counters), 1 << 62])
        paired_names = names if len(names) <= MAX_PAIRED_ATTRIBUTES else ()
        self._index_by_pair = {pair: i for i, pair in enumerate(combinations(paired_names, 2))}
        # For each joint count, the columns of the two answers that increment it.
        column_pairs = [
            (first + first_bit, second + second_bit)
            for first, second in combinations(range(0, 2 * len(paired_names), 2), 2)
            for first_bit, second_bit in product((0, 1), repeat=2)
        ]
        self._first_columns, self._second_columns = np.array(column_pairs, np.intp).reshape(-1, 2).T
        self.width = len(column_pairs)

    def count_pairs(
        self, cell_sizes: Integers, report_lengths: Integers, counters: Integers
    ) -> NDArray[np.int32]:
        """Return one row of joint counts for each cell.

        Args:
            cell_sizes: The number of reports in each cell.
            report_lengths: The number of counter indexes in each report, cell by cell.
            counters: The counter indexes of all reports, concatenated.
        """
        # One bit for each report and answer, with each cell's reports padded to whole bytes.
        padded_sizes = -(-cell_sizes // 8) * 8
        row_shifts = (padded_sizes.cumsum() - padded_sizes) - (cell_sizes.cumsum() - cell_sizes)
        rows = np.arange(len(report_lengths)) + row_shifts.repeat(cell_sizes)
        columns = self._column_counters.searchsorted(counters)
        columns[self._column_counters[columns] != counters] = -1
        indicators = np.zeros((padded_sizes.sum(), len(self._column_counters)), bool)
        indicators[rows.repeat(report_lengths), columns] = True
        bits = np.packbits(indicators, axis=0)
        joint_bits = bits.take(self._first_columns, 1) & bits.take(self._second_columns, 1)
        cumulative = np.bitwise_count(joint_bits).cumsum(axis=0, dtype=np.int32)
        totals: NDArray[np.int32] = cumulative[padded_sizes.cumsum() // 8 - 1]
        totals[1:] -= totals[:-1].copy()
        return totals

    def add_counts(self, db: Database, plan: RollupPlan, increments: NDArray[np.int32]) -> None:
        """Add one row of `increments` for each source cell. The caller must hold their locks."""
        totals = np.zeros((len(plan.index_by_id), self.width), np.int64)
        for source, target in zip(plan.source_indexes, plan.target_indexes, strict=True):
            totals[target] += increments[source]
        for cell_id, blob in db.execute_with_rows(
            "SELECT * FROM pairs WHERE cell IN ({rows})", [(key,) for key in plan.index_by_id]
        ):
            totals[plan.index_by_id[cell_id]] += np.frombuffer(blob, f"<i{len(blob) // self.width}")
        max_counts = totals.max(axis=1)
        rows, empty_ids = [], []
        for cell_id, counts, max_count, width in zip(
            plan.index_by_id, totals, max_counts, get_integer_widths(max_counts), strict=True
        ):
            if max_count:
                rows.append((cell_id, counts.astype(f"<i{width}").tobytes()))
            else:
                empty_ids.append((cell_id,))
        upsert = "INSERT INTO pairs {rows} ON CONFLICT (cell) DO UPDATE SET n = excluded.n"
        db.execute_with_rows(upsert, rows)
        db.execute_with_rows("DELETE FROM pairs WHERE cell IN ({rows})", empty_ids)

    def read_counts(
        self, db: Database, selected_cells: Sequence[Cell], first_name: str, second_name: str
    ) -> Integers:
        """Return counts indexed by cell, the answer to `first_name` and that to `second_name`."""
        if first_name > second_name:
            return self.read_counts(db, selected_cells, second_name, first_name).swapaxes(1, 2)
        revision = self._collection.revision
        index_by_id = {c.id: i for i, c in enumerate(selected_cells) if c.revision == revision}
        counts = np.zeros((len(selected_cells), 4), np.int64)
        if (pair_index := self._index_by_pair.get((first_name, second_name))) is not None:
            pair_bytes = f"CAST(length(n) / {len(self._index_by_pair)} AS INTEGER)"
            for cell_id, blob in db.execute_with_rows(
                f"SELECT cell, substr(n, 1 + {pair_bytes} * {pair_index}, {pair_bytes}) FROM pairs "
                "WHERE cell IN ({rows})",
                [(key,) for key in index_by_id],
            ):
                counts[index_by_id[cell_id]] = np.frombuffer(blob, f"<i{len(blob) // 4}")
        elif self.yes_no_counters and index_by_id and not self.width:
            rows = self._scan_reports(db, first_name, second_name)
            cell_by_id = cells.read_by_ids(db, self._collection.name, {row[0] for row in rows})
            for cell_id, outcome, report_count in rows:
                for target_id in cells.get_aggregation_ids(cell_by_id[cell_id]):
                    if target_id in index_by_id:
                        counts[index_by_id[target_id], outcome] += report_count
        return counts.reshape(-1, 2, 2)

    def _scan_reports(self, db: Database, *names: str) -> list[tuple[int, int, int]]:
        """Return rows of (cell id, 2 * first answer + second answer, report count)."""
        collection = self._collection
        counter_list = "',' || trim(counters, '[]') || ','"
        answer = f"CASE WHEN {counter_list} LIKE ? THEN 0 WHEN {counter_list} LIKE ? THEN 1 END"
        offsets = collection.counter_layout.offsets
        patterns = [f"%,{offsets[name] + bit},%" for name in names for bit in (0, 1)]
        rows = db.execute(
            f"SELECT cell, 2 * {answer} + {answer}, count(*) FROM reports WHERE cell IN "
            "(SELECT id FROM cells WHERE collection = ? AND revision = ?) GROUP BY 1, 2",
            [*patterns, collection.name, collection.revision],
        )
        return [row for row in rows if row[1] is not None]
