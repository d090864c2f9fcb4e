"""Maps a report's answers to counter indexes, and rejects answers that no device could send.

Attributes get consecutive counters in name order. Stored counts depend on that numbering.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from ..privacy.attribute_types import Answer, Attribute
from ..privacy.groups import AttributeGroup, YesNoGroup


class CounterLayout:
    """The numbering of one revision's counters."""

    def __init__(
        self,
        attributes: Mapping[str, Attribute],
        groups: Sequence[AttributeGroup],
        groups_per_report: int,
    ) -> None:
        self._attributes = attributes
        self._group_count, self._groups_per_report = len(groups), groups_per_report
        names = sorted(attributes)
        counter_counts = (attributes[name].counter_count for name in names)
        *offsets, self.counter_count = accumulate(counter_counts, initial=0)
        self.offsets = dict(zip(names, offsets, strict=True))
        # A lookup table by (name, answer), because most answers are yes/no.
        self._yes_no_counters: dict[tuple[str, object], int] = {}
        self.yes_no_answer_count = 0  # In a report that includes the yes/no group.
        for group in groups:
            if isinstance(group, YesNoGroup):
                self._yes_no_counters = {
                    (name, bit): self.offsets[name] + bit for name in group.names for bit in (0, 1)
                }
                self.yes_no_answer_count = group.answer_count
        self.max_answer_count = max(self.yes_no_answer_count, 1) + groups_per_report - 1

    def get_counter_indexes(self, answers: Mapping[str, Answer]) -> list[int]:
        """Return the counters that a report increments. ValueError if no device could send it."""
        if self._groups_per_report == 1 and 0 < len(answers) == self.yes_no_answer_count:
            try:  # Fast path: only yes/no answers.
                return list(map(self._yes_no_counters.__getitem__, answers.items()))
            except KeyError:
                pass
        yes_no_counters, other_counters = [], []
        for name, answer in answers.items():
            if (counter := self._yes_no_counters.get((name, answer))) is not None:
                yes_no_counters.append(counter)
            else:
                other_counters += self._get_attribute_counters(name, answer)
        yes_no_count = len(yes_no_counters)
        group_count = bool(yes_no_count) + len(answers) - yes_no_count
        is_complete = yes_no_count in (0, self.yes_no_answer_count)
        if not is_complete or group_count != self._groups_per_report:
            shape = self.describe_report_shape()
            raise ValueError(f"a report holds {shape}, not these {len(answers)}")
        return yes_no_counters + other_counters

    def describe_report_shape(self) -> str:
        """Describe how many answers a valid report has."""
        yes_no_count = self.yes_no_answer_count
        if yes_no_count and self._group_count == 1:
            return f"exactly {yes_no_count} of the {len(self._attributes)} answers"
        note = f" ({yes_no_count} yes/no answers make one)" if yes_no_count > 1 else ""
        return f"exactly {self._groups_per_report} of the groups of answers{note}"

    def _get_attribute_counters(self, name: str, answer: Answer) -> list[int]:
        if name not in self.offsets:
            raise ValueError(f"{name[:80]!r} is not an attribute of this revision")
        offset = self.offsets[name]
        try:
            return [offset + index for index in self._attributes[name].get_counter_indexes(answer)]
        except ValueError as error:
            raise ValueError(f"the answer to {name!r} {error}") from None
