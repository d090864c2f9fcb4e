"""Uniform sampling from the operating system's cryptographic random source."""

import os
from collections.abc import Sequence

UINT64_RANGE = 1 << 64


def sample_uint64s(count: int) -> Sequence[int]:
    return memoryview(os.urandom(8 * count)).cast("Q")


def sample_uniform_int(limit: int) -> int:
    """Return a uniform integer in [0, limit), where `limit` is at most UINT64_RANGE."""
    rejection_bound = UINT64_RANGE - UINT64_RANGE % limit  # Avoids modulo bias.
    while (sample := int.from_bytes(os.urandom(8))) >= rejection_bound:
        pass
    return sample % limit


def sample_subset(size: int, limit: int) -> Sequence[int]:
    """Return a uniform subset of [0, limit), sorted, by Floyd's algorithm."""
    if size == limit:
        return range(limit)
    subset: set[int] = set()
    for maximum in range(limit - size, limit):
        sample = sample_uniform_int(maximum + 1)
        subset.add(maximum if sample in subset else sample)
    return sorted(subset)
