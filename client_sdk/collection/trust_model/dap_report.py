"""Builds a DAP report: two input shares of the randomized answers, each encrypted to one server."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...dap.hpke import HpkePublicKey
from ...dap.messages import (
    HELPER,
    LEADER,
    REPORT_ID_SIZE,
    REPORT_MEDIA_TYPE,
    DapReport,
    HpkeCiphertext,
    ReportHeader,
    build_input_share_binding,
    build_upload_path,
    encode_plaintext_input_share,
)
from ...privacy.attribute_types import Answer
from ...protocol import UploadRequest
from ...vdaf.prio3 import Prio3
from ..task import Task

if TYPE_CHECKING:
    from ..collection import Collection


def build_dap_request(
    collection: Collection, answers: Mapping[str, Answer], period: int, segments: Mapping[str, str]
) -> UploadRequest:
    """Return the upload request for `answers`, which are already randomized."""
    task = collection.get_task().get_period_task(period)
    measurement = task.encode_measurement(collection.get_counter_indexes(answers))
    # Every device sends the same timestamp, so it reveals only the period.
    report = shard_and_encrypt(task, measurement, collection.schedule.get_timestamp(period))
    path = build_upload_path(task.id, collection.revision, segments)
    return UploadRequest("PUT", path, REPORT_MEDIA_TYPE, report.encode())


def shard_and_encrypt(task: Task, measurement: Sequence[int], time: int) -> DapReport:
    """Return a report with a new random id. Its size depends only on the task."""
    report_id = os.urandom(REPORT_ID_SIZE)
    shares = Prio3(task.length, task.chunk_length).shard(measurement, report_id)
    header = ReportHeader(report_id, time, shares.public)

    def encrypt_share(share: bytes, key: str, role: int) -> HpkeCiphertext:
        binding = build_input_share_binding(task.id, header, role)
        return HpkePublicKey(key).encrypt(encode_plaintext_input_share(share), binding)

    return DapReport(
        header,
        encrypt_share(shares.leader, task.leader_key, LEADER),
        encrypt_share(shares.helper, task.helper_key, HELPER),
    )
