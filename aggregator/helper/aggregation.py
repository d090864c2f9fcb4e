"""Runs aggregation jobs and computes aggregate shares, for a leader that may be dishonest.

The privacy proof relies on three invariants of this module:

1. A report is prepared at most once, and so aggregated into at most one batch.
2. All reports of a batch belong to one window, so a batch holds at most one contribution from each
   device. A window is one period, except in an event collection.
3. A batch gets one draw of noise, and no further report after it.

Every response is committed before it is sent, so a retry gets the same bytes on any replica.
"""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from typing import NamedTuple

from client_sdk.collection.schedule import get_utc_date
from client_sdk.collection.task import MIN_BATCH_SIZE, Task
from client_sdk.dap.codec import encode_base64url
from client_sdk.dap.hpke import HpkePublicKey
from client_sdk.dap.messages import HpkeBinding
from client_sdk.vdaf import field128

from ..dap import messages
from ..dap.messages import (
    AggregateShareReq,
    AggregationJobInitReq,
    PrepareError,
    PrepareInit,
    PrepareResp,
)
from ..dap.preparation import prepare_as_helper
from ..dap.problems import DapProblemError
from ..noise.sampling import sample_noise
from .store import BatchRecord, HelperStore, HelperTransaction, JobRecord
from .tasks import TaskContext

logger = logging.getLogger("twocoins.helper")


class _JobPreconditions(NamedTuple):
    """The stored state that determines a job's result."""

    replayed_ids: set[bytes]
    is_collected: bool
    contribution_index: int | None
    migration_time: int | None


@dataclass
class _JobResult:
    """The outcome of preparing a job's reports, not yet stored."""

    responses: list[PrepareResp]
    consumed_ids: list[bytes]
    aggregate_share: list[int]
    contribution_index: int | None


def run_aggregation_job(
    store: HelperStore, context: TaskContext, job_id: bytes, body: bytes
) -> tuple[bytes, Counter[str]]:
    """Return the encoded AggregationJobResp and the report count by outcome (empty on a retry)."""
    request, digest = AggregationJobInitReq.decode(body), hashlib.sha256(body).digest()
    with store.borrow_connection() as db:
        with store.begin_transaction_on(db, "read") as tx:
            stored_job = tx.get_job(context.task_number, job_id)
            preconditions = _read_preconditions(tx, context, request)
        while not stored_job:
            # Optimistic concurrency: prepare without a lock, and repeat on a conflict.
            result = _prepare_reports(context, request.prepare_inits, preconditions)
            with store.begin_transaction_on(db, "write") as tx:
                tx.lock_task(context.task_number)
                assumed, preconditions = preconditions, _read_preconditions(tx, context, request)
                stored_job = tx.get_job(context.task_number, job_id)
                if not stored_job and preconditions == assumed:
                    response = messages.encode_aggregation_job_resp(result.responses)
                    tx.add_job(context.task_number, job_id, JobRecord(digest, response))
                    tx.add_consumed_ids(context.task_number, result.consumed_ids)
                    if not preconditions.is_collected:
                        _merge_into_batch(tx, context, request.batch_id, result)
                    return response, _count_outcomes(result.responses)
    if stored_job.request_digest != digest:
        raise DapProblemError(
            "invalidMessage", "the job id was used for another request", status=409
        )
    return stored_job.response, Counter()


def collect_aggregate_share(
    store: HelperStore, context: TaskContext, body: bytes
) -> tuple[bytes, bool]:
    """Return a batch's encrypted noisy aggregate share, and whether this call drew the noise."""
    request, task = AggregateShareReq.decode(body), context.task
    with store.begin_transaction("write") as tx:
        tx.lock_task(context.task_number)
        batch = tx.get_batch(context.task_number, request.batch_id)
        if not batch:
            raise DapProblemError("batchInvalid", "no aggregation job has used this batch id")
        if batch.report_count < MIN_BATCH_SIZE:
            detail = f"the batch has {batch.report_count} reports; the minimum is {MIN_BATCH_SIZE}"
            raise DapProblemError("invalidBatchSize", detail)
        if (request.report_count, request.checksum) != (batch.report_count, batch.checksum):
            detail = f"report count or checksum differs; the helper's count is {batch.report_count}"
            raise DapProblemError("batchMismatch", detail)
        if batch.is_collected:
            return batch.encrypted_share, False
        noise = sample_noise(task.noise, task.length)
        noisy_share = field128.sum_vectors(
            [_decrypt_open_share(context, request.batch_id, batch), noise]
        )
        binding = messages.build_aggregate_share_binding(task.id, request.batch_id)
        response = (
            HpkePublicKey(task.leader_key)
            .encrypt(field128.encode_vector(noisy_share), binding)
            .encode()
        )
        batch = batch._replace(is_collected=True, encrypted_share=response)
        tx.save_batch(context.task_number, request.batch_id, batch)
    logger.info(
        "collected a batch of %d reports for task %s", batch.report_count, encode_base64url(task.id)
    )
    return response, True


def _read_preconditions(
    tx: HelperTransaction, context: TaskContext, request: AggregationJobInitReq
) -> _JobPreconditions:
    batch = tx.get_batch(context.task_number, request.batch_id) or BatchRecord()
    report_ids = (prepare_init.header.id for prepare_init in request.prepare_inits)
    return _JobPreconditions(
        tx.find_replayed_ids(context.task_number, report_ids),
        batch.is_collected,
        batch.contribution_index,
        batch.migration_time,
    )


def _is_saturated(task: Task, preconditions: _JobPreconditions, period: int) -> bool:
    """Whether the batch has reports of unknown periods, and `period` ended after the migration.

    Before the migration a leader could mix any periods that had ended, so adding one of those
    weakens no guarantee, and lets an honest leader fill the batch.
    """
    if preconditions.migration_time is None or not task.spans_windows:
        return False
    return not task.schedule.has_ended(period, get_utc_date(preconditions.migration_time))


def _prepare_reports(
    context: TaskContext, prepare_inits: Sequence[PrepareInit], preconditions: _JobPreconditions
) -> _JobResult:
    task = context.task
    outcomes: dict[bytes, bytes | PrepareError] = {}
    candidates_by_window: dict[int, list[PrepareInit]] = defaultdict(list)
    # The timestamp is in the HPKE associated data, so a report with a false one fails later.
    get_window = cache(task.get_report_window)
    for prepare_init in prepare_inits:
        report_id, window = prepare_init.header.id, get_window(prepare_init.header.time)
        outcomes[report_id] = PrepareError.REPORT_DROPPED  # Unless its window is the batch's.
        if report_id in preconditions.replayed_ids:
            outcomes[report_id] = PrepareError.REPORT_REPLAYED
        elif preconditions.is_collected:
            outcomes[report_id] = PrepareError.BATCH_COLLECTED
        elif window is not None and _is_saturated(task, preconditions, window):
            outcomes[report_id] = PrepareError.BATCH_SATURATED
        elif window is not None and preconditions.contribution_index in (None, window):
            candidates_by_window[window].append(prepare_init)

    result = _JobResult([], [], [0] * task.length, preconditions.contribution_index)
    for window, candidates in candidates_by_window.items():
        prepared = prepare_as_helper(task, context.private_keys, context.verify_key, candidates)
        report_ids = [candidate.header.id for candidate in candidates]
        outcomes.update(zip(report_ids, prepared.outcomes, strict=True))
        # Valid or not: a second preparation would let the leader probe the report. The
        # rejections above do not depend on its content, so they leave its id unconsumed.
        result.consumed_ids += report_ids
        if any(isinstance(outcome, bytes) for outcome in prepared.outcomes):
            result.aggregate_share, result.contribution_index = prepared.aggregate_share, window
            break
    result.responses = list(starmap(PrepareResp, outcomes.items()))
    return result


def _merge_into_batch(
    tx: HelperTransaction, context: TaskContext, batch_id: bytes, result: _JobResult
) -> None:
    batch = tx.get_batch(context.task_number, batch_id) or BatchRecord()
    valid_ids = [id for id, outcome in result.responses if isinstance(outcome, bytes)]
    shares = [result.aggregate_share]
    if batch.encrypted_share:
        shares.append(_decrypt_open_share(context, batch_id, batch))
    batch = batch._replace(
        report_count=batch.report_count + len(valid_ids),
        checksum=messages.compute_checksum(valid_ids, batch.checksum),
        encrypted_share=_encrypt_open_share(context, batch_id, field128.sum_vectors(shares)),
        contribution_index=result.contribution_index,
    )
    tx.save_batch(context.task_number, batch_id, batch)


def _encrypt_open_share(context: TaskContext, batch_id: bytes, share: list[int]) -> bytes:
    """Encrypt a share that has no noise yet: stale pages and backups outlive the batch."""
    binding = _make_open_share_binding(context, batch_id)
    return (
        HpkePublicKey(context.task_key.public)
        .encrypt(field128.encode_vector(share), binding)
        .encode()
    )


def _decrypt_open_share(context: TaskContext, batch_id: bytes, batch: BatchRecord) -> list[int]:
    ciphertext = messages.decode_aggregate_share(batch.encrypted_share)
    binding = _make_open_share_binding(context, batch_id)
    return field128.decode_vector(context.task_key.decrypt(ciphertext, binding))


def _make_open_share_binding(context: TaskContext, batch_id: bytes) -> HpkeBinding:
    return HpkeBinding(b"twocoins open total", context.task.id + batch_id)  # A stored format.


def _count_outcomes(responses: Iterable[PrepareResp]) -> Counter[str]:
    return Counter(
        outcome.name.lower() if isinstance(outcome, PrepareError) else "accepted"
        for _, outcome in responses
    )
