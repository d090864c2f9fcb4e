"""XofTurboShake128, from VDAF draft 08, section 6.2."""

from Crypto.Hash import TurboSHAKE128

from .field128 import ELEMENT_SIZE, MODULUS, unpack_integers

SEED_SIZE = 16


def derive_seed(seed: bytes, dst: bytes, binder: bytes) -> bytes:
    """Derive a new seed. `dst` is the domain separation tag."""
    return create_stream(seed, dst, binder).read(SEED_SIZE)


def expand_into_vector(seed: bytes, dst: bytes, binder: bytes, length: int) -> list[int]:
    """Derive `length` uniform field elements, by rejection sampling."""
    stream = create_stream(seed, dst, binder)
    vector: list[int] = []
    while missing_count := length - len(vector):
        candidates = unpack_integers(stream.read(missing_count * ELEMENT_SIZE))
        vector += [candidate for candidate in candidates if candidate < MODULUS]
    return vector


def create_stream(seed: bytes, dst: bytes, binder: bytes) -> TurboSHAKE128.TurboSHAKE:
    return TurboSHAKE128.new(domain=1, data=bytes([len(dst)]) + dst + seed + binder)
