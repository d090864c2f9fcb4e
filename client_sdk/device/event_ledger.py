"""The ledger of an event collection: every period is reported, and each window has one event."""

from collections.abc import Mapping
from datetime import date

from ..collection.collection import Collection
from ..collection.schedule import Schedule
from .budget_ledger import AddressedMessages, AttributeValues, BudgetLedger
from .document import OpenPeriod, StateDocument

# The marks of a window. Whether it is _UNUSED or _USED is a true answer. Both change to _CLOSED,
# which erases that answer with a write that does not depend on it. All have the same size.
_UNUSED, _USED, _CLOSED = range(3)


class EventLedger(BudgetLedger):
    """Keeps the first event of a period, and reports it only if its window is unused."""

    def __init__(
        self,
        document: StateDocument,
        collection: Collection,
        segments: Mapping[str, str],
        windows: Schedule,
    ) -> None:
        super().__init__(document, collection, segments)
        self._windows, self._marks = windows, document["marks"]

    def revoke_consent(self) -> None:
        super().revoke_consent()
        self._marks.update(dict.fromkeys(self._marks, _CLOSED))

    def count_spent_windows(self) -> int:
        """Count every window in which the device ran, since the others' count is a true answer."""
        return len(self._marks)

    def activate_period(self, period: int, url: str) -> AddressedMessages:
        self._marks.setdefault(self._get_window_key(period), _UNUSED)
        return super().activate_period(period, url)

    def record_values(self, period: int, values: AttributeValues) -> None:
        is_unused = self._marks.get(self._get_window_key(period)) == _UNUSED
        super().record_values(period, values if is_unused else {})

    def build_due_reports(
        self, today: date, unsaved: Mapping[int, AttributeValues]
    ) -> AddressedMessages:
        reports = super().build_due_reports(today, unsaved)
        for key in self._marks:  # A window that has ended has no open period left.
            if self._windows.has_ended(self._windows.get_window_periods(int(key))[-1], today):
                self._marks[key] = _CLOSED
        return reports

    def _finalize_period(
        self, period: int, period_collection: Collection, values: AttributeValues
    ) -> dict[str, int]:
        """Check the mark here: after a clock change, two periods of a window can hold an event."""
        key = self._get_window_key(period)
        if self._marks.get(key) != _UNUSED:
            return {}
        if period_collection.is_event(values):
            self._marks[key] = _USED
        return super()._finalize_period(period, period_collection, values)

    def _merge_values(
        self, period_collection: Collection, open_period: OpenPeriod, values: AttributeValues
    ) -> AttributeValues:
        stored = super()._merge_values(period_collection, open_period, {})
        if period_collection.is_event(stored):
            return stored
        return super()._merge_values(period_collection, open_period, values)

    def _get_window_key(self, period: int) -> str:
        return str(self._windows.get_window_index(period))


def open_ledger(
    document: StateDocument, collection: Collection, segments: Mapping[str, str]
) -> BudgetLedger:
    """Return the kind of ledger that `collection` needs."""
    if collection.event_windows:
        return EventLedger(document, collection, segments, collection.event_windows)
    return BudgetLedger(document, collection, segments)
