"""Cells of the report count cube, and the rollups that are precomputed from them."""

import json
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple, Self

from client_sdk.privacy.attribute_types import OTHER

from .databases import Database, Record

type SegmentFilters = Mapping[str, Collection[str]]  # The values to keep, by segment.

_MAX_FILTER_PATTERNS = 32  # With more, matching a cell in SQL costs more than fetching it.
_CELL_COLUMNS = "collection, id, revision, period, segments"


class Cell(NamedTuple):
    """The partition of reports that share a revision, a period and all segment values.

    A rollup is a cell that fixes only one of its revision's segments, or none.
    """

    collection: str
    id: int
    revision: str
    period: str
    segments: str  # A JSON object with sorted keys.

    @classmethod
    def from_values(
        cls, name: str, revision: str, period: str, segments: Mapping[str, str]
    ) -> Self:
        # The id is a hash, so that replicas derive the same one without coordination.
        segments_json = json.dumps(segments, sort_keys=True)
        digest = sha256(f"{revision} {period} {segments_json}".encode()).digest()
        return cls(name, int.from_bytes(digest[:8], signed=True), revision, period, segments_json)


@lru_cache(20_000)
def get_rollups(cell: Cell) -> dict[str, Cell]:
    """Return the rollups that contain `cell`, by segment name. "" is the period's total."""
    prefix = cell.collection, cell.revision, cell.period
    return {"": _create_rollup(*prefix)} | {
        name: _create_rollup(*prefix, (name, value))
        for name, value in json.loads(cell.segments).items()
    }


@lru_cache(20_000)
def _create_rollup(name: str, revision: str, period: str, *segments: tuple[str, str]) -> Cell:
    return Cell.from_values(name, revision, period, dict(segments))


def get_aggregation_ids(cell: Cell) -> set[int]:
    """Return the ids of `cell` and its rollups. With at most one segment it is its own rollup."""
    return {cell.id, *(rollup.id for rollup in get_rollups(cell).values())}


class RollupPlan(NamedTuple):
    """Maps cells to the rows that count them: `source_indexes[i]` adds to `target_indexes[i]`."""

    index_by_id: dict[int, int]  # The target index of each cell and rollup.
    source_indexes: list[int]
    target_indexes: list[int]

    @classmethod
    def from_cells(cls, cells: Iterable[Cell]) -> Self:
        plan = cls({}, [], [])
        for source_index, cell in enumerate(cells):
            for cell_id in get_aggregation_ids(cell):
                plan.source_indexes.append(source_index)
                target_index = plan.index_by_id.setdefault(cell_id, len(plan.index_by_id))
                plan.target_indexes.append(target_index)
        return plan


def add_totals(db: Database, increments: Mapping[Cell, tuple[int, int]]) -> None:
    """Add (reports, headcounts) to each cell and its rollups, and lock those rows."""
    rollup_increments: dict[tuple[str, Cell], tuple[int, int]] = {}
    for cell, (report_count, headcount) in increments.items():
        for key in get_rollups(cell).items():
            subtotal = rollup_increments.get(key, (0, 0))
            rollup_increments[key] = subtotal[0] + report_count, subtotal[1] + headcount
    cell_rows: list[Record] = [(*cell, *totals) for cell, totals in increments.items()]
    rollup_rows: list[Record] = [
        (segment, *rollup, *totals) for (segment, rollup), totals in rollup_increments.items()
    ]
    for table, key_columns, rows in (
        ("cells", "collection, id", cell_rows),
        ("rollups", "segment, collection, id", rollup_rows),
    ):
        db.execute_with_rows(
            f"INSERT INTO {table} {{rows}} ON CONFLICT ({key_columns}) DO UPDATE SET "
            f"reports = {table}.reports + excluded.reports, heads = {table}.heads + excluded.heads",
            sorted(rows),
        )


def delete_empty(db: Database, cells: Collection[Cell]) -> None:
    """Delete those of `cells` and their rollups that have no reports and no headcounts."""
    rollup_keys = {
        (segment, rollup.collection, rollup.id)
        for cell in cells
        for segment, rollup in get_rollups(cell).items()
    }
    for table, key_columns, keys in (
        ("cells", "collection, id", [(cell.collection, cell.id) for cell in cells]),
        ("rollups", "segment, collection, id", sorted(rollup_keys)),
    ):
        db.execute_with_rows(
            f"DELETE FROM {table} WHERE ({key_columns}) IN (SELECT * FROM ({{rows}}) AS requested) "
            "AND reports = 0 AND heads = 0",
            keys,
        )


def read_by_ids(db: Database, name: str, cell_ids: Collection[int]) -> dict[int, Cell]:
    rows = db.execute_with_rows(
        f"SELECT {_CELL_COLUMNS} FROM cells "
        "WHERE (collection, id) IN (SELECT * FROM ({rows}) AS requested)",
        [(name, cell_id) for cell_id in cell_ids],
    )
    return {cell.id: cell for cell in map(Cell._make, rows)}


def read_totals(db: Database, name: str, by: Iterable[str] | None, column: str) -> dict[Cell, int]:
    """Return the result of `read_records` as a mapping from cell to total."""
    return {Cell._make(row[:-1]): row[-1] for row in read_records(db, name, by, column)}


def read_records(
    db: Database,
    name: str,
    by: Iterable[str] | None,
    column: str,
    filters: SegmentFilters = frozendict(),
) -> list[Record]:
    """Return the coarsest cells that distinguish the segments in `by`, or all if it is None.

    Each record has a cell's fields and then `column`. Cells where that is zero are omitted,
    and so may be those that `filters` exclude.
    """
    select = f"SELECT {_CELL_COLUMNS}, {column} FROM"
    where = f"WHERE collection = ? AND {column} > 0"
    if by is None or len(by := set(by)) > 1:
        conditions, patterns = _build_filter_conditions(filters)
        return db.execute(f"{select} cells {where}{conditions}", [name, *patterns])
    period_totals = db.execute(f"{select} rollups {where} AND segment = ''", [name])
    if not by:
        return period_totals
    rows = db.execute(f"{select} rollups {where} AND segment = ?", [name, *by])
    revisions_with_segment = {row[2] for row in rows}
    return rows + [row for row in period_totals if row[2] not in revisions_with_segment]


def _build_filter_conditions(filters: SegmentFilters) -> tuple[str, list[str]]:
    """Return SQL conditions that every cell within `filters` meets, and their LIKE patterns.

    Wildcards in a value can only admit further cells. A backslash would be PostgreSQL's escape.
    """
    conditions, patterns = "", list[str]()
    for name, values in filters.items():
        # No pattern matches `other`, which includes the revisions that lack the segment.
        if values and OTHER not in values and len(patterns) + len(values) <= _MAX_FILTER_PATTERNS:
            conditions += f" AND ({' OR '.join(['segments LIKE ?'] * len(values))})"
            patterns += [json.dumps({name: value})[1:-1] for value in values]
    return conditions, [f"%{pattern}%".replace("\\", "_") for pattern in patterns]
