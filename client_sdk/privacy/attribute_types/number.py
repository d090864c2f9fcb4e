"""The `range` type: stochastic rounding to a small grid, then k-ary randomized response.

Without a `default`, one more symbol after the grid points means "no value".
"""

from collections.abc import Sequence

from ...errors import CollectionError
from ..calibration import Calibration
from ..mechanisms import MAX_MAGNITUDE, is_number, to_exact_fraction
from .base import AttributeConfig, ConfigTable, IntOrArray
from .numeric import NumericAttribute

_FRACTION_BITS = 32


class RangeAttribute(NumericAttribute):
    """A number, clipped to a range."""

    type_name = "number"
    config_keys = ("range", "default")
    salt_count = 1 << _FRACTION_BITS
    missing_code = salt_count + 1  # Codes 0 to 2³² cover the range.

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        self.range: tuple[float, float] = config.options["range"]
        self.default = config.options["default"]
        self.compatibility_spec["range"] = [str(to_exact_fraction(bound)) for bound in self.range]
        if self.default is not None:
            self.compatibility_spec["default"] = str(to_exact_fraction(self.default))
        self.grid_size = calibration.select_grid_size()
        self.mechanism = calibration.create_subset_mechanism(
            self.grid_size + 1 if self.default is None else self.grid_size
        )

    @classmethod
    def parse_options(cls, table: ConfigTable) -> ConfigTable:
        bounds, default = table["range"], table.get("default")
        is_pair = isinstance(bounds, list | tuple) and len(bounds) == 2
        if not (is_pair and all(map(is_number, bounds)) and bounds[0] < bounds[1]):
            raise CollectionError(
                f"needs a `range` of two numbers within ±{MAX_MAGNITUDE:g}, the lower first, "
                "such as [0, 10]"
            )
        if "default" in table and not (is_number(default) and bounds[0] <= default <= bounds[1]):
            raise CollectionError(
                "needs a `default` within its range, or none: a default is counted in the mean"
            )
        return {"range": (float(bounds[0]), float(bounds[1])), "default": default}

    def quantize_number(self, number: float) -> int:
        low, high = self.range
        if low < number < high:
            return round((number - low) / (high - low) * self.salt_count)
        return 0 if number <= low else self.salt_count

    def get_symbol(self, code: IntOrArray, salt: IntOrArray) -> IntOrArray:
        # Adding the uniform salt before truncating makes the rounding unbiased.
        point = (code * (self.grid_size - 1) + salt) >> _FRACTION_BITS
        # Branch-free, so that it also works on arrays.
        return point + (code == self.missing_code) * (self.grid_size - point)

    def describe_values(self) -> str:
        return "a number from {:.15g} to {:.15g}, roughly".format(*self.range)

    def get_example_values(self) -> Sequence[object]:
        low, high = self.range
        values = [low + (high - low) * step / 7 for step in range(8)]
        return [None, *values] if self.default is None else values
