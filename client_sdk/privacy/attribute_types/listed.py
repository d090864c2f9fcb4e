"""The base of `choices` and `any_of`: a closed list of labels, which later revisions may extend."""

from collections.abc import Sequence

from ...errors import CollectionError
from ..calibration import Calibration
from ..labels import LabelMatcher, parse_label_list
from .base import (
    PART_SEPARATOR,
    AttributeConfig,
    ConfigTable,
    StandaloneAttribute,
    parse_answer_parts,
)

MAX_LABEL_COUNT = 1024


class LabelListAttribute(StandaloneAttribute):
    """An attribute whose values are labels from a closed list.

    By default each label has one counter, and an answer is a subset of the labels.
    """

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        self.labels: tuple[str, ...] = config.options["labels"]  # In file order, "other" last.
        self.match_label = LabelMatcher(self.labels).match_label
        ordered_labels, padding = calibration.arrange_labels(self.labels)
        self.compatibility_spec[self.config_keys[0]] = ordered_labels
        self.padded_labels = ordered_labels + padding + self.list_reserved_labels()
        self.index_by_label = {label: index for index, label in enumerate(self.padded_labels)}

    def list_reserved_labels(self) -> list[str]:
        """Return the items that follow the padding. No recorded value matches one."""
        return []

    def format_answer(self, counters: Sequence[int]) -> str:
        return PART_SEPARATOR.join([self.padded_labels[counter] for counter in counters])

    def get_counter_indexes(self, answer: object) -> Sequence[int]:
        size = self.mechanism.subset_size
        if not (counters := parse_answer_parts(answer, self.index_by_label, size)):
            subset = f'{size} different choices, in order and joined by "{PART_SEPARATOR}"'
            raise ValueError(f"must be {subset if size > 1 else 'one of the choices'}")
        return counters

    @classmethod
    def parse_options(cls, table: ConfigTable) -> ConfigTable:
        key = cls.config_keys[0]
        try:
            labels = parse_label_list(table[key])
        except CollectionError as error:
            raise CollectionError(f"`{key}` {error}") from None
        if len(labels) - 1 > MAX_LABEL_COUNT:
            raise CollectionError(
                f"has over {MAX_LABEL_COUNT:,} labels in `{key}`; use `text = true`"
            )
        if any(PART_SEPARATOR in label for label in labels):
            raise CollectionError(f'has "{PART_SEPARATOR}" in its `{key}`; use another character')
        return {"labels": labels}
