"""Prio3 preparation of many reports at once. `client_sdk.vdaf` is the reference implementation.

Every array's first axis is the report. A malformed share is replaced by zeros, so that it keeps
its index, and is rejected at the end.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from client_sdk.vdaf import prio3, xof
from client_sdk.vdaf.field128 import ELEMENT_SIZE, MODULUS, encode_vector
from client_sdk.vdaf.xof import SEED_SIZE

from . import field128 as field
from .field128 import Elements, EncodedElements
from .messages import PrepareError

_ONE, _HALF = field.convert_integers([1, pow(2, -1, MODULUS)])


class ReportShare(NamedTuple):
    """One server's decrypted part of a report."""

    nonce: bytes
    public_share: bytes
    input_share: bytes


class LeaderState(NamedTuple):
    """A report after the leader's first preparation step."""

    output_share: bytes
    message: bytes  # For the helper.
    expected_reply: bytes  # Ends with the joint randomness seed; see `Prio3.leader_finish`.


class HelperOutput(NamedTuple):
    """A report that the helper has found valid."""

    output_share: bytes
    reply: bytes


class VectorizedPrio3:
    """The servers' side of Prio3SumVec, for one vector length and chunk length."""

    def __init__(self, length: int, chunk_length: int) -> None:
        self._vdaf = prio3.Prio3(length, chunk_length)
        self._flp = flp = self._vdaf.flp
        self._point_count = len(flp.interpolation_matrix)
        # Maps the powers of t to the Lagrange basis at t, for the seed and each call.
        self._lagrange = field.ConstantMatrix(flp.interpolation_matrix[: flp.call_count + 1])
        self._call_sum = field.ConstantMatrix([flp.call_sum_weights])

    def leader_init(
        self, verify_key: bytes, reports: Sequence[ReportShare]
    ) -> list[LeaderState | None]:
        """Return each report's state, or None where `Prio3.leader_init` raises."""
        vdaf = self._vdaf
        reports, is_valid = self._replace_malformed(reports, vdaf.leader_share_size)
        vectors = [report.input_share[: vdaf.length * ELEMENT_SIZE] for report in reports]
        parts = [
            prio3.derive_joint_rand_part(prio3.LEADER_ID, share[-SEED_SIZE:], nonce, vector)
            for (nonce, _, share), vector in zip(reports, vectors, strict=True)
        ]
        seeds = [
            prio3.derive_joint_rand_seed(part + report.public_share[SEED_SIZE:])
            for report, part in zip(reports, parts, strict=True)
        ]
        # The blind, which ends an input share, has the size of one element.
        elements = field.stack_vectors([report.input_share for report in reports])[:, :-1]
        verifiers, is_query_valid = self._query(
            verify_key, reports, elements[:, : vdaf.length], elements[:, vdaf.length :], seeds
        )
        is_valid &= is_query_valid & field.is_reduced(elements).all(axis=1)
        rows = zip(vectors, field.encode_elements(verifiers), parts, seeds, is_valid, strict=True)
        return [
            LeaderState(
                vector,
                vdaf.initialize_prefix + verifier.tobytes() + part,
                vdaf.finish_prefix + seed,
            )
            if is_report_valid
            else None
            for vector, verifier, part, seed, is_report_valid in rows
        ]

    def helper_init(
        self, verify_key: bytes, reports: Sequence[ReportShare], messages: Sequence[bytes]
    ) -> list[HelperOutput | PrepareError]:
        """Return each report's output, or an error where `Prio3.helper_init` raises."""
        vdaf, prefix = self._vdaf, self._vdaf.initialize_prefix
        reports, is_decoded = self._replace_malformed(reports, vdaf.helper_share_size)
        message_size = len(prefix) + vdaf.prepare_share_size
        is_valid = np.array([len(m) == message_size and m.startswith(prefix) for m in messages])
        prepare_shares = [
            message[len(prefix) :] if is_well_formed else bytes(vdaf.prepare_share_size)
            for message, is_well_formed in zip(messages, is_valid, strict=True)
        ]
        vectors = _expand_vectors(
            ((report.input_share[:SEED_SIZE], prio3.HELPER_ID) for report in reports),
            prio3.DST_MEASUREMENT_SHARE,
            vdaf.length,
        )
        proof_binder = prio3.PROOF_COUNT + prio3.HELPER_ID
        proofs = _expand_vectors(
            ((report.input_share[SEED_SIZE:-SEED_SIZE], proof_binder) for report in reports),
            prio3.DST_PROOF_SHARE,
            self._flp.proof_length,
        )
        output_shares = [vector.tobytes() for vector in vectors]
        is_valid &= [
            public_share
            == prepare_share[-SEED_SIZE:]
            + prio3.derive_joint_rand_part(prio3.HELPER_ID, share[-SEED_SIZE:], nonce, vector)
            for (nonce, public_share, share), prepare_share, vector in zip(
                reports, prepare_shares, output_shares, strict=True
            )
        ]
        seeds = [prio3.derive_joint_rand_seed(report.public_share) for report in reports]
        verifiers, is_query_valid = self._query(verify_key, reports, vectors, proofs, seeds)
        leader_verifiers = field.stack_vectors(prepare_shares)[:, :-1]
        is_valid &= is_query_valid & field.is_reduced(leader_verifiers).all(axis=1)
        is_valid &= is_decoded & _decide(verifiers + field.decode_elements(leader_verifiers))
        errors = {False: PrepareError.INVALID_MESSAGE, True: PrepareError.VDAF_PREP_ERROR}
        return [
            HelperOutput(output_shares[index], vdaf.finish_prefix + seed)
            if is_valid[index]
            else errors[is_decoded[index]]
            for index, seed in enumerate(seeds)
        ]

    def _replace_malformed(
        self, reports: Sequence[ReportShare], input_share_size: int
    ) -> tuple[list[ReportShare], NDArray[np.bool_]]:
        """Return the reports with zeros for shares of a wrong size, and which are unchanged."""
        sizes = self._vdaf.public_share_size, input_share_size
        has_sizes = [(len(public), len(share)) == sizes for _, public, share in reports]
        placeholder = ReportShare(b"", *map(bytes, sizes))
        pairs = zip(reports, has_sizes, strict=True)
        return [report if is_kept else placeholder for report, is_kept in pairs], np.array(
            has_sizes
        )

    def _query(
        self,
        verify_key: bytes,
        reports: Sequence[ReportShare],
        vectors: EncodedElements,
        proofs: EncodedElements,
        joint_rand_seeds: Sequence[bytes],
    ) -> tuple[Elements, NDArray[np.bool_]]:
        """Return the verifier shares of `SumVecFlp.query`, and whether each query point is safe."""
        flp, count = self._flp, len(reports)
        joint_inputs = ((seed, prio3.PROOF_COUNT) for seed in joint_rand_seeds)
        query_inputs = ((verify_key, prio3.PROOF_COUNT + report.nonce) for report in reports)
        r = field.decode_elements(_expand_vectors(joint_inputs, prio3.DST_JOINT_RAND, 1))[:, 0]
        t = field.decode_elements(_expand_vectors(query_inputs, prio3.DST_QUERY_RAND, 1))[:, 0]
        t_powers = field.compute_powers(t, 2 * self._point_count - 2)
        weights = self._lagrange.apply(t_powers[:, : self._point_count])
        seed_weights, call_weights = weights[:, 0], weights[:, 1:]
        r_powers = field.compute_powers(r, flp.chunk_length)[:, 1:]
        call_powers = field.compute_powers(r_powers[:, -1], flp.call_count)[:, :-1]

        padded = np.zeros((count, flp.call_count * flp.chunk_length, 2), "<u8")
        padded[:, : vectors.shape[1]] = vectors
        inputs = field.decode_elements(padded.reshape(count, flp.call_count, -1, 2).swapaxes(1, 2))
        left_weights = field.multiply_elements(call_weights, call_powers)
        left = field.multiply_elements(field.compute_inner_products(inputs, left_weights), r_powers)
        right = field.compute_inner_products(inputs, call_weights)
        right -= field.compute_inner_products(
            call_weights[:, None], np.tile(_HALF, (flp.call_count, 1))
        )

        wire_seeds = field.decode_elements(proofs[:, : flp.wire_count])
        gadgets = field.decode_elements(proofs[:, flp.wire_count :])
        wires = field.scale_vectors(wire_seeds, seed_weights)
        wires[:, 0::2] += left
        wires[:, 1::2] += right
        gadget_values = field.compute_inner_products(gadgets[:, None], t_powers)
        verifiers = np.concatenate([self._call_sum.apply(gadgets), wires, gadget_values], axis=1)
        return verifiers, ~field.is_zero(t_powers[:, self._point_count] - _ONE)


def _decide(verifiers: Elements) -> NDArray[np.bool_]:
    """Return `SumVecFlp.decide` of each sum of two verifier shares."""
    verifiers = field.carry_limbs(verifiers)
    products = field.compute_inner_products(verifiers[:, None, 1:-1:2], verifiers[:, 2:-1:2])
    return field.is_zero(verifiers[:, 0]) & field.is_zero(products[:, 0] - verifiers[:, -1])


def _expand_vectors(
    seeds_and_binders: Iterable[tuple[bytes, bytes]], dst: bytes, length: int
) -> EncodedElements:
    """Return `xof.expand_into_vector` of each seed and binder."""
    inputs, size = list(seeds_and_binders), length * ELEMENT_SIZE
    streams = [xof.create_stream(seed, dst, binder).read(size) for seed, binder in inputs]
    vectors = field.stack_vectors(streams)
    # Rejection sampling discards one candidate in 2^59, so such a row takes the scalar path.
    if len(indexes := np.flatnonzero(~field.is_reduced(vectors).all(axis=1))):
        for index in indexes:
            seed, binder = inputs[index]
            streams[index] = encode_vector(xof.expand_into_vector(seed, dst, binder, length))
        return field.stack_vectors(streams)
    return vectors
