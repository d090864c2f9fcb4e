"""The interface of a trust model, and the validation that both models share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from fractions import Fraction

from ...errors import CollectionError
from ...privacy.attribute_types import Answer, Attribute
from ...privacy.attribute_types.base import ConfigTable
from ...privacy.mechanisms import is_number, to_exact_fraction
from ...typing_shim import TYPE_CHECKING, Any, NamedTuple
from ..schedule import ONCE, PERIOD_UNITS, Schedule

if TYPE_CHECKING:
    from typing import ClassVar

    from ...privacy.aggregate_noise import AggregateNoise
    from ...protocol import UploadRequest
    from ..collection import Collection
    from ..helper_config import HelperConfig
    from ..task import Task

MAX_EPSILON = 1000


class PrivacyConfig(NamedTuple):
    """The validated privacy settings of a collection file."""

    parameter_name: str  # "p" or "epsilon": the key that calibrates the device's mechanisms.
    parameter_value: Fraction
    schedule: Schedule
    budget: Fraction | None  # None if the file has no `budget`.
    event_windows: Schedule | None = None  # None if the file has no `max_events`.


class TrustModel(ABC):
    """Owns validation, privacy loss, consent text, query capabilities and the report format.

    The class methods validate a file. An instance belongs to one calibrated collection.
    """

    name: ClassVar[str]  # "local" or "dap".
    # Whether the aggregator reads each randomized report. Only then can it accept JSON answers,
    # count pairs of answers for crosstabs, or delete the reports of one day.
    exposes_reports: ClassVar[bool]
    min_batch_size: ClassVar[int]  # The number of reports below which nothing is aggregated.

    tasks: tuple[Task, ...] = ()  # The collection's DAP task, if it has one.

    def __init__(self, collection: Collection) -> None:
        self._collection = collection

    @classmethod
    @abstractmethod
    def parse_privacy(cls, source: ConfigTable) -> PrivacyConfig:
        """Validate `p`, `epsilon`, `budget` and the schedule."""

    @classmethod
    @abstractmethod
    def parse_helper(cls, source: ConfigTable, segment_names: Iterable[str]) -> HelperConfig | None:
        """Validate `key` and `[helper]`."""

    @classmethod
    @abstractmethod
    def select_attribute_type(
        cls, source: ConfigTable, key_path: str, table: ConfigTable, attribute_type: type[Attribute]
    ) -> type[Attribute]:
        """Return the class that implements `attribute_type` here, or raise CollectionError."""

    @property
    def aggregate_noise(self) -> AggregateNoise | None:
        """The noise that each server adds to each entry of a batch, if any."""
        return None

    @property
    def aggregate_noise_variance(self) -> float:
        """The variance that all servers together add to one entry of one batch."""
        return 0.0

    @property
    @abstractmethod
    def privacy_setting(self) -> tuple[str, float]:
        """The key that sets the privacy level ("p", "epsilon" or "budget"), and its value."""

    @property
    @abstractmethod
    def nominal_epsilon(self) -> float:
        """The ε that `privacy_setting` controls: one report's, or in DAP mode the budget."""

    @property
    @abstractmethod
    def queryable_segments(self) -> tuple[str, ...]:
        """The segments by which attribute estimates can be filtered or grouped."""

    @abstractmethod
    def compute_privacy_loss(self, report_count: int) -> float:
        """Return the ε that `report_count` reports take from the budget."""

    @property
    @abstractmethod
    def collusion_epsilon(self) -> float:
        """A device's lifetime ε against all servers together: randomized response alone."""

    @abstractmethod
    def describe_trust(self) -> str:
        """Say what protects end users and whom they must trust, with no figures."""

    @abstractmethod
    def describe_privacy(self) -> list[str]:
        """Return the consent paragraphs on the noise and its privacy loss, for end users."""

    @abstractmethod
    def check_dependencies(self) -> None:
        """Raise CollectionError if `encode_report` needs a package that is not installed."""

    @abstractmethod
    def encode_report(
        self, answers: Mapping[str, Answer], period: int, segments: Mapping[str, str]
    ) -> UploadRequest:
        """Return the upload request for answers that are already randomized."""

    @abstractmethod
    def format_preview(self, answers: Mapping[str, Answer]) -> dict[str, Any]:
        """Return the entry that shows randomized `answers` in a report preview."""


def parse_privacy_parameter(source: ConfigTable) -> tuple[str, Fraction]:
    """Return the name and value of `p` or `epsilon`, whichever is set."""
    if ("p" in source) == ("epsilon" in source):
        raise CollectionError("set exactly one of `p` and `epsilon`, such as `epsilon = 2.0`")
    key, limit = ("p", 1) if "p" in source else ("epsilon", MAX_EPSILON)
    if not is_number(source[key]) or not 0 < source[key] < limit:
        raise CollectionError(
            f"`{key}` must be a number above 0 and below {limit}, not {source[key]!r}"
        )
    return key, to_exact_fraction(source[key])


def check_schedule_keys(
    source: ConfigTable, repeating_only: list[str], required: list[str]
) -> None:
    """Check the keys that depend on `period`.

    In addition to the common keys, a `once` collection must not have `repeating_only`, and a
    repeating collection must have `required`.
    """
    period = source.get("period", ONCE)
    if period == ONCE:
        for key in ("starts", "ends", "headcount", *repeating_only):
            if source.get(key, False) is not False:
                raise CollectionError(f"`{key}` needs a repeating `period`; set one or remove it")
    elif period in PERIOD_UNITS:
        for key in ("starts", "ends", "budget", *required):
            if key not in source:
                raise CollectionError(
                    f"`{key}` is missing; a repeating collection needs starts, ends, budget and, "
                    "unless it has a helper, epsilon (not p)"
                )
