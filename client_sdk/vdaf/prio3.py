"""Prio3SumVec with one bit per entry and two servers, from VDAF draft 08, sections 5.8 and 7.2.

A client shards a measurement, and a proof that its entries are bits, into two input shares. The
leader sends its prepare share to the helper, which combines it with its own and decides.

This implementation has had no external audit, and is not constant-time.
"""

import os
from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from .field128 import ELEMENT_SIZE, decode_vector, encode_vector, subtract_vectors
from .flp import SumVecFlp
from .xof import SEED_SIZE, derive_seed, expand_into_vector

VERIFY_KEY_SIZE = SEED_SIZE
RANDOM_SIZE = 5 * SEED_SIZE

_VDAF_DRAFT, _VDAF_CLASS, _PRIO3_SUM_VEC_ID = 8, 0, 2


def _format_dst(usage: int) -> bytes:
    """Return the domain separation tag for `usage`."""
    return bytes([_VDAF_DRAFT, _VDAF_CLASS]) + _PRIO3_SUM_VEC_ID.to_bytes(4) + usage.to_bytes(2)


(
    DST_MEASUREMENT_SHARE,
    DST_PROOF_SHARE,
    DST_JOINT_RAND,
    DST_PROVE_RAND,
    DST_QUERY_RAND,
    DST_JOINT_RAND_SEED,
    DST_JOINT_RAND_PART,
) = map(_format_dst, range(1, 8))
LEADER_ID, HELPER_ID = b"\x00", b"\x01"
PROOF_COUNT = b"\x01"
_INITIALIZE, _FINISH = b"\x00", b"\x02"  # The ping-pong message types.


class VerificationError(ValueError):
    """The report is invalid and must not be aggregated."""


class ShareDecodeError(VerificationError):
    """A share has the wrong size, or an element outside the field."""


class ShardedMeasurement(NamedTuple):
    """The public share and the two input shares."""

    public: bytes  # Both servers' joint randomness parts.
    leader: bytes
    helper: bytes


class LeaderPrepareState(NamedTuple):
    """The leader's state between `leader_init` and `leader_finish`."""

    out_share: list[int]
    message: bytes  # For the helper.
    joint_rand_seed: bytes  # The helper's reply ends with its own, which should be equal.


class Prio3:
    """The VDAF for one vector length and chunk length."""

    def __init__(self, length: int, chunk_length: int) -> None:
        self.length = length
        self.flp = flp = SumVecFlp(length, chunk_length)
        self.public_share_size = 2 * SEED_SIZE
        self.leader_share_size = (length + flp.proof_length) * ELEMENT_SIZE + SEED_SIZE
        self.helper_share_size = 3 * SEED_SIZE
        self.prepare_share_size = flp.verifier_length * ELEMENT_SIZE + SEED_SIZE
        self.initialize_prefix = _INITIALIZE + self.prepare_share_size.to_bytes(4)
        self.finish_prefix = _FINISH + SEED_SIZE.to_bytes(4)

    def shard(
        self, measurement: Sequence[int], nonce: bytes, random: bytes | None = None
    ) -> ShardedMeasurement:
        """Split `measurement` into shares. An entry other than 0 or 1 gives an invalid proof.

        `nonce` is the report id. Only test vectors should pass `random`.
        """
        if len(measurement) != self.length:
            raise ValueError(f"the measurement has {len(measurement)} entries, not {self.length}")
        random = random or os.urandom(RANDOM_SIZE)
        # The helper's input share is three seeds, which it expands itself.
        helper_share, seeds = random[: self.helper_share_size], random[self.helper_share_size :]
        leader_blind, prove_seed = seeds[:SEED_SIZE], seeds[SEED_SIZE:]
        helper_vector, helper_proof, helper_part = self._expand_helper_share(helper_share, nonce)

        leader_vector = encode_vector(subtract_vectors(measurement, helper_vector))
        leader_part = derive_joint_rand_part(LEADER_ID, leader_blind, nonce, leader_vector)
        public_share = leader_part + helper_part
        joint_rand = _expand_joint_rand(derive_joint_rand_seed(public_share))
        wire_count = self.flp.wire_count
        wire_seeds = expand_into_vector(prove_seed, DST_PROVE_RAND, PROOF_COUNT, wire_count)
        proof = self.flp.prove(measurement, wire_seeds, joint_rand)
        leader_proof = encode_vector(subtract_vectors(proof, helper_proof))
        leader_share = leader_vector + leader_proof + leader_blind
        return ShardedMeasurement(public_share, leader_share, helper_share)

    def leader_init(
        self, verify_key: bytes, nonce: bytes, public_share: bytes, input_share: bytes
    ) -> LeaderPrepareState:
        """Start the leader's preparation. Raises VerificationError."""
        self._check_sizes(public_share, input_share, self.leader_share_size)
        try:
            elements = decode_vector(input_share[:-SEED_SIZE])
        except ValueError as error:
            raise ShareDecodeError(str(error)) from None
        vector, proof = elements[: self.length], elements[self.length :]
        blind, encoded_vector = input_share[-SEED_SIZE:], input_share[: self.length * ELEMENT_SIZE]
        part = derive_joint_rand_part(LEADER_ID, blind, nonce, encoded_vector)
        seed = derive_joint_rand_seed(part + public_share[SEED_SIZE:])
        verifier = self._compute_verifier_share(verify_key, nonce, vector, proof, seed)
        message = self.initialize_prefix + encode_vector(verifier) + part
        return LeaderPrepareState(vector, message, seed)

    def helper_init(
        self,
        verify_key: bytes,
        nonce: bytes,
        public_share: bytes,
        input_share: bytes,
        message: bytes,
    ) -> tuple[list[int], bytes]:
        """Return the helper's output share and its reply. Raises VerificationError."""
        self._check_sizes(public_share, input_share, self.helper_share_size)
        prepare_share = message.removeprefix(self.initialize_prefix)
        if len(prepare_share) == len(message) or len(prepare_share) != self.prepare_share_size:
            raise VerificationError("the leader's initialize message is malformed")
        try:
            leader_verifier = decode_vector(prepare_share[:-SEED_SIZE])
        except ValueError as error:
            raise VerificationError(str(error)) from None
        vector, proof, part = self._expand_helper_share(input_share, nonce)
        # In the draft, only the leader detects a wrong helper part, after the helper has
        # aggregated the report. The servers could then never agree on the batch.
        if public_share != prepare_share[-SEED_SIZE:] + part:
            raise VerificationError("the joint randomness parts do not match the input shares")
        seed = derive_joint_rand_seed(public_share)
        verifier = self._compute_verifier_share(verify_key, nonce, vector, proof, seed)
        if not self.flp.decide(list(map(add, leader_verifier, verifier))):
            raise VerificationError("the proof is invalid")
        return vector, self.finish_prefix + seed

    def leader_finish(self, state: LeaderPrepareState, message: bytes) -> list[int]:
        """Return the leader's output share of a report that the helper has accepted.

        The draft aborts if the seed in `message` differs from the leader's. By then the helper has
        aggregated the report, so aborting would lose the whole batch; the caller counts mismatches
        instead. Our helper rejects them itself. Against one that does not, such as Janus, a
        forgery at entry k takes about 2^64/√k hashes, and lets the client choose that total.
        """
        if message[:-SEED_SIZE] != self.finish_prefix:
            raise VerificationError("the helper's finish message is malformed")
        return state.out_share

    def _check_sizes(self, public_share: bytes, input_share: bytes, expected_size: int) -> None:
        if len(public_share) != self.public_share_size or len(input_share) != expected_size:
            raise ShareDecodeError(
                f"the public and input shares have {len(public_share)} and {len(input_share)} "
                f"bytes, not {self.public_share_size} and {expected_size}"
            )

    def _expand_helper_share(
        self, seeds: bytes, nonce: bytes
    ) -> tuple[list[int], list[int], bytes]:
        """Return the helper's measurement share, proof share and joint randomness part."""
        vector_seed, proof_seed = seeds[:SEED_SIZE], seeds[SEED_SIZE:-SEED_SIZE]
        vector = expand_into_vector(vector_seed, DST_MEASUREMENT_SHARE, HELPER_ID, self.length)
        proof = expand_into_vector(
            proof_seed, DST_PROOF_SHARE, PROOF_COUNT + HELPER_ID, self.flp.proof_length
        )
        part = derive_joint_rand_part(HELPER_ID, seeds[-SEED_SIZE:], nonce, encode_vector(vector))
        return vector, proof, part

    def _compute_verifier_share(
        self, verify_key: bytes, nonce: bytes, vector: list[int], proof: list[int], seed: bytes
    ) -> list[int]:
        [query_rand] = expand_into_vector(verify_key, DST_QUERY_RAND, PROOF_COUNT + nonce, 1)
        try:
            return self.flp.query(vector, proof, _expand_joint_rand(seed), query_rand)
        except ValueError as error:
            raise VerificationError(str(error)) from None


def derive_joint_rand_part(server_id: bytes, blind: bytes, nonce: bytes, share: bytes) -> bytes:
    return derive_seed(blind, DST_JOINT_RAND_PART, server_id + nonce + share)


def derive_joint_rand_seed(parts: bytes) -> bytes:
    return derive_seed(bytes(SEED_SIZE), DST_JOINT_RAND_SEED, parts)


def _expand_joint_rand(seed: bytes) -> int:
    return expand_into_vector(seed, DST_JOINT_RAND, PROOF_COUNT, 1)[0]
