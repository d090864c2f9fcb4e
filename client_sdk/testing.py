"""Test mode for apps: the real `Client`, with no disk, network or threads.

    with capture() as telemetry:
        export_document()
    assert telemetry.recorded == {"used_export": True}

Under pytest, the `twocoins` fixture does the same. No other module of the SDK depends on this one.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, Self

from .device import factory
from .device.answers import expand_iterators
from .device.budget_ledger import AttributeValues
from .device.config import DeviceConfig
from .device.document import StateDocument, create_document
from .device.spool import RunSpool, SpooledRun
from .device.state_machine import Device, DeviceState
from .device.state_store import StateStore
from .device.status import format_message
from .privacy.attribute_types import Attribute, LabelSetAttribute
from .protocol import UploadOutcome, UploadRequest
from .runtime.deadline import UploadDeadline
from .runtime.host_process import HostProcess
from .runtime.threads import ActiveUpload, TimerTarget, call_locked

__all__ = ["Capture", "Misuse", "capture"]


class Misuse(AssertionError):
    """Raised in test mode where the SDK would otherwise warn."""


class _NullSpool(RunSpool):
    """A spool that is always empty."""

    def pop_runs(self) -> list[SpooledRun]:
        return []


class _MemoryStateStore(StateStore):
    """Keeps the document in memory."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.spool = _NullSpool(path)
        self._text: str | None = None

    def has_open_period(self, period: int) -> bool:
        return False  # Disables checkpoints.

    def read_document(self) -> StateDocument:
        return json.loads(self._text) if self._text else create_document()

    @contextmanager
    def open_transaction(self, *, create: bool = False) -> Iterator[StateDocument]:
        yield (document := self.read_document())
        if create or self._text:
            self._text = json.dumps(document)

    def remove_answers(self) -> None:
        pass


class _RecordingDevice(Device):
    """A real device that also logs each valid call to its `Capture`."""

    host: "Capture"

    def record_values(self, answers: Mapping[str, object]) -> None:
        super().record_values(self._log_call(answers))

    def submit_values(self, answers: Mapping[str, object]) -> None:
        super().submit_values(self._log_call(answers))

    def _log_call(self, answers: Mapping[str, object]) -> Mapping[str, object]:
        answers = expand_iterators(answers)
        values, errors = self.collection.prepare_values(answers)
        is_active = self.consent is not False and self.state is not DeviceState.CLOSED
        if not errors and is_active and not self._is_dropped(values):
            self.host._calls.append((self, answers))
        return answers

    def _is_dropped(self, values: AttributeValues) -> bool:
        has_event = any(device is self for device, _ in self.host._calls)
        is_first_event = self.collection.is_event(values) and not has_event
        return bool(self.collection.max_events) and not is_first_event

    def _erase_data(self) -> None:
        self.host._calls = [call for call in self.host._calls if call[0] is not self]
        super()._erase_data()


class Capture(HostProcess):
    """A context manager that replaces the device factory and the host process.

    Attributes:
        reports: The randomized reports, as the aggregator would receive them.
        headcounts: The headcount messages.
    """

    def __init__(self) -> None:
        self.reports: list[dict[str, Any]] = []
        self.headcounts: list[dict[str, Any]] = []
        self._now = super().get_time()
        self._stores: dict[str, StateStore] = {}
        self._files: dict[str, str] = {}
        self._timer_targets: set[TimerTarget] = set()
        self._substitutes: dict[Device, Device] = {}
        self._calls: list[tuple[Device, Mapping[str, object]]] = []

    def __enter__(self) -> Self:
        self._previous_factory, factory.override = factory.override, self
        return self

    def __exit__(self, *exception_info: object) -> None:
        factory.override = self._previous_factory

    @property
    def recorded(self) -> dict[str, object]:
        """The true answers given with consent, whether or not their period was sampled.

        Of an event collection, it has the first event.
        """
        merged: dict[str, Any] = {}
        for device, answers in self._calls:
            for name, value in answers.items() if device.consent else ():
                if value is not None and (device.collection.schedule.repeats or name not in merged):
                    attribute = device.collection.attributes[name]
                    merged[name] = _merge_raw_values(attribute, merged.get(name), value)
        return merged

    def clear(self) -> None:
        """Empty `recorded`, `reports` and `headcounts`. The ledger is kept."""
        self._calls.clear()
        self.reports.clear()
        self.headcounts.clear()

    def advance(self, **delta: float) -> None:
        """Advance the clock.

        Args:
            **delta: Keyword arguments of `timedelta`, as in `advance(days=31)`.
        """
        self.move_to(datetime.fromtimestamp(self._now, UTC) + timedelta(**delta))

    def move_to(self, moment: date) -> None:
        """Set the clock, and run the timer of each running `Client`.

        Args:
            moment: A date or datetime, in UTC unless it has a time zone.
        """
        if not isinstance(moment, datetime):
            moment = datetime.combine(moment, time())
        for device in self.get_registered_devices():
            call_locked(device.save_buffer)  # The real timer would have saved in the meantime.
        self._now = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        for device in self.get_registered_devices():
            call_locked(device.handle_tick)

    def create_device(self, config: DeviceConfig) -> Device:
        store = self._get_store(config.path)
        return _RecordingDevice(config, self, store, lambda: self._send_message)

    def resolve_device(self, device: Device) -> Device:
        """Give a `Client` that predates this capture a fresh device, on first use."""
        if device.host is self or device.state is DeviceState.CLOSED:
            return device
        if device not in self._substitutes:
            self._substitutes[device] = self.create_device(device.config)
            call_locked(self._substitutes[device].set_consent, device.consent)
        return self._substitutes[device]

    def get_time(self) -> float:
        return self._now

    def get_disabled_reason(
        self, directory: str, *, requires_persistence: bool, allows_tests: bool
    ) -> None:
        return None

    def is_interactive(self) -> bool:
        return False

    def read_file(self, path: str) -> str | None:
        return self._files.get(path)

    def list_files(self, directory: str) -> list[str]:
        return sorted(path for path in self._files if os.path.dirname(path) == directory)

    def can_write_file(self, path: str) -> bool:
        return True

    def write_file(self, path: str, text: str) -> None:
        self._files[path] = text

    def start_upload(self, job: Callable[[], None], path: str, deadline: UploadDeadline) -> None:
        job()

    def get_active_uploads(self, path: str) -> list[ActiveUpload]:
        return []

    def get_registered_devices(self) -> list[TimerTarget]:
        return list(self._timer_targets)

    def set_timer_enabled(self, device: TimerTarget, is_enabled: bool) -> None:
        (self._timer_targets.add if is_enabled else self._timer_targets.discard)(device)

    def emit_warning(self, message: str) -> None:
        raise Misuse(message)

    def _get_store(self, path: str) -> StateStore:
        return self._stores.setdefault(path, _MemoryStateStore(path))

    def _send_message(
        self,
        url: str,
        message: UploadRequest,
        on_connected: Callable[[], None],
        deadline: UploadDeadline,
    ) -> UploadOutcome:
        content = format_message(message)
        (self.headcounts if "headcount" in content else self.reports).append(content)
        return UploadOutcome(is_final=True)


def capture(at: date | None = None) -> Capture:
    """Put every `Client` in test mode for a `with` block, including those created earlier.

    Args:
        at: The initial time of the simulated clock. Defaults to the current time.

    Returns:
        The `Capture`, to be used as a context manager.
    """
    captured = Capture()
    if at:
        captured.move_to(at)
    return captured


def _merge_raw_values(attribute: Attribute, earlier: Any, value: Any) -> object:
    """Apply the attribute's reducer. "random" keeps the last value, so that tests are stable."""
    if isinstance(attribute, LabelSetAttribute):
        value = {value} if isinstance(value, str) else set(value)
    if earlier is None or attribute.reducer in ("last", "random"):
        return value
    if attribute.reducer == "sum":
        return earlier + value
    return earlier | value if isinstance(value, set) else max(earlier, value)
