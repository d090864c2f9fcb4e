"""Runs a batch group's aggregation jobs with the helper, and collects its closed batches.

Every step is idempotent, so this replica can repeat it after a kill, or another can run it
concurrently. A job is stored before it is sent, and only the transaction that deletes it adds its
output shares to the batch.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import NamedTuple

from ..dap.messages import AggregateShareReq, AggregationJobInitReq, PrepareError, PrepareResp
from ..storage.cells import Cell
from ..storage.queues import PendingBatch, StoredJob
from ..storage.waiting import REPORT_ID_SIZE, ReportFilter, WaitingRow
from .batch_group import BatchGroup, GroupState, LeaderTransaction
from .batch_scheduler import BatchScheduler
from .helper_client import HelperClient, HelperRefusedError
from .metrics import LeaderMetrics
from .partitioning import Assignment, compute_min_valid_count
from .vdaf import LeaderVdaf, PreparedReport

MAX_JOB_REPORTS = 500
_MAX_JOB_BYTES = 4 << 20
# The helper takes no more reports into this batch, so they can go into another.
_BATCH_ERRORS = (PrepareError.BATCH_COLLECTED, PrepareError.BATCH_SATURATED)
# The helper's record of the batch differs from ours, as when it has lost its database.
_UNKNOWN_BATCH_CODES = ("batchInvalid", "invalidBatchSize")


class _SentJob(NamedTuple):
    job: StoredJob
    prepared: list[PreparedReport]  # Those of the job's reports that the leader did not reject.
    responses: Future[list[PrepareResp]]


class AggregationDriver:
    """Drives one batch group for one round of work."""

    def __init__(
        self,
        scheduler: BatchScheduler,
        group: BatchGroup,
        vdaf: LeaderVdaf,
        client: HelperClient,
        metrics: LeaderMetrics,
    ) -> None:
        self._scheduler, self._group, self._name = scheduler, group, scheduler.name
        self._vdaf, self._client, self._metrics = vdaf, client, metrics
        self._job_size = min(MAX_JOB_REPORTS, _MAX_JOB_BYTES // vdaf.input_share_size)
        self._is_forced = False
        self._drained_cells: set[Cell] = set()
        self._new_batch_ids: set[bytes] = set()  # Opened by this driver.
        self._probed_batch_ids: set[bytes] = set()
        self._probe_job_ids: set[bytes] = set()
        self._rejected_count = 0

    def aggregate_reports(self) -> None:
        """Run jobs until no report can be assigned, then close the batches that are due."""
        while True:
            with self._scheduler.begin_write() as tx:
                state = self._scheduler.load_group(tx, self._group)
                # A batch that replaces a forced one is forced too.
                self._is_forced = state.is_forced = state.is_forced or self._is_forced
                jobs: Iterable[StoredJob] = [
                    job for batch in state.batches for job in tx.queues.list_jobs(batch)
                ]
                if not jobs:
                    if not (assignment := state.plan_assignment(self._drained_cells)):
                        return state.close_batches()
                    jobs = self._create_jobs(tx, state, assignment)
            self._run_jobs(jobs)

    def collect_batches(self) -> None:
        """Collect every closed batch. If the helper refuses some, raise the last refusal."""
        with self._scheduler.begin_write() as tx:
            batches = self._scheduler.load_group(tx, self._group).batches
            closed = [b for b in batches if b.is_closed and not tx.queues.has_jobs(b)]
        refusal = None
        for batch in closed:
            try:
                self._collect_batch(batch)
            except HelperRefusedError as error:
                refusal = error
                if error.code in _UNKNOWN_BATCH_CODES:
                    self._scheduler.abandon_if_expired(batch)
        if refusal:
            raise refusal

    def _collect_batch(self, batch: PendingBatch) -> None:
        if batch.missing_count:  # It was closed because it diverged from the helper's record.
            return self._abandon_batch(batch)
        request = AggregateShareReq(batch.id, batch.report_count, batch.checksum)
        try:
            helper_share = self._client.get_aggregate_share(request)
        except HelperRefusedError as error:
            if error.code != "batchMismatch":
                raise
            return self._abandon_batch(batch)  # The two servers can never agree on it.
        aggregate_result = self._vdaf.unshard(batch, helper_share)
        with self._scheduler.begin_write() as tx:
            is_first = tx.queues.store_result(batch, aggregate_result)
        self._metrics.count_reports(self._name, {"counted": batch.report_count * is_first})

    def _abandon_batch(self, batch: PendingBatch) -> None:
        with self._scheduler.begin_write() as tx:
            if current := tx.queues.get_pending_batch(batch.id):
                tx.queues.abandon_batch(current)

    def _create_jobs(
        self, tx: LeaderTransaction, state: GroupState, assignment: Assignment
    ) -> Iterable[StoredJob]:
        """Store the assignment's first job now. Any others are stored as they are iterated."""
        batch = state.apply_assignment(assignment)
        take_reports = partial(tx.queues.take_reports, assignment.cells, state.report_filter)
        if not assignment.batch:
            self._new_batch_ids.add(batch.id)
        if batch.id not in self._new_batch_ids | self._probed_batch_ids:
            # After a restore from a backup, the helper may be ahead of this database. One report
            # detects that, where a whole job would be lost with the batch.
            job = _store_job(tx, batch, take_reports(1, order="day"))
            self._probed_batch_ids.add(batch.id)
            self._probe_job_ids.add(job.id)
            return [job]
        if assignment.max_count is not None:
            # Grow with the rejections, or a flood of invalid reports would go one to a job.
            job_size = min(assignment.max_count + self._rejected_count // 10, self._job_size)
            population_size = assignment.population_size
            rows = take_reports(job_size, order="random()" if population_size else "position")
            return [_store_job(tx, batch, rows, population_size)]
        rows = take_reports(self._job_size)
        later_jobs = self._drain_cells(batch.id, rows, assignment.cells, state.report_filter)
        return chain([_store_job(tx, batch, rows)], later_jobs)

    def _drain_cells(
        self, batch_id: bytes, rows: list[WaitingRow], cells: list[Cell], eligible: ReportFilter
    ) -> Iterator[StoredJob]:
        """Yield the jobs that follow the one with `rows`, in one pass over the queue."""
        while len(rows) == self._job_size:
            with self._scheduler.begin_write() as tx:
                batch = tx.queues.get_pending_batch(batch_id)
                if not batch or batch.is_closed:
                    return
                rows = tx.queues.take_reports(
                    cells, eligible, self._job_size, after_position=rows[-1].position
                )
                job = _store_job(tx, batch, rows)
            yield job
        self._drained_cells.update(cells)

    def _run_jobs(self, jobs: Iterable[StoredJob]) -> None:
        """Prepare each job while the helper processes the previous one."""
        previous = None
        for job in jobs:
            prepared = self._vdaf.prepare_reports(job.reports)
            if previous:
                previous.responses.result()  # The helper gets one job at a time.
            sent = _SentJob(job, prepared, self._send_job(job, prepared))
            if previous:
                self._finish_job(previous)
            previous = sent
        if previous:
            self._finish_job(previous)

    def _send_job(
        self, job: StoredJob, prepared: list[PreparedReport]
    ) -> Future[list[PrepareResp]]:
        request = AggregationJobInitReq(job.batch.id, [report.prepare_init for report in prepared])
        responses: Future[list[PrepareResp]] = Future()

        def send_request() -> None:
            try:
                responses.set_result(self._client.run_job(job.id, request) if prepared else [])
            except Exception as error:
                responses.set_exception(error)

        # A daemon thread: a stopping server would have to wait for an executor's thread.
        threading.Thread(target=send_request, name="aggregation-job", daemon=True).start()
        return responses

    def _finish_job(self, sent: _SentJob) -> None:
        job, responses = sent.job, sent.responses.result()
        valid = self._vdaf.finish_reports(sent.prepared, responses)
        errors = {key: result for key, result in responses if isinstance(result, PrepareError)}
        requeued = [r for r in job.reports if errors.get(r[1][:REPORT_ID_SIZE]) in _BATCH_ERRORS]
        if requeued and job.batch.id in self._new_batch_ids and not job.batch.report_count:
            raise HelperRefusedError(
                f"Helper rejected new batch {job.batch.id.hex()} as already collected."
            )
        rejected = Counter(cell_id for cell_id, _ in job.reports)
        rejected -= Counter([report.cell_id for report in valid] + [r[0] for r in requeued])
        is_replayed = (
            job.id in self._probe_job_ids and PrepareError.REPORT_REPLAYED in errors.values()
        )
        with self._scheduler.begin_write() as tx:
            batch = tx.queues.get_pending_batch(job.batch.id)
            if not batch or not tx.queues.delete_job(job.id):
                return
            tx.queues.reject_reports(rejected)
            tx.queues.requeue_reports(requeued, batch.day)
            # A batch that has diverged takes no more reports: they would be lost with it.
            if requeued or (is_replayed and batch.report_count):
                batch.is_closed, batch.is_idle = True, False
                self._drained_cells.clear()
            if job.population_size:
                counts = job.population_size, len(job.reports), len(valid)
                batch.min_valid_count = compute_min_valid_count(*counts)
            self._vdaf.aggregate_reports(batch, valid)
            tx.queues.update_batch(batch)
            tx.state.request_erasure(self._name)
            if rejected:
                today = str(tx.state.get_clock(self._name).trusted_date)
                key = self._name, "failed_aggregation"
                tx.store.record_upload_outcomes({key: rejected.total()}, today)
        self._rejected_count += rejected.total()
        outcomes = Counter(error.name.lower() for error in errors.values())
        outcomes["rejected_by_leader"] = len(job.reports) - len(sent.prepared)
        self._metrics.count_reports(self._name, outcomes)
        self._metrics.count_seed_mismatches(self._name, sum(r.has_seed_mismatch for r in valid))


def _store_job(
    tx: LeaderTransaction, batch: PendingBatch, rows: list[WaitingRow], population_size: int = 0
) -> StoredJob:
    reports = [(row.cell_id, row.data) for row in rows]
    job = StoredJob(os.urandom(16), batch, reports, population_size)
    tx.queues.add_job(job)
    return job
