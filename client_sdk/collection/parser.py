"""Parses a collection file into a `CollectionConfig`. Each error names the key and the remedy."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from math import prod
from types import MappingProxyType

from ..errors import CollectionError
from ..privacy.attribute_types import (
    ATTRIBUTE_TYPES,
    Attribute,
    AttributeConfig,
    YesNoAttribute,
)
from ..privacy.attribute_types.base import ConfigTable
from ..privacy.attribute_types.listed import MAX_LABEL_COUNT
from ..privacy.labels import ERROR_ATTRIBUTE, NO_ERROR, OTHER, parse_label_list
from ..typing_shim import TYPE_CHECKING, Any, NamedTuple
from .schedule import PERIOD_UNITS
from .trust_model import PrivacyConfig, TrustModel, select_trust_model
from .validation import MAX_NAME_LENGTH, MISPLACED_KEY_HINT, TOP_LEVEL_KEYS, check_keys, check_names

if TYPE_CHECKING:
    from .helper_config import HelperConfig

MAX_ATTRIBUTE_COUNT = 256
MAX_SEGMENT_COMBINATIONS = 1000
MAX_WEIGHT = 1000
# In a description, these could inject terminal escapes or reorder the text of a consent prompt.
_CONTROLS_TO_SPACES = dict.fromkeys(
    [*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A)], " "
)


class CollectionConfig(NamedTuple):
    """A validated collection file, before its mechanisms are calibrated."""

    trust_model_class: type[TrustModel]
    name: str
    app_name: str
    privacy: PrivacyConfig
    headcount: bool
    attributes: Mapping[str, AttributeConfig]
    segments: Mapping[str, tuple[str, ...]]
    helper: HelperConfig | None
    source_json: str

    def describe_settings(self) -> dict[str, Any]:
        """Return the settings that are immutable under one name, as they are hashed."""
        parameter_name, parameter_value, schedule, budget, event_windows = self.privacy
        settings: dict[str, Any] = {
            "name": self.name,
            parameter_name: str(parameter_value),
            "period": schedule.unit,
        }
        if schedule.repeats:
            settings |= {"starts": str(schedule.starts), "ends": str(schedule.ends)}
        if budget is not None:
            settings["budget"] = str(budget)
        if event_windows:
            settings["max_events"] = event_windows.window_count
        if self.headcount:
            settings["headcount"] = True
        if self.helper:
            settings["operator"] = self.helper.operator
        return settings


def parse_collection(source: ConfigTable) -> CollectionConfig:
    """Validate the contents of a collection file. Raises CollectionError."""
    check_keys(source, TOP_LEVEL_KEYS)
    trust_model_class = select_trust_model(source)
    attributes = _parse_attributes(source, trust_model_class)
    name = _parse_name(source)
    privacy = trust_model_class.parse_privacy(source)
    headcount = _parse_headcount(source)
    segments = _parse_segments(source)
    return CollectionConfig(
        trust_model_class,
        name,
        _parse_app_name(source, name),
        privacy,
        headcount,
        MappingProxyType(attributes),
        MappingProxyType(segments),
        trust_model_class.parse_helper(source, segments),
        json.dumps(source, default=_to_json_value),
    )


def _parse_name(source: ConfigTable) -> str:
    name = source.get("name")
    if not isinstance(name, str) or not _is_valid_name(name):
        raise CollectionError(
            f'`name` must be 1 to {MAX_NAME_LENGTH} letters, digits, "-", "_" or ".", '
            'such as "acme-editor"'
        )
    return name


def _is_valid_name(name: str) -> bool:
    has_valid_characters = all(char.isalnum() or char in "-_." for char in name) and name.isascii()
    return has_valid_characters and name[:1].isalnum() and len(name) <= MAX_NAME_LENGTH


def _parse_app_name(source: ConfigTable, default: str) -> str:
    if not isinstance(app_name := source.get("app", default), str) or not app_name.strip():
        raise CollectionError('`app` must be the name of your app, such as "acme-editor"')
    return app_name


def _parse_headcount(source: ConfigTable) -> bool:
    if not isinstance(headcount := source.get("headcount", False), bool):
        raise CollectionError("`headcount` must be true or false, without quotes")
    return headcount


def _parse_attributes(
    source: ConfigTable, trust_model: type[TrustModel]
) -> dict[str, AttributeConfig]:
    attributes = source.get("attributes")
    if not isinstance(attributes, Mapping) or not attributes:
        raise CollectionError('`attributes` needs an entry, such as dark_mode = "Uses dark mode"')
    if len(attributes) > MAX_ATTRIBUTE_COUNT:
        raise CollectionError(f"`attributes` has over {MAX_ATTRIBUTE_COUNT} entries; remove some")
    check_names("attributes", attributes)
    configs = {name: _parse_attribute(source, name, trust_model) for name in attributes}
    any_of_configs = [config for config in configs.values() if config.attribute_type.is_label_set]
    if sum(config.bit_count - 1 for config in any_of_configs) > MAX_LABEL_COUNT:
        raise CollectionError(
            f"the `any_of` lists have over {MAX_LABEL_COUNT:,} labels; remove some"
        )
    return configs


def _parse_segments(source: ConfigTable) -> dict[str, tuple[str, ...]]:
    table = source.get("segments", {})
    if not isinstance(table, Mapping):
        raise CollectionError('`segments` must be a table, with lines such as os = ["linux"]')
    check_names("segments", table, reserved=source["attributes"])
    segments = {}
    for name, values in table.items():
        try:
            segments[name] = parse_label_list(values)
        except CollectionError as error:
            raise CollectionError(f"`segments.{name}` {error}") from None
    if prod(map(len, segments.values())) > MAX_SEGMENT_COMBINATIONS:
        raise CollectionError(
            f'`segments` makes over {MAX_SEGMENT_COMBINATIONS:,} combinations, counting "other"; '
            "shorten the lists"
        )
    return segments


def _parse_attribute(
    source: ConfigTable, name: str, trust_model: type[TrustModel]
) -> AttributeConfig:
    key_path, entry = f"attributes.{name}", source["attributes"][name]
    table = {"description": entry} if isinstance(entry, str) else entry
    # Otherwise it would parse as a yes/no attribute, and the collection would not repeat.
    if name == "period" and entry in PERIOD_UNITS:
        raise CollectionError(f"`{key_path}` is a setting; {MISPLACED_KEY_HINT}")
    if not isinstance(table, Mapping) or not isinstance(table.get("description", ""), str):
        hint = MISPLACED_KEY_HINT if name in TOP_LEVEL_KEYS else "put it in quotes"
        raise CollectionError(f"`{key_path}` needs a string as its description; {hint}")
    type_keys = [key for key in ATTRIBUTE_TYPES if key in table]
    if len(type_keys) > 1:
        first, second, *_ = type_keys
        raise CollectionError(f"`{key_path}` has both `{first}` and `{second}`; keep one")
    attribute_type: type[Attribute] = (
        ATTRIBUTE_TYPES[type_keys[0]]() if type_keys else YesNoAttribute
    )
    known_keys = ("description", *(attribute_type.config_keys or ATTRIBUTE_TYPES), "keep", "weight")
    check_keys(table, known_keys, f"{key_path}.")
    if "max_labels" in table:
        from ..privacy.attribute_types.clipped import ClippedAnyOfAttribute  # Deferred: start-up.

        attribute_type = ClippedAnyOfAttribute
    attribute_type = trust_model.select_attribute_type(source, key_path, table, attribute_type)
    if type(weight := table.get("weight", 1)) is not int or not 0 < weight <= MAX_WEIGHT:
        raise CollectionError(f"`{key_path}.weight` must be an integer from 1 to {MAX_WEIGHT}")
    description = table.get("description", "").translate(_CONTROLS_TO_SPACES) or name
    # "other" is an unlisted exception, so a period without any must not default to it.
    default_label = NO_ERROR if name == ERROR_ATTRIBUTE else OTHER
    try:
        return attribute_type.parse_config(
            {**table, "description": description, "default_label": default_label}
        )
    except CollectionError as error:
        raise CollectionError(f"`{key_path}` {error}") from None


def resolve_candidates_files(source: ConfigTable, directory: str) -> None:
    """Make each `candidates_file` of a parsed TOML file relative to `directory`, in place."""
    attributes = source.get("attributes")
    for table in attributes.values() if isinstance(attributes, dict) else ():
        match table:
            case {"candidates_file": str(path)} if path.strip():
                table["candidates_file"] = os.path.join(directory, path)


def _to_json_value(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
