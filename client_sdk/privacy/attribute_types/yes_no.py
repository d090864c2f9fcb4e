"""The yes/no type. A collection's yes/no attributes form one group and share its mechanism."""

from collections.abc import Sequence

from ...typing_shim import Any
from ..mechanisms import BinaryRandomizedResponse
from .base import Attribute, AttributeConfig, ReducedValue

_CODE_BY_VALUE = {False: 0, True: 1}
# Preallocated: apps record these in loops.
_REDUCED_BY_CODE = ReducedValue(0, 1), ReducedValue(1, 1)


class YesNoAttribute(Attribute):
    """A boolean."""

    type_name = "yes/no"
    supported_reducers = ("max", "last", "random")
    default = False
    bit_count = 1

    def __init__(self, config: AttributeConfig, mechanism: BinaryRandomizedResponse) -> None:
        super().__init__(config)
        self.mechanism = mechanism

    def encode_value(self, value: Any) -> int:
        try:
            return _CODE_BY_VALUE[value]
        except (KeyError, TypeError):
            raise ValueError("must be True or False") from None

    def prepare_value(self, value: Any) -> ReducedValue:
        return _REDUCED_BY_CODE[self.encode_value(value)]

    def describe_values(self) -> str:
        return "yes or no"

    def get_example_values(self) -> Sequence[object]:
        return [False, True]
