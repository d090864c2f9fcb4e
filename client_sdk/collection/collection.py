"""The immutable `Collection`: a parsed file with calibrated mechanisms."""

from __future__ import annotations

import errno
import json
import os
import sys
import tomllib
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cached_property
from types import MappingProxyType

from ..errors import CollectionError
from ..privacy.attribute_types import OTHER, Answer, ReducedValue
from ..privacy.calibration import Calibration, EpsilonCalibration, ProbabilityCalibration
from ..privacy.groups import AttributeGroup, GroupSampler, YesNoGroup, partition_attributes
from ..privacy.labels import LabelMatcher
from ..typing_shim import TYPE_CHECKING, Any
from .parser import CollectionConfig, parse_collection, resolve_candidates_files
from .validation import check_toml_1_0

# Imports inside methods keep rarely used modules off the start-up path.
if TYPE_CHECKING:
    from importlib.resources.abc import Traversable
    from typing import TypeVar

    from .counter_layout import CounterLayout
    from .helper_config import HelperConfig
    from .task import Task

    CollectionSource = str | os.PathLike[str] | Traversable

    _T = TypeVar("_T")


VERSION_SEGMENT = "version"
_MISSING_FILE_MESSAGE = (
    "No such collection file. If the app is installed, put the file in its package directory and "
    'include it in the wheel (with setuptools: `"*" = ["*.toml"]` under '
    "[tool.setuptools.package-data])"
)


def compute_groups_per_report(epsilon: Fraction, group_count: int, max_bit_count: int) -> int:
    """Return how many groups can each get an ε of 4, or up to 6 if one has many binary answers."""
    return max(1, min(group_count, epsilon // min(4 + max_bit_count // 4, 6)))


def _calibrate_groups(config: CollectionConfig) -> tuple[tuple[AttributeGroup, ...], GroupSampler]:
    """Return the attribute groups, with their mechanisms, and the sampler that selects them."""
    partition = partition_attributes(config.attributes)
    group_members = [attributes.values() for _, attributes in partition]
    value = config.privacy.parameter_value
    calibration: Calibration
    if config.privacy.parameter_name == "p":
        sample_size, calibration = len(partition), ProbabilityCalibration(value)
    else:
        bit_counts = [sum(member.bit_count for member in members) for members in group_members]
        sample_size = compute_groups_per_report(value, len(partition), max(bit_counts))
        calibration = EpsilonCalibration(value / sample_size)
    weights = [max(member.weight for member in members) for members in group_members]
    sampler = GroupSampler(weights, sample_size)
    groups = tuple(
        group_class(attributes, calibration, sampler.probabilities[index])
        for index, (group_class, attributes) in enumerate(partition)
    )
    return groups, sampler


class Collection:
    """What an app asks, with which mechanisms and how often. Create one with `load` or `from_dict`.

    Instances are immutable and can be pickled.

    Attributes:
        name: The `name` from the file.
        app_name: The file's `app`, or else `name`. Only the aggregator uses it.
        attributes: The calibrated attributes by name, in file order.
        segments: Each segment's values, ending with "other".
        schedule: The periods and sampling windows.
        event_windows: With `max_events`, the periods divided into that many windows; else None.
        trust_model: The behaviour that differs between local mode and DAP mode.
    """

    def __init__(self, config: CollectionConfig) -> None:
        self.config = config
        self.name, self.app_name = config.name, config.app_name
        self.schedule = config.privacy.schedule
        self.headcount, self.segments = config.headcount, config.segments
        self.event_windows = config.privacy.event_windows
        self.max_events = self.event_windows.window_count if self.event_windows else None
        self.helper = config.helper
        self.key = config.helper.leader_key if config.helper else None  # The aggregator's.
        self.groups, self.group_sampler = _calibrate_groups(config)
        self.groups_per_report = self.group_sampler.sample_size
        self._group_by_attribute = {name: group for group in self.groups for name in group.names}
        attributes = {name: self.get_group(name).attributes[name] for name in config.attributes}
        self.attributes = MappingProxyType(attributes)
        self._encoders = {name: item.encode_value for name, item in attributes.items()}
        self._preparers = {name: item.prepare_value for name, item in attributes.items()}
        self.trust_model = config.trust_model_class(self)
        self.task: Task | None = next(iter(self.trust_model.tasks), None)
        self._is_frozen = True

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, "_is_frozen"):
            raise AttributeError(f"can't set {name!r}: a Collection is immutable; use from_dict")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[object, ...]:
        return Collection.from_dict, (self.to_dict(),)

    def __repr__(self) -> str:
        return f"<Collection {self.name} {self.revision}>"

    @classmethod
    def from_dict(cls, source: Mapping[str, Any]) -> Collection:
        """Create a collection from the contents of a collection file.

        Args:
            source: The file's keys and tables. Dates may be `date` objects or ISO strings.

        Returns:
            The calibrated collection.

        Raises:
            CollectionError: A key is unknown, missing or invalid.
        """
        if not isinstance(source, Mapping):
            raise CollectionError("a collection must be a dict with the keys of its file")
        return cls(parse_collection(source))

    @classmethod
    def load(cls, path: CollectionSource) -> Collection:
        """Load a collection file.

        Args:
            path: A path, or a package resource from `importlib.resources`.

        Returns:
            The calibrated collection.

        Raises:
            CollectionError: The file is not UTF-8 TOML 1.0, or not a valid collection.
            OSError: The file can't be read.
        """
        try:
            with open(path, "rb") if isinstance(path, str | os.PathLike) else path.open("rb") as f:
                text = f.read().decode().removeprefix("\ufeff")
            source = tomllib.loads(text)
            if sys.version_info >= (3, 15):
                check_toml_1_0(text)
            if isinstance(path, str | os.PathLike):
                resolve_candidates_files(source, os.path.dirname(os.path.abspath(path)))
            return cls.from_dict(source)
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, _MISSING_FILE_MESSAGE, str(path)) from error
        except UnicodeDecodeError:
            raise CollectionError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise CollectionError(f"{path}: this is not valid TOML: {error}") from None
        except CollectionError as error:
            raise CollectionError(f"{path}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        """Return a new JSON-compatible dict from which `from_dict` recreates this collection."""
        return dict(json.loads(self.config.source_json))

    def randomize(self, answers: Mapping[str, object]) -> dict[str, Answer]:
        """Apply the mechanism once. No budget is tracked: every call costs `epsilon` again.

        Args:
            answers: True values by attribute name. An omitted attribute gets its default.

        Returns:
            The randomized answers of the sampled attributes, as a report carries them.

        Raises:
            ValueError: A name is unknown or a value is invalid. The message omits the value.
        """
        codes, errors = self.encode_values(answers)
        if errors:
            raise ValueError("; ".join(errors))
        return self.randomize_codes(codes)

    def explain(self) -> str:
        """Return what is sent and its privacy loss, in plain words for a consent screen."""
        from .consent_text import format_explanation

        return format_explanation([self])

    def summary(self) -> str:
        """Return a short form of `explain`: at most 9 lines of 80 columns."""
        from .consent_text import format_summary

        return format_summary([self])

    def encode_values(self, values: Mapping[str, object]) -> tuple[dict[str, int], list[str]]:
        """Return the codes of the valid values, and an error message for each of the others."""
        return self._convert_values(values, self._encoders)

    def prepare_values(
        self, values: Mapping[str, object]
    ) -> tuple[dict[str, ReducedValue], list[str]]:
        """Like `encode_values`, but return values that can be merged over a period."""
        return self._convert_values(values, self._preparers)

    def is_event(self, values: Mapping[str, ReducedValue]) -> bool:
        """Whether prepared `values` of an event collection have a true vector that is not zero."""
        return any(
            self.attributes[name].finalize_value(value) != self._default_codes[name]
            for name, value in values.items()
        )

    def randomize_codes(self, codes: Mapping[str, int]) -> dict[str, Answer]:
        """Return one report's answers. Which attributes it has never depends on `codes`."""
        if len(codes) != len(self._default_codes):
            codes = {**self._default_codes, **codes}
        if len(self.groups) == 1:
            return self.groups[0].randomize(codes)
        answers: dict[str, Answer] = {}
        for index in self.group_sampler.sample_indexes():
            answers |= self.groups[index].randomize(codes)
        return dict(sorted(answers.items())) if self.groups_per_report > 1 else answers

    def match_segments(self, values: Mapping[str, object]) -> dict[str, str]:
        """Return each segment's listed value, or "other"."""
        return {name: self.match_segment_value(name, values.get(name)) for name in self.segments}

    def match_segment_value(self, name: str, value: object) -> str:
        """Return the listed value of segment `name` that `value` matches, or "other".

        The segment named `version` also matches by release prefix: "1.1.3" is a listed "1.1".
        """
        if not isinstance(value, str):
            return OTHER
        matcher = self._segment_matchers[name]
        is_version = name == VERSION_SEGMENT
        return matcher.match_version(value) if is_version else matcher.match_label(value)

    def get_counter_indexes(self, answers: Mapping[str, Answer]) -> list[int]:
        """Return the counters that a report increments. ValueError if no device could send it."""
        return self.counter_layout.get_counter_indexes(answers)

    def get_helper(self) -> HelperConfig:
        """Return the helper's settings. Raises CollectionError if the collection has none."""
        if not self.helper:
            raise CollectionError(f"{self.name} has no [helper]")
        return self.helper

    def get_task(self) -> Task:
        """Return the DAP task. Raises CollectionError if the collection has no helper."""
        if not self.task:
            raise CollectionError(f"{self.name} has no [helper], so it has no DAP task")
        return self.task

    def get_group(self, attribute: str) -> AttributeGroup:
        return self._group_by_attribute[attribute]

    def get_sampling_probability(self, attribute: str) -> float:
        """Return the probability that a report has `attribute` or, of an `any_of`, one label."""
        group = self.get_group(attribute)
        return float(group.sampling_probability * group.bit_sampling_probability)

    def compute_privacy_loss(self, report_count: int) -> float:
        """Return the ε of `report_count` reports or, with `max_events`, of that many windows."""
        return self.trust_model.compute_privacy_loss(report_count)

    def to_canonical_dict(self) -> dict[str, Any]:
        """Return all that determines a device's behaviour, without floats, for hashing."""
        canonical = self.compatibility_spec | {
            "segments": {name: sorted(values) for name, values in self.segments.items()},
            "groups_asked": self.groups_per_report,
            "groups": [group.to_canonical_dict() for group in self.groups],
        }
        return canonical | {"task": self.task.description} if self.task else canonical

    @property
    def p(self) -> float | None:
        """The probability of a truthful draw: the file's `p`, or else the yes/no group's."""
        privacy, group = self.config.privacy, self.groups[0]
        if privacy.parameter_name == "p":
            return float(privacy.parameter_value)
        return group.mechanism.p if isinstance(group, YesNoGroup) else None

    @cached_property
    def epsilon(self) -> float:
        """The local privacy loss of one whole report: the sum over its groups."""
        losses = sorted(group.mechanism.epsilon for group in self.groups)
        loss, privacy = sum(losses[-self.groups_per_report :]), self.config.privacy
        # Thresholds are rounded down, so the exact loss is slightly below the configured one.
        if privacy.parameter_name == "epsilon" and loss < privacy.parameter_value * (1 + 1e-9):
            return float(privacy.parameter_value)
        return loss

    @property
    def budget(self) -> float:
        """The maximum total privacy loss of one device under this name."""
        budget = self.config.privacy.budget
        return self.epsilon if budget is None else float(budget)

    @cached_property
    def revision(self) -> str:
        """The first 16 hex digits of the SHA-256 of `to_canonical_dict`."""
        from hashlib import sha256

        text = json.dumps(self.to_canonical_dict(), sort_keys=True, separators=(",", ":"))
        return sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def compatibility_spec(self) -> dict[str, Any]:
        """The settings and each attribute's meaning, for `compatibility.find_conflicts`."""
        attributes = {name: item.compatibility_spec for name, item in self.attributes.items()}
        return self.config.describe_settings() | {"attributes": attributes}

    @cached_property
    def counter_layout(self) -> CounterLayout:
        from .counter_layout import CounterLayout

        return CounterLayout(self.attributes, self.groups, self.groups_per_report)

    @cached_property
    def _default_codes(self) -> dict[str, int]:
        # Deferred: a text's code imports `hashlib`, which a launch with nothing due does not need.
        return {name: attribute.default_code for name, attribute in self.attributes.items()}

    @cached_property
    def _segment_matchers(self) -> dict[str, LabelMatcher]:
        return {name: LabelMatcher(labels) for name, labels in self.segments.items()}

    def _convert_values(
        self, values: Mapping[str, object], converters: Mapping[str, Callable[[Any], _T]]
    ) -> tuple[dict[str, _T], list[str]]:
        converted, errors = {}, []
        for name, value in values.items():
            try:
                converted[name] = converters[name](value)
            except Exception as error:  # A value's own methods may raise anything.
                if name not in converters:
                    errors.append(f"`{name}` is not an attribute of {self.name}")
                else:
                    reason = error if type(error) is ValueError else "has an unusable value"
                    errors.append(f"`{name}` {reason} (got {type(value).__name__})")
        return converted, errors
