"""Solves for the device count, the margin or the privacy level, given the other two."""

import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from aggregator.attribute_types import get_decoder
from aggregator.errors import InputError
from aggregator.estimation.batching import SETTLING_DAYS
from aggregator.formatting import format_count
from aggregator.inference.intervals import is_suppressed
from aggregator.tabular.privacy_parameters import Odds, Privacy
from client_sdk import Collection
from client_sdk.collection.consent_text import compute_max_posterior
from client_sdk.privacy.attribute_types import Attribute

from ..curator import predict_curator_variance
from . import advice, settings
from .detection import predict_detection_limits
from .margins import (
    MARGIN_TOLERANCE,
    Z_95,
    compute_group_margins,
    compute_margin,
    find_device_count,
    validate_device_count,
    validate_margin,
)
from .search import find_most_private
from .strategy import get_planning_strategy
from .users import DEFAULT_RETURN_RATE, compute_devices_per_user

type Row = dict[str, Any]

# The fields of a Plan that are not scalars.
NESTED_FIELDS = (
    "settings",
    "groups",
    "splits",
    "withheld",
    "weights",
    "remedies",
    "helper",
    "detection",
)
_REMEDY_TARGET_MARGIN = 0.1
# The difference that a two-sided 5% test detects with 80% power, as a multiple of the margin.
_DETECTABLE_CHANGE_FACTOR = math.sqrt(2) * (Z_95 + NormalDist().inv_cdf(0.8)) / Z_95


@dataclass(frozen=True)
class Plan:
    """The result of `plan`. Every field but `collection` is a key of the command's JSON."""

    collection: Collection = field(repr=False)  # At the planned privacy level.
    solved: str  # "devices", "margin" or "privacy".
    devices: int  # That report on one period.
    users: int  # Monthly active users, of whom `return_rate` run the app again.
    return_rate: float
    margin: float  # Of the least accurate attribute.
    rate: float | None  # None is the worst-case rate.
    p: float | None  # Set only if it is a setting, or if setting it would cost `epsilon`.
    shared_coin_p: float | None  # Derived from `epsilon`; not a setting.
    epsilon: float  # Of one report or, in DAP mode, the budget.
    budget: float
    lines: str  # TOML for the collection file.
    answers: float  # Expected in one period, for the least often sampled attribute.
    detectable_change: float
    # The maximum posterior from a prior of 10%.
    belief_after_answer: float
    belief_after_report: float
    belief_after_budget: float
    laplace_margin: float  # Of a trusted curator with the same devices and budget.
    settings: list[Row]  # The settings that meet the target, by increasing ε.
    groups: list[Row]  # The margin of each attribute group.
    splits: list[Row]  # The margin by segment, if its values are equally common.
    withheld: list[str]  # Attributes whose single-period estimates the dashboard would suppress.
    weights: Row | None  # A WeightAdvice, if weights would help.
    remedies: list[Row]  # Changes that narrow the margin; more kinds if any are suppressed.
    helper: Row | None  # The figures of the collection in DAP mode.
    detection: list[Row]  # The DetectionLimit of each text, in DAP mode.
    detectable_count: int | None  # The highest of those.

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "collection"}


def plan(
    privacy: Privacy | None = None,
    *,
    devices: int | None = None,
    users: int | None = None,
    return_rate: float = DEFAULT_RETURN_RATE,
    margin: float | None = None,
    attributes: int | None = None,
    rate: float | None = None,
) -> Plan:
    """Solve for whichever of `privacy`, `devices` and `margin` is omitted.

    Given a collection and both of the others, find the most private setting for that collection.

    Args:
        privacy: A collection, or `Odds` for yes/no attributes.
        devices: The number of devices that report on a period.
        users: In place of `devices`, the monthly active users who consent.
        return_rate: The fraction of a month's users who run the app again after it.
        margin: The half-width of the 95% interval: 0.02 is ±2 percentage points.
        attributes: Without a collection, the number of yes/no attributes. The default is 1.
        rate: The expected true rate. The default is the worst case, or 0 with `max_events`.

    Returns:
        The plan.

    Raises:
        InputError: An argument is missing or out of range, or the margin is unattainable.
    """
    if devices is not None and users is not None:
        raise InputError("give --users or --devices, not both")
    _validate_arguments(privacy, users if devices is None else devices, margin, rate)
    collection = settings.resolve_collection(privacy or settings.DEFAULT_PRIVACY, attributes)
    devices_per_user = compute_devices_per_user(collection.schedule, return_rate)
    rate = get_planning_strategy(collection).default_rate if rate is None else rate
    if users is not None:
        devices = max(1, round(users * devices_per_user))
    solved, candidates = "margin", [collection]
    if devices is None:
        assert margin
        solved, devices = "devices", _solve_devices(collection, margin, rate)
    elif not get_planning_strategy(collection).predict_counts(devices).report_count:
        raise InputError(
            f"a helper aggregates nothing until {collection.trust_model.min_batch_size} devices "
            f"have reported on a period, and this has {devices:,.0f}"
        )
    elif margin is not None:
        solved, candidates = "privacy", _solve_privacy(collection, int(devices), margin, rate)
    user_count = int(users or math.ceil(devices / devices_per_user))
    return _build_plan(solved, candidates, int(devices), user_count, return_rate, rate)


def _validate_arguments(
    privacy: Privacy | None, device_count: int | None, margin: float | None, rate: float | None
) -> None:
    given_count = sum(value is not None for value in (privacy, device_count, margin))
    if given_count < 2 or (given_count == 3 and isinstance(privacy, Odds)):
        raise InputError(
            "give two of --users (monthly active users; or --devices), --margin and privacy "
            "(--p, --epsilon or --collection), such as --users 10000 --margin 0.02"
        )
    if device_count is not None:
        validate_device_count(device_count)
    if margin is not None:
        validate_margin(margin)
    if rate is not None and not 0 <= rate <= 1:
        raise InputError(f"the rate must be from 0 to 1, such as 0.05 for 5%, not {rate:g}")


def _solve_devices(collection: Collection, margin: float, rate: float | None) -> int:
    if device_count := find_device_count(collection, margin, rate):
        return device_count
    has_text = any(get_decoder(a).hash_count > 1 for a in collection.attributes.values())
    raise InputError(
        f"no number of devices gives a margin of {margin:g} at this privacy"
        f"{', since hash collisions do not average out' if has_text else ''}; a billion give "
        f"{compute_margin(collection, 1e9, rate):.3g}, so ask for that or more, or raise ε"
    )


def _solve_privacy(
    collection: Collection, device_count: int, margin: float, rate: float | None
) -> list[Collection]:
    def compute_candidate_margin(candidate: Collection) -> float:
        return compute_margin(candidate, device_count, rate)

    results = (
        find_most_private(collection, key, compute_candidate_margin, margin * MARGIN_TOLERANCE)
        for key in get_planning_strategy(collection).privacy_keys
    )
    candidates = sorted(filter(None, results), key=lambda c: c.trust_model.nominal_epsilon)
    if candidates and get_planning_strategy(candidates[0]).is_recommendable(collection):
        return candidates
    remedies = advice.find_remedies(collection, device_count, margin, rate)
    introduction = " Within that budget, each of these would help:" if remedies else ""
    raise InputError(
        f"no setting that still protects users gives a margin of {margin:g} with "
        f"{format_count(device_count, 'device')}; {settings.get_privacy_setting(collection)} "
        f"gives {compute_candidate_margin(collection):.3g}.{introduction}"
        + "".join(f"\n  - {remedy.words}" for remedy in remedies)
    )


def _build_plan(
    solved: str,
    candidates: list[Collection],
    device_count: int,
    user_count: int,
    return_rate: float,
    rate: float | None,
) -> Plan:
    collection = candidates[0]
    strategy = get_planning_strategy(collection)
    counts = strategy.predict_counts(device_count)
    margins = compute_group_margins(collection, counts, rate)
    worst_margins = compute_group_margins(collection, counts, strategy.default_rate)
    suppressed_names = [
        name
        for group, margin in zip(collection.groups, worst_margins, strict=True)
        if is_suppressed(margin / Z_95)
        for name in group.names
    ]
    weights = advice.recommend_weights(collection, device_count, rate)
    if suppressed_names:
        remedies = advice.find_remedies(
            collection, device_count, _REMEDY_TARGET_MARGIN, strategy.default_rate
        )
    else:
        remedies = advice.find_improvements(collection, device_count, rate)
    sampling_probability = min(map(collection.get_sampling_probability, collection.attributes))
    windows = collection.event_windows or collection.schedule
    lifetime_loss = collection.compute_privacy_loss(windows.window_count)
    p, derived_p = strategy.p_values
    limits = predict_detection_limits(collection, counts.report_count)
    return Plan(
        collection=collection,
        solved=solved,
        devices=device_count,
        users=user_count,
        return_rate=return_rate,
        margin=max(margins),
        rate=rate,
        p=p,
        shared_coin_p=derived_p,
        epsilon=collection.trust_model.nominal_epsilon,
        budget=collection.budget,
        lines=strategy.format_settings(),
        answers=counts.report_count * sampling_probability,
        detectable_change=max(margins) * _DETECTABLE_CHANGE_FACTOR,
        belief_after_answer=compute_max_posterior(strategy.answer_epsilon),
        belief_after_report=compute_max_posterior(collection.compute_privacy_loss(1)),
        belief_after_budget=compute_max_posterior(lifetime_loss),
        laplace_margin=_compute_curator_margin(collection, lifetime_loss, device_count, rate),
        settings=[
            {
                **settings.get_privacy_setting(candidate)._asdict(),
                "epsilon": candidate.trust_model.nominal_epsilon,
                "margin": compute_margin(candidate, device_count, rate),
            }
            for candidate in candidates
        ],
        groups=[
            {"attributes": list(group.names), "weight": group.weight, "margin": margin}
            for group, margin in zip(collection.groups, margins, strict=True)
        ],
        splits=_compute_segment_margins(collection, device_count, rate),
        withheld=suppressed_names,
        weights=weights._asdict() if weights else None,
        remedies=[remedy._asdict() for remedy in remedies],
        helper=_summarize_dap_variant(collection, device_count, rate),
        detection=[limit._asdict() for limit in limits],
        detectable_count=max((limit.detectable_count for limit in limits), default=None),
    )


def _compute_segment_margins(
    collection: Collection, device_count: int, rate: float | None
) -> list[Row]:
    strategy, names = get_planning_strategy(collection), collection.trust_model.queryable_segments
    value_counts = {name: strategy.count_segment_values(name) for name in names}
    if len(value_counts) > 1:
        value_counts[",".join(value_counts)] = math.prod(value_counts.values())
    rows: list[Row] = []
    for by, value_count in value_counts.items():
        counts = strategy.predict_segment_counts(device_count, value_count)
        margin = max(compute_group_margins(collection, counts, rate))
        rows.append({"by": by, "parts": value_count, "margin": _drop_infinite(margin)})
    return rows


def _summarize_dap_variant(
    collection: Collection, device_count: int, rate: float | None
) -> Row | None:
    variant = get_planning_strategy(collection).get_dap_variant()
    if not variant or not math.isfinite(margin := compute_margin(variant, device_count, rate)):
        return None
    task, attributes = variant.get_task(), variant.attributes
    spare_counts = {name: get_decoder(a).spare_label_count for name, a in attributes.items()}
    return {
        "margin": margin,
        "p": variant.p,
        "batches": get_planning_strategy(variant).predict_counts(device_count).batch_count,
        "settlement_days": SETTLING_DAYS.get(variant.schedule.unit),
        "scale": float(task.noise.scale),
        "entries": task.length,
        "collusion_epsilon": variant.epsilon,  # Of one report, from randomized response alone.
        "room": {name: count for name, count in spare_counts.items() if count is not None},
        # Two tasks with half of the devices each are equivalent to two such periods.
        "margin_in_two_tasks": _drop_infinite(compute_margin(variant, device_count / 2, rate, 2)),
        "margin_if_split": _compute_margins_if_split(variant, device_count, rate),
    }


def _compute_margins_if_split(
    collection: Collection, device_count: int, rate: float | None
) -> dict[str, float | None]:
    """Return the overall margin after adding each further segment to the helper's `split`.

    It is None for a segment whose values would be too small for a batch each.
    """
    split = collection.trust_model.queryable_segments
    margins = {}
    for name in collection.segments:
        if name not in split:
            variant = settings.replace_helper_settings(collection, split=[*split, name])
            counts = get_planning_strategy(variant).predict_segment_counts(device_count, 1)
            margin = compute_margin(variant, device_count, rate)
            margins[name] = margin if counts.report_count else None
    return margins


def _compute_curator_margin(
    collection: Collection, budget: float, device_count: int, rate: float | None
) -> float:
    """Every device sends the curator every true answer in every period."""
    sensitivity = sum(map(_compute_curator_sensitivity, collection.attributes.values()))
    contribution_count = collection.max_events or collection.schedule.period_count
    noise_variance = predict_curator_variance(budget, sensitivity, contribution_count)
    sampling_variance = 0.25 if rate is None else rate * (1 - rate)
    return Z_95 * math.sqrt(sampling_variance / device_count + noise_variance / device_count**2)


def _compute_curator_sensitivity(attribute: Attribute) -> int:
    """Return the number of an attribute's totals that one device can change."""
    row_count = len(get_decoder(attribute).get_rows(["a", "b"]))
    if attribute.max_labels:
        return min(row_count, 2 * attribute.max_labels)
    return row_count if attribute.bit_count else min(row_count, 2)


def _drop_infinite(margin: float) -> float | None:
    return margin if math.isfinite(margin) else None
