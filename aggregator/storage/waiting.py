"""DAP reports that wait for an aggregation job.

A report is stored as two rows, a head and a tail. That fills SQLite's pages better than one row,
and a scan of the queue reads only the heads. Their key is a random position, which hides the order
of arrival and which no client can choose.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .cells import Cell
from .databases import Database

type QueuedReport = tuple[int, bytes]  # The id of its cell, and the encoded DAP report.

POSITION_COUNT = 1 << 56
REPORT_ID_SIZE = 16
_HEAD_SIZE = 160


class ReportFilter(NamedTuple):
    """Selects the waiting reports that are below both limits."""

    position_limit: int = POSITION_COUNT
    arrival_day_limit: str = "9999"
    # A later arrival day was recorded under a wrong clock, so `arrival_day_limit` does not apply.
    max_plausible_day: str = "9999"

    def format_condition(self, cells: Iterable[Cell]) -> str:
        """Return the SQL condition for the reports of `cells` that this filter selects."""
        return (
            f"position < {self.position_limit:d} "
            f"AND (day < '{self.arrival_day_limit}' OR day > '{self.max_plausible_day}') "
            f"AND cell IN ({format_cell_ids(cell.id for cell in cells)})"
        )


ALL_REPORTS = ReportFilter()


class WaitingRow(NamedTuple):
    """A report that has been removed from the queue."""

    position: int
    cell_id: int
    data: bytes


def format_cell_ids(cell_ids: Iterable[int]) -> str:
    return ", ".join(f"{cell_id:d}" for cell_id in cell_ids) or "NULL"


def insert_reports(db: Database, reports: Iterable[tuple[int, str, bytes]]) -> None:
    """Store reports, each given as its cell id, its day of arrival and its encoding."""
    rows = sorted((secrets.randbelow(POSITION_COUNT), *report) for report in reports)
    heads = [(position, cell_id, day, data[:_HEAD_SIZE]) for position, cell_id, day, data in rows]
    db.execute_with_rows("INSERT INTO waiting {rows}", heads)
    tails = [(position, data[_HEAD_SIZE:]) for position, _, _, data in rows]
    db.execute_with_rows("INSERT INTO waiting_tails {rows}", tails)


def remove_reports(db: Database, clauses: str, parameters: Sequence[object]) -> list[WaitingRow]:
    """Delete and return, by position, the reports that the SQL `clauses` after WHERE select."""
    positions = db.execute(f"SELECT position FROM waiting WHERE {clauses}", parameters)
    condition = "WHERE position IN ({rows}) RETURNING position"
    heads = db.execute_with_rows(f"DELETE FROM waiting {condition}, cell, data", positions)
    tails = db.execute_with_rows(f"DELETE FROM waiting_tails {condition}, data", positions)
    return [
        WaitingRow(position, cell_id, head + tail)
        for (position, cell_id, head), (_, tail) in zip(sorted(heads), sorted(tails), strict=True)
    ]
