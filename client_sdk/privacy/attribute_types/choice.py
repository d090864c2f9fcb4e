"""The `choices` type. An answer is one label, or a subset of the labels if the list is long."""

from collections.abc import Sequence

from ...typing_shim import Any, Self
from ..calibration import Calibration
from ..labels import OTHER
from .base import (
    AttributeConfig,
    CategoricalAttribute,
    ConfigTable,
    ReducedValue,
)
from .listed import LabelListAttribute


class ChoiceAttribute(LabelListAttribute, CategoricalAttribute):
    """One label from a closed list."""

    type_name = "choice"
    config_keys = ("choices",)
    default: str | None

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        self.mechanism = calibration.create_frequency_mechanism(len(self.padded_labels))
        self.default = self.match_label(config.options["default_label"])

    @classmethod
    def parse_options(cls, table: ConfigTable) -> ConfigTable:
        return {**super().parse_options(table), "default_label": table["default_label"]}

    def encode_value(self, value: Any) -> int:
        if not isinstance(value, str):
            raise ValueError("must be a string")
        return self.index_by_label[self.match_label(value)]

    def convert_value(self, reduced: ReducedValue, source: Self) -> ReducedValue:
        return ReducedValue(
            self.encode_value(source.padded_labels[reduced.value]), reduced.sample_count
        )

    def describe_values(self) -> str:
        labels = self.labels if len(self.labels) <= 12 else (*self.labels[:10], "…", OTHER)
        return "one of " + ", ".join(labels)

    def get_example_values(self) -> Sequence[object]:
        return [OTHER, *self.labels[:-1]]


class OptionalChoiceAttribute(ChoiceAttribute):
    """A `choices` attribute of an event collection. Its last symbol, the default, is no value."""

    optional_row_count = 1

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        self.default = None
        self.missing_code = len(self.padded_labels) - 1

    def list_reserved_labels(self) -> list[str]:
        return [" no value"]  # No label starts with a space.

    def encode_value(self, value: Any) -> int:
        return self.missing_code if value is None else super().encode_value(value)

    def convert_value(self, reduced: ReducedValue, source: Self) -> ReducedValue:
        if reduced.value == source.missing_code:
            return reduced._replace(value=self.missing_code)
        return super().convert_value(reduced, source)

    def get_example_values(self) -> Sequence[object]:
        return [None, *super().get_example_values()]
