"""The `buckets` type. A bucket includes its upper edge.

The symbols are the buckets in order, then "no value". An answer is one symbol or a subset.
"""

from bisect import bisect_left
from collections.abc import Sequence

from ...errors import CollectionError
from ..calibration import Calibration
from ..mechanisms import is_number, to_exact_fraction
from .base import PART_SEPARATOR, Answer, AttributeConfig, ConfigTable, parse_answer_parts
from .numeric import NumericAttribute

MAX_EDGE_COUNT = 64


class BucketsAttribute(NumericAttribute):
    """A number, reported as its histogram bucket."""

    type_name = "histogram"
    config_keys = ("buckets",)

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        self.edges: tuple[float, ...] = config.options["edges"]
        self.missing_code = len(self.edges) + 1
        self.compatibility_spec["buckets"] = [str(to_exact_fraction(edge)) for edge in self.edges]
        self.mechanism = calibration.create_frequency_mechanism(self.missing_code + 1)
        self._counter_by_part = {str(symbol): symbol for symbol in range(self.missing_code + 1)}

    @classmethod
    def parse_options(cls, table: ConfigTable) -> ConfigTable:
        edges = table["buckets"]
        is_numeric = isinstance(edges, list | tuple) and all(map(is_number, edges))
        if (
            not is_numeric
            or not 0 < len(edges) <= MAX_EDGE_COUNT
            or list(edges) != sorted(set(edges))
        ):
            raise CollectionError(
                f"needs `buckets` to be 1 to {MAX_EDGE_COUNT} increasing numbers, "
                "such as [0.1, 1, 10]"
            )
        return {"edges": tuple(map(float, edges))}

    def quantize_number(self, number: float) -> int:
        return bisect_left(self.edges, number)

    def format_answer(self, counters: Sequence[int]) -> Answer:
        return counters[0] if len(counters) == 1 else PART_SEPARATOR.join(map(str, counters))

    def get_counter_indexes(self, answer: object) -> Sequence[int]:
        size = self.mechanism.subset_size
        if size == 1:
            return super().get_counter_indexes(answer)
        if not (counters := parse_answer_parts(answer, self._counter_by_part, size)):
            raise ValueError(
                f"must be {size} increasing integers from 0 to {self.missing_code}, "
                f'joined by "{PART_SEPARATOR}"'
            )
        return counters

    def describe_values(self) -> str:
        return "a number, placed among " + ", ".join(f"{edge:.15g}" for edge in self.edges)

    def get_example_values(self) -> Sequence[object]:
        return [*self.edges, self.edges[-1] + abs(self.edges[-1]) + 1, None]
