"""Decoding of local hashing. Its cost is the candidates times the hash functions in use."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import cast, override

import numpy as np
from numpy.typing import NDArray

from client_sdk.privacy.attribute_types import TextAttribute
from client_sdk.privacy.attribute_types.text import MAX_HASH_COUNT

from ..inference.error_models import CollisionModel, ErrorModel
from ..inference.intervals import Floats, Integers
from .counts import AttributeCounts
from .debiasing import CountTable, DebiasedSums, Debiaser, debias_hits

type Codes = NDArray[np.uint64]

_CHUNK_SIZE = 1 << 14  # Hashes per numpy call: few enough to stay in the CPU cache.
_MAX_SPARSE_ENTRIES_PER_SALT = 4  # A comparison is several times cheaper than a hash.
_MIN_CACHED_TEXTS = 1000
_HASHES_PER_ROUND = 120_000_000  # In the first round of an approximate search.
_FINALISTS_PER_RESULT = 10  # An approximate search decodes this many times top_k in full.
_SCORE_DECIMALS = 6  # Scores that differ only by floating-point error are ties.


class HitDebiaser(Debiaser):
    """For candidates, each of which has one counter under every hash function.

    It omits the error from collisions, so its intervals are narrower than `HashDebiaser`'s.
    """

    @override
    def _debias_table(self, table: CountTable, rows: Sequence[object]) -> DebiasedSums:
        report_count, w, w2 = table.question_sums
        codes, counts = _encode_texts(table.counts, rows), table.counts
        max_sparse_size = _MAX_SPARSE_ENTRIES_PER_SALT * table.decoder.hash_count
        is_sparse = table.group_count > 1 and len(counts.n) < max_sparse_size * table.group_count
        hits = (_count_hits_by_entry if is_sparse else _count_hits_by_group)(table, codes)
        sums = debias_hits(table.decoder, w, w2, *hits, table.max_weight)
        return DebiasedSums(report_count, sums, ErrorModel())


class HashDebiaser(HitDebiaser):
    """Adds the error from collisions with other texts."""

    @override
    def _debias_table(self, table: CountTable, rows: Sequence[object]) -> DebiasedSums:
        true_positive, false_positive = table.decoder.positive_probabilities
        sampling_variance = table.question_sums[2] * false_positive * (1 - false_positive)
        excess = np.maximum(_compute_null_variance(table)[:, None] - sampling_variance, 0)
        model = CollisionModel(
            np.sqrt(excess) / (true_positive - false_positive),
            false_positive * table.decoder.hash_count,
        )
        return super()._debias_table(table, rows)._replace(error_model=model)


def is_search_approximate(candidate_count: int) -> bool:
    """Return whether an approximate search of this many candidates can miss one of the top."""
    return candidate_count * MAX_HASH_COUNT > _HASHES_PER_ROUND


def rank_candidates(
    parts: Sequence[AttributeCounts], texts: Sequence[object], top_k: int, approximate: bool
) -> list[object]:
    """Return the `top_k` most frequent of `texts` over all groups, highest first.

    Ties keep the order of `texts`, so an exact result is a prefix of that for any larger `top_k`.
    With `approximate`, a long list is reduced by successive halving: each round reads more hash
    functions. That can miss a text whose frequency is within a few margins of zero.
    """
    codes = _encode_texts(parts[0], texts)
    survivors, scores = np.arange(len(texts)), np.zeros(len(texts))
    unread = np.unique(np.concatenate([_index_used_salts(part)[0] for part in parts]))
    salts_per_round = max(_HASHES_PER_ROUND // len(texts), 1) if approximate else MAX_HASH_COUNT
    while len(unread):
        round_salts, unread = unread[:salts_per_round], unread[salts_per_round:]
        for part in parts:
            scores[survivors] += _score_codes(part, codes[survivors], round_salts)
        keep_count = max(len(survivors) // 2, _FINALISTS_PER_RESULT * top_k)
        order = np.lexsort((survivors, -scores[survivors].round(_SCORE_DECIMALS)))
        survivors = survivors[order[:keep_count]]
    return [texts[index] for index in survivors[:top_k].tolist()]


def _score_codes(counts: AttributeCounts, codes: Codes, salts: Integers) -> Floats:
    """Return each code's debiased count under `salts`, up to a constant."""
    attribute = _get_attribute(counts)
    true_positive, false_positive = counts.decoder.positive_probabilities
    symbol_count = attribute.mechanism.domain_size
    counts = counts.select_entries(np.flatnonzero(np.isin(counts.counter // symbol_count, salts)))
    used_salts, index = _index_used_salts(counts)
    table = np.bincount(index, counts.n * counts.weight, len(used_salts) * symbol_count)
    hits: Floats = _sum_hashed_cells(attribute, codes, used_salts, [table])[0]
    return hits / (true_positive - false_positive)


def _count_hits_by_entry(table: CountTable, codes: Codes) -> tuple[Floats, Floats]:
    """Return Σw and Σw² of the reports that hit each code, by [group, code].

    Each code is hashed once for all groups, and every entry's symbol is compared with the result.
    """
    counts, attribute = table.counts, _get_attribute(table.counts)
    salts, index = _index_used_salts(counts)
    salt_index = index // attribute.mechanism.domain_size
    symbols = (index - salt_index * attribute.mechanism.domain_size).astype(np.uint16)
    hit_w, hit_w2 = np.zeros((2, len(codes), table.group_count))
    step = _CHUNK_SIZE // (len(index) + 1) + 1
    for rows in (slice(start, start + step) for start in range(0, len(codes), step)):
        hashes = _hash_codes(codes[rows, None], salts, attribute.mechanism.domain_size).astype(
            np.uint16
        )
        hits = np.flatnonzero(hashes.take(salt_index, axis=1) == symbols)
        row = hits // max(len(index), 1)
        entries = hits - row * len(index)
        targets, weights = row * table.group_count + counts.group[entries], counts.weight[entries]
        weighted = counts.n[entries] * weights
        for sums, terms in ((hit_w[rows], weighted), (hit_w2[rows], weighted * weights)):
            sums += np.bincount(targets, terms, sums.size).reshape(sums.shape)
    return hit_w.T, hit_w2.T


def _count_hits_by_group(table: CountTable, codes: Codes) -> tuple[Floats, Floats]:
    """Like `_count_hits_by_entry`, by looking each code's cells up in each group's dense counts."""
    attribute = _get_attribute(table.counts)
    hit_w, hit_w2 = np.zeros((2, table.group_count, len(codes)))
    for group, (start, stop) in enumerate(pairwise(table.group_offsets.tolist())):
        if start == stop:
            continue
        part = table.counts.select_entries(slice(start, stop))
        salts, index = _index_used_salts(part)
        weighted, table_size = part.n * part.weight, len(salts) * attribute.mechanism.domain_size
        tables = [np.bincount(index, weighted, table_size)]
        if has_mixed_weights := part.weight.min() < part.weight.max():
            tables.append(np.bincount(index, weighted * part.weight, table_size))
        sums = _sum_hashed_cells(attribute, codes, salts, tables)
        hit_w[group] = sums[0]
        hit_w2[group] = sums[1] if has_mixed_weights else sums[0] * part.weight[0]
    return hit_w, hit_w2


def _compute_null_variance(table: CountTable) -> Floats:
    """Return, by group, the variance of the Σw of the reports that hit a random text."""
    counts, attribute = table.counts, _get_attribute(table.counts)
    symbol_count, weighted = attribute.mechanism.domain_size, counts.n * counts.weight
    keys = counts.group * attribute.counter_count + counts.counter
    if not (keys[1:] >= keys[:-1]).all():
        order = np.argsort(keys)  # No entry moves to another group.
        keys, weighted = keys[order], weighted[order]
    cell_squares, salt_squares = (
        table.sum_by_group(weighted * _broadcast_run_sums(run_keys, weighted))
        for run_keys in (keys, keys // symbol_count)
    )
    return (cell_squares - salt_squares / symbol_count) / symbol_count


def _broadcast_run_sums(keys: Integers, values: Floats) -> Floats:
    """Replace each of `values` with their sum over its run of equal `keys`."""
    runs = np.zeros(len(keys), np.int64)
    np.cumsum(keys[1:] != keys[:-1], out=runs[1:])
    return np.bincount(runs, values).take(runs).astype(float, copy=False)


def _get_attribute(counts: AttributeCounts) -> TextAttribute:
    return cast(TextAttribute, counts.decoder.attribute)


def _encode_texts(counts: AttributeCounts, texts: Sequence[object]) -> Codes:
    encode = _encode_long_list if len(texts) > _MIN_CACHED_TEXTS else _encode_long_list.__wrapped__
    return encode(_get_attribute(counts), tuple(texts))


@lru_cache(maxsize=4)  # Every request repeats the file's list, which may have 100,000 candidates.
def _encode_long_list(attribute: TextAttribute, texts: tuple[object, ...]) -> Codes:
    return np.fromiter(map(attribute.encode_value, texts), np.uint64, len(texts))


def _index_used_salts(counts: AttributeCounts) -> tuple[Integers, Integers]:
    """Return the salts that have reports, and each entry's index in a table of only those."""
    symbol_count = _get_attribute(counts).mechanism.domain_size
    salt = counts.counter // symbol_count  # Several times faster than `np.divmod`.
    is_used = np.zeros(counts.decoder.hash_count, bool)
    is_used[salt] = True
    salts = np.flatnonzero(is_used)
    shifts = np.zeros(len(is_used), np.int64)
    shifts[salts] = (salts - np.arange(len(salts))) * symbol_count
    return salts, counts.counter - shifts.take(salt)


def _sum_hashed_cells(
    attribute: TextAttribute, codes: Codes, salts: Integers, tables: Sequence[NDArray[np.generic]]
) -> Floats:
    """Sum the cells that each code hashes to, by [table, code]. Tables are flat [salt, symbol]."""
    result = np.zeros((len(tables), len(codes)))
    symbol_count = attribute.mechanism.domain_size
    for start in range(0, len(codes), _CHUNK_SIZE):
        chunk, sums = codes[start : start + _CHUNK_SIZE], result[:, start : start + _CHUNK_SIZE]
        step = _CHUNK_SIZE // len(chunk)
        offsets = np.arange(step)[:, None] * symbol_count
        for first in range(0, len(salts), step):
            index = _hash_codes(chunk, salts[first : first + step, None], symbol_count)
            if step > 1:
                index += offsets[: len(index)]
            for total, table in zip(sums, tables, strict=True):
                cells = table[first * symbol_count :].take(index, mode="wrap")
                total += cells.sum(axis=0) if step > 1 else cells[0]
    return result


def _hash_codes(codes: Codes, salts: Integers, symbol_count: int) -> Integers:
    """`TextAttribute.get_symbol` for arrays that broadcast, in place and without its masks."""
    state = codes + (salts + 1).view(np.uint64) * 0x9E3779B97F4A7C15
    shifted = np.empty_like(state)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= np.right_shift(state, shift, out=shifted)
        state *= factor
    state ^= np.right_shift(state, 31, out=shifted)
    state >>= 32
    state *= symbol_count
    state >>= 32
    return state.view(np.int64)
