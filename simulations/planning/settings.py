"""Builds variants of a collection with other settings."""

from base64 import urlsafe_b64encode
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

from aggregator.errors import InputError
from aggregator.tabular.privacy_parameters import Odds, Privacy
from client_sdk import Collection
from client_sdk.collection.helper_config import GAUSSIAN_NOISE
from client_sdk.collection.parser import MAX_ATTRIBUTE_COUNT
from client_sdk.privacy.groups import YesNoGroup
from client_sdk.privacy.mechanisms import to_exact_fraction

type AttributeTables = dict[str, dict[str, Any]]

DEFAULT_PRIVACY = Odds("epsilon", 2.0)
DEFAULT_REPORT_COUNT = 4  # The reports that a default budget pays for.
DEFAULT_DAP_P = 0.9
MAX_MONTH_COUNT = 1200
P_UNSUPPORTED_MESSAGE = "p applies only to yes/no attributes that are asked once; use epsilon"


def resolve_collection(privacy: Privacy, attribute_count: int | None = None) -> Collection:
    """Return a collection unchanged, or apply `Odds` to `attribute_count` yes/no attributes."""
    if isinstance(privacy, Collection):
        if attribute_count is not None:
            raise InputError("a collection file already lists its attributes; drop --attributes")
        return privacy
    count = 1 if attribute_count is None else attribute_count
    if not 1 <= count <= MAX_ATTRIBUTE_COUNT:
        raise InputError(f"attributes must be from 1 to {MAX_ATTRIBUTE_COUNT}, not {count}")
    names = [f"attribute_{index + 1}" for index in range(count)]
    return privacy.build_collection(names if count > 1 else ["answer"])


def replace_settings(collection: Collection, **settings: object) -> Collection:
    """Return a copy with other values for these keys of its file. None removes a key."""
    source = collection.to_dict() | settings
    return Collection.from_dict({key: value for key, value in source.items() if value is not None})


def replace_helper_settings(collection: Collection, **settings: object) -> Collection:
    """Return a copy with other values for these keys of its [helper] table."""
    return replace_settings(collection, helper=collection.to_dict()["helper"] | settings)


def get_attribute_tables(collection: Collection) -> AttributeTables:
    """Return a mutable copy of each attribute's TOML table."""
    return {
        name: {"description": entry} if isinstance(entry, str) else entry
        for name, entry in collection.to_dict()["attributes"].items()
    }


def get_yes_no_names(collection: Collection) -> tuple[str, ...]:
    return next((group.names for group in collection.groups if isinstance(group, YesNoGroup)), ())


def get_privacy_setting(collection: Collection) -> Odds:
    return Odds(*collection.trust_model.privacy_setting)


def with_monthly_schedule(
    collection: Collection, month_count: int, budget: float | None = None
) -> Collection:
    """Convert a `once` collection to a monthly one that lasts `month_count` months."""
    if not 1 <= month_count <= MAX_MONTH_COUNT:
        raise InputError(f"months must be from 1 to {MAX_MONTH_COUNT:,}, not {month_count}")
    if get_privacy_setting(collection).key == "p":
        raise InputError(P_UNSUPPORTED_MESSAGE)
    starts = date(2001, 1, 1)  # The year is arbitrary.
    ends = date(starts.year + month_count // 12, month_count % 12 + 1, 1) - timedelta(1)
    budget = compute_budget(collection.epsilon, DEFAULT_REPORT_COUNT) if budget is None else budget
    return replace_settings(collection, period="month", starts=starts, ends=ends, budget=budget)


def with_weights(collection: Collection, weights: Mapping[str, int]) -> Collection:
    tables = get_attribute_tables(collection)
    for name, table in tables.items():
        table["weight"] = weights.get(name, 1)
    return replace_settings(collection, attributes=tables)


def with_helper(
    collection: Collection, budget: float | None = None, p: float | None = None
) -> Collection:
    """Return the same attributes in DAP mode.

    A collection in local mode gets Gaussian noise and placeholder keys, so the result is only for
    planning.

    Args:
        collection: A collection in either mode. Its weights are dropped.
        budget: The lifetime ε. The default is the collection's.
        p: The device's truth probability. The default is 0.9, or a DAP collection's own.

    Returns:
        A collection for `plan`, `simulate`, `audit` and the attacks.

    Raises:
        CollectionError: DAP mode does not support an attribute, or a value is out of range.
    """
    budget = collection.budget if budget is None else budget
    if collection.helper:
        return replace_settings(collection, budget=budget, p=collection.p if p is None else p)
    tables = get_attribute_tables(collection)
    for table in tables.values():
        table.pop("weight", None)  # Every report holds every attribute.
    helper = {"operator": "a second operator", "url": "http://127.0.0.1", "noise": GAUSSIAN_NOISE}
    return replace_settings(
        collection,
        p=DEFAULT_DAP_P if p is None else p,
        epsilon=None,
        budget=budget,
        key=_make_placeholder_key(1),
        helper=helper | {"key": _make_placeholder_key(2)},
        attributes=tables,
    )


def compute_budget(epsilon: float, report_count: int) -> float:
    """Return ε × `report_count`, rounded up: a lower float would pay for one report fewer."""
    budget = to_exact_fraction(epsilon) * report_count
    return float(budget) * (1 if to_exact_fraction(float(budget)) >= budget else 1 + 1e-15)


def _make_placeholder_key(config_id: int) -> str:
    config = bytes([config_id]) + bytes.fromhex("0020 0001 0001 0020") + bytes([config_id] * 32)
    return urlsafe_b64encode(config).decode().rstrip("=")
