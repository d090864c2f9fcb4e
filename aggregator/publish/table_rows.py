"""Converts a period's table to the rows of tables.csv and tables.json."""

from collections.abc import Sequence

import numpy as np

from .hierarchy import ALL
from .tables import PeriodTable

_ESTIMATE_COLUMNS = ("attribute", "value", "devices", "share", "low", "high")


def get_columns(segments: Sequence[str]) -> list[str]:
    """Return the header. As in the API, a column named like a segment gets the prefix `row.`."""
    estimate_columns = (f"row.{name}" if name in segments else name for name in _ESTIMATE_COLUMNS)
    return ["period", *segments, *estimate_columns]


def build_columns(table: PeriodTable, segments: Sequence[str]) -> dict[str, list[object]]:
    """Return the rows of each node, by column. A segment added after the measurement is ALL."""
    nodes, rows = table.hierarchy.list_nodes(), list(table.rows.values())
    # In DAP mode, answers exist for the root only.
    node_counts = np.array([len(row.devices) for row in rows])
    node_index, row_index = np.nonzero(np.arange(len(nodes))[:, None] < node_counts)
    entry_index = (node_counts.cumsum() - node_counts)[row_index] + node_index
    columns = [
        np.full(len(node_index), table.label, object),
        *(
            np.array([node.get(name, ALL) for node in nodes], object)[node_index]
            for name in segments
        ),
        *np.array(list(table.rows), object)[row_index].T,
    ]
    for arrays in zip(*rows, strict=True):
        numbers = np.concatenate(arrays)[entry_index]
        columns.append(np.where(np.isfinite(numbers), numbers, np.array(None)))
    return {name: c.tolist() for name, c in zip(get_columns(segments), columns, strict=True)}
