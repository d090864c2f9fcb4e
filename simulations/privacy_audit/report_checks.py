"""The audit of randomized reports: their claims, input pairs, samplers and features."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aggregator.noise import vectorized
from aggregator.noise.vectorized import Array
from client_sdk import Collection
from client_sdk.privacy.attribute_types import Attribute
from client_sdk.privacy.groups import AttributeGroup
from client_sdk.privacy.mechanisms import BinaryRandomizedResponse

from ..attribute_models import get_attribute_model
from ..planning.settings import get_yes_no_names
from .bounds import Feature

type TrueAnswers = Mapping[str, object]
type InputPair = tuple[TrueAnswers, TrueAnswers]
type OutputColumns = Mapping[str, Sequence[Any]]  # By attribute, each sample's answer or None.
type ReportSampler = Callable[[Collection, TrueAnswers, int], OutputColumns]

WHOLE_REPORT = "whole report"
# Bit flags that classify an answer. An absent answer is 0.
_PRESENT, _MATCHES_FIRST, _MATCHES_SECOND, _INVALID = 1, 2, 4, 8
_MAX_ANSWER_COUNT = 4096
_UNSORTED_COLUMN = ""  # Whether a sample's answers were out of order.
_CHUNK_MICROSECONDS = 200_000


class PrivacyClaim(NamedTuple):
    """A claimed privacy loss for some of a report's answers."""

    name: str
    attributes: Sequence[str]
    epsilon: float
    max_loss_probability: float
    is_joint: bool = True  # If false, the claim is for each yes/no answer or label separately.


def list_claims(collection: Collection) -> list[PrivacyClaim]:
    """Return the claim for the whole report, followed by those for its parts."""
    groups, sampled_count = collection.groups, collection.groups_per_report
    attributes = [collection.attributes[group.names[0]] for group in groups]
    probabilities = [get_attribute_model(a).max_loss_probability for a in attributes]
    marginals = [
        p * float(g.sampling_probability) for g, p in zip(groups, probabilities, strict=True)
    ]
    if sampled_count == len(groups):
        joint_probability = math.prod(probabilities)
    else:
        joint_probability = (sum(marginals) / sampled_count) ** sampled_count
    claims = [
        PrivacyClaim(WHOLE_REPORT, [*collection.attributes], collection.epsilon, joint_probability)
    ]
    for group, marginal in zip(groups, marginals, strict=True):
        mechanism, is_yes_no = group.mechanism, group.names == get_yes_no_names(collection)
        bit_count = _count_reported_bits(group)
        if bit_count > 1 and not _is_shared(group):
            name = "any one answer" if is_yes_no else f"any one label of {group.names[0]}"
            epsilon, probability = mechanism.epsilon / bit_count, (1 + mechanism.p) / 2
            claims.append(PrivacyClaim(name, group.names, epsilon, probability, is_joint=False))
        elif len(groups) > 1:
            name = "yes/no answers" if is_yes_no else group.names[0]
            claims.append(PrivacyClaim(name, group.names, mechanism.epsilon, marginal))
    return claims


def build_input_pairs(collection: Collection) -> list[InputPair]:
    """Return inputs that differ in every attribute.

    If a report holds several bits, an alternating pair is added to expose correlated randomness.
    """
    models = {name: get_attribute_model(a) for name, a in collection.attributes.items()}
    pairs = [{name: model.get_audit_inputs(alternating=False) for name, model in models.items()}]
    if any(_count_reported_bits(group) > 1 for group in collection.groups):
        inputs = {name: model.get_audit_inputs(alternating=True) for name, model in models.items()}
        pairs.append(inputs | dict.fromkeys(get_yes_no_names(collection)[::2], (True, False)))
    return [
        ({name: two[0] for name, two in pair.items()}, {name: two[1] for name, two in pair.items()})
        for pair in pairs
    ]


def count_answers(collection: Collection) -> int:
    """Count each label of an `any_of` as one answer, and each row of a sketch."""
    return sum(map(_count_questions, collection.attributes.values()))


def estimate_sample_microseconds(collection: Collection) -> float:
    """Return the approximate cost of one sample from both samplers, which sizes a default audit."""
    counter_count = sum(
        float(group.sampling_probability)
        * vectorized.get_answer_size(collection.attributes[group.names[0]])
        for group in collection.groups
    )
    return 2 + len(collection.attributes) + count_answers(collection) / 10 + 5 * counter_count


def sample_with_sdk(collection: Collection, answers: TrueAnswers, count: int) -> OutputColumns:
    codes = _encode_answers(collection, answers)
    reports = [collection.randomize_codes(codes) for _ in range(count)]
    columns: dict[str, Sequence[Any]] = {name: [r.get(name) for r in reports] for name in answers}
    return columns | {_UNSORTED_COLUMN: [list(report) != sorted(report) for report in reports]}


def sample_vectorized(collection: Collection, answers: TrueAnswers, count: int) -> OutputColumns:
    codes = _encode_answers(collection, answers)
    arrays = {name: np.full(count, code, np.min_scalar_type(code)) for name, code in codes.items()}
    noisy = vectorized.randomize_codes(collection, arrays)
    columns = {n: noisy[n].encode_answers(a).tolist() for n, a in collection.attributes.items()}
    return columns | {_UNSORTED_COLUMN: [False] * count}


@dataclass
class ReportObserver:
    """An `Observer` of one sampler on one input pair."""

    collection: Collection
    claims: Sequence[PrivacyClaim]
    inputs: InputPair
    sampler: ReportSampler
    on_samples: Callable[[int], None]
    invalid_answer: str = ""  # An output that the aggregator would reject, if one was seen.

    def __call__(self, input_index: int, sample_count: int) -> Iterator[tuple[Feature, Array]]:
        chunk_size = math.ceil(_CHUNK_MICROSECONDS / estimate_sample_microseconds(self.collection))
        for start in range(0, sample_count, chunk_size):
            count = min(chunk_size, sample_count - start)
            columns = self.sampler(self.collection, self.inputs[input_index], count)
            yield from self._extract_features(columns)
            self.on_samples(count)

    def _extract_features(self, columns: OutputColumns) -> Iterator[tuple[Feature, Array]]:
        flags = {}
        for name in self.collection.attributes:
            keys = list(map(repr, columns[name]))  # `repr` distinguishes True from 1.
            distinct = dict(zip(keys, columns[name], strict=True))
            index_by_key = {key: index for index, key in enumerate(distinct)}
            indexes = np.array([*map(index_by_key.get, keys)])
            flags[name] = self._classify_answers(name, list(distinct.values()))[:, indexes]
            claims = [claim for claim in self.claims if name in claim.attributes]
            for bit, bit_flags in enumerate(flags[name]):
                yield (claims[-1].name, f"{name} {bit} flags"), bit_flags
            if len(flags[name]) > 1:  # The exact answer depends on all of its labels.
                claims = [claim for claim in claims if claim.is_joint]
            yield (claims[-1].name, f"{name} value"), np.array([*map(hash, distinct)])[indexes]
        for claim in self.claims:
            rows = np.concatenate([flags[name] for name in claim.attributes])
            if claim.is_joint and len(rows) > 1:
                summary = np.array(columns[_UNSORTED_COLUMN], int)
                first, second = _PRESENT | _MATCHES_FIRST, _PRESENT | _MATCHES_SECOND
                for mask in (rows == first, rows == second, rows > 0):
                    summary = summary * _MAX_ANSWER_COUNT + mask.sum(axis=0)
                yield (claim.name, "match counts"), summary

    def _classify_answers(self, name: str, answers: Sequence[object]) -> Array:
        """Return flags with one column per answer, and one row per label or sketch row."""
        attribute = self.collection.attributes[name]
        model = get_attribute_model(attribute)
        counter_flags = np.full(attribute.counter_count, _PRESENT, np.uint8)
        for inputs, flag in zip(self.inputs, (_MATCHES_FIRST, _MATCHES_SECOND), strict=True):
            counter_flags[model.get_truthful_counters(inputs[name])] |= flag
        flags = np.zeros((_count_questions(attribute), len(answers)), np.uint8)
        all_counters: list[int] = []
        columns: list[int] = []
        for column, answer in enumerate(answers):
            try:
                counters = () if answer is None else attribute.get_counter_indexes(answer)
            except ValueError:
                self.invalid_answer = f"{name} = {answer!r}"[:100]
                flags[:, column], counters = _INVALID, ()
            all_counters += counters
            columns += [column] * len(counters)
        indexes = np.array(all_counters, np.intp)
        rows = indexes // model.decoder.counters_per_question
        cells = np.array(columns, np.intp) + rows * len(answers)
        np.bitwise_or.at(flags.reshape(-1), cells, counter_flags[indexes])
        return flags


def _encode_answers(collection: Collection, answers: TrueAnswers) -> dict[str, int]:
    return {name: collection.attributes[name].encode_value(v) for name, v in answers.items()}


def _count_questions(attribute: Attribute) -> int:
    return attribute.bit_count or attribute.optional_row_count or 1


def _count_reported_bits(group: AttributeGroup) -> int:
    return group.mechanism.k if isinstance(group.mechanism, BinaryRandomizedResponse) else 0


def _is_shared(group: AttributeGroup) -> bool:
    return isinstance(group.mechanism, BinaryRandomizedResponse) and group.mechanism.shared
