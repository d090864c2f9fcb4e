"""The consent paragraphs of local mode. They address end users, so they speak of coins."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...privacy.groups import SingleAttributeGroup
from ...privacy.mechanisms import BinaryRandomizedResponse, PrivSet, SubsetSelection
from ..consent_text import (
    compute_max_posterior,
    describe_warner,
    format_epsilon,
    format_max_posterior,
    format_percent,
)

if TYPE_CHECKING:
    from ..collection import Collection


def describe_noise(collection: Collection) -> str:
    sentences = ["Answers are randomized on your device, before anything is sent."]
    groups = collection.groups
    if collection.groups_per_report < len(groups):
        grouping = " (the yes/no questions count as one)" if len(groups[0].names) > 1 else ""
        weighting = "" if collection.group_sampler.is_uniform else ", some more often than others"
        sentences.append(
            f"A report covers {collection.groups_per_report} of {len(groups)} topics{grouping}, "
            f"picked at random{weighting}."
        )
    for group in groups:
        topic = (
            f'"{group.attribute.description}"' if isinstance(group, SingleAttributeGroup) else ""
        )
        if isinstance(group.mechanism, BinaryRandomizedResponse):
            sentences.append(_describe_binary_mechanism(group.mechanism, group.bit_count, topic))
        elif isinstance(group.mechanism, PrivSet):
            sentences.append(_describe_privset(group.mechanism, topic))
        else:
            sentences.append(_describe_subset_selection(group.mechanism, topic))
    return " ".join([*sentences, "Nobody who sees the report is told which happened."])


def describe_privacy_loss(collection: Collection) -> str:
    schedule, mechanism = collection.schedule, collection.groups[0].mechanism
    sentences = [
        f"A report has a privacy cost of ε = {collection.epsilon:.5g}: it can raise a 10% "
        f"suspicion about you to {format_max_posterior(compute_max_posterior(collection.epsilon))}."
    ]
    if isinstance(mechanism, BinaryRandomizedResponse) and not mechanism.shared and mechanism.k > 1:
        answer_epsilon = collection.epsilon / mechanism.k
        sentences.append(f"One answer alone costs {format_epsilon(answer_epsilon)}.")
    if not schedule.repeats:
        return " ".join([*sentences, "Your device sends one report, ever."])
    total_epsilon = collection.compute_privacy_loss(schedule.window_count)
    sentences.append(
        f"From {schedule.starts} to {schedule.ends}, your device reports on at most "
        f"{schedule.window_count} of the {schedule.period_count} {schedule.unit}s. All its reports "
        f"together cost at most {format_epsilon(total_epsilon)}."
    )
    return " ".join(sentences)


def _describe_binary_mechanism(
    mechanism: BinaryRandomizedResponse, bit_count: int, topic: str
) -> str:
    if not mechanism.shared:
        return describe_warner(mechanism.p)
    questions = f"labels of {topic}" if topic else "yes/no questions"
    sentences = []
    if mechanism.k < bit_count:
        verb = "is" if mechanism.k == 1 else "are"
        sentences.append(
            f"Only {mechanism.k} of the {bit_count} {questions} {verb} answered, picked at random."
        )
    answers = f"answers on {topic}" if topic else "yes/no answers"
    sentences.append(
        f"One shared coin decides: {format_percent(mechanism.p)} of the time the {answers} are "
        "true, and otherwise they are all coin tosses."
    )
    return " ".join(sentences)


def _describe_subset_selection(mechanism: SubsetSelection, topic: str) -> str:
    other_count = mechanism.subset_size - 1
    subset = f", and otherwise hidden among {other_count} random ones" if other_count else ""
    noise_rate = format_percent(1 - mechanism.p)
    return f"The answer to {topic} is replaced by a random one {noise_rate} of the time{subset}."


def _describe_privset(mechanism: PrivSet, topic: str) -> str:
    items = "one item" if mechanism.subset_size == 1 else f"{mechanism.subset_size} items"
    return (
        f"The answer to {topic} names only {items} of the list, picked at random: "
        f"{format_percent(1 - mechanism.p)} of the time with no regard to what you used."
    )
