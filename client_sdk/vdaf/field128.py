"""Field128 on plain integers, from VDAF draft 08, section 6.1."""

import struct
from collections.abc import Iterable, Sequence

MODULUS = 2**66 * 4611686018427387897 + 1
ELEMENT_SIZE = 16


def get_root_of_unity(order: int) -> int:
    """Return an element of multiplicative order `order`, which must be a power of two."""
    return pow(7, (MODULUS - 1) // order, MODULUS)


def encode_vector(vector: Iterable[int]) -> bytes:
    return b"".join([element.to_bytes(ELEMENT_SIZE, "little") for element in vector])


def decode_vector(data: bytes) -> list[int]:
    """Raises ValueError for a partial or unreduced element."""
    if len(data) % ELEMENT_SIZE:
        raise ValueError(f"the length {len(data)} is not a multiple of {ELEMENT_SIZE} bytes")
    vector = unpack_integers(data)
    if vector and max(vector) >= MODULUS:
        raise ValueError("an element is not below the field modulus")
    return vector


def sum_vectors(vectors: Iterable[Sequence[int]]) -> list[int]:
    """Return the element-wise sum of one or more vectors, which need not be reduced."""
    return [sum(column) % MODULUS for column in zip(*vectors, strict=True)]


def subtract_vectors(left: Sequence[int], right: Sequence[int]) -> list[int]:
    return [(a - b) % MODULUS for a, b in zip(left, right, strict=True)]


def to_signed_int(element: int) -> int:
    """Return the representative nearest to zero, since noise can make an aggregate negative."""
    return element - MODULUS if element > MODULUS // 2 else element


def unpack_integers(data: bytes) -> list[int]:
    """Return the little-endian 128-bit integers in `data`, without a range check."""
    chunks = struct.unpack("16s" * (len(data) // ELEMENT_SIZE), data)
    from_bytes = int.from_bytes  # Looked up once: this is the servers' hottest loop.
    return [from_bytes(chunk, "little") for chunk in chunks]
