"""Decoding of a count sketch: which candidates it holds, and how many devices reported each.

A candidate has one entry in each of four rows. It is detected if, after the other detected
candidates are subtracted, its rows agree and the mean of its three lowest is significant. Sharing
an entry with a frequent text, listed or not, raises one row only, and so fails both tests.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from client_sdk.privacy.aggregate_noise import AggregateNoise
from client_sdk.privacy.attribute_types.sketch import SKETCH_ROW_COUNT

from .intervals import Booleans, Floats, Integers, compute_z_score

MAX_RUN_LENGTH = 4  # The longest run of consecutive batches whose sum is tested.
# The mean and standard deviation of the mean of the three lowest of four standard normal values.
_STATISTIC_MEAN, _STATISTIC_STDDEV = -0.3431, 0.5262
_MAX_CHI_SQUARED = frozendict({2: 10.83, 3: 13.82, 4: 16.27})  # At 0.1%, by the number of rows.
_MAD_TO_STDDEV = 1.4826
_MIN_OVERDISPERSION = 1.25  # A variance ratio that the sampling error of a MAD rarely reaches.
# Normal noise puts 0.6% of the entries over this many deviations, and rarely over 1.4%.
_TAIL_START, _MAX_TAIL_FRACTION = 2.5, 0.014
# Noise alone puts 2 entries over this upper quantile, and more than 5 with probability 2%. A
# collision with an entry above the maximum, in deviations, already fails the χ² test.
_OUTLIER_PROBABILITY, _MAX_OUTLIER_COUNT, _MAX_OUTLIER_Z_SCORE = 0.002, 5, 8
_MAX_DETECTED_COUNT = 256  # With more, a joint fit to 1,024 entries is unreliable.


@dataclass(frozen=True, eq=False)
class Sketch:
    """The debiased entries of one or more batches, in devices, and the moments of their error."""

    counts: Floats  # By entry: the rows, concatenated.
    variance: float  # Of an entry that no text hashes to.
    third_cumulant: float  # Of the same. False positives of randomized response are skewed.
    variance_per_device: float  # What each device adds to the variance of its text's entries.
    noise: frozenset[AggregateNoise]
    draw_count: int  # Of that noise, in each entry.
    report_count: float
    total_weight: float  # Of the reports.
    total_squared_weight: float

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sketch) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    def _get_key(self) -> tuple[object, ...]:
        return self.counts.tobytes(), *(vars(self) | {"counts": None}).values()

    def __add__(self, other: Sketch) -> Sketch:
        return Sketch(
            self.counts + other.counts,
            self.variance + other.variance,
            self.third_cumulant + other.third_cumulant,
            max(self.variance_per_device, other.variance_per_device),
            self.noise | other.noise,
            self.draw_count + other.draw_count,
            self.report_count + other.report_count,
            self.total_weight + other.total_weight,
            self.total_squared_weight + other.total_squared_weight,
        )

    def compute_critical_value(self, entry_count: int, tail_probability: float) -> float:
        """Return the upper quantile, in standard deviations, of the error of a sum of entries."""
        tail_probability = min(max(tail_probability, 1e-15), 0.25)
        draw_count, confidence = entry_count * self.draw_count, 1 - 2 * tail_probability
        z_score = compute_z_score(confidence)
        critical_values = (noise.get_critical_value(draw_count, confidence) for noise in self.noise)
        skewness = self.third_cumulant / math.sqrt(entry_count * self.variance**3)
        # The second term is the first of the Cornish–Fisher expansion.
        return max(critical_values, default=z_score) + skewness * max(z_score**2 - 1, 0) / 6

    def compute_threshold(self, candidate_count: int, significance: float) -> float:
        """Return what a candidate's three lowest rows must average, in an entry's deviations.

        Half of `significance` is left for candidates that share an entry with an undetected text.
        """
        critical_value = self.compute_critical_value(
            SKETCH_ROW_COUNT, significance / 2 / candidate_count
        )
        return max(_STATISTIC_MEAN + _STATISTIC_STDDEV * critical_value, 0)


class SketchFit:
    """A joint least-squares fit of some candidates to a sketch, over a uniform background."""

    def __init__(self, sketch: Sketch, entries: Integers, members: Sequence[int]) -> None:
        """`entries` is by [row, candidate], and `members` indexes the candidates to fit."""
        self.sketch, self._entries = sketch, entries
        self.members = np.array(members, np.int64)
        design = np.zeros((len(members), len(sketch.counts)))
        design[np.arange(len(members)), entries[:, self.members]] = 1
        gram = design @ design.T + 1e-9 * np.eye(len(members))
        # Texts that are too rare to detect raise every entry, and scatter them.
        residuals = sketch.counts - np.linalg.solve(gram, design @ sketch.counts) @ design
        is_free = ~design.any(axis=0)
        free = residuals[is_free] if is_free.any() else residuals
        center = _compute_median(free)
        self.background = max(center, 0)
        variance = (_MAD_TO_STDDEV * _compute_median(np.abs(free - center))) ** 2
        is_overdispersed = variance > _MIN_OVERDISPERSION * sketch.variance
        self.variance = variance if is_overdispersed else sketch.variance
        self.member_counts = np.linalg.solve(gram, design @ (sketch.counts - self.background))
        self._fitted = self.member_counts @ design
        self.residuals = sketch.counts - self.background - self._fitted

    def compute_lowest_row_threshold(self, candidate_count: int, significance: float) -> float:
        """Return what all of a candidate's rows must exceed if several texts are not fitted.

        Their entries give the residuals a heavier tail than the noise has. An absent candidate's
        rows are random draws from the residuals, so this threshold holds for any distribution.
        """
        if not self._has_heavy_tail():
            return -math.inf
        tail_fraction = (significance / candidate_count) ** (1 / SKETCH_ROW_COUNT)
        return float(np.quantile(self.residuals, 1 - tail_fraction))

    def _has_heavy_tail(self) -> bool:
        """Test for many texts with few devices each, and for a few texts with more."""
        z_scores = self.residuals / math.sqrt(self.variance)
        cutoff = self.sketch.compute_critical_value(1, _OUTLIER_PROBABILITY)
        outlier_count = ((cutoff < z_scores) & (z_scores < _MAX_OUTLIER_Z_SCORE)).sum()
        tail_fraction = (z_scores > _TAIL_START).mean()
        return bool(tail_fraction > _MAX_TAIL_FRACTION or outlier_count > _MAX_OUTLIER_COUNT)

    def get_rows(self, candidates: Integers) -> tuple[Floats, Floats]:
        """Return each candidate's entries less the other members, sorted, and their variance.

        The first array is by [rank, candidate]. The variance excludes the candidate's own devices.
        """
        own_counts = np.zeros(self._entries.shape[1])
        own_counts[self.members] = self.member_counts
        entries, own_counts = self._entries[:, candidates], own_counts[candidates]
        other_counts = (self._fitted[entries].mean(axis=0) - own_counts).clip(0)
        variance = self.variance + self.sketch.variance_per_device * other_counts
        return np.sort(self.residuals[entries] + own_counts, axis=0), variance

    def check_agreement(self, rows: Floats, variance: Floats) -> Booleans:
        """Return whether each candidate's `rows` pass a χ² test of having one mean."""
        variance = variance + self.sketch.variance_per_device * (rows.mean(axis=0).clip(0) + 1)
        return np.asarray(len(rows) * rows.var(axis=0) <= _MAX_CHI_SQUARED[len(rows)] * variance)

    def estimate_counts(self, candidates: Integers) -> tuple[Floats, Floats]:
        """Return each candidate's number of devices, and its variance.

        A collision only adds, so the highest rows are left out until the others agree.
        """
        rows, variance = self.get_rows(candidates)
        counts, row_counts = rows.mean(axis=0), np.full(len(candidates), SKETCH_ROW_COUNT)
        pending = np.arange(len(candidates))
        for row_count in range(SKETCH_ROW_COUNT - 1, 0, -1):
            do_disagree = ~self.check_agreement(rows, variance[pending])
            pending, rows = pending[do_disagree], rows[:row_count, do_disagree]
            counts[pending], row_counts[pending] = rows.mean(axis=0), row_count
        return counts, (variance + self.sketch.variance_per_device * counts.clip(0)) / row_counts


class UnexplainedMass(NamedTuple):
    """The devices that reported a text other than the detected ones."""

    total_count: float  # Unbiased, but it has the noise of every entry.
    variance: float
    peak_count: float  # The part of it in entries that are significant alone: frequent texts.
    lower_bound: float  # On `peak_count`.


def detect_candidates(sketch: Sketch, entries: Integers, significance: float) -> dict[int, float]:
    """Return the index of each candidate that is in `sketch`, with a lower bound on its devices.

    Args:
        sketch: The sum to test.
        entries: Each candidate's entries, by [row, candidate].
        significance: The probability of detecting any candidate that no device reported.
    """
    if not entries.size:
        return {}
    threshold = sketch.compute_threshold(entries.shape[1], significance)
    members: list[int] = []
    is_tried = np.zeros(entries.shape[1], bool)
    while True:
        fit = SketchFit(sketch, entries, members)
        # If the three lowest rows average over the threshold, then two rows exceed it.
        is_high = (fit.residuals > threshold * math.sqrt(fit.variance)).view(np.uint8)
        screened = np.flatnonzero((reduce(add, map(is_high.take, entries)) >= 2) & ~is_tried)
        candidates = np.concatenate([fit.members, screened])
        rows, variance = fit.get_rows(candidates)
        bounds = rows[:-1].mean(axis=0) - threshold * np.sqrt(variance)
        is_member = np.arange(len(candidates)) < len(members)
        by_lowest_row = np.argsort(rows[0], kind="stable")
        # Agreement is tested last, since two texts that share an entry agree only in a joint fit.
        # Until then, testing the two lowest rows skips most candidates that merely collide twice.
        is_eligible = (bounds > 0) & (rows[:2].mean(axis=0) > (threshold - 1) * np.sqrt(variance))
        additions = by_lowest_row[(is_eligible & ~is_member)[by_lowest_row]][::-1]
        if len(additions) and (capacity := _MAX_DETECTED_COUNT - len(members)):
            added = list(_iter_disjoint(entries, candidates[additions]))[:capacity]
            members += added
            is_tried[added] = True
            continue
        is_valid = (bounds > 0) & fit.check_agreement(rows, variance)
        is_valid &= rows[0] > fit.compute_lowest_row_threshold(entries.shape[1], significance)
        is_invalid = is_member & ~is_valid
        if not is_invalid.any():
            return dict(zip(members, bounds.tolist(), strict=False))
        removed = set(_iter_disjoint(entries, candidates[by_lowest_row[is_invalid[by_lowest_row]]]))
        members = [member for member in members if member not in removed]


def detect_in_runs(
    batches: Sequence[Sketch], entries: Integers, significances: Sequence[float]
) -> dict[int, float]:
    """Like `detect_candidates`, for the sums of up to `MAX_RUN_LENGTH` consecutive `batches`.

    The runs that end at a batch share its entry in `significances`, and are skipped if it is 0.
    """
    bounds: dict[int, float] = {}
    for stop, significance in enumerate(significances, 1):
        starts = range(max(stop - MAX_RUN_LENGTH, 0), stop) if significance else range(0)
        for start in starts:
            run = reduce(add, batches[start:stop])
            for index, bound in detect_candidates(run, entries, significance / len(starts)).items():
                bounds[index] = max(bound, bounds.get(index, 0))
    return bounds


def estimate_unexplained_mass(fit: SketchFit, significance: float) -> UnexplainedMass:
    """Estimate what `fit` leaves. `lower_bound` is wrong with probability `significance`."""
    sketch, entry_count = fit.sketch, len(fit.residuals)
    cutoff = sketch.compute_critical_value(1, significance / entry_count) * math.sqrt(fit.variance)
    # A text is in every row, so a peak must be in most of them.
    rows = fit.residuals.reshape(SKETCH_ROW_COUNT, -1)
    lower_bound = _compute_median((rows - cutoff).clip(0).sum(axis=1))
    count = float(sketch.counts.sum() / SKETCH_ROW_COUNT - fit.member_counts.sum())
    variance = entry_count * sketch.variance + sketch.variance_per_device * max(
        SKETCH_ROW_COUNT * count, 0
    )
    peak_count = _compute_median((rows * (rows > cutoff)).sum(axis=1))
    return UnexplainedMass(count, variance / SKETCH_ROW_COUNT**2, peak_count, lower_bound)


def compute_min_detectable_count(
    sketch: Sketch, candidate_count: int, significance: float, power: float
) -> int:
    """Return how many devices must report a text for it to be detected with probability `power`."""
    threshold = sketch.compute_threshold(candidate_count, significance) * math.sqrt(sketch.variance)
    shortfall = _STATISTIC_STDDEV * NormalDist().inv_cdf(power) - _STATISTIC_MEAN
    count = threshold
    for _ in range(8):  # A fixed point: the variance grows with the count.
        variance = sketch.variance + sketch.variance_per_device * count
        count = threshold + shortfall * math.sqrt(variance)
    return math.ceil(count)


def _iter_disjoint(entries: Integers, candidates: Integers) -> Iterator[int]:
    """Yield each of `candidates` that shares no entry with one that was already yielded."""
    used: set[int] = set()
    for index, own in zip(candidates.tolist(), entries[:, candidates].T.tolist(), strict=True):
        if used.isdisjoint(own):
            used.update(own)
            yield index


def _compute_median(values: Floats) -> float:
    """Return the lower median. `np.median` takes several times as long on a small array."""
    return float(np.partition(values, middle := (len(values) - 1) // 2)[middle])
