"""The fully linear proof (FLP) that every entry of a secret-shared vector is 0 or 1.

This is FlpGeneric with the SumVec circuit, from VDAF draft 08, sections 7.3 and 7.4.3.

For a random r, Σ r^(i+1)·x[i]·(x[i] − 1) is zero, except with negligible probability, only if each
x[i] is 0 or 1. The vector is divided into chunks, and one gadget call sums a chunk's products.
Each gadget input has a wire polynomial, which interpolates a random seed and that input's value in
every call. The proof consists of the seeds and the gadget polynomial: the gadget applied to the
wire polynomials. The servers check that identity at a secret point t, and check that the gadget
polynomial's values at the calls sum to zero.
"""

from collections.abc import Sequence
from operator import mul

from .field128 import MODULUS, get_root_of_unity

_HALF = pow(2, -1, MODULUS)  # Each server's share of the constant 1.


class SumVecFlp:
    """The FLP for one vector length and chunk length. `prove`, `query` and `decide` follow VDAF."""

    def __init__(self, length: int, chunk_length: int) -> None:
        self.chunk_length = chunk_length
        self.call_count = -(-length // chunk_length)
        self._padding = [0] * (self.call_count * chunk_length - length)
        # A wire polynomial takes its seed at the first point, then each call's input, then zeros.
        count = 1 << self.call_count.bit_length()
        self._points = points = _compute_powers(get_root_of_unity(count), count)
        self._inverse_count = pow(count, -1, MODULUS)
        # The inverse DFT matrix: it maps a wire's values to its coefficients.
        self.interpolation_matrix = [
            [points[-degree * k % count] * self._inverse_count % MODULUS for k in range(count)]
            for degree in range(count)
        ]
        # Its inner product with the gadget's coefficients is the sum of the outputs of all calls.
        self.call_sum_weights = [
            sum(points[degree * k % count] for k in range(1, self.call_count + 1)) % MODULUS
            for degree in range(2 * count - 1)
        ]
        self.wire_count = 2 * chunk_length
        self.proof_length = self.wire_count + len(self.call_sum_weights)
        self.verifier_length = self.wire_count + 2

    def prove(self, vector: Sequence[int], seeds: Sequence[int], r: int) -> list[int]:
        """Return the proof for `vector`, given the wire seeds and the joint randomness `r`."""
        padded, stride = [*vector, *self._padding], self.chunk_length
        left_inputs = list(map(mul, _compute_powers(r, len(padded) + 1)[1:], padded))
        right_inputs = [entry - 1 for entry in padded]
        gadget = [0] * len(self.call_sum_weights)
        for index in range(stride):
            left = self._interpolate_wire([seeds[2 * index], *left_inputs[index::stride]])
            right = self._interpolate_wire([seeds[2 * index + 1], *right_inputs[index::stride]])
            for left_degree, a in enumerate(left):
                for degree, b in enumerate(right, left_degree):
                    gadget[degree] += a * b
        return [*seeds, *(coefficient % MODULUS for coefficient in gadget)]

    def query(self, share: list[int], proof: list[int], r: int, t: int) -> list[int]:
        """Return a verifier share: the circuit output, then each wire and the gadget at `t`."""
        if t in self._points:
            raise ValueError("the query point is a root of unity, and would reveal the vector")
        # No wire is interpolated: its value at t is a weighted sum of its values at the points.
        seed_weight, *call_weights = self._compute_lagrange_weights(t)
        r_powers = _compute_powers(r, self.chunk_length + 1)
        call_powers = _compute_powers(r_powers[-1], self.call_count)
        left_weights = [a * b % MODULUS for a, b in zip(call_weights, call_powers, strict=True)]
        constant_share = _HALF * sum(call_weights) % MODULUS

        gadget = proof[self.wire_count :]
        verifier = [sum(map(mul, gadget, self.call_sum_weights)) % MODULUS]
        for index in range(self.chunk_length):
            entries = share[index :: self.chunk_length]
            left = r_powers[index + 1] * sum(map(mul, left_weights, entries))
            right = sum(map(mul, call_weights, entries)) - constant_share
            verifier.append((seed_weight * proof[2 * index] + left) % MODULUS)
            verifier.append((seed_weight * proof[2 * index + 1] + right) % MODULUS)
        gadget_value = 0
        for coefficient in reversed(gadget):
            gadget_value = (gadget_value * t + coefficient) % MODULUS
        verifier.append(gadget_value)
        return verifier

    def decide(self, verifier: Sequence[int]) -> bool:
        """Whether the sum of both verifier shares, which need not be reduced, is valid."""
        products: int = sum(map(mul, verifier[1:-1:2], verifier[2:-1:2]))
        return verifier[0] % MODULUS == 0 and (products - verifier[-1]) % MODULUS == 0

    def _interpolate_wire(self, values: Sequence[int]) -> list[int]:
        return [sum(map(mul, row, values)) % MODULUS for row in self.interpolation_matrix]

    def _compute_lagrange_weights(self, t: int) -> list[int]:
        """Return the Lagrange basis at `t`, for the seed and each call.

        On n roots of unity, a point's weight is point/n times Π (t − other point).
        """
        suffix_products = [self._inverse_count]
        for point in self._points[:0:-1]:
            suffix_products.append(suffix_products[-1] * (t - point) % MODULUS)
        weights, prefix_product = [], 1
        for point in self._points[: self.call_count + 1]:
            weights.append(point * prefix_product * suffix_products.pop() % MODULUS)
            prefix_product = prefix_product * (t - point) % MODULUS
        return weights


def _compute_powers(base: int, count: int) -> list[int]:
    powers = [1]
    for _ in range(count - 1):
        powers.append(powers[-1] * base % MODULUS)
    return powers
