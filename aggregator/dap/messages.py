"""The DAP messages between leader and helper, for the fixed-size query type.

Prio3 has one preparation round, so an aggregation job is one request and one response.
"""

import hashlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple, Self

from client_sdk.dap.codec import ByteReader, DecodeError, encode_opaque
from client_sdk.dap.messages import (
    COLLECTOR,
    HELPER,
    HpkeBinding,
    HpkeCiphertext,
    HpkeConfig,
    ReportHeader,
)
from client_sdk.dap.version import AGGREGATE_SHARE_LABEL

HPKE_CONFIG_LIST_MEDIA_TYPE = "application/dap-hpke-config-list"
JOB_INIT_REQ_MEDIA_TYPE = "application/dap-aggregation-job-init-req"
JOB_RESP_MEDIA_TYPE = "application/dap-aggregation-job-resp"
AGGREGATE_SHARE_REQ_MEDIA_TYPE = "application/dap-aggregate-share-req"
AGGREGATE_SHARE_MEDIA_TYPE = "application/dap-aggregate-share"

MAX_JOB_REPORT_COUNT = 10_000
_CONTINUE, _REJECT = 0, 2  # Values of PrepareRespState.
_FIXED_SIZE = 2  # The QueryType.
_EMPTY_AGG_PARAM = encode_opaque(4, b"")  # Prio3 has no aggregation parameter.


class PrepareError(IntEnum):
    """The reason for which the helper rejects one report of a job."""

    BATCH_COLLECTED = 0
    REPORT_REPLAYED = 1
    REPORT_DROPPED = 2
    HPKE_UNKNOWN_CONFIG_ID = 3
    HPKE_DECRYPT_ERROR = 4
    VDAF_PREP_ERROR = 5
    BATCH_SATURATED = 6
    TASK_EXPIRED = 7
    INVALID_MESSAGE = 8
    REPORT_TOO_EARLY = 9


def encode_hpke_config_list(configs: Iterable[HpkeConfig]) -> bytes:
    return encode_opaque(2, b"".join(config.encode() for config in configs))


class PrepareInit(NamedTuple):
    """One report of an aggregation job."""

    header: ReportHeader
    helper_share: HpkeCiphertext
    payload: bytes  # The ping-pong message with the leader's prepare share.

    def encode(self) -> bytes:
        return self.header.encode() + self.helper_share.encode() + encode_opaque(4, self.payload)


class AggregationJobInitReq(NamedTuple):
    """The request that starts an aggregation job."""

    batch_id: bytes
    prepare_inits: list[PrepareInit]

    def encode(self) -> bytes:
        items = b"".join(prepare_init.encode() for prepare_init in self.prepare_inits)
        return _EMPTY_AGG_PARAM + _encode_batch_selector(self.batch_id) + encode_opaque(4, items)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        with ByteReader(data) as reader:
            _read_agg_param(reader)
            batch_id = _read_batch_selector(reader)
            prepare_inits = [
                PrepareInit(
                    ReportHeader.read_from(item),
                    HpkeCiphertext.read_from(item),
                    item.read_opaque(4),
                )
                for item in reader.iter_items(4, MAX_JOB_REPORT_COUNT)
            ]
        if len({prepare_init.header.id for prepare_init in prepare_inits}) < len(prepare_inits):
            raise DecodeError("the aggregation job has a duplicate report id")
        return cls(batch_id, prepare_inits)


class PrepareResp(NamedTuple):
    """The helper's result for one report."""

    report_id: bytes
    outcome: bytes | PrepareError  # The final ping-pong message, or the rejection reason.

    def encode(self) -> bytes:
        if isinstance(self.outcome, PrepareError):
            return self.report_id + bytes([_REJECT, self.outcome])
        return self.report_id + bytes([_CONTINUE]) + encode_opaque(4, self.outcome)

    @classmethod
    def read_from(cls, reader: ByteReader) -> Self:
        report_id, state = reader.read_bytes(16), reader.read_uint(1)
        if state == _CONTINUE:
            return cls(report_id, reader.read_opaque(4))
        if state == _REJECT and (error := reader.read_uint(1)) < len(PrepareError):
            return cls(report_id, PrepareError(error))
        raise DecodeError("a PrepareResp has an unsupported state or error code")


def encode_aggregation_job_resp(responses: Iterable[PrepareResp]) -> bytes:
    return encode_opaque(4, b"".join(response.encode() for response in responses))


def decode_aggregation_job_resp(data: bytes) -> list[PrepareResp]:
    with ByteReader(data) as reader:
        return [PrepareResp.read_from(item) for item in reader.iter_items(4, MAX_JOB_REPORT_COUNT)]


class AggregateShareReq(NamedTuple):
    """The request for a batch's aggregate share. The response is an HpkeCiphertext."""

    batch_id: bytes
    report_count: int
    checksum: bytes

    def encode(self) -> bytes:
        return (
            _encode_batch_selector(self.batch_id)
            + _EMPTY_AGG_PARAM
            + self.report_count.to_bytes(8)
            + self.checksum
        )

    @classmethod
    def decode(cls, data: bytes) -> Self:
        with ByteReader(data) as reader:
            batch_id = _read_batch_selector(reader)
            _read_agg_param(reader)
            return cls(batch_id, reader.read_uint(8), reader.read_bytes(32))


def decode_aggregate_share(data: bytes) -> HpkeCiphertext:
    with ByteReader(data) as reader:
        return HpkeCiphertext.read_from(reader)


def build_aggregate_share_binding(task_id: bytes, batch_id: bytes) -> HpkeBinding:
    """Return the HPKE info and associated data of the helper's aggregate share."""
    info = AGGREGATE_SHARE_LABEL + bytes([HELPER, COLLECTOR])
    return HpkeBinding(info, task_id + _EMPTY_AGG_PARAM + _encode_batch_selector(batch_id))


def compute_checksum(report_ids: Iterable[bytes], previous_checksum: bytes = bytes(32)) -> bytes:
    """Return the checksum of a batch with `previous_checksum` after adding `report_ids`."""
    checksum = int.from_bytes(previous_checksum)
    for report_id in report_ids:
        checksum ^= int.from_bytes(hashlib.sha256(report_id).digest())
    return checksum.to_bytes(32)


def _encode_batch_selector(batch_id: bytes) -> bytes:
    return bytes([_FIXED_SIZE]) + batch_id


def _read_batch_selector(reader: ByteReader) -> bytes:
    if reader.read_uint(1) != _FIXED_SIZE:
        raise DecodeError("the batch's query type is not fixed_size")
    return reader.read_bytes(32)


def _read_agg_param(reader: ByteReader) -> None:
    if reader.read_opaque(4):
        raise DecodeError("Prio3 takes no aggregation parameter")
