"""Prints a plan as prose and tables."""

from collections.abc import Iterable

from aggregator.formatting import format_count
from simulations.attribute_models import get_attribute_model
from simulations.planning.margins import format_margin
from simulations.planning.planner import Plan

from ..output import format_privacy_setting, print_table, print_wrapped
from .plan_text import PlanText, create_plan_text

_MAX_LISTED_ATTRIBUTES = 8


def print_plan(plan: Plan, *, has_real_dates: bool) -> None:
    """`has_real_dates` is false if the schedule's dates are placeholders."""
    text = create_plan_text(plan, has_real_dates=has_real_dates)
    _print_headline(plan, text)
    _print_list("Detection", text.describe_detection())
    _print_attribute_margins(plan)
    _print_remedies(plan)
    _print_list("Accuracy", text.describe_accuracy())
    _print_list("Privacy", text.describe_privacy())
    _print_list("Releases", text.describe_releases())


def _print_list(heading: str, items: Iterable[str]) -> None:
    if bullets := "".join(f"\n  - {item}" for item in items):
        print_wrapped(f"{heading}{bullets}\n")


def _print_headline(plan: Plan, text: PlanText) -> None:
    schedule = plan.collection.schedule
    devices = format_count(plan.devices, "device") + (
        f" a {schedule.unit}" if schedule.repeats else ""
    )
    margin = f"a margin of {plan.margin:.3g} ({text.format_margin(plan.margin)})"
    setting = format_privacy_setting(plan.settings[0]) + text.setting_suffix
    headlines = {
        "margin": f"With {devices} at {setting}, you get {margin}.",
        "devices": f"You need {devices} for {margin} at {setting}.",
        "privacy": f"Use {setting}: the most private that gives {margin} with {devices}.",
    }
    print_wrapped(headlines[plan.solved] + _describe_users(plan) + "\n")
    if len(plan.settings) > 1:
        rows = [
            [format_privacy_setting(row), f"{row['epsilon']:.4g}", f"{row['margin']:.3g}"]
            for row in plan.settings
        ]
        rows[0][0] += " (recommended)"
        print_table(["setting", "whole report's ε", "margin"], rows)
        print_wrapped("")


def _describe_users(plan: Plan) -> str:
    if not plan.collection.schedule.repeats:
        return ""
    # Only for a month does the device count not depend on the launch frequency.
    frequency = "" if plan.collection.schedule.unit == "month" else ", on one day in ten"
    return (
        f" That takes {format_count(plan.users, 'monthly active user')}, if "
        f"{plan.return_rate:.0%} of them return{frequency}: a device reports on a period after it "
        "ends."
    )


def _print_attribute_margins(plan: Plan) -> None:
    rows, advice = [], plan.weights
    for group in sorted(plan.groups, key=lambda group: -group["margin"]):
        (name, *other_names), margin = group["attributes"], group["margin"]
        model = get_attribute_model(plan.collection.attributes[name])
        low, high = model.decoder.span
        unit = f" of its range, or ±{margin * (high - low):.3g}" if model.has_range_unit else ""
        row = ["each yes/no" if other_names else name, format_margin(margin) + unit]
        if advice:
            row += [str(advice["weights"][name]), format_margin(advice["margins"][name])]
        if len(plan.groups) > 1 or unit:
            rows.append(row)
    if rows:
        advice_headings = ["suggested weight", "margin with it"] if advice else []
        print_table(["attribute", "margin", *advice_headings], rows, 2)
        print_wrapped("")
    if advice:
        print_wrapped(
            f"These weights cut the widest margin by {1 - advice['margin'] / plan.margin:.0%}, at "
            "no cost in privacy. Write each as `weight` in its attribute's table. All yes/no "
            "attributes are sampled as one group, whose weight is the largest of theirs.\n"
        )


def _print_remedies(plan: Plan) -> None:
    if plan.withheld:
        print_wrapped(_describe_suppression(plan) + "\n")
    heading = "Within the same budget, each of these would help:"
    _print_list(heading, [remedy["words"] for remedy in plan.remedies])


def _describe_suppression(plan: Plan) -> str:
    rows = "the rows of " + ", ".join(plan.withheld[:_MAX_LISTED_ATTRIBUTES])
    if len(plan.withheld) == len(plan.collection.attributes):
        rows = "every row"
    elif len(plan.withheld) > _MAX_LISTED_ATTRIBUTES:
        rows += ", …"
    schedule = plan.collection.schedule
    scope = f"for a single {schedule.unit}, " if schedule.repeats else ""
    return f'Warning: {scope}the dashboard would suppress {rows} as "too few reports".'
