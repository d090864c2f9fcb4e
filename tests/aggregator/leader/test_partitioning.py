"""The assignment of waiting reports to batches, without a database or a helper."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import hypergeom

from aggregator.leader.partitioning import compute_min_valid_count, plan_assignment
from aggregator.storage.cells import Cell
from aggregator.storage.queues import PendingBatch


def assign_all_reports(reports, rng):
    """Apply assignments to a list of (cell, is valid) pairs. Return the batches."""
    batches = []
    rng.shuffle(reports)
    while assignment := plan_assignment(batches, Counter(cell for cell, _ in reports), ["os"]):
        if not (batch := assignment.batch):
            batches.append(batch := PendingBatch(b"", b"", "once", [], ""))
        batch.partitions += assignment.new_partitions
        job = [report for report in reports if report[0] in assignment.cells]
        del job[assignment.max_count or len(job) :]
        valid_cell_ids = [cell.id for cell, is_valid in job if is_valid]
        if assignment.population_size:
            counts = assignment.population_size, len(job), len(valid_cell_ids)
            batch.min_valid_count = compute_min_valid_count(*counts)
        batch.cell_counts.update(valid_cell_ids)
        for report in job:
            reports.remove(report)
    return batches


PARTITION_SIZES = st.tuples(st.integers(0, 320), st.sampled_from([0, 0, 5, 100, 300]))


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(PARTITION_SIZES, min_size=1, max_size=4), st.integers())
def test_plan_assignment_puts_every_valid_report_in_collectable_batch(partition_sizes, seed):
    """It fails with probability under 1e-6: 800 samples, each wrong with probability 1e-9."""
    reports = []
    for index, (valid_count, invalid_count) in enumerate(partition_sizes):
        cell = Cell.from_values("app", "revision", "once", {"os": str(index)})
        reports += [(cell, True)] * valid_count + [(cell, False)] * invalid_count
    batch_sizes = [batch.report_count for batch in assign_all_reports(reports, random.Random(seed))]
    total = sum(valid_count for valid_count, _ in partition_sizes)
    assert sum(batch_sizes) == total
    assert total < 100 or min(batch_sizes) >= 100


@pytest.mark.parametrize(
    "counts", [(240, 100, 100), (5000, 99, 60), (10**7, 100, 97), (90, 90, 80)]
)
def test_compute_min_valid_count_matches_scipy(counts):
    population_size, sample_size, valid_count = counts
    bound = compute_min_valid_count(*counts)
    below, at = hypergeom.sf(valid_count - 1, population_size, [bound - 1, bound], sample_size)
    assert below <= 1e-9 < at
