"""Decoders for `choices`, and the base of all types that have one row for each label."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, override

from client_sdk.privacy.attribute_types import OTHER, ChoiceAttribute
from client_sdk.privacy.attribute_types.base import PART_SEPARATOR
from client_sdk.privacy.attribute_types.listed import LabelListAttribute

from ..inference.projection import project_to_simplex
from .base import AttributeDecoder, Ints
from .categorical import CategoricalDecoder, OptionalSymbolDecoder
from .counts import AttributeCounts
from .debiasing import CounterDebiaser
from .estimates import EstimateArrays, Request, estimate_proportions


class LabelListDecoder(AttributeDecoder):
    """Matches CSV text to the labels and padding slots of a list."""

    attribute: LabelListAttribute

    @property
    @override
    def spare_label_count(self) -> int:
        attribute = self.attribute
        used_count = len(attribute.labels) + len(attribute.list_reserved_labels())
        return len(attribute.padded_labels) - used_count

    @override
    def is_listed(self, value: Any) -> bool:
        labels = [value] if isinstance(value, str) else value
        return all(label in self.attribute.index_by_label for label in labels)

    @override
    def get_rows(self, candidates: Sequence[str] | None = None) -> Sequence[object]:
        return self.attribute.labels

    @override
    def parse_value(self, cell: str) -> object:
        return self._match_label(cell)

    @override
    def parse_answer(self, cell: str) -> object:
        return PART_SEPARATOR.join(map(self._match_slot, cell.split(PART_SEPARATOR)))

    @override
    def get_counter_scores(self, row: object, hashes: Ints) -> tuple[Ints, float]:
        index = self.attribute.index_by_label.get(str(row))
        return [] if index is None else [index], 1.0

    @override
    def estimate_groups(self, parts: Sequence[AttributeCounts], request: Request) -> EstimateArrays:
        arrays = super().estimate_groups(parts, request)
        return arrays._replace(upper_bound=arrays.high)

    @cached_property
    def _slots_by_cell(self) -> dict[str, str]:
        # Cells are stripped when they are read, but a padding slot's name starts with a space.
        return {slot.strip(): slot for slot in reversed(self.attribute.padded_labels)}

    def _match_label(self, text: str) -> str:
        """Return the list's spelling of `text`. An unlisted text is kept, for use in warnings."""
        label = self.attribute.match_label(text)
        return text if label == OTHER and text.casefold() != OTHER else label

    def _match_slot(self, text: str) -> str:
        if text in self.attribute.index_by_label:
            return text
        return self._slots_by_cell.get(text) or self._match_label(text)


class ChoiceDecoder(LabelListDecoder, CategoricalDecoder):
    """Decodes a distribution over mutually exclusive labels."""

    attribute: ChoiceAttribute
    shape = "choice"
    is_exclusive = True

    @override
    def describe_row(self, row: object) -> str:
        default = self.attribute.default
        return f'{super().describe_row(row)}; "{default}" includes devices that recorded nothing'

    @override
    def estimate_rows(
        self,
        parts: Sequence[AttributeCounts],
        group_count: int,
        rows: Sequence[object],
        confidence: float,
        clip: bool,
    ) -> EstimateArrays:
        # The projection needs every choice, including those that are not in `rows`.
        debiaser = CounterDebiaser(parts, group_count)
        indexes = {row: index for index, row in enumerate(self.get_rows())}
        debiased = debiaser.debias_rows(rows)
        complete = debiased if len(rows) == len(indexes) else debiaser.debias_rows(list(indexes))
        estimate = project_to_simplex(complete.sums.mean)[:, [indexes[row] for row in rows]]
        return estimate_proportions(debiased, estimate, self.max_report_stddev, confidence, clip)


class OptionalChoiceDecoder(LabelListDecoder, OptionalSymbolDecoder):
    """Decodes the choices of an event collection, in which most reports have none."""

    attribute: ChoiceAttribute
    shape = "labels"
