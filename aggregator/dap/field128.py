"""Field128 arithmetic on arrays, as exact float64 matrix products.

An element is a last axis of 8 limbs in base 2^16. Limbs may be negative, and an element need not
be below the modulus. Every function accepts limbs up to 2^17 in magnitude. Computed limbs are
under 2^15 + 2^11 and decoded ones under 2^16, so a sum of three results is a valid input.

No sum reaches 2^53, so floating point never rounds: a limb of a product weights its limb pairs by
under 2^11.4 in total, and an inner product has at most 2^7 terms.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from client_sdk.vdaf.field128 import ELEMENT_SIZE, MODULUS, encode_vector

type Elements = NDArray[np.float64]
type EncodedElements = NDArray[np.uint64]  # A last axis of 2 little-endian words: the wire format.

MAX_TERM_COUNT = 128
_LIMB_COUNT, _LIMB_BITS = 8, 16
_BASE = 1 << _LIMB_BITS
_OVERFLOW = np.array([-1, 0, 0, 0, 28, 0, 0, 0])  # 2^128 is congruent to 28·2^64 − 1.
_MODULUS_HIGH_WORD = np.uint64(MODULUS >> 64)  # The low word is 1.
# `elements @ _SHIFT` multiplies by _BASE.
_SHIFT = np.vstack([np.eye(_LIMB_COUNT)[1:], _OVERFLOW])
_CARRY = _SHIFT - _BASE * np.eye(_LIMB_COUNT)
# `element @ _SHIFTS` lists the element times each power of _BASE.
_SHIFTS = np.hstack([np.linalg.matrix_power(_SHIFT, power) for power in range(_LIMB_COUNT)])


class ConstantMatrix:
    """A matrix of field elements that is applied to many vectors."""

    def __init__(self, rows: Sequence[Sequence[int]]) -> None:
        shifted = _expand_shifts(np.stack([convert_integers(row) for row in rows]))
        self._matrix = (
            carry_limbs(shifted).transpose(1, 2, 0, 3).reshape(-1, len(rows) * _LIMB_COUNT)
        )

    def apply(self, vectors: Elements) -> Elements:
        """Map (count, columns) elements to (count, rows)."""
        products = vectors.reshape(len(vectors), -1) @ self._matrix
        return carry_limbs(products.reshape(len(vectors), -1, _LIMB_COUNT))


def stack_vectors(vectors: Sequence[bytes]) -> EncodedElements:
    """Return one or more encoded vectors of equal length as a (count, length) array."""
    return np.frombuffer(b"".join(vectors), "<u8").reshape(len(vectors), -1, 2)


def is_reduced(encoded: EncodedElements) -> NDArray[np.bool_]:
    """Return whether each element is below the modulus."""
    low, high = encoded[..., 0], encoded[..., 1]
    return np.asarray((high < _MODULUS_HIGH_WORD) | (high == _MODULUS_HIGH_WORD) & (low == 0))


def decode_elements(encoded: EncodedElements) -> Elements:
    return encoded.view("<u2").astype(np.float64, order="C")


def convert_integers(integers: Sequence[int]) -> Elements:
    return decode_elements(stack_vectors([encode_vector(integers)])[0])


def encode_elements(elements: Elements) -> EncodedElements:
    """Return the canonical encoding. Limbs may have any magnitude under 2^53."""
    limbs = elements.reshape(-1, _LIMB_COUNT).T.astype(np.int64, order="C")
    while True:
        for index in range(_LIMB_COUNT - 1):
            limbs[index + 1] += limbs[index] >> _LIMB_BITS
        overflow = limbs[-1] >> _LIMB_BITS
        limbs &= _BASE - 1
        if not overflow.any():
            break
        limbs += _OVERFLOW[:, None] * overflow
    words = limbs.T.astype("<u2", order="C").view("<u8")
    unreduced = np.flatnonzero(~is_reduced(words))
    words[unreduced, 1] -= _MODULUS_HIGH_WORD + (words[unreduced, 0] == 0)
    words[unreduced, 0] -= np.uint64(1)
    return words.reshape(*elements.shape[:-1], 2)


def is_zero(elements: Elements) -> NDArray[np.bool_]:
    return np.asarray(~encode_elements(elements).any(axis=-1))


def sum_encoded_vectors(vectors: Sequence[bytes], length: int) -> bytes:
    """Return the encoded sum of any number of encoded vectors of `length` elements."""
    limbs = np.frombuffer(b"".join(vectors), "<u2").reshape(-1, length, ELEMENT_SIZE // 2)
    return encode_elements(limbs.sum(axis=0, dtype=np.float64)).tobytes()


def compute_inner_products(rows: Elements, vectors: Elements) -> Elements:
    """Map (..., row count, term count) and (..., term count) elements to (..., row count)."""
    assert vectors.shape[-2] <= MAX_TERM_COUNT
    matrices = _expand_shifts(vectors).reshape(*vectors.shape[:-2], -1, _LIMB_COUNT)
    return carry_limbs(rows.reshape(*rows.shape[:-2], -1) @ matrices)


def scale_vectors(vectors: Elements, scalars: Elements) -> Elements:
    """Multiply (..., length) elements by (...) elements."""
    return carry_limbs(vectors @ _expand_shifts(scalars))


def multiply_elements(left: Elements, right: Elements) -> Elements:
    return scale_vectors(left[..., None, :], right)[..., 0, :]


def compute_powers(bases: Elements, max_exponent: int) -> Elements:
    """Map (count) elements to their powers from 0 to `max_exponent`, which is at least 1."""
    powers = np.zeros((len(bases), max_exponent + 1, _LIMB_COUNT))
    powers[:, 0, 0], powers[:, 1], exponent = 1, bases, 1
    while step := min(exponent, max_exponent - exponent):
        products = scale_vectors(powers[:, 1 : step + 1], powers[:, exponent])
        powers[:, exponent + 1 : exponent + step + 1] = products
        exponent += step
    return powers


def _expand_shifts(elements: Elements) -> Elements:
    """Return, for each element, the 8×8 matrix that multiplies a row of limbs by it."""
    shifts: Elements = elements.reshape(-1, _LIMB_COUNT) @ _SHIFTS
    return shifts.reshape(*elements.shape, _LIMB_COUNT)


def carry_limbs(elements: Elements) -> Elements:
    """Reduce limbs that are under 2^52.5. Each pass removes 11 to 16 bits from every limb."""
    limbs = elements.reshape(-1, _LIMB_COUNT)
    for _ in range(3):
        carries = limbs * (1 / _BASE)
        adjustments = np.rint(carries, out=carries) @ _CARRY
        limbs = np.add(limbs, adjustments, out=adjustments)
    return limbs.reshape(elements.shape)
