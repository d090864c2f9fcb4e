"""Base classes of the attribute types.

A true value is encoded as an integer *code*. The attribute's *reducer* (`keep` in the file) merges
a period's values into one. A mechanism turns that code into a randomized *answer*, which the
aggregator maps to the indexes of the *counters* that it increments.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from ...errors import CollectionError
from ...typing_shim import Any, NamedTuple, Self
from ..calibration import Calibration
from ..mechanisms import BinaryRandomizedResponse, PrivSet, SubsetSelection
from ..secure_random import sample_uniform_int

Answer = int | str
ConfigTable = Mapping[str, Any]
# An int or a numpy array of uint64, so that devices and vectorized code share the arithmetic.
IntOrArray = Any
PART_SEPARATOR = "|"  # Separates the parts of a multi-part answer.


class ReducedValue(NamedTuple):
    """The reduction of zero or more true values of an attribute."""

    value: int = 0  # A code or, with `keep = "sum"`, a fixed-point total.
    sample_count: int = 0  # 0 if there is no value. Only `keep = "random"` counts past 1.


class AttributeConfig(NamedTuple):
    """A validated `[attributes]` entry, before a mechanism is calibrated for it."""

    attribute_type: type["Attribute"]
    description: str
    weight: int
    reducer: str
    options: ConfigTable  # From the type's `parse_options`.

    @property
    def bit_count(self) -> int:
        """The number of binary answers that the attribute has, excluding padding."""
        return self.attribute_type.count_bits(self.options)


class Attribute(ABC):
    """A calibrated attribute. Subclasses are the attribute types."""

    type_name: str  # Names the type in error messages.
    config_keys: tuple[str, ...] = ()  # The type's keys in the file. The first selects the type.
    supported_reducers: tuple[str, ...] = ("last", "random")  # The first one is the default.
    default: Any = None  # The value of a device that recorded nothing. None means "no value".
    is_label_set = False  # Whether a code is a bit mask over a list of labels.
    bit_count = 0  # The number of binary answers, including padding. 0 for a categorical type.
    value_bytes = 24  # The serialized size of a reduced value.
    max_labels: int | None = None  # The bound at which a set of labels is clipped.
    optional_row_count = 0  # The number of one-hot rows whose last symbol has no vector entry.
    mechanism: BinaryRandomizedResponse | SubsetSelection | PrivSet

    def __init__(self, config: AttributeConfig) -> None:
        self.description, self.weight, self.reducer = (
            config.description,
            config.weight,
            config.reducer,
        )
        # The attribute's meaning. It is immutable under one name, except that lists may grow.
        self.compatibility_spec: dict[str, object] = (
            {} if self.reducer == self.supported_reducers[0] else {"keep": self.reducer}
        )

    @classmethod
    def parse_config(cls, table: ConfigTable) -> AttributeConfig:
        """Validate an attribute's table. A CollectionError's message follows the attribute name."""
        reducer = table.get("keep", cls.supported_reducers[0])
        if reducer not in cls.supported_reducers:
            allowed = " or ".join(f'"{name}"' for name in cls.supported_reducers)
            raise CollectionError(f"can't `keep` {reducer!r}; use {allowed}")
        weight = table.get("weight", 1)
        return AttributeConfig(cls, table["description"], weight, reducer, cls.parse_options(table))

    @classmethod
    def parse_options(cls, table: ConfigTable) -> ConfigTable:
        """Validate and return the type-specific entries of an attribute's table."""
        return {}

    @classmethod
    def count_bits(cls, options: ConfigTable) -> int:
        """Return the number of binary answers that `options` define, excluding padding."""
        return cls.bit_count

    @abstractmethod
    def encode_value(self, value: Any) -> int:
        """Validate and encode a true value. A ValueError's message never contains the value."""

    @property
    def default_code(self) -> int:
        """The code of a device that recorded nothing."""
        return self.encode_value(self.default)

    def prepare_value(self, value: Any) -> ReducedValue:
        """Validate one recorded value and return it as a reduction."""
        code = self.encode_value(value)
        return ReducedValue() if value is None else ReducedValue(code, 1)

    def merge_values(self, earlier: ReducedValue, later: ReducedValue) -> ReducedValue:
        """Merge two reductions. This is associative, so runs can be merged in any grouping."""
        if not later.sample_count:
            return earlier
        if not earlier.sample_count or self.reducer == "last":
            return later
        if self.reducer == "random":
            count = earlier.sample_count + later.sample_count
            return ReducedValue(
                (later if sample_uniform_int(count) < later.sample_count else earlier).value, count
            )
        value = self.apply_reducer(earlier.value, later.value)
        return earlier if value == earlier.value else ReducedValue(value, 1)

    def apply_reducer(self, left: int, right: int) -> int:
        """Apply the `max` or `sum` reducer."""
        return left if left > right else right

    def finalize_value(self, reduced: ReducedValue) -> int:
        """Return the code to randomize for a period's reduction."""
        return reduced.value if reduced.sample_count else self.default_code

    def convert_value(self, reduced: ReducedValue, source: Self) -> ReducedValue:
        """Convert a reduction from another revision's attribute, whose list may differ."""
        return reduced

    def serialize_value(self, reduced: ReducedValue) -> str:
        """Serialize at a fixed width, so that the size of the state never depends on a value."""
        value = reduced.value.to_bytes(self.value_bytes, signed=True)
        return (value + reduced.sample_count.to_bytes(8)).hex()

    def deserialize_value(self, text: str) -> ReducedValue:
        data = bytes.fromhex(text)
        return ReducedValue(int.from_bytes(data[:-8], signed=True), int.from_bytes(data[-8:]))

    @property
    def counter_count(self) -> int:
        """The number of counters. A binary answer has one for 0, then one for 1."""
        return 2 * self.bit_count

    def get_counter_indexes(self, answer: object) -> Sequence[int]:
        """Return an answer's counter indexes. ValueError if the mechanism cannot output it."""
        if type(answer) is not int or not 0 <= answer < self.counter_count:
            raise ValueError(f"must be an integer from 0 to {self.counter_count - 1}")
        return (answer,)

    def format_answer(self, counters: Sequence[int]) -> Answer:
        """Return the answer that has these counter indexes."""
        return counters[0]

    @abstractmethod
    def describe_values(self) -> str:
        """Describe the possible values to an end user."""

    @abstractmethod
    def get_example_values(self) -> Sequence[object]:
        """Return synthetic true values, for previews and simulations."""


class StandaloneAttribute(Attribute):
    """An attribute with a mechanism of its own: every type except yes/no."""

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        """Subclasses get their mechanism from `calibration`."""
        super().__init__(config)

    @classmethod
    def calibrate(cls, config: AttributeConfig, calibration: Calibration) -> "StandaloneAttribute":
        """Create the attribute. A type with several mechanisms returns the best one's class."""
        return cls(config, calibration)

    @abstractmethod
    def randomize(self, code: int) -> Answer:
        """Return the randomized answer for a true code."""

    def to_canonical_dict(self) -> dict[str, object]:
        """Return the mechanism parameters that the revision hashes."""
        return self.mechanism.to_canonical_dict()


class CategoricalAttribute(StandaloneAttribute):
    """An attribute whose code and a random salt map to one symbol, for subset selection."""

    mechanism: SubsetSelection
    salt_count = 1  # The salt is uniform below this, independent of the true value.

    def get_symbol(self, code: IntOrArray, salt: IntOrArray) -> IntOrArray:
        return code

    def get_counter_index(self, symbol: IntOrArray, salt: IntOrArray) -> IntOrArray:
        return symbol

    @property
    def counter_count(self) -> int:
        return self.mechanism.domain_size

    def randomize(self, code: int) -> Answer:
        salt = sample_uniform_int(self.salt_count)
        symbols = self.mechanism.randomize(self.get_symbol(code, salt))
        return self.format_answer([self.get_counter_index(symbol, salt) for symbol in symbols])


def parse_answer_parts(answer: object, counter_by_part: Mapping[str, int], count: int) -> list[int]:
    """Return the counter indexes of `count` distinct, ordered parts, or [] for any other answer."""
    parts = answer.split(PART_SEPARATOR, count) if isinstance(answer, str) else []
    counters = [counter_by_part.get(part, -1) for part in parts]
    is_valid = len(counters) == count and counters[0] >= 0 and counters == sorted(set(counters))
    return counters if is_valid else []
