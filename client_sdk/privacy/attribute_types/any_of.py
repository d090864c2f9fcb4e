"""The `any_of` type: one binary answer per label.

The code is a bit mask over the labels. An answer has k sampled labels: "insert=1|vacuum=0".
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

from ...typing_shim import Any, Self
from ..calibration import Calibration
from ..mechanisms import BinaryRandomizedResponse
from ..secure_random import sample_subset
from .base import PART_SEPARATOR, AttributeConfig, ConfigTable, ReducedValue, parse_answer_parts
from .listed import LabelListAttribute


class LabelSetAttribute(LabelListAttribute):
    """Any subset of a closed list. Subclasses randomize it."""

    type_name = "list of labels"
    config_keys = ("any_of", "max_labels")
    supported_reducers = ("max", "last", "random")
    default = ()
    is_label_set = True

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        self.value_bytes = len(self.padded_labels) // 8 + 1

    @classmethod
    def count_bits(cls, options: ConfigTable) -> int:
        return len(options["labels"])

    def encode_value(self, value: Any) -> int:
        if isinstance(value, str):
            return 1 << self.index_by_label[self.match_label(value)]
        if value is None:
            return 0
        code = 0
        for label in value if isinstance(value, Iterable) else [value]:
            if not isinstance(label, str):
                raise ValueError("must be a string or an iterable of strings")
            code |= 1 << self.index_by_label[self.match_label(label)]
        return code

    def decode_labels(self, code: int) -> list[str]:
        return [label for index, label in enumerate(self.padded_labels) if code >> index & 1]

    def apply_reducer(self, left: int, right: int) -> int:
        return left | right

    def convert_value(self, reduced: ReducedValue, source: Self) -> ReducedValue:
        return ReducedValue(
            self.encode_value(source.decode_labels(reduced.value)), reduced.sample_count
        )

    def describe_values(self) -> str:
        return "any of " + ", ".join(self.labels)

    def get_example_values(self) -> Sequence[object]:
        return [(), *((label,) for label in self.labels), self.labels[::2]]


class AnyOfAttribute(LabelSetAttribute):
    """A set of labels, with binary randomized response on each."""

    mechanism: BinaryRandomizedResponse

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        self.bit_count = len(self.padded_labels)
        self.mechanism = calibration.create_binary_mechanism(self.bit_count)

    def randomize(self, code: int) -> str:
        indexes = sample_subset(self.mechanism.k, self.bit_count)
        bits = self.mechanism.randomize([code >> index & 1 for index in indexes])
        return self.format_answer(
            [2 * index + bit for index, bit in zip(indexes, bits, strict=True)]
        )

    def format_answer(self, counters: Sequence[int]) -> str:
        return PART_SEPARATOR.join(
            [f"{self.padded_labels[counter // 2]}={counter % 2}" for counter in counters]
        )

    def get_counter_indexes(self, answer: object) -> Sequence[int]:
        k = self.mechanism.k
        counters = parse_answer_parts(answer, self._counter_by_part, k)
        if len({counter // 2 for counter in counters}) != k:
            raise ValueError(
                f'must give {k} of the labels, each as label=0 or label=1, sorted and joined by "|"'
            )
        return counters

    @cached_property
    def _counter_by_part(self) -> dict[str, int]:
        return {self.format_answer([counter]): counter for counter in range(self.counter_count)}
