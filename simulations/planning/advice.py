"""Changes that narrow a collection's margin without raising its privacy budget."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from aggregator.formatting import format_count
from client_sdk import Collection, CollectionError
from client_sdk.privacy.attribute_types import OTHER

from . import settings
from .margins import compute_group_margins, compute_margin, find_device_count, format_margin
from .strategy import MAX_RECOMMENDED_EPSILON, ExpectedCounts, get_planning_strategy
from .variants import VARIANT_BUILDERS

_MAX_MARGIN_RATIO = 0.9  # A change is recommended only if it leaves at most this much margin.
_WEIGHT_TOLERANCE = 1.08  # Prefer smaller weights whose margin is within this factor of the best.
_MAX_WEIGHT_CANDIDATES = (*range(2, 13), 15, 20, 30, 50, 100)


class WeightAdvice(NamedTuple):
    """Recommended sampling weights. The field names are keys of the plan's JSON."""

    weights: dict[str, int]  # By attribute. Yes/no attributes share one weight.
    margin: float  # The widest margin under these weights.
    margins: dict[str, float]  # By attribute.


class Remedy(NamedTuple):
    """One change and its result. The field names are keys of the plan's JSON."""

    # "weights", "pool", "reports", "choice", "fewer", "helper", "devices", a key of
    # VARIANT_BUILDERS, or "combined" for all of those keys that help.
    change: str
    margin: float
    words: str


class _Goal(NamedTuple):
    """The conditions under which remedies are evaluated."""

    device_count: int
    target_margin: float
    rate: float | None

    def compute_margin(self, collection: Collection, period_count: int = 1) -> float:
        return compute_margin(collection, self.device_count, self.rate, period_count)


def recommend_weights(
    collection: Collection, device_count: int, rate: float | None
) -> WeightAdvice | None:
    """Return the smallest integer weights that nearly equalize the margins, if they help."""
    groups = collection.groups
    if collection.groups_per_report == len(groups):
        return None
    counts = get_planning_strategy(collection).predict_counts(device_count)
    current_margins = compute_group_margins(collection, counts, rate)
    ideal = _remove_sampling(collection, current_margins)
    rounded = (
        tuple(max(1, round(max_weight * weight / max(ideal))) for weight in ideal)
        for max_weight in _MAX_WEIGHT_CANDIDATES
    )
    candidates = []
    for group_weights in dict.fromkeys(rounded):
        reduced = [weight // math.gcd(*group_weights) for weight in group_weights]
        weights = _expand_to_attributes(collection, reduced)
        margins = compute_group_margins(settings.with_weights(collection, weights), counts, rate)
        by_attribute = _expand_to_attributes(collection, margins)
        candidates.append(WeightAdvice(weights, max(margins), by_attribute))
    best_margin = min(candidate.margin for candidate in candidates)
    advice = next(c for c in candidates if c.margin <= best_margin * _WEIGHT_TOLERANCE)
    return advice if advice.margin <= _MAX_MARGIN_RATIO * max(current_margins) else None


def find_remedies(
    collection: Collection, device_count: int, target_margin: float, rate: float | None
) -> list[Remedy]:
    """Return single changes that approach `target_margin` at the same budget, best first."""
    goal = _Goal(device_count, target_margin, rate)
    threshold = max(target_margin, min(_MAX_MARGIN_RATIO * goal.compute_margin(collection), 0.5))
    proposers = (
        _propose_weights,
        _propose_pooling,
        _propose_fewer_reports,
        _propose_choices,
        _propose_fewer_questions,
        _propose_helper,
    )
    proposals = [remedy for propose in proposers for remedy in propose(collection, goal)]
    proposals += find_improvements(collection, device_count, rate)
    remedies = sorted((r for r in proposals if r.margin <= threshold), key=_get_sort_key)
    if required_count := find_device_count(collection, target_margin, rate):
        text = f"{required_count:,} devices would give {format_margin(target_margin)}."
        remedies.append(Remedy("devices", target_margin, text))
    return remedies


def find_improvements(
    collection: Collection, device_count: int, rate: float | None
) -> list[Remedy]:
    """Return the variants that narrow the margin appreciably, best first, and their combination."""
    max_margin = _MAX_MARGIN_RATIO * compute_margin(collection, device_count, rate)
    remedies, combined = [], collection
    for change, build_variant in VARIANT_BUILDERS.items():
        try:
            variant = build_variant(collection)
        except CollectionError:  # The change conflicts with another setting.
            continue
        if (
            variant
            and (margin := compute_margin(variant.collection, device_count, rate)) < max_margin
        ):
            text = f"{variant.subject} gives {format_margin(margin)}. {variant.drawback}"
            remedies.append(Remedy(change, margin, text))
            if cumulative_variant := build_variant(combined):
                combined = cumulative_variant.collection
    if len(remedies) > 1:
        *names, last_name = (remedy.change for remedy in remedies)
        margin = compute_margin(combined, device_count, rate)
        text = (
            f"The {', '.join(names)} and {last_name} changes together give {format_margin(margin)}."
        )
        remedies.append(Remedy("combined", margin, text))
    return sorted(remedies, key=_get_sort_key)


def _get_sort_key(remedy: Remedy) -> tuple[bool, float]:
    return remedy.change == "combined", remedy.margin  # A combination follows its parts.


def _propose_weights(collection: Collection, goal: _Goal) -> Iterator[Remedy]:
    if advice := recommend_weights(collection, goal.device_count, goal.rate):
        entries = [
            f"{name} {weight}"
            for name, weight in advice.weights.items()
            if max(weight, collection.get_group(name).weight) > 1  # Includes resets to 1.
        ]
        listed = ", ".join(entries if len(entries) <= 6 else [*entries[:5], "…"])
        text = f"Weights ({listed}) give {format_margin(advice.margin)}."
        yield Remedy("weights", advice.margin, text)


def _propose_pooling(collection: Collection, goal: _Goal) -> Iterator[Remedy]:
    schedule, current_margin = collection.schedule, goal.compute_margin(collection)
    if schedule.period_count > 1 and math.isfinite(current_margin):
        required_count = math.ceil(min(current_margin / goal.target_margin, 1e9) ** 2)
        period_count = min(max(2, required_count), schedule.period_count)
        margin = goal.compute_margin(collection, period_count)
        text = f"Pooling {format_count(period_count, schedule.unit)} gives {format_margin(margin)}."
        yield Remedy("pool", margin, text)


def _propose_fewer_reports(collection: Collection, goal: _Goal) -> Iterator[Remedy]:
    if "epsilon" not in get_planning_strategy(collection).privacy_keys:
        return
    window_count = collection.schedule.window_count
    budget = collection.compute_privacy_loss(window_count)
    report_count = math.ceil(budget / MAX_RECOMMENDED_EPSILON)
    epsilon = math.floor(100 * budget / report_count) / 100
    if report_count < window_count and epsilon > collection.epsilon:
        variant = settings.replace_settings(collection, epsilon=epsilon, budget=budget)
        margin = goal.compute_margin(variant)
        text = (
            f"Spending the budget on {format_count(report_count, 'report')} at epsilon = "
            f"{epsilon:g} gives {format_margin(margin)}."
        )
        yield Remedy("reports", margin, text)


def _propose_choices(collection: Collection, goal: _Goal) -> Iterator[Remedy]:
    tables = settings.get_attribute_tables(collection)
    names = [name for name, table in tables.items() if "any_of" in table]
    for name in names:
        tables[name].pop("max_labels", None)
        tables[name] |= {"choices": tables[name].pop("any_of"), "keep": "random"}
    if names:
        margin = goal.compute_margin(settings.replace_settings(collection, attributes=tables))
        text = (
            f'Asking {" and ".join(names)} as `choices` with keep = "random" gives '
            f"{format_margin(margin)}, on proportions of runs in place of devices."
        )
        yield Remedy("choice", margin, text)


def _propose_fewer_questions(collection: Collection, goal: _Goal) -> Iterator[Remedy]:
    for fraction in (1 / 2, 1 / 4, 1 / 8):
        variant = _truncate_questions(collection, fraction)
        if (margin := goal.compute_margin(variant)) <= goal.target_margin:
            break
    kept_count, total_count = _count_questions(variant), _count_questions(collection)
    if kept_count < total_count:
        questions = f"{kept_count} of the {total_count} questions"
        yield Remedy("fewer", margin, f"Asking only {questions} gives {format_margin(margin)}.")


def _propose_helper(collection: Collection, goal: _Goal) -> Iterator[Remedy]:
    variant = get_planning_strategy(collection).get_dap_variant()
    if variant and variant is not collection:
        margin = goal.compute_margin(variant)
        text = f"A helper server gives {format_margin(margin)}; see it with --helper."
        yield Remedy("helper", margin, text)


def _truncate_questions(collection: Collection, fraction: float) -> Collection:
    """Keep `fraction` of each `any_of` list, and of the other attributes.

    The noisiest attributes are kept, so the margin holds for any selection of that size.
    """
    tables = settings.get_attribute_tables(collection)
    margins = compute_group_margins(collection, ExpectedCounts(1), None)
    variances = _expand_to_attributes(collection, _remove_sampling(collection, margins))
    names = [name for name, table in tables.items() if "any_of" not in table]
    names.sort(key=variances.__getitem__, reverse=True)
    for name in names[math.ceil(fraction * len(names)) :]:
        del tables[name]
    for table in tables.values():
        if labels := [label for label in table.get("any_of", ()) if label != OTHER]:
            table["any_of"] = labels[: math.ceil(fraction * len(labels))]
    return settings.replace_settings(collection, attributes=tables)


def _count_questions(collection: Collection) -> int:
    """Count each label of an `any_of` as one question."""
    tables = settings.get_attribute_tables(collection).values()
    return sum(len(table["any_of"]) if "any_of" in table else 1 for table in tables)


def _remove_sampling(collection: Collection, group_margins: list[float]) -> list[float]:
    """Return each group's squared margin as it would be if every report held the group."""
    pairs = zip(collection.groups, group_margins, strict=True)
    return [margin**2 * group.sampling_probability for group, margin in pairs]


def _expand_to_attributes[T](collection: Collection, group_values: list[T]) -> dict[str, T]:
    pairs = zip(collection.groups, group_values, strict=True)
    return {name: value for group, value in pairs for name in group.names}
