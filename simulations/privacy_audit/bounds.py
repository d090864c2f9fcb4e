"""A statistical lower bound on ε, from a sampler's outputs on two inputs.

Each feature reduces an output to an integer. The first fifth of the samples selects an event: the
feature values that favor one input. The remaining samples bound the event's probability under
each input, and the log of the ratio is a lower bound on ε. For an (ε, δ) claim, δ is first
subtracted from the higher probability.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from aggregator.inference.intervals import compute_beta_quantile, compute_z_score
from aggregator.noise.vectorized import Array

type Feature = tuple[str, str]  # The name of the claim that it tests, and its own name.
type Histograms = dict[Feature, Counter[int]]
# Takes an input index (0 or 1) and a sample count. Yields chunks of each feature's values.
type Observer = Callable[[int, int], Iterable[tuple[Feature, Array]]]

CONFIRMATION_RATIO = 0.9  # A bound that reaches this fraction of the claim confirms it.
_TRAINING_FRACTION = 0.2
_MAX_HISTOGRAM_SIZE = 1 << 17


def compute_epsilon_bounds(
    observe: Observer, sample_count: int, alpha: float, delta: float = 0
) -> Iterator[tuple[Feature, float]]:
    """Yield two lower bounds per feature. Either is wrong with probability at most `alpha`."""
    training_count = round(sample_count * _TRAINING_FRACTION)
    test_count, alpha = sample_count - training_count, alpha / 4  # Two directions, two bounds each.
    training = [_build_histograms(observe(index, training_count)) for index in (0, 1)]
    test = [_build_histograms(observe(index, test_count), training) for index in (0, 1)]
    for feature, order in product(training[0], ((0, 1), (1, 0))):
        favored, other = (training[index][feature] for index in order)
        event = _select_event(favored, other, training_count, alpha, delta)
        counts = [np.array([sum(test[index][feature][v] for v in event)]) for index in order]
        yield feature, float(bound_log_ratio(counts[0], counts[1], test_count, alpha, delta)[0])


def compute_required_samples(
    epsilon: float, max_loss_probability: float, alpha: float, delta: float = 0
) -> float:
    """Return the sample count at which a true claim is expected to be confirmed, with slack.

    `max_loss_probability` is the probability of an output whose privacy loss is all of `epsilon`,
    less `delta`.
    """
    if not epsilon:
        return 0
    probabilities = max_loss_probability, max_loss_probability * math.exp(-epsilon)
    if min(probabilities) < 1e-18:
        return math.inf
    tolerance = min(0.5 * (1 - CONFIRMATION_RATIO) * epsilon, 0.3)
    relative_errors = (
        math.sqrt((p + offset) * max(1 - p - offset, 0)) / p
        for p, offset in zip(probabilities, (delta, 0), strict=True)
    )
    deviation = compute_z_score(1 - alpha / 4) * sum(relative_errors)
    return (deviation / tolerance) ** 2 / (1 - _TRAINING_FRACTION)


def bound_log_ratio(
    favored: Any, other: Any, sample_count: float, alpha: float, delta: float = 0
) -> Array:
    """Return the Clopper–Pearson lower bound on the log ratio of two events' probabilities."""
    with np.errstate(divide="ignore", invalid="ignore"):
        low = compute_beta_quantile(favored * 1.0, sample_count - favored + 1.0, alpha)
        high = compute_beta_quantile(other + 1.0, sample_count - other * 1.0, 1 - alpha)
        excess = np.where(favored > 0, np.maximum(low - delta, 0), 0)
        ratio = excess / np.where(other < sample_count, high, 1)
        return np.asarray(np.log(ratio))


def _build_histograms(
    observations: Iterable[tuple[Feature, Array]], training: Sequence[Histograms] = ()
) -> Histograms:
    histograms: Histograms = defaultdict(Counter)
    for feature, values in observations:
        distinct, counts = np.unique(values, return_counts=True)
        chunk = dict(zip(distinct.tolist(), counts.tolist(), strict=True))
        if training:  # Only values that were seen in training can be in an event.
            histograms[feature].update(
                {v: n for v, n in chunk.items() if any(v in seen[feature] for seen in training)}
            )
        elif len(histograms[feature]) < _MAX_HISTOGRAM_SIZE:
            histograms[feature].update(chunk)
    return histograms


def _select_event(
    favored: Counter[int], other: Counter[int], sample_count: int, alpha: float, delta: float
) -> list[int]:
    """Rank values by likelihood ratio, and return the prefix with the highest expected bound."""
    ranked = sorted(favored, key=lambda value: (other[value] + 1) / (favored[value] + 1))
    if not ranked:
        return []
    favored_sums, other_sums = (np.cumsum([h[value] for value in ranked]) for h in (favored, other))
    ends = np.unique(np.linspace(0, len(ranked) - 1, 200).astype(int))
    scale = (1 - _TRAINING_FRACTION) / _TRAINING_FRACTION  # Extrapolates to the test set's size.
    bounds = bound_log_ratio(
        favored_sums[ends] * scale,
        (other_sums[ends] + 1) * scale,
        (sample_count + 1) * scale,
        alpha,
        delta,
    )
    return ranked[: ends[bounds.argmax()] + 1]
