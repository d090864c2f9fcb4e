"""The `any_of` type with `max_labels`: the set is clipped before it is randomized.

A larger set keeps `max_labels` uniformly random labels and gains the item TRUNCATED. Codes are
not clipped, so that reducers work on whole sets.
"""

from ...errors import CollectionError
from ..calibration import Calibration
from ..mechanisms import PrivSet
from ..secure_random import sample_uint64s
from .any_of import AnyOfAttribute, LabelSetAttribute
from .base import (
    AttributeConfig,
    ConfigTable,
    StandaloneAttribute,
)
from .listed import MAX_LABEL_COUNT

TRUNCATED = "(truncated)"
_DUMMY_PREFIX = "(dummy "


class ClippedSetAttribute(LabelSetAttribute):
    """A subset of a closed list, of which at most `max_labels` labels are reported."""

    max_labels: int

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        self.max_labels = config.options["max_labels"]
        super().__init__(config, calibration)
        self.compatibility_spec["max_labels"] = self.max_labels
        self.truncated_index = self.index_by_label[TRUNCATED]

    @classmethod
    def parse_options(cls, table: ConfigTable) -> ConfigTable:
        options, max_labels = super().parse_options(table), table["max_labels"]
        if type(max_labels) is not int or not 0 < max_labels <= MAX_LABEL_COUNT:
            raise CollectionError(
                f"needs `max_labels` to be an integer from 1 to {MAX_LABEL_COUNT:,}"
            )
        for label in options["labels"]:
            if label == TRUNCATED or label.startswith(_DUMMY_PREFIX):
                raise CollectionError(f'lists "{label}", which `max_labels` reserves; rename it')
        return {**options, "max_labels": max_labels}

    @classmethod
    def calibrate(cls, config: AttributeConfig, calibration: Calibration) -> StandaloneAttribute:
        mechanism = calibration.select_privset(config.bit_count, config.options["max_labels"])
        if mechanism:
            return PrivSetAttribute(config, calibration, mechanism)
        return ClippedAnyOfAttribute(config, calibration)

    def list_reserved_labels(self) -> list[str]:
        return [TRUNCATED]

    def clip_code(self, code: int) -> int:
        """Return the bit mask of a random clipping of `code`, with the TRUNCATED bit if needed."""
        # Every label gets a sort key, so the number of draws does not depend on `code`.
        keys = sample_uint64s(len(self.labels))
        shuffled = sorted(range(len(keys)), key=keys.__getitem__)
        members = [index for index in shuffled if code >> index & 1]
        is_truncated = len(members) > self.max_labels
        retained_mask = sum(1 << index for index in members[: self.max_labels])
        return retained_mask | is_truncated << self.truncated_index

    def describe_values(self) -> str:
        return f"up to {self.max_labels} of {', '.join(self.labels)}, and whether there were more"


class ClippedAnyOfAttribute(ClippedSetAttribute, AnyOfAttribute):
    """Binary randomized response on the clipped set. TRUNCATED is the last bit."""

    def randomize(self, code: int) -> str:
        return super().randomize(self.clip_code(code))


class PrivSetAttribute(ClippedSetAttribute):
    """PrivSet on the clipped set. Each label, TRUNCATED and each dummy has one counter."""

    mechanism: PrivSet

    def __init__(self, config: AttributeConfig, calibration: Calibration, mechanism: PrivSet):
        self.mechanism = mechanism
        super().__init__(config, calibration)

    def list_reserved_labels(self) -> list[str]:
        return [TRUNCATED, *(f"{_DUMMY_PREFIX}{n})" for n in range(self.mechanism.set_size))]

    @property
    def counter_count(self) -> int:
        return self.mechanism.domain_size

    def randomize(self, code: int) -> str:
        clipped = self.clip_code(code)
        dummy_mask = (1 << self.mechanism.set_size - clipped.bit_count()) - 1
        padded = clipped | dummy_mask << self.truncated_index + 1
        return self.format_answer(self.mechanism.randomize(padded))
