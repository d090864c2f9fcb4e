"""Decrypts and prepares the reports of an aggregation job, for either server. No I/O."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import batched, chain
from typing import NamedTuple

from client_sdk.collection.task import Task
from client_sdk.dap.codec import DecodeError
from client_sdk.dap.hpke import DecryptionError, HpkePrivateKey
from client_sdk.dap.messages import (
    HELPER,
    LEADER,
    DapReport,
    HpkeCiphertext,
    ReportHeader,
    build_input_share_binding,
    decode_plaintext_input_share,
)
from client_sdk.vdaf.field128 import decode_vector

from . import workers
from .field128 import sum_encoded_vectors
from .messages import PrepareError, PrepareInit
from .prio3 import HelperOutput, LeaderState, ReportShare, VectorizedPrio3

# A report's fixed cost, mostly HPKE, is about that of this many vector entries.
_REPORT_COST_IN_ENTRIES = 1024
_MIN_PARALLEL_COST = 250 * _REPORT_COST_IN_ENTRIES
_BLOCK_COST = (
    192 * _REPORT_COST_IN_ENTRIES
)  # Bounds memory; smaller blocks pay more per numpy call.

_get_vdaf = lru_cache(maxsize=8)(VectorizedPrio3)


class HelperResult(NamedTuple):
    """The helper's outcome for each report, and the sum of the valid reports' output shares."""

    outcomes: list[bytes | PrepareError]
    aggregate_share: list[int]


class _Parameters(NamedTuple):
    """What a worker process needs of a task and its keys."""

    task_id: bytes
    length: int
    chunk_length: int
    verify_key: bytes
    secrets_by_config_id: dict[int, bytes]

    def load_keys(self) -> dict[int, HpkePrivateKey]:
        items = self.secrets_by_config_id.items()
        return {config_id: HpkePrivateKey(config_id, secret) for config_id, secret in items}

    def split_blocks[T](self, items: Sequence[T]) -> Iterable[Sequence[T]]:
        return batched(items, _BLOCK_COST // (_REPORT_COST_IN_ENTRIES + self.length), strict=False)


def prepare_as_leader(
    task: Task, key: HpkePrivateKey, verify_key: bytes, reports: Sequence[DapReport]
) -> list[LeaderState | None]:
    """Return each report's state, or None if it is invalid. The result is deterministic."""
    return [*chain(*_run_job(_prepare_leader_chunk, task, [key], verify_key, reports))]


def prepare_as_helper(
    task: Task,
    keys: Iterable[HpkePrivateKey],
    verify_key: bytes,
    prepare_inits: Sequence[PrepareInit],
) -> HelperResult:
    """Prepare and aggregate reports. Of `keys` that share a config id, the last is used."""
    outcomes, shares = zip(
        *_run_job(_prepare_helper_chunk, task, keys, verify_key, prepare_inits), strict=True
    )
    return HelperResult(
        [*chain(*outcomes)], decode_vector(sum_encoded_vectors(shares, task.length))
    )


def _run_job[T, R](
    prepare_chunk: Callable[[_Parameters, Sequence[T]], R],
    task: Task,
    keys: Iterable[HpkePrivateKey],
    verify_key: bytes,
    items: Sequence[T],
) -> list[R]:
    secrets = {key.config.id: key.secret for key in keys}
    parameters = _Parameters(task.id, task.length, task.chunk_length, verify_key, secrets)
    if len(items) * (_REPORT_COST_IN_ENTRIES + task.length) < _MIN_PARALLEL_COST:
        return [prepare_chunk(parameters, items)]
    return workers.map_chunks(partial(prepare_chunk, parameters), items)


def _prepare_leader_chunk(
    parameters: _Parameters, reports: Sequence[DapReport]
) -> list[LeaderState | None]:
    vdaf, keys = _get_vdaf(parameters.length, parameters.chunk_length), parameters.load_keys()
    states = []
    for block in parameters.split_blocks(reports):
        shares = [
            _decrypt_share(parameters.task_id, keys, LEADER, header, ciphertext)[0]
            for header, ciphertext, _ in block
        ]
        states += vdaf.leader_init(parameters.verify_key, shares)
    return states


def _prepare_helper_chunk(
    parameters: _Parameters, prepare_inits: Sequence[PrepareInit]
) -> tuple[list[bytes | PrepareError], bytes]:
    vdaf, keys = _get_vdaf(parameters.length, parameters.chunk_length), parameters.load_keys()
    outcomes: list[bytes | PrepareError] = []
    aggregate_share = sum_encoded_vectors([], parameters.length)
    for block in parameters.split_blocks(prepare_inits):
        decrypted = [
            _decrypt_share(parameters.task_id, keys, HELPER, header, ciphertext)
            for header, ciphertext, _ in block
        ]
        shares, messages = [share for share, _ in decrypted], [item.payload for item in block]
        outputs = vdaf.helper_init(parameters.verify_key, shares, messages)
        output_shares = [aggregate_share]
        for (_, error), output in zip(decrypted, outputs, strict=True):
            if isinstance(output, HelperOutput):
                output_shares.append(output.output_share)
                outcomes.append(output.reply)
            else:
                outcomes.append(output if error is None else error)
        aggregate_share = sum_encoded_vectors(output_shares, parameters.length)
    return outcomes, aggregate_share


def _decrypt_share(
    task_id: bytes,
    keys: Mapping[int, HpkePrivateKey],
    role: int,
    header: ReportHeader,
    ciphertext: HpkeCiphertext,
) -> tuple[ReportShare, PrepareError | None]:
    """Return a report's share and None, or else an empty share, which Prio3 rejects, and why."""
    input_share, error = b"", None
    if key := keys.get(ciphertext.config_id):
        try:
            # Authenticates the report's id, its timestamp and the task id, which fixes the noise.
            binding = build_input_share_binding(task_id, header, role)
            input_share = decode_plaintext_input_share(key.decrypt(ciphertext, binding))
        except DecryptionError:
            error = PrepareError.HPKE_DECRYPT_ERROR
        except DecodeError:
            error = PrepareError.INVALID_MESSAGE
    else:
        error = PrepareError.HPKE_UNKNOWN_CONFIG_ID
    return ReportShare(header.id, header.public_share, input_share), error
