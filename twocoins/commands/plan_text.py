"""The sentences of a plan, for each trust model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, override

from aggregator.attribute_types import get_decoder
from aggregator.estimation.batching import get_settlement_date
from aggregator.formatting import format_count
from client_sdk.collection.consent_text import format_max_posterior
from client_sdk.collection.trust_model import LocalTrustModel, TrustModel
from client_sdk.collection.trust_model.dap import DapTrustModel
from client_sdk.collection.trust_model.events import EventTrustModel
from client_sdk.privacy.mechanisms import BinaryRandomizedResponse
from simulations.planning.margins import find_device_count, format_margin
from simulations.planning.planner import Plan
from simulations.planning.settings import DEFAULT_PRIVACY
from simulations.planning.strategy import (
    MAX_RECOMMENDED_BUDGET,
    MAX_RECOMMENDED_EPSILON,
    get_planning_strategy,
)

from ..output import format_probability

_MIN_ANSWERS_FOR_NORMAL_APPROXIMATION = 100


class PlanText(ABC):
    """The sentences of a plan that depend on its trust model."""

    setting_suffix: ClassVar[str] = ""

    def __init__(self, plan: Plan, has_real_dates: bool) -> None:
        self.plan, self.collection, self.has_real_dates = plan, plan.collection, has_real_dates

    def format_margin(self, margin: float) -> str:
        return format_margin(margin)

    def describe_detection(self) -> Iterator[str]:
        for limit in self.plan.detection:
            count = limit["detectable_count"]
            yield (
                f"A {limit['attribute']} is named 9 times in 10 once {count:,} devices report it "
                f"in one batch: {count / self.plan.answers:.1%} of the reports. That is among "
                f"{limit['candidates']:,} candidates."
            )
            if limit["alert_count"]:
                yield f"An alert takes {limit['alert_count']:,}, since it must rarely be wrong."

    def describe_accuracy(self) -> Iterator[str]:
        yield from _describe_margin(self.plan)
        yield from self._describe_aggregation()
        yield (
            "A trusted curator, holding the true answers and adding Laplace noise at the same "
            f"privacy cost, would get {format_margin(self.plan.laplace_margin)}."
        )

    @abstractmethod
    def _describe_aggregation(self) -> Iterable[str]: ...

    @abstractmethod
    def describe_privacy(self) -> Iterable[str]: ...

    def describe_releases(self) -> Iterable[str]:
        return ()


class _LocalText(PlanText):
    @override
    def _describe_aggregation(self) -> Iterator[str]:
        variant = self.plan.helper
        if not variant or variant["margin"] >= self.plan.margin:
            return
        text = f"A helper server would give {format_margin(variant['margin'])} at the same budget"
        if (margin := variant["margin_in_two_tasks"]) and self.collection.schedule.repeats:
            text += f", or {format_margin(margin)} while a release that adds an attribute spreads"
        yield f"{text}. See it with --helper."

    @override
    def describe_privacy(self) -> Iterator[str]:
        plan, collection = self.plan, self.collection
        group = collection.groups[0]
        yield f"A report costs ε = {plan.epsilon:.5g}; lower is more private."
        if plan.p:
            yield _describe_p(plan.p)
        mechanism = group.mechanism
        is_binary = isinstance(mechanism, BinaryRandomizedResponse)
        if plan.shared_coin_p and is_binary and len(group.names) > 1:
            yield (
                f"A report {'holds' if group.sampling_probability == 1 else 'may hold'} "
                f"{group.answer_count} of the {group.bit_count} yes/no answers. Their shared p is "
                f"{format_probability(plan.shared_coin_p)}; it is not a setting."
            )
        evidence = "the report"
        if plan.belief_after_answer < plan.belief_after_report:
            posterior = format_max_posterior(plan.belief_after_report)
            evidence = f"it, and {posterior} on seeing the whole report"
        posterior = format_max_posterior(plan.belief_after_answer)
        yield f"Someone 10% sure of a user's answer reaches {posterior} on seeing {evidence}."
        if (report_count := collection.schedule.window_count) > 1:
            yield (
                f"A device's {report_count} reports together cost "
                f"ε = {collection.compute_privacy_loss(report_count):.5g}: "
                f"{format_max_posterior(plan.belief_after_budget)}."
            )
        if plan.epsilon > MAX_RECOMMENDED_EPSILON:
            default = get_planning_strategy(collection).apply_setting(DEFAULT_PRIVACY)
            count = find_device_count(default, plan.margin, plan.rate)
            advice = f" At {DEFAULT_PRIVACY}, this margin takes {count:,} devices." if count else ""
            yield f"That is weak protection.{advice}"


class _DapText(PlanText):
    setting_suffix = " and a helper"

    @override
    def _describe_aggregation(self) -> Iterator[str]:
        collection, schedule, details = self.collection, self.collection.schedule, self.plan.helper
        assert details
        batches = "1 batch" if details["batches"] == 1 else f"{details['batches']} batches"
        noise = collection.get_task().noise.describe()
        yield f"The margin allows for {batches}, to which each server adds {noise}."
        if settlement_date := get_settlement_date(schedule, 0):
            example = f": for {schedule.format_period(0)}, on {settlement_date}"
            yield (
                f"A {schedule.unit}'s final batch closes {details['settlement_days']} days after "
                f"it ends{example if self.has_real_dates else ''}."
            )
        for name, margin in details["margin_if_split"].items():
            effect = (
                f"widen the overall margin to {format_margin(margin)}"
                if margin
                else "leave too few reports for a batch per value"
            )
            yield f"Answers by {name} need it in the helper's `split`, which would {effect}."

    @override
    def describe_privacy(self) -> Iterator[str]:
        plan = self.plan
        assert plan.p
        yield (
            f"While either server is honest, all of a device's reports cost ε = {plan.budget:.5g}, "
            "at δ = 10⁻⁹: someone 10% sure of a user's answer reaches "
            f"{format_max_posterior(plan.belief_after_budget)}."
        )
        if plan.budget > MAX_RECOMMENDED_BUDGET:
            yield "That is weak protection."
        yield _describe_p(plan.p)
        yield (
            "If the two servers collude, only randomized response remains, and each report costs "
            f"ε = {self.collection.epsilon:.5g}."
        )

    @override
    def describe_releases(self) -> Iterator[str]:
        details = self.plan.helper
        if not details or not self.collection.schedule.repeats:
            return
        if spare := [f"{count} to {name}" for name, count in details["room"].items()]:
            yield f"A release keeps the helper's task if it appends at most {', '.join(spare)}."
        margin = details["margin_in_two_tasks"]
        effect = (
            f"the margin is {self.format_margin(margin)}"
            if margin
            else "neither has enough for a batch"
        )
        yield (
            f"Adding an attribute{', or appending more,' if spare else ''} starts a new task, with "
            f"its own batches and more noise. While devices are split evenly between two, {effect}."
        )


class _EventText(_DapText):
    @override
    def format_margin(self, margin: float) -> str:
        return f"±{margin * self.plan.answers:,.0f} devices in each batch"

    @override
    def describe_detection(self) -> Iterator[str]:
        if self.plan.detection:
            yield from super().describe_detection()
            yield (
                "Reports that are spread over several batches take more in all. A rare text stays "
                "invisible, by design."
            )

    @override
    def describe_accuracy(self) -> Iterator[str]:
        task, rate = self.collection.get_task(), self.plan.rate
        windows, minimum = task.windows, self.collection.trust_model.min_batch_size
        event = f"an event that {rate:.1%} of devices have" if rate else "a rare event"
        yield f"95% of estimates fall within the margin, for {event}."
        yield (
            f"The reports that arrive in a {windows.unit} form one batch when it ends, if there "
            f"are {minimum}. Each server adds {task.noise.describe()}."
        )
        length = format_count(len(windows.get_window_periods(0)), windows.unit)
        yield (
            f"Only a device's first event counts in each window of up to {length}. A lower "
            "`max_events` means less noise, and longer windows."
        )


_TEXTS: dict[type[TrustModel], type[PlanText]] = {
    LocalTrustModel: _LocalText,
    DapTrustModel: _DapText,
    EventTrustModel: _EventText,
}


def create_plan_text(plan: Plan, *, has_real_dates: bool) -> PlanText:
    return _TEXTS[type(plan.collection.trust_model)](plan, has_real_dates)


def _describe_margin(plan: Plan) -> Iterator[str]:
    collection, schedule = plan.collection, plan.collection.schedule
    rate = "whatever that is" if plan.rate is None else f"if that is {100 * plan.rate:g}%"
    periods = f"{schedule.unit}s" if schedule.repeats else "periods"
    yield f"95% of estimates fall within the margin of the population's rate, {rate}."
    if plan.answers < _MIN_ANSWERS_FOR_NORMAL_APPROXIMATION:
        yield f"That is only rough: the rarest question gets about {plan.answers:.2g} answers."
    if optional := [
        name for name, a in collection.attributes.items() if get_decoder(a).is_optional
    ]:
        yield (
            f"For {', '.join(optional)} that is if every device has a value. If only a quarter "
            "do, the margin is two to four times as wide."
        )
    if clipped := [name for name, a in collection.attributes.items() if a.max_labels]:
        yield (
            f"For {', '.join(clipped)} it is on the share after clipping. The true share is higher "
            "by at most the share of devices that exceed `max_labels`."
        )
    if plan.detectable_change < 1:
        yield (
            f"The smallest change between two {periods} that is detected 4 times in 5 is "
            f"{100 * plan.detectable_change:.3g} points."
        )
    if (weight := schedule.get_sampling_weight(0)) > 1:
        yield f"Pacing has 1 device in {weight} report each time; pool {periods} for more."
    for split in plan.splits:
        margin = format_margin(split["margin"]) if split["margin"] else "too few for a batch each"
        yield f"Split by {split['by']} into {split['parts']} equal parts: {margin}."


def _describe_p(p: float) -> str:
    return (
        f"With probability p = {p:.4g} the answer is the truth, and otherwise uniformly random, so "
        f"{50 * (1 + p):.6g}% of yes/no answers are true."
    )
