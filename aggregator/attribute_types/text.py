"""Decoders for `text` attributes, which have one row for each candidate."""

from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from functools import lru_cache
from typing import Self, override

import numpy as np

from client_sdk.privacy.attribute_types import TextAttribute
from client_sdk.privacy.attribute_types.text import BaseTextAttribute, normalize_text

from ..inference.intervals import LOW, Booleans, Floats, Integers
from .base import AttributeDecoder, Ints
from .categorical import CategoricalDecoder
from .counts import AttributeCounts, stack_counts
from .estimates import EstimateArrays, Request, estimate_proportions
from .hashing import HashDebiaser, HitDebiaser, rank_candidates
from .variance import TrueMoments, VarianceTerms

_MONITORED_CANDIDATE_COUNT = 32


class CandidateDecoder(AttributeDecoder):
    """Texts share counters, so only listed candidates can be estimated."""

    attribute: BaseTextAttribute
    shape = "text"
    requires_candidates = True
    is_publishable = False  # It has thousands of counters.
    _candidates: Sequence[str] | None = None

    @override
    def bind_candidates(self, candidates: Sequence[str] | None) -> Self:
        decoder = copy(self)
        decoder._candidates = candidates
        return decoder

    @override
    def get_rows(self, candidates: Sequence[str] | None = None) -> Sequence[object]:
        lists = (candidates, self._candidates, self.attribute.candidates)
        return _deduplicate_candidates(tuple(next(texts for texts in lists if texts is not None)))

    @override
    def get_stacking_key(self, rows: Sequence[object]) -> Hashable:
        return self  # Stacking gains nothing, since each group is decoded separately.

    @override
    def choose_candidates(self, common_values: Iterable[object], limit: int) -> list[str]:
        return list(map(str, self.get_rows()[:limit] or common_values))


class TextDecoder(CandidateDecoder, CategoricalDecoder):
    """Decodes local hashing."""

    attribute: TextAttribute
    _debiaser_type = HashDebiaser

    def __init__(self, attribute: TextAttribute) -> None:
        super().__init__(attribute)
        self.hash_count = attribute.salt_count

    @override
    def get_counter_scores(self, row: object, hashes: Ints) -> tuple[Ints, float]:
        attribute = self.attribute
        return attribute.get_counter_index(
            attribute.get_symbol(attribute.encode_value(row), hashes), hashes
        ), 1.0

    @property
    @override
    def positive_probabilities(self) -> tuple[float, float]:
        # Another text hashes to the candidate's symbol as often as a random answer has it.
        return self.counter_probabilities[0], 1 / self.attribute.mechanism.domain_size

    @override
    def estimate_rows(
        self,
        parts: Sequence[AttributeCounts],
        group_count: int,
        rows: Sequence[object],
        confidence: float,
        clip: bool,
    ) -> EstimateArrays:
        debiased = HashDebiaser(parts, group_count).debias_rows(rows)
        _, sums, model = debiased
        estimate = sums.mean.clip(0, 1)
        arrays = estimate_proportions(debiased, estimate, self.max_report_stddev, confidence, clip)
        if not np.any(arrays.mark_detected(arrays.low > 0).detected):
            return arrays
        # The Bonferroni correction is over all the candidates, not only `rows`.
        low = model.compute_bound(sums, LOW, 1 - (1 - confidence) / len(self.get_rows()))
        return arrays.mark_detected(low > 0)

    @override
    def find_impossible(
        self, parts: Sequence[AttributeCounts], group_count: int, rows: Sequence[object]
    ) -> Booleans:
        # Collisions only widen an interval, so their error is needed only to confirm a flag.
        flags = HitDebiaser(parts, group_count).debias_rows(rows).find_impossible()
        return super().find_impossible(parts, group_count, rows) if flags.any() else flags

    @override
    def get_values_per_group(self, row_count: int) -> int:
        return row_count

    @override
    def select_top_rows(
        self, parts: Sequence[AttributeCounts], request: Request, top_k: int, approximate: bool
    ) -> Sequence[object]:
        rows = request.rows
        if len(rows) < 2 or not parts:
            return rows[:top_k]
        merged = stack_counts([parts], len(parts[0].max_weight))
        return rank_candidates(merged, rows, top_k, approximate)

    @override
    def select_monitored_rows(self, unbiased: Floats) -> Integers:
        # Poisoning raises a text's estimate, so only the highest need to be checked.
        return np.argsort(-np.nan_to_num(unbiased).max(axis=0))[:_MONITORED_CANDIDATE_COUNT]

    @override
    def predict_variance(self, truth: TrueMoments) -> VarianceTerms:
        # A report either hits a candidate or misses it, as with a yes/no question.
        terms = AttributeDecoder.predict_variance(self, truth)
        cell_count = (self.attribute.mechanism.domain_size - 1) * self.hash_count
        return terms._replace(collision=truth.other_mass / cell_count)


@lru_cache(maxsize=16)  # A page calls it several times, and there may be 100,000 candidates.
def _deduplicate_candidates(candidates: tuple[str, ...]) -> tuple[str, ...]:
    """Keep the first of each set of candidates that normalize to the same text."""
    distinct: dict[str, str] = {}
    for candidate in candidates:
        distinct.setdefault(normalize_text(candidate), candidate)
    return tuple(distinct.values())
