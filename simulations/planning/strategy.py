"""The parts of planning that differ between trust models."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, override

from aggregator.errors import InputError
from aggregator.formatting import get_configured_and_derived_p
from aggregator.tabular.privacy_parameters import Odds
from client_sdk import Collection, CollectionError
from client_sdk.collection.collection import VERSION_SEGMENT
from client_sdk.collection.trust_model import LocalTrustModel, TrustModel
from client_sdk.collection.trust_model.dap import DapTrustModel
from client_sdk.collection.trust_model.events import EventTrustModel
from client_sdk.privacy.mechanisms import BinaryRandomizedResponse

from . import settings
from .arrivals import compute_min_partition_size, predict_batch_sizes

# No plan recommends more, unless the collection already has it. At ε = 8, one report can raise a
# 10% prior to 99.7%.
MAX_RECOMMENDED_EPSILON, MAX_RECOMMENDED_BUDGET = 8, 16
_MAX_VERSIONS_IN_USE = 4


class ExpectedCounts(NamedTuple):
    """The reports that are aggregated in one period, and the batches that each add noise."""

    report_count: float
    batch_count: float = 0

    def scale_by(self, factor: float) -> ExpectedCounts:
        return ExpectedCounts(self.report_count * factor, self.batch_count * factor)


class PlanningStrategy(ABC):
    """The privacy settings and expected report counts of one collection."""

    default_rate: ClassVar[float | None] = None  # None is the worst case.

    def __init__(self, collection: Collection) -> None:
        self.collection = collection

    @property
    @abstractmethod
    def privacy_keys(self) -> tuple[str, ...]:
        """The keys that could set this collection's privacy level."""

    @property
    @abstractmethod
    def p_values(self) -> tuple[float | None, float | None]:
        """The p that a file can set, and the p that is only derived from ε."""

    @property
    def answer_epsilon(self) -> float:
        """The privacy loss of one answer in one report."""
        return self.collection.compute_privacy_loss(1)

    @abstractmethod
    def apply_setting(self, setting: Odds) -> Collection:
        """Return the collection at another privacy level."""

    @abstractmethod
    def format_settings(self) -> str:
        """Return the TOML lines that set the privacy level."""

    def is_recommendable(self, original: Collection) -> bool:
        """Return whether this collection is private enough to recommend in place of `original`."""
        return self.collection.budget <= max(MAX_RECOMMENDED_BUDGET, original.budget)

    @abstractmethod
    def predict_counts(self, device_count: float) -> ExpectedCounts:
        """Return the counts of one period with `device_count` active devices."""

    def predict_segment_counts(self, device_count: float, value_count: int) -> ExpectedCounts:
        """Return the counts of one of `value_count` equally common segment values."""
        return self.predict_counts(device_count).scale_by(1 / value_count)

    def count_segment_values(self, name: str) -> int:
        """Return the number of a segment's values that are assumed to be in use.

        "other" is assumed to be rare. After any release at least two versions are in use, even if
        a new file lists only one. `sync` appends every release, but few devices keep an old one.
        """
        listed_count = len(self.collection.segments[name]) - 1
        if name == VERSION_SEGMENT:
            return min(max(listed_count, 2), _MAX_VERSIONS_IN_USE)
        return listed_count

    @abstractmethod
    def get_dap_variant(self) -> Collection | None:
        """Return the closest collection in DAP mode at the same budget, if there is one."""


class LocalPlanningStrategy(PlanningStrategy):
    """Privacy is set per report, and a device reports once in each sampling window."""

    @property
    @override
    def privacy_keys(self) -> tuple[str, ...]:
        collection = self.collection
        is_all_yes_no = len(settings.get_yes_no_names(collection)) == len(collection.attributes)
        return (
            ("p", "epsilon") if is_all_yes_no and not collection.schedule.repeats else ("epsilon",)
        )

    @property
    @override
    def p_values(self) -> tuple[float | None, float | None]:
        return get_configured_and_derived_p(self.collection)

    @property
    @override
    def answer_epsilon(self) -> float:
        mechanism = self.collection.groups[0].mechanism
        if isinstance(mechanism, BinaryRandomizedResponse) and not mechanism.shared:
            return self.collection.epsilon / mechanism.k
        return super().answer_epsilon

    @override
    def apply_setting(self, setting: Odds) -> Collection:
        """A repeating collection keeps its number of reports, so its budget scales with ε."""
        setting.validate_value()
        if setting == settings.get_privacy_setting(self.collection):
            return self.collection
        if setting.key not in self.privacy_keys:
            raise InputError(settings.P_UNSUPPORTED_MESSAGE)
        schedule = self.collection.schedule
        budget = settings.compute_budget(setting.value, schedule.window_count)
        privacy = {"p": None, "epsilon": None, setting.key: setting.value}
        return settings.replace_settings(
            self.collection, **privacy, budget=budget if schedule.repeats else None
        )

    @override
    def format_settings(self) -> str:
        collection = self.collection
        budget_line = f"\nbudget = {collection.budget!r}" if collection.schedule.repeats else ""
        return "{} = {!r}".format(*settings.get_privacy_setting(collection)) + budget_line

    @override
    def is_recommendable(self, original: Collection) -> bool:
        max_epsilon = max(MAX_RECOMMENDED_EPSILON, original.epsilon)
        return super().is_recommendable(original) and self.collection.epsilon <= max_epsilon

    @override
    def predict_counts(self, device_count: float) -> ExpectedCounts:
        # The first sampling window is the longest, so it has the fewest reports per period.
        return ExpectedCounts(device_count / self.collection.schedule.get_sampling_weight(0))

    @override
    def get_dap_variant(self) -> Collection | None:
        try:
            return settings.with_helper(self.collection)
        except CollectionError:  # The vector is too long, or the budget is out of range.
            return None


class DapPlanningStrategy(PlanningStrategy):
    """Privacy is set by the budget. Every period is reported, and each batch adds noise."""

    @property
    @override
    def privacy_keys(self) -> tuple[str, ...]:
        return ("budget",)

    @property
    @override
    def p_values(self) -> tuple[float | None, float | None]:
        return self.collection.p, None

    @override
    def apply_setting(self, setting: Odds) -> Collection:
        if setting.key == "p":
            raise InputError("with a helper the budget sets the privacy; sweep epsilon, not p")
        return settings.replace_settings(self.collection, budget=setting.value)

    @override
    def format_settings(self) -> str:
        return f"p = {self.collection.p!r}\nbudget = {self.collection.budget!r}"

    @override
    def predict_counts(self, device_count: float) -> ExpectedCounts:
        partition_count = self._count_partitions(device_count) or 1
        task, partition_size = self.collection.get_task(), int(device_count / partition_count)
        sizes = predict_batch_sizes(task, partition_size, partition_count)
        return ExpectedCounts(sum(sizes), len(sizes)).scale_by(partition_count)

    @override
    def predict_segment_counts(self, device_count: float, value_count: int) -> ExpectedCounts:
        if not self._count_partitions(device_count):
            return ExpectedCounts(0)
        return super().predict_segment_counts(device_count, value_count)

    @override
    def get_dap_variant(self) -> Collection:
        return self.collection

    def _count_partitions(self, device_count: float) -> int:
        """Return the number of `split` combinations, or 0 if each is too small for a batch."""
        trust_model = self.collection.trust_model
        count = math.prod(map(self.count_segment_values, trust_model.queryable_segments))
        min_size = compute_min_partition_size() if count > 1 else trust_model.min_batch_size
        return count if device_count / count >= min_size else 0


class EventPlanningStrategy(DapPlanningStrategy):
    """Each period's arrivals form one batch, and most of its reports have no event."""

    default_rate = 0

    @override
    def predict_counts(self, device_count: float) -> ExpectedCounts:
        """Too few arrivals wait for those of the window's later periods, and share one batch."""
        window_length = len(self.collection.get_task().windows.get_window_periods(0))
        if device_count * window_length < self.collection.trust_model.min_batch_size:
            return ExpectedCounts(0)
        return ExpectedCounts(device_count, 1)


_STRATEGIES: dict[type[TrustModel], type[PlanningStrategy]] = {
    LocalTrustModel: LocalPlanningStrategy,
    DapTrustModel: DapPlanningStrategy,
    EventTrustModel: EventPlanningStrategy,
}


def get_planning_strategy(collection: Collection) -> PlanningStrategy:
    return _STRATEGIES[type(collection.trust_model)](collection)
