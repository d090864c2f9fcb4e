"""Stores synthetic DAP batches as if two servers had aggregated them.

Randomized response and both servers' noise are real. Encryption and proofs are skipped, since a
year of them would take many minutes.
"""

import os
from collections import Counter
from collections.abc import Mapping
from datetime import date

import numpy as np
from numpy.random import Generator

from aggregator.noise.simulated import simulate_noise_sums
from aggregator.noise.vectorized import Array, randomize_codes
from aggregator.storage import cells
from aggregator.storage.cells import Cell
from aggregator.storage.queues import PendingBatch, ReportQueues
from aggregator.storage.store import Store
from aggregator.storage.waiting import ALL_REPORTS
from client_sdk import Collection
from client_sdk.collection.trust_model.dap import SERVER_COUNT


def store_batch(
    store: Store,
    collection: Collection,
    codes: Mapping[str, Array],
    period: int,
    day: date,
    rng: Generator,
    segments: Mapping[str, str] = frozendict(),
) -> None:
    """Store one collected batch of reports on `period`, closed on `day`.

    Args:
        store: A database in which `collection` is registered.
        collection: A collection in DAP mode.
        codes: Each device's true answer, by attribute.
        period: The period of the reports.
        day: The day on which the batch closed. Events arrived in the period before its own.
        rng: The source of all randomness.
        segments: The values that all the reports have. They must all be in the helper's `split`.
    """
    task, schedule = collection.get_task(), collection.schedule
    answers, report_count = (
        randomize_codes(collection, codes, rng.bytes),
        len(next(iter(codes.values()))),
    )
    counts = [answers[name].count_counters(collection.attributes[name]) for name in sorted(answers)]
    totals = np.concatenate(counts)[task.counter_indexes]
    totals += simulate_noise_sums(task.noise, SERVER_COUNT, totals.shape, rng)

    cell = Cell.from_values(
        collection.name, collection.revision, schedule.format_period(period), segments
    )
    first_period = task.windows.get_window_periods(task.windows.get_window_index(period))[0]
    batch = PendingBatch(
        os.urandom(32), task.id, schedule.format_period(first_period), [dict(segments)], str(day)
    )
    batch.cell_counts = Counter({cell.id: report_count})
    arrival_period = (
        schedule.format_period(schedule.get_period_index(day) - 1) if task.max_events else None
    )
    with store.begin_transaction("write") as tx:
        queues = ReportQueues(tx.db)
        cells.add_totals(tx.db, {cell: (report_count, 0)})
        # A cell is known to the leader only once a report has passed through its queue.
        queues.add_reports([(b"", cell, os.urandom(16))], str(day))
        queues.take_reports([cell], ALL_REPORTS, 1)
        queues.add_batch(collection.name, batch)
        queues.close_batch(batch, day, is_final=not task.max_events, arrival_period=arrival_period)
        queues.store_result(batch, totals.tolist())
