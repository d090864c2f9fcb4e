"""Variants of a collection that ask the same questions, at the same budget, with less noise."""

from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from aggregator.formatting import format_count
from client_sdk import Collection
from client_sdk.collection.helper_config import GAUSSIAN_NOISE

from . import settings
from .users import DAYS_PER_PERIOD

_MIN_BOUNDED_LIST_LENGTH = 10
_LABELS_PER_USED_LABEL = 5  # A typical device uses at most one label in this many,
_MAX_SUGGESTED_LABELS = 8  # and at most this many in all.
_MIN_PERIOD_COUNT = 2  # Fewer could show no change over time.


class Variant(NamedTuple):
    """A changed collection, described for a plan."""

    collection: Collection
    subject: str  # Completes "… gives ±3 points".
    drawback: str  # A sentence.


def bound_label_lists(collection: Collection) -> Variant | None:
    tables, bounds = settings.get_attribute_tables(collection), []
    for name, table in tables.items():
        label_count = len(table.get("any_of", ()))
        if label_count >= _MIN_BOUNDED_LIST_LENGTH and "max_labels" not in table:
            table["max_labels"] = min(label_count // _LABELS_PER_USED_LABEL, _MAX_SUGGESTED_LABELS)
            bounds.append(f"max_labels = {table['max_labels']} on {name}")
    if not bounds:
        return None
    return Variant(
        settings.replace_settings(collection, attributes=tables),
        f"Setting {' and '.join(bounds)}",
        "A device that uses more labels keeps a random subset. An attribute that is already "
        "released needs a new name.",
    )


def use_gaussian_noise(collection: Collection) -> Variant | None:
    if not collection.helper or collection.helper.task_per_period:  # That key is for Janus.
        return None
    return Variant(
        settings.replace_helper_settings(collection, noise=GAUSSIAN_NOISE),
        f'Setting noise = "{GAUSSIAN_NOISE}" under [helper]',
        "Janus does not support it.",
    )


def use_quarters(collection: Collection) -> Variant | None:
    if not collection.schedule.repeats:
        return None
    variant = settings.replace_settings(collection, period="quarter")
    if variant.schedule.period_count < _MIN_PERIOD_COUNT:
        return None
    return Variant(
        variant,
        'Setting period = "quarter"',
        "That is with as many devices in each period, and a quarter has more.",
    )


def shorten_lifetime(collection: Collection) -> Variant | None:
    """Halve the number of periods, to a year's at most."""
    schedule = collection.schedule
    if schedule.period_count < 2 * _MIN_PERIOD_COUNT:
        return None
    periods_per_year = round(12 * DAYS_PER_PERIOD["month"] / DAYS_PER_PERIOD[schedule.unit])
    period_count = min(schedule.period_count // 2, periods_per_year)
    ends = schedule.get_start_date(period_count) - timedelta(1)
    return Variant(
        settings.replace_settings(collection, ends=ends),
        f"Ending after {format_count(period_count, schedule.unit)}",
        "A successor then costs another budget, and needs new consent.",
    )


# Keyed by a remedy's `change`.
VARIANT_BUILDERS: frozendict[str, Callable[[Collection], Variant | None]] = frozendict(
    max_labels=bound_label_lists,
    noise=use_gaussian_noise,
    quarter=use_quarters,
    lifetime=shorten_lifetime,
)
