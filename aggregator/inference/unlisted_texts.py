"""Tests a count sketch for a frequent text that is not among its candidates.

Such a text leaves a peak in each row after the candidates are subtracted. It has no known entries,
so each peak must be significant alone, and it needs more devices than a candidate does.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from client_sdk.privacy.attribute_types.sketch import SKETCH_ROW_COUNT, SKETCH_WIDTH

from .count_sketch import MAX_RUN_LENGTH, Sketch, SketchFit
from .intervals import Floats, Integers

# A candidate is subtracted if all of its rows exceed this many standard deviations, detected or
# not. Otherwise one that narrowly fails a detection test would pass for an unlisted text.
_MIN_CANDIDATE_Z_SCORE = 1.5
_MAX_FITTED_COUNT = 256
_CUTOFF_MARGIN = 2  # In standard deviations, for the candidates that are too rare to be subtracted.


class UnlistedText(NamedTuple):
    """The most frequent unlisted text in a run of batches."""

    device_count: float
    report_count: float  # Of the run.


def find_unlisted_text(
    sketch: Sketch, entries: Integers, significance: float
) -> UnlistedText | None:
    """Return the most frequent unlisted text, if every row has a significant peak.

    Args:
        sketch: The sum to test.
        entries: Each candidate's entries, by [row, candidate].
        significance: The probability of a result if every reported text is a candidate.
    """
    entry_probability = significance ** (1 / SKETCH_ROW_COUNT) / SKETCH_WIDTH
    cutoff = sketch.compute_critical_value(1, entry_probability) + _CUTOFF_MARGIN
    z_scores = sketch.counts / math.sqrt(sketch.variance)
    if _get_peak(z_scores) <= cutoff:
        return None
    lowest_rows = (z_scores - np.median(z_scores).clip(0))[entries].min(axis=0)
    members = np.argsort(-lowest_rows)[:_MAX_FITTED_COUNT]
    fit = SketchFit(
        sketch, entries, members[lowest_rows[members] > _MIN_CANDIDATE_Z_SCORE].tolist()
    )
    fitted_counts = (sketch.counts - fit.background - fit.residuals).clip(0)
    z_scores = fit.residuals / np.sqrt(fit.variance + sketch.variance_per_device * fitted_counts)
    # Many rare texts scatter the entries, and their collisions look like peaks.
    dispersion = max(float(z_scores[z_scores <= cutoff].std()), 1)
    if _get_peak(z_scores) <= cutoff * dispersion:
        return None
    peaks = fit.residuals.reshape(SKETCH_ROW_COUNT, -1).max(axis=1)
    return UnlistedText(float(np.median(peaks)), sketch.report_count)


def iter_unlisted_texts(
    batches: Sequence[Sketch], entries: Integers, significances: Sequence[float]
) -> Iterator[UnlistedText]:
    """Yield the results of `find_unlisted_text` on the runs that `detect_in_runs` would test."""
    for stop, significance in enumerate(significances, 1):
        starts = range(max(stop - MAX_RUN_LENGTH, 0), stop) if significance else range(0)
        for start in starts:
            run = reduce(add, batches[start:stop])
            if text := find_unlisted_text(run, entries, significance / len(starts)):
                yield text


def _get_peak(values: Floats) -> float:
    """Return the highest value that every row reaches."""
    return float(values.reshape(SKETCH_ROW_COUNT, -1).max(axis=1).min())
