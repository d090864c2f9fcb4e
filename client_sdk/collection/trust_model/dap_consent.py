"""The consent paragraphs of DAP mode. They address end users, so they speak of coins."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..consent_text import (
    compute_max_posterior,
    describe_warner,
    format_epsilon,
    format_max_posterior,
)

if TYPE_CHECKING:
    from ..collection import Collection
    from ..schedule import Schedule


def describe_noise(collection: Collection, operator: str) -> str:
    return (
        "Answers are randomized on your device, before anything is sent. "
        f"{describe_warner(collection.groups[0].mechanism.p)} The answers are then split into two "
        "shares, each of which alone is random. One is encrypted to the app's makers, and the "
        f"other to a helper run by {operator}. The two add up many devices' shares, and each adds "
        "noise to its total before the totals are joined. The helper sees no address, answer or "
        "result."
    )


def describe_privacy_loss(collection: Collection, operator: str) -> str:
    schedule = collection.schedule
    frequency = "Your device sends one report, ever."
    total = ""
    if schedule.repeats:
        frequency = (
            f"From {schedule.starts} to {schedule.ends}, your device reports on each "
            f"{schedule.unit} in which the app runs."
        )
        total_epsilon = collection.trust_model.collusion_epsilon
        total = f", or ε = {total_epsilon:.5g} for all {schedule.period_count}"
    posterior = format_max_posterior(compute_max_posterior(collection.budget))
    return (
        f"{frequency} While either server is honest, the privacy cost in all is at most "
        f"ε = {collection.budget:.5g}, at δ = 10⁻⁹: it can raise a 10% suspicion about you to "
        f"{posterior}. If the makers and {operator} collude, they "
        "can read each report and only the coins are left: a report then costs "
        f"{format_epsilon(collection.epsilon)}{total}."
    )


def describe_events(windows: Schedule, operator: str) -> str:
    limit = "Only the first event, such as a crash, is ever reported."
    if windows.window_count > 1:
        limit = (
            f"The {windows.period_count} {windows.unit}s are divided into {windows.window_count} "
            "parts, and only the first event of each, such as a crash, is reported."
        )
    return (
        f"{limit} A {windows.unit} without one sends a report that looks the same from outside. "
        f"If the makers and {operator} collude, they can read your events: the coins hide very "
        "little of one."
    )
