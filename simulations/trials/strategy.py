"""The parts of a simulation that differ between trust models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, override

from aggregator.errors import InputError
from aggregator.tabular.privacy_parameters import Odds
from client_sdk import Collection

from ..planning import settings
from ..planning.strategy import get_planning_strategy


class TrialStrategy(ABC):
    """Interprets a sweep, and describes how one collection's reports are aggregated."""

    report_epsilon_heading: ClassVar[str]  # Names `Collection.epsilon` in a table.
    nominal_epsilon_subject: ClassVar[str]  # Names what the swept ε applies to.

    def __init__(self, collection: Collection) -> None:
        self.collection = collection

    @abstractmethod
    def resolve_sweep(self, sweep: Sequence[Odds]) -> tuple[Collection, Sequence[Odds]]:
        """Return the collection to simulate, and the settings of `sweep` that vary."""

    @abstractmethod
    def describe_aggregation(self, device_count: int) -> str:
        """Return sentences that follow the description of the population, or ""."""


class LocalTrialStrategy(TrialStrategy):
    """Every setting of the sweep is a report's privacy level."""

    report_epsilon_heading = "report's ε"
    nominal_epsilon_subject = "a whole report"

    @override
    def resolve_sweep(self, sweep: Sequence[Odds]) -> tuple[Collection, Sequence[Odds]]:
        return self.collection, sweep

    @override
    def describe_aggregation(self, device_count: int) -> str:
        schedule = self.collection.schedule
        if not schedule.repeats:
            return ""
        return (
            f"Figures are for one {schedule.unit}; the budget is {schedule.window_count} times a "
            "report's ε."
        )


class DapTrialStrategy(TrialStrategy):
    """An `epsilon` in the sweep is a budget, and one `p` may set the device's mechanism."""

    report_epsilon_heading = "ε if they collude"
    nominal_epsilon_subject = "the whole budget"

    @override
    def resolve_sweep(self, sweep: Sequence[Odds]) -> tuple[Collection, Sequence[Odds]]:
        p_values = {setting.value for setting in sweep if setting.key == "p"}
        if len(p_values) > 1:
            raise InputError(
                "with a helper the budget sets the privacy; give one p, and sweep epsilon"
            )
        budgets = [setting for setting in sweep if setting.key != "p"]
        return settings.with_helper(self.collection, p=max(p_values, default=None)), budgets

    @override
    def describe_aggregation(self, device_count: int) -> str:
        collection, schedule = self.collection, self.collection.schedule
        scope = f"Figures are for one {schedule.unit}. " if schedule.repeats else ""
        report_count, batch_count = get_planning_strategy(collection).predict_counts(device_count)
        if not batch_count:
            return f"{scope}That is below a helper's minimum batch size."
        batches = "1 batch" if batch_count == 1 else f"{batch_count:g} batches"
        return (
            f"{scope}Devices apply randomized response at p = {collection.p:g}. The batching rule "
            f"aggregates {report_count:,.0f} reports in {batches}, and both servers add noise to "
            "each batch."
        )


_STRATEGIES: dict[str, type[TrialStrategy]] = {"local": LocalTrialStrategy, "dap": DapTrialStrategy}


def get_trial_strategy(collection: Collection) -> TrialStrategy:
    return _STRATEGIES[collection.trust_model.name](collection)
