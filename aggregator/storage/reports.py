"""Stored reports, and their contribution to the running counts.

A report is retained to detect duplicates, and so that `forget` can subtract it from the counts.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import cast

import msgspec
import numpy as np

from client_sdk import Collection

from . import cells, counts
from .cells import Cell, RollupPlan
from .counts import BLOCK_SIZE, SparseCounts
from .databases import Database
from .pairs import PairCounter

type CounterIndexes = list[int] | None  # The counters that a report increments; None: a headcount.
type StoredReport = tuple[bytes, Cell, CounterIndexes]  # The first item is the report id.

_MAX_LISTED_COUNTERS = 64
_COUNTER_CHUNK_SIZE = 1 << 20
_REBUILD_CHUNK_SIZE = 10_000
_encode_json = msgspec.json.Encoder().encode
_decode_json = msgspec.json.Decoder(list[int | dict[int, bytes]] | None).decode
# By revision, which is a hash of everything that a PairCounter depends on.
_pair_counter_cache: dict[str, PairCounter] = {}


def add_reports(db: Database, reports: Mapping[bytes, StoredReport], day: str) -> set[bytes]:
    """Store and count the reports that are new, and return their ids."""
    # Every write is in key order, so that replicas cannot deadlock.
    rows = [
        (report_id, cell.id, day, _serialize_counters(db, cell, counters).decode())
        for report_id, cell, counters in map(reports.__getitem__, sorted(reports))
    ]
    # OR IGNORE rules out a failure midway, so SQLite needs no statement journal.
    insert = "INSERT {or_ignore} INTO reports {rows} ON CONFLICT (id) DO NOTHING RETURNING id"
    new_ids = {report_id for (report_id,) in db.execute_with_rows(insert, rows)}
    _update_totals(db, (reports[report_id][1:] for report_id in new_ids), sign=+1)
    return new_ids


def remove_reports(db: Database, name: str, report_ids: Sequence[bytes]) -> tuple[int, int]:
    """Delete reports and subtract their counts. Return the numbers of reports and headcounts."""
    rows = db.execute_with_rows(
        "DELETE FROM reports WHERE id IN ({rows}) RETURNING cell, counters",
        [(report_id,) for report_id in report_ids],
    )
    cell_by_id = cells.read_by_ids(db, name, {cell_id for cell_id, _ in rows})
    removed = [(cell_by_id[cell_id], _deserialize_counters(text)) for cell_id, text in rows]
    _update_totals(db, removed, sign=-1)
    cells.delete_empty(db, cell_by_id.values())
    headcount = sum(counters is None for _, counters in removed)
    return len(removed) - headcount, headcount


def rebuild_counts(db: Database) -> None:
    """Fill empty count and rollup tables from the stored reports."""
    cell_by_id = {row[1]: Cell(*row[:5]) for row in db.execute("SELECT * FROM cells")}
    db.execute("DELETE FROM cells")
    select, last_id = "SELECT id, cell, counters FROM reports WHERE id > ? ORDER BY id LIMIT ?", b""
    while rows := db.execute(select, [last_id, _REBUILD_CHUNK_SIZE]):
        reports = ((cell_by_id[cell_id], _deserialize_counters(text)) for _, cell_id, text in rows)
        _update_totals(db, reports, sign=+1)
        last_id = rows[-1][0]


def get_pair_counter(db: Database, revision: str) -> PairCounter:
    if revision not in _pair_counter_cache:
        [(text,)] = db.execute("SELECT definition FROM revisions WHERE revision = ?", [revision])
        _pair_counter_cache[revision] = PairCounter(Collection.from_dict(json.loads(text)))
    return _pair_counter_cache[revision]


def _update_totals(db: Database, reports: Iterable[tuple[Cell, CounterIndexes]], sign: int) -> None:
    """Add `reports` to every running count, or subtract them if `sign` is -1."""
    reports_by_cell: dict[Cell, list[CounterIndexes]] = defaultdict(list)
    for cell, counters in reports:
        reports_by_cell[cell].append(counters)
    increments = {}
    for cell, cell_reports in reports_by_cell.items():
        headcount = cell_reports.count(None)
        increments[cell] = sign * (len(cell_reports) - headcount), sign * headcount
    cells.add_totals(db, increments)
    # A chunk has one revision and a bounded size, so memory does not grow with the upload.
    chunk: dict[Cell, list[list[int]]] = {}
    chunk_size, revision = 0, ""
    for cell in sorted(reports_by_cell, key=lambda cell: cell[2:]):
        if chunk and (cell.revision != revision or chunk_size > _COUNTER_CHUNK_SIZE):
            _update_answer_counts(db, chunk, sign)
            chunk, chunk_size = {}, 0
        if with_answers := list(filter(None, reports_by_cell[cell])):
            chunk[cell], revision = with_answers, cell.revision
            chunk_size += len(with_answers) * len(with_answers[0]) + BLOCK_SIZE
    if chunk:
        _update_answer_counts(db, chunk, sign)


def _update_answer_counts(
    db: Database, reports_by_cell: Mapping[Cell, list[list[int]]], sign: int
) -> None:
    """Apply one revision's reports to the answer and pair counts of their cells and rollups."""
    reports = list(chain.from_iterable(reports_by_cell.values()))
    cell_sizes = np.fromiter(map(len, reports_by_cell.values()), np.int64)
    report_lengths = np.fromiter(map(len, reports), np.int64)
    counters = np.fromiter(chain.from_iterable(reports), np.int64)
    groups = np.arange(len(cell_sizes), dtype=np.int64).repeat(cell_sizes).repeat(report_lengths)
    keys, totals = np.unique(groups << 32 | counters, return_counts=True)
    plan = RollupPlan.from_cells(reports_by_cell)
    counts.add_counts(db, plan, SparseCounts(keys >> 32, keys & 0xFFFF_FFFF, sign * totals))
    pair_counter = get_pair_counter(db, next(iter(reports_by_cell)).revision)
    if pair_counter.width:
        pair_counts = pair_counter.count_pairs(cell_sizes, report_lengths, counters)
        pair_counter.add_counts(db, plan, sign * pair_counts)


def _serialize_counters(db: Database, cell: Cell, counters: CounterIndexes) -> bytes:
    """Encode counter indexes as a JSON list.

    In a long list only the yes/no counters stay listed, because a crosstab scans for them. The
    others become a final object with one bitmap for each block.
    """
    if counters is None or len(counters) <= _MAX_LISTED_COUNTERS:
        return _encode_json(counters)
    yes_no_counters = get_pair_counter(db, cell.revision).yes_no_counters
    if yes_no_counters.issuperset(counters):  # The loop below would only copy the list.
        return _encode_json([*counters, {}])
    listed_counters: list[object] = []
    bitmaps: dict[int, int] = defaultdict(int)
    for counter in counters:
        if counter in yes_no_counters:
            listed_counters.append(counter)
        else:
            bitmaps[counter // BLOCK_SIZE] |= 1 << counter % BLOCK_SIZE
    blobs = {
        block: bits.to_bytes(-(-bits.bit_length() // 8), "little")
        for block, bits in bitmaps.items()
    }
    return _encode_json([*listed_counters, blobs])


def _deserialize_counters(text: str) -> CounterIndexes:
    counters = _decode_json(text)
    if counters and isinstance(bitmaps := counters[-1], dict):
        counters.pop()
        for block, bitmap in bitmaps.items():
            bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little")
            counters += (block * BLOCK_SIZE + bits.nonzero()[0]).tolist()
    return cast(CounterIndexes, counters)
