"""Decoders for yes/no attributes, which have one row: the rate."""

from collections.abc import Sequence
from fractions import Fraction
from typing import override

from client_sdk.privacy.attribute_types import YesNoAttribute
from client_sdk.privacy.mechanisms import BinaryRandomizedResponse

from .base import Ints
from .binary import BinaryDecoder

_BITS_BY_WORD = frozendict(n=0, no=0, false=0, y=1, yes=1, true=1)


def parse_bit(cell: str) -> int | None:
    """Return 1 or 0 for a CSV cell that holds a yes or a no, and None for any other."""
    try:
        return {0.0: 0, 1.0: 1}.get(float(cell))
    except ValueError:
        return _BITS_BY_WORD.get(cell.lower())


class YesNoDecoder(BinaryDecoder):
    """Decodes a single yes/no question."""

    shape = "rate"
    headline_row = True

    @override
    def parse_value(self, cell: str) -> object:
        if (bit := parse_bit(cell)) is None:
            raise ValueError("must be 1/0, yes/no, y/n or true/false")
        return bit

    parse_answer = parse_value

    @override
    def get_rows(self, candidates: Sequence[str] | None = None) -> Sequence[object]:
        return [True]

    @override
    def get_counter_scores(self, row: object, hashes: Ints) -> tuple[Ints, float]:
        return [1], 1.0


class SurveyDecoder(YesNoDecoder):
    """Decodes any survey design, given its true- and false-positive probabilities."""

    def __init__(self, probabilities: tuple[float, float]) -> None:
        # The attribute supplies only the counter layout: `probabilities` replaces its mechanism.
        mechanism = BinaryRandomizedResponse(Fraction(1, 2), 1, shared=False)
        super().__init__(
            YesNoAttribute(YesNoAttribute.parse_config({"description": ""}), mechanism)
        )
        self._probabilities = probabilities

    @property
    @override
    def counter_probabilities(self) -> tuple[float, float]:
        return self._probabilities
