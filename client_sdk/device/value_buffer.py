"""Buffers true answers between `record` and the state store.

This module never opens a period, builds a report, uploads, logs or reports an error: each would
reveal that a value was recorded. Values that can't be saved stay in memory.
"""

from collections.abc import Container, Mapping

from ..collection.collection import Collection
from ..privacy.attribute_types import ReducedValue
from ..runtime import threads
from .budget_ledger import AttributeValues
from .event_ledger import open_ledger
from .state_store import StateLockedError, StateStore

_MAX_SAVES_PER_TICK = 5  # For each attribute. It limits disk writes from a busy loop.
_NO_VALUE = ReducedValue()


class ValueBuffer:
    """The unsaved values of one device, by period."""

    def __init__(
        self, collection: Collection, segments: Mapping[str, str], store: StateStore
    ) -> None:
        self._collection, self._segments, self._store = collection, segments, store
        self._attribute_types = dict(collection.attributes)
        self._unsaved_values: dict[int, AttributeValues] = {}  # By period.
        self._open_periods: Container[int] = ()  # The periods that the last step found open.
        self._max_values: dict[tuple[int, str], ReducedValue] = {}  # For `keep = "max"`.
        self._save_counts: dict[str, int] = {}  # Since the last tick.
        self._has_failed = False
        self._process_id = threads.process_id

    def add_values(self, period: int, values: AttributeValues) -> None:
        """Buffer `values`, and save them now if `period` is open and they change its state."""
        if self._process_id != threads.process_id:
            self._handle_fork()
        should_save = False
        for name, value in values.items():
            if self._max_values.get((period, name)) != value:
                should_save |= self._add_value(period, name, value)
        if should_save and not self._has_failed:
            self._write_values()

    def set_submission(self, period: int, values: AttributeValues) -> None:
        """Buffer a submission, even an empty one: a missing report would reveal an answer."""
        self._unsaved_values[period] = values

    def get_unsaved_values(self) -> dict[int, AttributeValues]:
        """Return a copy, because a signal handler or a finalizer may record at any time."""
        self._handle_fork()
        return {period: values.copy() for period, values in self._unsaved_values.copy().items()}

    def save_values(self) -> None:
        """Save the values of open periods, and reset the rate limit."""
        self._handle_fork()
        self._save_counts, self._has_failed = {}, False
        self._write_values()

    def save_at_exit(self) -> bool:
        """Save, and return False if the ledger is locked, whether or not any value is buffered."""
        self._handle_fork()
        return not (
            self._open_periods and isinstance(self._write_values(always=True), StateLockedError)
        )

    def retain_periods(self, periods: Container[int]) -> None:
        """Set the open periods. Values of any other are already reported, or never will be."""
        self._unsaved_values = {
            period: values
            for period, values in self.get_unsaved_values().items()
            if period in periods
        }
        self._open_periods, self._max_values = periods, {}

    def stop_saving(self) -> None:
        self._open_periods = ()

    def _add_value(self, period: int, name: str, value: ReducedValue) -> bool:
        """Merge `value` into the buffer, and return whether to save now."""
        attribute = self._attribute_types[name]
        if attribute.reducer == "max":
            previous = self._max_values.get((period, name), _NO_VALUE)
            if (value := attribute.merge_values(previous, value)) == previous:
                return False
            self._max_values[period, name] = value
        unsaved = self._unsaved_values.setdefault(period, {})
        unsaved[name] = attribute.merge_values(unsaved.get(name, _NO_VALUE), value)
        save_count = self._save_counts[name] = self._save_counts.get(name, 0) + 1
        if save_count == _MAX_SAVES_PER_TICK:
            threads.register_worker_finalizer(self._process_id)
        # A bit changes to 1 only once, so it needs no rate limit.
        has_bits = attribute.bit_count > 0 or attribute.is_label_set
        return save_count <= _MAX_SAVES_PER_TICK or (attribute.reducer == "max" and has_bits)

    def _write_values(self, *, always: bool = False) -> Exception | None:
        periods = [
            period
            for period in list(self._unsaved_values)
            if period in self._open_periods and self._unsaved_values.get(period)
        ]
        if not periods and not always:
            return None
        removed: dict[int, AttributeValues] = {}
        try:
            with self._store.open_transaction() as document:
                for period in periods:
                    # Remove them first: a sum or a sample count must not be saved twice.
                    removed[period] = self._unsaved_values.pop(period, {})
                    open_ledger(document, self._collection, self._segments).record_values(
                        period, removed[period]
                    )
        except Exception as error:
            self._has_failed = True
            self._restore_values(removed)
            return error
        except BaseException:  # Ctrl-C or a signal handler's exit. The write may have happened.
            self._restore_values(self._select_idempotent_values(removed))
            raise
        return None

    def _restore_values(self, removed: dict[int, AttributeValues]) -> None:
        for period, values in removed.items():
            newer = self._unsaved_values.setdefault(period, {})
            for name, value in values.items():
                newer[name] = self._attribute_types[name].merge_values(
                    value, newer.get(name, _NO_VALUE)
                )

    def _handle_fork(self) -> None:
        """In a forked child, drop the values that would count twice when the parent saves."""
        if self._process_id != threads.process_id:
            self._process_id, self._save_counts = threads.process_id, {}
            if self._collection.schedule.repeats:  # A `once` report is built once in any case.
                self._unsaved_values = self._select_idempotent_values(self._unsaved_values)

    def _select_idempotent_values(
        self, unsaved: dict[int, AttributeValues]
    ) -> dict[int, AttributeValues]:
        """Return the values that can safely be saved twice."""
        return {
            period: {
                name: value
                for name, value in values.items()
                if self._attribute_types[name].merge_values(value, value) == value
            }
            for period, values in unsaved.items()
        }


class EventBuffer(ValueBuffer):
    """Buffers one whole call for each period: the first that is an event."""

    _last_event_period: int | None = None

    def add_values(self, period: int, values: AttributeValues) -> None:
        is_first = period != self._last_event_period and period not in self._unsaved_values
        if is_first and self._collection.is_event(values):
            self._last_event_period = period
            super().add_values(period, values)

    def retain_periods(self, periods: Container[int]) -> None:
        super().retain_periods(periods)
        self._last_event_period = None
