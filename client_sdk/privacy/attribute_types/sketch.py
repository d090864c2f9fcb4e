"""The `text` type in DAP mode: a count sketch, with k-ary randomized response on each row.

A row's symbols are its columns, then "no value", which has a counter but no vector entry. An
answer lists one counter index per row: "3|300|700|1027".
"""

from collections.abc import Sequence

from ...typing_shim import Any
from ..calibration import Calibration, ProbabilityCalibration
from ..mechanisms import RowwiseSelection
from .base import PART_SEPARATOR, AttributeConfig, IntOrArray
from .text import BaseTextAttribute, compute_text_digest

SKETCH_ROW_COUNT = 4
SKETCH_WIDTH = 256  # One byte of the hash selects a column.
_SYMBOL_COUNT = SKETCH_WIDTH + 1


def hash_text(text: str) -> bytes:
    """Return the column of a non-empty `text` in each row."""
    return compute_text_digest(text)[:SKETCH_ROW_COUNT]


class SketchAttribute(BaseTextAttribute):
    """Any string. Its code is `hash_text` as a big-endian integer; the empty text is no value."""

    missing_code = SKETCH_WIDTH**SKETCH_ROW_COUNT
    optional_row_count = SKETCH_ROW_COUNT
    mechanism: RowwiseSelection

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        assert isinstance(calibration, ProbabilityCalibration)
        self.mechanism = calibration.create_rowwise_mechanism(_SYMBOL_COUNT, SKETCH_ROW_COUNT)

    def encode_value(self, value: Any) -> int:
        if not isinstance(value, str):
            raise ValueError("must be a string")
        return int.from_bytes(hash_text(value)) if value else self.missing_code

    def get_symbol(self, code: IntOrArray, row: IntOrArray) -> IntOrArray:
        """Return the column of `code` in `row`, or SKETCH_WIDTH for `missing_code`."""
        column = (code >> 8 * (SKETCH_ROW_COUNT - 1 - row)) % SKETCH_WIDTH
        return column + code // self.missing_code * SKETCH_WIDTH

    @property
    def counter_count(self) -> int:
        return SKETCH_ROW_COUNT * _SYMBOL_COUNT

    def randomize(self, code: int) -> str:
        true_symbols = [self.get_symbol(code, row) for row in range(SKETCH_ROW_COUNT)]
        symbols = self.mechanism.randomize_rows(true_symbols)
        return self.format_answer(
            [row * _SYMBOL_COUNT + symbol for row, symbol in enumerate(symbols)]
        )

    def format_answer(self, counters: Sequence[int]) -> str:
        return PART_SEPARATOR.join(map(str, counters))

    def get_counter_indexes(self, answer: object) -> Sequence[int]:
        parts = answer.split(PART_SEPARATOR, SKETCH_ROW_COUNT) if isinstance(answer, str) else []
        counters = [int(part) for part in parts if len(part) <= 4 and part.isdecimal()]
        rows = [counter // _SYMBOL_COUNT for counter in counters]
        if rows != list(range(SKETCH_ROW_COUNT)) or self.format_answer(counters) != answer:
            raise ValueError(
                f'must be one counter of each of {SKETCH_ROW_COUNT} rows, joined by "|"'
            )
        return counters

    def describe_values(self) -> str:
        return "a text, sent as a short hash"
