"""The leader's VDAF operations for one task: prepare, aggregate, add noise and unshard. No I/O."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from client_sdk.collection.task import Task
from client_sdk.dap.hpke import HpkePrivateKey, HpkePublicKey
from client_sdk.dap.messages import DapReport, HpkeBinding, HpkeCiphertext
from client_sdk.vdaf import field128
from client_sdk.vdaf.prio3 import Prio3
from client_sdk.vdaf.xof import SEED_SIZE

from ..dap.field128 import sum_encoded_vectors
from ..dap.messages import (
    PrepareError,
    PrepareInit,
    PrepareResp,
    build_aggregate_share_binding,
    compute_checksum,
    decode_aggregate_share,
)
from ..dap.preparation import prepare_as_leader
from ..dap.prio3 import LeaderState
from ..noise.sampling import sample_noise
from ..storage.queues import PendingBatch
from ..storage.waiting import QueuedReport
from .helper_client import HelperRefusedError

# Unrelated aggregate shares sum to a random 128-bit number, far above any real total.
_MAX_TOTAL = 2**53
_STORED_SHARE_INFO = b"twocoins leader's open share"  # Stored shares decrypt only under this.


class PreparedReport(NamedTuple):
    """A report after the leader's first preparation step."""

    cell_id: int
    prepare_init: PrepareInit
    prepare_state: LeaderState


class ValidReport(NamedTuple):
    """A report that both aggregators have accepted."""

    cell_id: int
    id: bytes
    output_share: bytes
    # The report is forged, but the helper has aggregated it: dropping it would lose the batch.
    has_seed_mismatch: bool


class LeaderVdaf:
    """Prio3 with the leader's keys for one task."""

    def __init__(self, task: Task, private_key: HpkePrivateKey, verify_key: bytes) -> None:
        self._task, self._private_key, self._verify_key = task, private_key, verify_key
        self.input_share_size = Prio3(task.length, task.chunk_length).leader_share_size

    def prepare_reports(self, reports: Sequence[QueuedReport]) -> list[PreparedReport]:
        """Skip invalid reports. The result is deterministic, so a job can be sent again."""
        decoded = [DapReport.decode(data) for _, data in reports]
        states = prepare_as_leader(self._task, self._private_key, self._verify_key, decoded)
        return [
            PreparedReport(cell_id, PrepareInit(header, helper_share, state.message), state)
            for (cell_id, _), (header, _, helper_share), state in zip(
                reports, decoded, states, strict=True
            )
            if state
        ]

    def finish_reports(
        self, prepared: Sequence[PreparedReport], responses: Sequence[PrepareResp]
    ) -> list[ValidReport]:
        """Return the reports that the helper accepted."""
        valid = []
        for (cell_id, _, state), (report_id, result) in zip(prepared, responses, strict=True):
            if isinstance(result, PrepareError):
                continue
            if result[:-SEED_SIZE] != state.expected_reply[:-SEED_SIZE]:
                # Dropping a report that the helper aggregated would lose the batch.
                message = f"Helper returned an invalid PrepareResp for report {report_id.hex()}."
                raise HelperRefusedError(message)
            has_seed_mismatch = result != state.expected_reply
            valid.append(ValidReport(cell_id, report_id, state.output_share, has_seed_mismatch))
        return valid

    def aggregate_reports(self, batch: PendingBatch, reports: Sequence[ValidReport]) -> None:
        """Add output shares to `batch`. Its share starts as the noise, which is so drawn once."""
        previous = self._decrypt_share(batch) if batch.aggregate_share else self._sample_noise()
        previous_share = field128.encode_vector(value % field128.MODULUS for value in previous)
        output_shares = [report.output_share for report in reports]
        share = sum_encoded_vectors([previous_share, *output_shares], self._task.length)
        # Old database pages persist, and two plaintext versions would differ by a noiseless sum.
        public_key = HpkePublicKey(self._private_key.public)
        binding = HpkeBinding(_STORED_SHARE_INFO, batch.id)
        batch.aggregate_share = public_key.encrypt(share, binding).encode()
        batch.checksum = compute_checksum((report.id for report in reports), batch.checksum)
        batch.cell_counts += Counter(report.cell_id for report in reports)

    def unshard(self, batch: PendingBatch, encrypted_helper_share: HpkeCiphertext) -> list[int]:
        """Return the batch's aggregate result, which includes both aggregators' noise."""
        binding = build_aggregate_share_binding(self._task.id, batch.id)
        try:
            helper_share = field128.decode_vector(
                self._private_key.decrypt(encrypted_helper_share, binding)
            )
            result = list(
                map(
                    field128.to_signed_int,
                    field128.sum_vectors([self._decrypt_share(batch), helper_share]),
                )
            )
        except ValueError as error:
            raise HelperRefusedError(
                f"Helper returned an unreadable aggregate share: {error}."
            ) from None
        if max(map(abs, result)) >= _MAX_TOTAL:
            raise HelperRefusedError(
                "Helper returned an aggregate share that does not match the leader's."
            )
        return result

    def _sample_noise(self) -> list[int]:
        return sample_noise(self._task.noise, self._task.length)

    def _decrypt_share(self, batch: PendingBatch) -> list[int]:
        ciphertext = decode_aggregate_share(batch.aggregate_share)
        binding = HpkeBinding(_STORED_SHARE_INFO, batch.id)
        return field128.decode_vector(self._private_key.decrypt(ciphertext, binding))
