"""The decoder for `text` attributes in DAP mode, which are count sketches."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from operator import add
from typing import override

import numpy as np

from client_sdk.collection.trust_model.dap import SERVER_COUNT
from client_sdk.privacy.aggregate_noise import AggregateNoise
from client_sdk.privacy.attribute_types.sketch import (
    SKETCH_ROW_COUNT,
    SKETCH_WIDTH,
    SketchAttribute,
    hash_text,
)

from ..inference.count_sketch import (
    MAX_RUN_LENGTH,
    Sketch,
    SketchFit,
    detect_candidates,
    detect_in_runs,
    estimate_unexplained_mass,
)
from ..inference.intervals import Floats, Integers
from ..inference.projection import clip_interval
from .base import Ints
from .categorical import OptionalSymbolDecoder
from .counts import AttributeCounts
from .debiasing import SUSPECT_CONFIDENCE
from .estimates import EstimateArrays, Request
from .text import CandidateDecoder
from .variance import TrueMoments, VarianceTerms

UNEXPLAINED = "(unexplained)"


class SketchDecoder(CandidateDecoder, OptionalSymbolDecoder):
    """Decodes all the candidates jointly, whichever rows are requested."""

    attribute: SketchAttribute  # type: ignore[assignment]
    lists_detected_first = True

    @override
    def get_rows(self, candidates: Sequence[str] | None = None) -> Sequence[object]:
        return _remove_reserved_texts(super().get_rows(candidates))

    @override
    def get_summary_rows(self) -> Sequence[str]:
        return [UNEXPLAINED]

    @override
    def describe_row(self, row: object) -> str:
        if row == UNEXPLAINED:
            return "all other texts: those too rare to detect, and those that are not listed"
        return super().describe_row(row)

    @override
    def get_counter_scores(self, row: object, hashes: Ints) -> tuple[Ints, float]:
        columns = enumerate(hash_text(str(row)))
        return [
            i * self.counters_per_question + column for i, column in columns
        ], 1 / SKETCH_ROW_COUNT

    @override
    def predict_variance(self, truth: TrueMoments) -> VarianceTerms:
        # The rows average out the noise and the randomized response, but not the sampling error.
        entry, sampling = super().predict_variance(truth), truth.rate * (1 - truth.rate)
        per_report = sampling + (entry.per_report - sampling) / SKETCH_ROW_COUNT
        return VarianceTerms(per_report, entry.per_entry_noise / SKETCH_ROW_COUNT)

    def get_candidate_entries(self) -> Integers:
        """Return the entries of the main rows, by [sketch row, candidate]."""
        return _hash_candidates(self.get_rows())

    def build_sketch(
        self,
        totals: Floats,
        report_count: float,
        noises: Sequence[AggregateNoise],
        weight: float = 1,
    ) -> Sketch:
        """Debias `totals`, by entry, times `weight`. `noises` has an item for each batch."""
        true_positive, false_positive = self.counter_probabilities
        scale = weight / (true_positive - false_positive)
        false_variance = false_positive * (1 - false_positive)
        true_variance = true_positive * (1 - true_positive)
        noise_variance = SERVER_COUNT * sum(noise.variance for noise in noises)
        return Sketch(
            counts=scale * (totals - false_positive * report_count),
            variance=scale**2 * (noise_variance + report_count * false_variance),
            third_cumulant=scale**3 * report_count * false_variance,
            variance_per_device=scale**2 / weight * (true_variance - false_variance),
            noise=frozenset(noises),
            draw_count=SERVER_COUNT * len(noises),
            report_count=report_count,
            total_weight=weight * report_count,
            total_squared_weight=weight**2 * report_count,
        )

    def split_batches(self, parts: Sequence[AttributeCounts]) -> dict[int, list[Sketch]]:
        """Return the batches of each subgroup, in order of subgroup."""
        batches = defaultdict(list)
        for part in parts:
            subgroups, group = np.unique(part.group, return_inverse=True)
            tables = np.zeros((len(subgroups), self.attribute.counter_count))
            np.add.at(tables, (group, part.counter), part.n)
            # An aggregate has every counter once. Counts from a table of answers have no noise.
            batch_counts = np.bincount(group[part.counter == 0], minlength=len(subgroups))
            for subgroup, table, batch_count in zip(subgroups, tables, batch_counts, strict=True):
                rows = table.reshape(SKETCH_ROW_COUNT, -1)
                if report_count := rows[0].sum():
                    noises = [part.noise] * batch_count if part.noise else []
                    totals, weight = rows[:, :SKETCH_WIDTH].ravel(), part.max_weight[subgroup]
                    sketch = self.build_sketch(totals, report_count, noises, weight)
                    batches[int(subgroup)].append(sketch)
        return dict(sorted(batches.items()))

    @override
    def estimate_groups(self, parts: Sequence[AttributeCounts], request: Request) -> EstimateArrays:
        indexes = self._find_indexes(request.rows)
        are_events = any(part.are_events for part in parts)
        # Start with no groups, so that there is something to stack if `group_count` is 0.
        groups = [_make_empty_arrays(0, len(indexes))] + [
            self._estimate_group(*decoded, indexes, request, are_events)
            if decoded
            else _make_empty_arrays(1, len(indexes))
            for decoded in self._decode_groups(parts, request)
        ]
        return EstimateArrays.concatenate(groups, np.vstack)

    @override
    def select_top_rows(
        self, parts: Sequence[AttributeCounts], request: Request, top_k: int, approximate: bool
    ) -> Sequence[object]:
        rows = request.rows[: len(request.rows) - (UNEXPLAINED in request.rows[-1:])]
        indexes = self._find_indexes(rows)
        counts, is_detected = np.zeros(len(rows)), np.zeros(len(rows), bool)
        for fit, _ in filter(None, self._decode_groups(parts, request)):
            counts += fit.estimate_counts(indexes)[0]
            is_detected |= np.isin(indexes, fit.members)
        order = np.lexsort((-counts, ~is_detected))[:top_k].tolist()
        return [*(rows[index] for index in order), *request.rows[len(rows) :]]

    def _find_indexes(self, rows: Sequence[object]) -> Integers:
        """Return the index of each row among the candidates, which UNEXPLAINED follows."""
        return np.fromiter(map(_index_rows(self.get_rows()).__getitem__, rows), np.int64, len(rows))

    def _decode_groups(
        self, parts: Sequence[AttributeCounts], request: Request
    ) -> Iterator[tuple[SketchFit, Mapping[int, float]] | None]:
        """Yield each group's fit and its detected candidates' lower bounds, or None if empty."""
        batches_by_group: list[list[Sketch]] = [[] for _ in range(request.group_count)]
        for subgroup, batches in self.split_batches(parts).items():
            batches_by_group[request.pooling[subgroup]] += batches
        texts, are_events = self.get_rows(), any(part.are_events for part in parts)
        for batches in batches_by_group:
            if not batches:
                yield None
                continue
            total = reduce(add, batches)
            tested = tuple(batches) if are_events else (total,)
            bounds = _detect_texts(tested, texts, 1 - request.confidence)
            yield SketchFit(total, self.get_candidate_entries(), list(bounds)), bounds

    def _estimate_group(
        self,
        fit: SketchFit,
        bounds: Mapping[int, float],
        indexes: Integers,
        request: Request,
        are_events: bool,
    ) -> EstimateArrays:
        total, candidate_count = fit.sketch, len(self.get_rows())
        significance, is_candidate = 1 - request.confidence, indexes < candidate_count
        # The arrays start with the values of UNEXPLAINED.
        mass = estimate_unexplained_mass(fit, significance / 4)
        counts, variance = np.outer([mass.total_count, mass.variance], np.ones(len(indexes)))
        counts[is_candidate], variance[is_candidate] = fit.estimate_counts(indexes[is_candidate])
        # Detection also gives a lower bound, which is tighter if the text is in few batches.
        lower_bounds = np.zeros(candidate_count + 1)
        lower_bounds[list(bounds)], lower_bounds[-1] = list(bounds.values()), mass.lower_bound
        lower_bounds = lower_bounds[indexes]
        is_significant = lower_bounds > 0

        devices = total.total_weight
        unbiased, variance = counts / devices, variance / devices**2
        rate = np.where(is_candidate, counts, np.maximum(counts, mass.peak_count)) / devices
        rate = np.maximum(rate, lower_bounds / devices).clip(0, 1)
        if not are_events:  # As for other types, the devices are a sample of a population.
            variance += rate * (1 - rate) * total.total_squared_weight / devices**2
        stderr = np.sqrt(variance)
        half_width = total.compute_critical_value(1, significance / 2) * stderr + 0.5 / devices
        low, high = unbiased - half_width, unbiased + half_width
        low = np.where(is_significant, np.maximum(low, lower_bounds / devices), low)
        high = np.where(is_significant, np.maximum(high, rate + stderr), high)
        misfit = (high < 0) | (low > 1)
        if request.clip:
            low, high = clip_interval(rate, low, high, stderr)
        max_error = total.compute_critical_value(1, 1 - SUSPECT_CONFIDENCE) * stderr
        arrays = EstimateArrays(
            np.full(1, total.report_count),
            np.full(1, devices),
            estimate=rate[None],
            unbiased=unbiased,
            stderr=stderr,
            low=low,
            high=high,
            noise=stderr,
            suspect=unbiased > 1 + max_error,
            misfit=misfit,
        )
        # A number of devices has no span to be imprecise in.
        if are_events:
            return arrays._replace(noise=np.zeros(1), detected=is_significant)
        return arrays.mark_detected(is_significant)


@lru_cache(maxsize=64)  # A page needs the result several times, and old windows never change.
def _detect_texts(
    batches: tuple[Sketch, ...], texts: tuple[str, ...], significance: float
) -> Mapping[int, float]:
    """Test each run of `batches`, and their total if it is longer, at `significance` in all."""
    entries, has_total = _hash_candidates(texts), len(batches) > MAX_RUN_LENGTH
    share = significance / (len(batches) + has_total)
    bounds = detect_candidates(reduce(add, batches), entries, share) if has_total else {}
    for index, bound in detect_in_runs(batches, entries, [share] * len(batches)).items():
        bounds[index] = max(bound, bounds.get(index, 0))
    return bounds


def _make_empty_arrays(group_count: int, row_count: int) -> EstimateArrays:
    undefined = np.full((group_count, row_count), math.nan)
    zeros, no_flags = np.zeros_like(undefined), np.zeros_like(undefined, bool)
    columns = dict.fromkeys(("estimate", "unbiased", "stderr", "low", "high", "noise"), undefined)
    return EstimateArrays(zeros, zeros, suspect=no_flags, misfit=no_flags, **columns)


@lru_cache(maxsize=8)
def _remove_reserved_texts(texts: tuple[str, ...]) -> tuple[str, ...]:
    """The empty text is "no value", and so is in no entry."""
    return tuple(text for text in texts if text not in ("", UNEXPLAINED))


@lru_cache(maxsize=8)
def _index_rows(texts: tuple[str, ...]) -> Mapping[object, int]:
    return {text: index for index, text in enumerate((*texts, UNEXPLAINED))}


@lru_cache(maxsize=8)
def _hash_candidates(texts: tuple[str, ...]) -> Integers:
    columns = np.frombuffer(b"".join(map(hash_text, texts)), np.uint8).reshape(-1, SKETCH_ROW_COUNT)
    return np.ascontiguousarray((columns + SKETCH_WIDTH * np.arange(SKETCH_ROW_COUNT)).T)
