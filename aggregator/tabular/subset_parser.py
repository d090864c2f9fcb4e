"""A vectorized parser for noisy answers that each name several choices or labels."""

from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from client_sdk.privacy.attribute_types import Attribute
from client_sdk.privacy.attribute_types.base import PART_SEPARATOR

from ..attribute_types import get_decoder
from ..noise.vectorized import get_answer_size, get_answer_tokens
from .columns import load_uint64_words

_TOKENS_PER_CHUNK = 1 << 15  # Keeps the working set within the CPU cache.


class SubsetParser:
    """Maps tokens to counters by a perfect hash of their bytes, with no string per token."""

    def __init__(self, attribute: Attribute) -> None:
        self._subset_size = get_answer_size(attribute)
        # Adjacent counters of which an answer has at most one: a label's 0 and 1, or a sketch row.
        decoder = get_decoder(attribute)
        self._exclusive_size = (
            decoder.counters_per_question if decoder.counters_per_answer == 1 else 1
        )
        self.chunk_size = _TOKENS_PER_CHUNK // self._subset_size
        tokens = [token.encode() for token in get_answer_tokens(attribute)]
        self._lengths = np.array(list(map(len, tokens)))
        self._max_length = int(self._lengths.max())
        starts = self._lengths.cumsum() - self._lengths
        self._words = load_uint64_words(b"".join(tokens), starts, self._lengths, self._max_length)
        hash_bits = 2 * attribute.counter_count.bit_length() - 1
        self._shift = np.uint64(64 - hash_bits)
        self._factors: NDArray[np.uint64]
        for seed in count():  # At this table size, a seed succeeds with probability over 1/3.
            rng = np.random.default_rng(seed)
            self._factors = rng.integers(1 << 64, size=(self._words.shape[1],), dtype=np.uint64) | 1
            if len(set(self._hash_words(self._words).tolist())) == attribute.counter_count:
                break
        self._table = np.zeros(1 << hash_bits, np.int16)
        self._table[self._hash_words(self._words)] = np.arange(attribute.counter_count)

    def parse_cells(self, cells: Sequence[str]) -> NDArray[np.intp] | None:
        """Return a row of counters per cell, or None unless all cells are in canonical form."""
        separator, size = PART_SEPARATOR.encode(), self._subset_size
        encoded = [cell.encode("utf-8", "replace") for cell in cells]
        buffer = separator.join([*encoded, bytes(self._max_length + 8)])
        ends = np.flatnonzero(np.frombuffer(buffer, np.uint8) == ord(separator))
        cell_ends = np.cumsum([len(cell) + 1 for cell in encoded]) - 1
        if not cells or not np.array_equal(ends[size - 1 :: size], cell_ends):
            return None
        starts = np.concatenate([[0], ends[:-1] + 1])
        words = load_uint64_words(buffer, starts, lengths := ends - starts, self._max_length)
        counters = self._table.take(self._hash_words(words)).astype(np.intp)
        rows = counters.reshape(-1, size)
        ranks = rows if self._exclusive_size == 1 else rows // self._exclusive_size
        is_canonical = (
            (lengths == self._lengths.take(counters)).all()
            and (words == self._words.take(counters, axis=0)).all()
            and (ranks[:, 1:] > ranks[:, :-1]).all()
        )
        return rows if is_canonical else None

    def _hash_words(self, words: NDArray[np.uint64]) -> NDArray[np.int64]:
        total: NDArray[np.uint64] = words[:, 0] * self._factors[0]
        for index in range(1, len(self._factors)):
            total += words[:, index] * self._factors[index]
        total >>= self._shift
        return total.view(np.int64)
