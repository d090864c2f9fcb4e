"""The base of `range` and `buckets`: validation of numbers, and the `sum` reducer."""

from abc import abstractmethod

from ...typing_shim import Any
from ..mechanisms import MAX_MAGNITUDE
from .base import CategoricalAttribute, ReducedValue

# Exceeds every range and edge, and keeps a sum within its byte size.
_CLIP_BOUND = 2 * MAX_MAGNITUDE
_FIXED_POINT_SCALE = 10**18  # Sums are integers, so they do not depend on the order of addition.


class NumericAttribute(CategoricalAttribute):
    """An attribute that takes a number. Codes are monotonic in it, so `max` works on codes."""

    supported_reducers = ("last", "max", "sum", "random")
    missing_code: int  # The code of None, unless there is a default.

    @abstractmethod
    def quantize_number(self, number: float) -> int:
        """Return the code of a number."""

    def encode_value(self, value: Any) -> int:
        if value is None and self.default is None:
            return self.missing_code
        return self.quantize_number(_to_clipped_float(value))

    def prepare_value(self, value: Any) -> ReducedValue:
        if value is None:
            return super().prepare_value(value)
        number = _to_clipped_float(value)
        # A sum is quantized, and clipped to the range, only when it is complete.
        is_sum = self.reducer == "sum"
        return ReducedValue(
            round(number * _FIXED_POINT_SCALE) if is_sum else self.quantize_number(number), 1
        )

    def apply_reducer(self, left: int, right: int) -> int:
        return left + right if self.reducer == "sum" else max(left, right)

    def finalize_value(self, reduced: ReducedValue) -> int:
        if self.reducer == "sum" and reduced.sample_count:
            return self.quantize_number(reduced.value / _FIXED_POINT_SCALE)
        return super().finalize_value(reduced)


def _to_clipped_float(value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__") or value != value:
        raise ValueError("must be a number")
    if value > _CLIP_BOUND:
        return _CLIP_BOUND
    return -_CLIP_BOUND if value < -_CLIP_BOUND else float(value)
