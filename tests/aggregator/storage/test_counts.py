"""Running counts, rollups and pair counts equal a direct count of the stored reports."""

import json
import random
from collections import Counter
from itertools import product

import numpy as np
import pytest
from support.common import make_collection
from support.servers import ALL_ATTRIBUTE_TYPES, PAST_SCHEDULE, dump_tables

from aggregator.storage import counts, reports
from aggregator.storage.catalog import Catalog
from aggregator.storage.cells import Cell, RollupPlan, add_totals, read_records, read_totals
from aggregator.storage.store import Store

SEGMENTS = {"os": ["linux", "mac"], "channel": ["beta"]}
WIDE = {"font": {"choices": [f"f{n}" for n in range(1024)]}}
YES_NO = {f"a{n:02}": "Has it" for n in range(70)}
ALL_ASKED = PAST_SCHEDULE | {"epsilon": 40, "budget": 480}
SHAPES = {
    "all types": make_collection(ALL_ATTRIBUTE_TYPES, segments=SEGMENTS, **ALL_ASKED),
    "clipped set": make_collection(
        {"commands": {"any_of": [f"c{n}" for n in range(80)], "max_labels": 3}, "a": "A", "b": "B"},
        **PAST_SCHEDULE | {"epsilon": 2, "period": "quarter"},
    ),
    "sampled": make_collection(20, segments={"os": ["linux"]}, **PAST_SCHEDULE),
    "bitmaps": make_collection(
        WIDE | {"dark": "Dark", "sync": "Sync"}, **PAST_SCHEDULE | {"epsilon": 2}
    ),
    "scanned": make_collection(YES_NO, segments=SEGMENTS, **PAST_SCHEDULE | {"epsilon": 8}),
    "long and scanned": make_collection(YES_NO, segments=SEGMENTS),
}


def make_synthetic_reports(source, count):
    """Return reports by id. About a tenth are headcounts."""
    rng, result = random.Random(count), {}
    for _ in range(count):
        segments = {name: rng.choice(values) for name, values in source.segments.items()}
        period = source.schedule.format_period(rng.randrange(2))
        counters = source.get_counter_indexes(source.randomize({})) if rng.random() < 0.9 else None
        report_id = rng.randbytes(16)
        result[report_id] = (
            report_id,
            Cell.from_values(source.name, source.revision, period, segments),
            counters,
        )
    return result


def open_store(db, *sources):
    Catalog(sources).register_collections(store := Store(db))
    return store


def is_contained_in(cell, rollup):
    has_segments = json.loads(rollup.segments).items() <= json.loads(cell.segments).items()
    return has_segments and (cell.revision, cell.period) == (rollup.revision, rollup.period)


def assert_counts(store, source, stored):
    a, b = source.groups[0].names[-1], source.groups[0].names[0]
    start = source.counter_layout.offsets
    with store.begin_transaction() as tx:
        for by in (None, [], ["os"], ["channel"], ["os", "channel"], ["unknown"]):
            cells = tx.get_report_counts("app", by)
            headcounts = read_totals(tx.db, "app", by, "heads")
            assert sum(cells.values()) + sum(headcounts.values()) == len(stored)
            for cell, n in headcounts.items():
                assert n == sum(
                    is_contained_in(c, cell) and indexes is None for _, c, indexes in stored
                )
            sums, pairs = tx.sum_counters([*cells]), tx.get_pair_counts(source, [*cells], a, b)
            for index, (cell, n) in enumerate(cells.items()):
                assert set(by or ()) & source.segments.keys() <= json.loads(cell.segments).keys()
                cell_reports = [
                    indexes for _, c, indexes in stored if indexes and is_contained_in(c, cell)
                ]
                in_group = sums.groups == index
                assert n == len(cell_reports)
                assert dict(
                    zip(sums.counters[in_group], sums.counts[in_group], strict=True)
                ) == Counter(counter for indexes in cell_reports for counter in indexes)
                for i, j in product((0, 1), repeat=2):
                    both = {start[a] + i, start[b] + j}
                    assert pairs[index, i, j] == sum(
                        both.issubset(indexes) for indexes in cell_reports
                    )


@pytest.mark.parametrize("shape", SHAPES)
def test_counts_match_reports_after_insert_and_delete(db, shape, monkeypatch):
    monkeypatch.setattr(reports, "_COUNTER_CHUNK_SIZE", 5000)
    monkeypatch.setattr(counts, "_CELL_CHUNK_SIZE", 3)
    monkeypatch.setattr(counts, "_MAX_UNSUMMED_ENTRIES", 10)
    monkeypatch.setattr(counts, "_MAX_ROW_ENTRIES", 12)
    source = SHAPES[shape]
    store, first, second = (
        open_store(db, source),
        make_synthetic_reports(source, 31),
        make_synthetic_reports(source, 90),
    )
    empty = dump_tables(db)
    with store.begin_transaction("write") as tx:
        assert tx.add_reports(first, "2030-01-01") == first.keys()
        assert tx.add_reports(first | second, "2030-01-02") == second.keys()
    assert_counts(store, source, [*first.values(), *second.values()])
    with store.begin_transaction("write") as tx:
        reports.remove_reports(tx.db, "app", [*first])
    assert_counts(store, source, second.values())
    with store.begin_transaction("write") as tx:
        reports.remove_reports(tx.db, "app", [*second])
    assert dump_tables(db) == empty


def test_sum_counters_filters_by_group_and_range(db):
    source = SHAPES["all types"]
    store, stored = open_store(db, source), make_synthetic_reports(source, 200)
    counter_ranges = [
        range(1, 3),
        range(2, 5),
        range(900, 2_000_000),
        range(source.counter_layout.counter_count - 3, 1 << 30),
    ]
    with store.begin_transaction("write") as tx:
        tx.add_reports(stored, "2030-01-01")
        cells = [*tx.get_report_counts("app")]
        result = tx.sum_counters(
            cells, [7 * (cell.period == "2020-01") for cell in cells], counter_ranges
        )
        assert not len(tx.sum_counters(cells, None, []).counts) and not len(
            tx.sum_counters([]).counts
        )
    assert {(group, counter): n for group, counter, n in zip(*result, strict=True)} == Counter(
        (7 * (cell.period == "2020-01"), counter)
        for _, cell, indexes in stored.values()
        for counter in indexes or ()
        if any(counter in span for span in counter_ranges)
    )


def test_sparse_counts_share_rows_through_splits_and_deletions(db):
    rng, store, expected = np.random.default_rng(0), Store(db), Counter()
    cell = Cell.from_values("app", "0", "once", {})

    def add_and_check(tx, increments):
        counters, steps = np.array(sorted(increments.items())).T
        plan = RollupPlan.from_cells([cell])
        counts.add_counts(tx.db, plan, counts.SparseCounts(0 * counters, counters, steps))
        expected.update(increments)
        for span in (range(1 << 22), range(*np.sort(rng.integers(1 << 22, size=2)))):
            _, counters, sums = tx.sum_counters([cell], None, [span])
            assert dict(zip(counters.tolist(), sums.tolist(), strict=True)) == {
                counter: n for counter, n in expected.items() if n and counter in span
            }
        return tx.db.execute("SELECT count(*) FROM counts")[0][0]

    with store.begin_transaction("write") as tx:
        for size in (1, 255, 1, 40, 2000, 3):
            row_count = add_and_check(tx, Counter(rng.integers(1 << 22, size=size).tolist()))
            assert row_count <= 1 + len(expected) // 100
        add_and_check(tx, {counter: -n for counter, n in expected.items() if counter < 1 << 21})
        add_and_check(tx, {5: 70_000, 1 << 20: 1})
        assert add_and_check(tx, {counter: -n for counter, n in expected.items() if n}) == 0


def test_merge_sparse_rows_keeps_the_counts_of_schema_2(db):
    cell = Cell.from_values("app", "0", "once", {})
    rows = [(cell.id, block, b"\x03\x00", b"\x07") for block in range(2, 200)]
    with Store(db).begin_transaction("write") as tx:
        tx.db.execute_with_rows("INSERT INTO counts {rows}", rows)
        counts.merge_sparse_rows(tx.db)
        assert tx.db.execute("SELECT count(*) FROM counts") == [(1,)]
        _, counters, sums = tx.sum_counters([cell])
    assert counters.tolist() == [1024 * block + 3 for block in range(2, 200)] and set(sums) == {7}


@pytest.mark.parametrize("value", ["linux", "other", "中文", '100%_"a"\\'])
def test_filters_keep_every_matching_cell(db, value):
    segments = [{"os": os, "channel": "beta"} for os in (value, "mac")] + [{"channel": "beta"}]
    stored = [Cell.from_values("app", "0", "once", values) for values in segments]
    with Store(db).begin_transaction("write") as tx:
        add_totals(tx.db, dict.fromkeys(stored, (1, 0)))
        records = read_records(tx.db, "app", None, "reports", {"os": [value], "channel": ["beta"]})
    assert {Cell(*r[:-1]) for r in records} == set(stored if value == "other" else stored[:1])


def test_rollups_include_revision_without_segment(db):
    old, new = make_collection(**PAST_SCHEDULE), make_collection(segments=SEGMENTS, **PAST_SCHEDULE)
    with open_store(db, old, new).begin_transaction("write") as tx:
        tx.add_reports(
            make_synthetic_reports(old, 40) | make_synthetic_reports(new, 50), "2030-01-01"
        )
        split = tx.get_report_counts("app", ["os"])
        assert (
            sum(split.values())
            == sum(tx.get_report_counts("app").values())
            == sum(tx.count_reports_by_revision().values())
        )
    assert {cell.segments for cell in split if cell.revision == old.revision} == {"{}"}


def test_counts_round_trip_at_every_integer_width(db):
    source = make_collection(2)
    cell, total = Cell.from_values("app", source.revision, "once", {}), 0
    plan = RollupPlan.from_cells([cell])
    with open_store(db, source).begin_transaction("write") as tx:
        pairs = reports.get_pair_counter(tx.db, source.revision)
        for step in (127, 1, 32_639, 1, 2**31 - 32_769, 1, -(2**31) + 1):
            total += step
            counts.add_counts(tx.db, plan, counts.SparseCounts(*np.array([[0], [3], [step]])))
            pairs.add_counts(tx.db, plan, np.array([[0, step, 0, 0]], np.int32))
            assert tx.sum_counters([cell]).counts.tolist() == [total]
            assert tx.get_pair_counts(source, [cell], "a000", "a001").tolist() == [
                [[0, total], [0, 0]]
            ]


def test_wide_choice_report_uses_under_one_kilobyte(tmp_path):
    source = make_collection(WIDE, epsilon=1, segments={s: list("abcd") for s in "xyz"})
    randomized = [source.get_counter_indexes(source.randomize({})) for _ in range(50)]
    cells = [
        Cell.from_values("app", source.revision, "once", dict(zip("xyz", values, strict=True)))
        for values in product(*source.segments.values())
    ]
    ids = [random.randbytes(16) for _ in range(10 * len(cells))]
    stored = {
        report_id: (report_id, cells[n // 10], randomized[n % 50])
        for n, report_id in enumerate(ids)
    }
    with open_store(tmp_path / "db", source).begin_transaction("write") as tx:
        for report_id in ids[:300]:  # In random order, which leaves pages partly empty.
            tx.add_reports({report_id: stored[report_id]}, "2030-01-01")
        tx.add_reports(stored, "2030-01-01")
    assert (tmp_path / "db").stat().st_size < 1000 * len(ids)
