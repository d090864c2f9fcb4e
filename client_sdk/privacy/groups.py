"""Attribute groups: the unit that a report includes or omits.

The yes/no attributes form one group, and every other attribute is a group of its own. A report's
privacy loss is the sum over its groups. Sampling, of groups and within them, never depends on a
true value.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

from ..errors import CollectionError
from .attribute_types import Answer, Attribute, AttributeConfig, StandaloneAttribute, YesNoAttribute
from .calibration import Calibration
from .mechanisms import BinaryRandomizedResponse, PrivSet, SubsetSelection
from .secure_random import sample_subset, sample_uniform_int


class AttributeGroup(ABC):
    """Attributes that are randomized together by one mechanism."""

    mechanism: BinaryRandomizedResponse | SubsetSelection | PrivSet
    answer_count = 1  # The number of its attributes in a report that includes the group.

    def __init__(self, attributes: Mapping[str, Attribute], probability: Fraction) -> None:
        self.attributes = attributes
        self.sampling_probability = probability  # That a report includes the group.
        self.names = tuple(sorted(attributes))
        self.weight = max(attribute.weight for attribute in attributes.values())
        self.bit_count = sum(attribute.bit_count for attribute in attributes.values())

    @abstractmethod
    def randomize(self, codes: Mapping[str, int]) -> dict[str, Answer]:
        """Return the group's randomized answers, by attribute name."""

    @property
    def bit_sampling_probability(self) -> Fraction:
        """The probability that the group's answer includes a given yes/no attribute or label."""
        mechanism = self.mechanism
        return (
            Fraction(mechanism.k, self.bit_count)
            if isinstance(mechanism, BinaryRandomizedResponse)
            else Fraction(1)
        )

    def to_canonical_dict(self) -> dict[str, object]:
        """Return the parameters that the revision hashes."""
        weight = {} if self.weight == 1 else {"weight": self.weight}
        return {"attributes": list(self.names), **weight, **self.mechanism.to_canonical_dict()}


class YesNoGroup(AttributeGroup):
    """All of a collection's yes/no attributes."""

    mechanism: BinaryRandomizedResponse

    def __init__(
        self,
        configs: Mapping[str, AttributeConfig],
        calibration: Calibration,
        probability: Fraction,
    ) -> None:
        try:
            self.mechanism = calibration.create_binary_mechanism(len(configs))
        except CollectionError as error:
            raise CollectionError(f"a yes/no answer {error}") from None
        self.answer_count = self.mechanism.k
        attributes = {
            name: YesNoAttribute(config, self.mechanism) for name, config in configs.items()
        }
        super().__init__(attributes, probability)

    def randomize(self, codes: Mapping[str, int]) -> dict[str, Answer]:
        names: Sequence[str] = self.names
        if self.answer_count < len(names):
            names = [names[index] for index in sample_subset(self.answer_count, len(names))]
        return dict(
            zip(names, self.mechanism.randomize([codes[name] for name in names]), strict=True)
        )


class SingleAttributeGroup(AttributeGroup):
    """One attribute of any other type."""

    def __init__(
        self,
        configs: Mapping[str, AttributeConfig],
        calibration: Calibration,
        probability: Fraction,
    ) -> None:
        [(self.name, config)] = configs.items()
        assert issubclass(config.attribute_type, StandaloneAttribute)
        try:
            self.attribute = config.attribute_type.calibrate(config, calibration)
        except CollectionError as error:
            raise CollectionError(f"`attributes.{self.name}` {error}") from None
        self.mechanism = self.attribute.mechanism
        super().__init__({self.name: self.attribute}, probability)

    def randomize(self, codes: Mapping[str, int]) -> dict[str, Answer]:
        return {self.name: self.attribute.randomize(codes[self.name])}

    def to_canonical_dict(self) -> dict[str, object]:
        return super().to_canonical_dict() | self.attribute.to_canonical_dict()


class GroupSampler:
    """Systematic sampling of groups, with probabilities proportional to weight and capped at 1.

    Each group gets an interval whose length is proportional to its probability. It is sampled if
    its interval contains a uniformly random offset plus a multiple of `step`.
    """

    def __init__(self, weights: Sequence[int], sample_size: int) -> None:
        self.group_indexes, self.sample_size = range(len(weights)), sample_size
        if sample_size == len(weights):
            weights = [1] * sample_size
        self.is_uniform = len(set(weights)) == 1
        self.step, remaining = sum(weights), sample_size
        for weight in sorted(weights, reverse=True):
            if weight * remaining > self.step:  # Always sampled; the others share the remainder.
                self.step, remaining = self.step - weight, remaining - 1
        lengths = [min(weight * remaining, self.step) for weight in weights]
        self.intervals = list(pairwise(accumulate(lengths, initial=0)))
        self.probabilities = [Fraction(length, self.step) for length in lengths]

    def sample_indexes(self) -> Sequence[int]:
        """Return the indexes of one report's groups, in increasing order."""
        if self.is_uniform:
            return sample_subset(self.sample_size, len(self.group_indexes))
        offset = sample_uniform_int(self.step)
        return [
            index
            for index, (start, stop) in enumerate(self.intervals)
            if (offset - start) % self.step < stop - start
        ]


def partition_attributes(
    configs: Mapping[str, AttributeConfig],
) -> list[tuple[type[YesNoGroup | SingleAttributeGroup], dict[str, AttributeConfig]]]:
    """Return each group's class and attributes: the yes/no group first, then the rest by name."""
    yes_no = {
        name: config for name, config in configs.items() if config.attribute_type is YesNoAttribute
    }
    others = [
        (SingleAttributeGroup, {name: configs[name]})
        for name in sorted(configs.keys() - yes_no.keys())
    ]
    return [(YesNoGroup, yes_no), *others] if yes_no else [*others]
