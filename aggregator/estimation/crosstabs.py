"""Joint and conditional rates of two yes/no attributes, from the reports that hold both."""

from collections.abc import Sequence
from itertools import product
from typing import Final, NamedTuple, cast

import numpy as np

from client_sdk import Collection
from client_sdk.privacy.attribute_types import Attribute
from client_sdk.privacy.mechanisms import BinaryRandomizedResponse

from ..inference.intervals import Floats, Side, WeightedSums, compute_ratio_interval
from ..inference.projection import clip_interval
from .rows import Conditional, Crosstab, Joint

OUTCOMES = tuple(product((1, 0), repeat=2))  # Both, only the first, only the second, neither.
_CONDITIONS = tuple(product((0, 1), (1, 0)))  # The index of the given attribute, and its value.
_UNITS: Final = (  # By the number of per-run attributes.
    ("devices", "share of devices"),
    ("runs", "share of runs, with every device counting equally"),
    ("pairs of runs", "share of pairs of runs, each drawn separately from the same device"),
)


class PairCounts(NamedTuple):
    """How many reports of one revision and weight had each of `OUTCOMES`."""

    collection: Collection
    weight: float
    n: Sequence[int]


def describe_unit(crosstab: Crosstab, attributes: Sequence[Attribute]) -> None:
    """Set `unit` and `meaning`. A device samples a run for each per-run attribute independently."""
    per_run_count = sum(attribute.reducer == "random" for attribute in attributes)
    crosstab.unit, crosstab.meaning = _UNITS[per_run_count]


def estimate_crosstab(
    names: Sequence[str], parts: Sequence[PairCounts], confidence: float
) -> Crosstab:
    """Estimate the four joint and four conditional rates of the two attributes in `names`."""
    parts = [part for part in parts if sum(part.n)]
    joint = [Joint(bool(first), bool(second)) for first, second in OUTCOMES]
    conditional = [Conditional(names[1 - i], names[i], bool(value)) for i, value in _CONDITIONS]
    if not parts:
        return Crosstab(names[0], names[1], 0, 0, joint, conditional)

    sums = _debias_pairs(names[0], parts, np.eye(4))
    estimate, stderr = sums.mean.clip(0, 1), sums.compute_stderr()
    interval = clip_interval(estimate, *sums.compute_interval(confidence), stderr)
    table = np.array([estimate, sums.mean, stderr, *interval]).T.tolist()
    for row, values in zip(joint, table, strict=True):
        row.estimate, row.unbiased, row.stderr, row.low, row.high = values

    table = _estimate_conditional_rates(names[0], parts, confidence).T.tolist()
    for rate, (point, low, high) in zip(conditional, table, strict=True):
        rate.estimate, rate.low, rate.high = None if np.isnan(point) else point, low, high
    report_count = sum(sum(part.n) for part in parts)
    return Crosstab(names[0], names[1], report_count, round(sums.sum_w), joint, conditional)


def _debias_pairs(name: str, parts: Sequence[PairCounts], scores: Floats) -> WeightedSums:
    """Return the sums for the means of quantities that have `scores` by [quantity, outcome]."""
    first, second = (2 * np.array(OUTCOMES) - 1).T  # The answers as ±1.
    marginal_terms = np.outer(first, first) + np.outer(second, second)
    product_terms = np.outer(first * second, first * second)
    sums = []
    for collection, weight, n in parts:
        group = collection.get_group(name)
        mechanism = cast(BinaryRandomizedResponse, group.mechanism)
        # Noise scales each sign by p, and their product by p², or by p if they share one draw.
        product_factor = mechanism.p if mechanism.shared else mechanism.p**2
        y = scores @ (1 + marginal_terms / mechanism.p + product_terms / product_factor) / 4
        w = weight / (
            collection.get_sampling_probability(name) * (mechanism.k - 1) / (group.bit_count - 1)
        )
        moments = w * sum(n), w**2 * sum(n), w * y @ n, w**2 * y @ n, (w * y) ** 2 @ n
        sums.append(WeightedSums(*moments, w, y.min(axis=-1), y.max(axis=-1)))
    return WeightedSums.pool(sums)


def _estimate_conditional_rates(
    name: str, parts: Sequence[PairCounts], confidence: float
) -> Floats:
    """Return the estimates, lower bounds and upper bounds, for each of `_CONDITIONS`."""
    given = np.array([[o[i] == value for o in OUTCOMES] for i, value in _CONDITIONS], float)
    both = given * [[outcome[1 - i] for outcome in OUTCOMES] for i, _ in _CONDITIONS]

    def debias_residuals(ratios: Floats) -> WeightedSums:
        return _debias_pairs(name, parts, both - ratios[:, None] * given)

    def compute_bound(ratios: Floats, side: Side) -> Floats:
        return debias_residuals(ratios).compute_bound(side, confidence)

    numerator, denominator = (_debias_pairs(name, parts, scores).mean for scores in (both, given))
    denominator = np.where(denominator > 0, denominator, np.nan)
    estimate = (numerator / denominator).clip(0, 1)
    stderr = debias_residuals(np.nan_to_num(estimate)).compute_stderr() / denominator
    interval = compute_ratio_interval(compute_bound, estimate)
    return np.array([estimate, *clip_interval(estimate, *interval, stderr)])
