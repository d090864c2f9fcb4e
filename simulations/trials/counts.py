"""Runs the aggregator's estimator on simulated counts, with one row of counts per trial."""

from collections.abc import Mapping

import numpy as np
from numpy.random import Generator

from aggregator.estimation.counts import BatchAggregates, ReportCounts
from aggregator.estimation.estimator import estimate_attributes
from aggregator.estimation.rows import AttributeEstimates
from aggregator.noise.simulated import simulate_noise_sums
from aggregator.noise.vectorized import Array
from client_sdk import Collection
from client_sdk.collection.trust_model.dap import SERVER_COUNT


def estimate_counts(
    collection: Collection, attribute_name: str, counts: Array, candidates: list[str] | None = None
) -> AttributeEstimates:
    """Estimate from one attribute's counters, as in local mode."""
    table = ReportCounts.from_table(collection, counts, collection.schedule.get_sampling_weight(0))
    offset = collection.counter_layout.offsets[attribute_name]
    table = table._replace(counter=table.counter + offset)
    attributes = {attribute_name: collection.attributes[attribute_name]}
    return estimate_attributes(attributes, [table], len(counts), candidates=candidates)[0]


def estimate_batches(
    report_counts: Mapping[Collection, int],
    attribute_name: str,
    counts: Array,
    batch_count: int,
    rng: Generator,
    candidates: list[str] | None = None,
) -> AttributeEstimates:
    """Estimate as in DAP mode, after both servers add noise to each of `batch_count` batches.

    `report_counts` has the reports under each revision of one task, with the newest last.
    """
    *_, newest = report_counts
    task, attribute, trial_count = newest.get_task(), newest.attributes[attribute_name], len(counts)
    counters = np.array(task.counter_indexes) - newest.counter_layout.offsets[attribute_name]
    entries = np.flatnonzero((counters >= 0) & (counters < attribute.counter_count))
    totals = np.zeros((batch_count, trial_count, task.length), np.int64)
    shape = batch_count, trial_count, len(entries)
    totals[..., entries] = simulate_noise_sums(task.noise, SERVER_COUNT, shape, rng)
    # Batches are summed before debiasing, so the first can hold all the true counts.
    totals[0][:, entries] += counts[:, counters[entries]]
    batches, trials = np.indices((batch_count, trial_count)).reshape(2, -1)
    sizes = {
        revision: (count + batches) // batch_count for revision, count in report_counts.items()
    }
    aggregates = BatchAggregates(sizes, totals.reshape(-1, task.length), trials)
    return estimate_attributes(
        {attribute_name: attribute}, [aggregates], trial_count, candidates=candidates
    )[0]
