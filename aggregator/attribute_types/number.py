"""The decoder for `range` attributes: a mean and, without a default, the `recorded` row."""

from collections.abc import Sequence
from typing import override

from client_sdk.privacy.attribute_types import RangeAttribute

from .base import RECORDED, Ints
from .numeric import NumericDecoder

MEAN = "mean"


class NumberDecoder(NumericDecoder):
    """Decodes the mean of values that were randomly rounded to evenly spaced grid points."""

    attribute: RangeAttribute
    shape = "mean"
    headline_row = MEAN

    def __init__(self, attribute: RangeAttribute) -> None:
        super().__init__(attribute)
        self.span, self.is_optional = attribute.range, attribute.default is None

    @override
    def get_rows(self, candidates: Sequence[str] | None = None) -> Sequence[object]:
        return [MEAN]

    @override
    def is_proportion(self, row: object) -> bool:
        return row != MEAN

    @property
    @override
    def meaning(self) -> str:
        return self.describe_row(MEAN)

    @override
    def score_codes(self, row: object, code: Ints) -> Ints:
        has_value = code != self.attribute.missing_code
        return has_value if row == RECORDED else has_value * (code / self.attribute.salt_count)

    @override
    def get_counter_scores(self, row: object, hashes: Ints) -> tuple[Ints, Sequence[float] | float]:
        points = range(self.attribute.grid_size)
        return list(points), 1.0 if row == RECORDED else [point / points[-1] for point in points]

    @property
    @override
    def positive_probabilities(self) -> tuple[float, float]:
        mechanism = self.attribute.mechanism
        noise_score = (1 - mechanism.p) * self.attribute.grid_size / 2 / mechanism.domain_size
        return mechanism.p + noise_score, noise_score
