"""One collection on one device: the consent state, and the steps that advance the ledger.

Start-up, the timer and the app's calls trigger steps; `record` never does. Callers hold
`threads.LOCK`. No method raises: an error is kept for `get_status`.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date
from enum import Enum, auto
from functools import lru_cache

from ..collection.schedule import SECONDS_PER_DAY, get_utc_date
from ..delivery import outbox
from ..delivery.upload_worker import TIMER_TIMEOUT_SECONDS, SendFunction, UploadWorker
from ..runtime.host_process import HostProcess
from . import status
from .budget_ledger import AttributeValues, BudgetLedger, make_spooled_run
from .config import DeviceConfig
from .document import StateDocument
from .event_ledger import open_ledger
from .state_store import StateLockedError, StateStore
from .step import (
    GRANT_CONSENT,
    RESUME_CONSENT,
    REVOKE_CONSENT,
    ConsentRevokedError,
    ConsentUpdate,
    DeviceStep,
    IncompatibleReleaseError,
)
from .value_buffer import EventBuffer, ValueBuffer

_STEP_RETRY_SECONDS = 60
_MAX_WARNING_COUNT = 100
_UNASKED_REASON = "consent has not been asked"


class DeviceState(Enum):
    """Only a device that is ON saves values, builds reports or uploads."""

    ON = auto()
    UNASKED = auto()  # Values are buffered in memory until the user consents.
    REFUSED = auto()
    DISABLED = auto()  # By the environment, or by an incompatible release.
    CLOSED = auto()  # Terminal.


class Device:
    """The state machine behind a `Client`. It is inactive until `set_consent` is called."""

    def __init__(
        self,
        config: DeviceConfig,
        host: HostProcess,
        store: StateStore,
        load_transport: Callable[[], SendFunction],
    ) -> None:
        self.config, self.host, self.store = config, host, store
        self.collection, self.path = config.collection, config.path
        self.consent: bool | None = None
        self.state, self.reason = DeviceState.UNASKED, _UNASKED_REASON
        self.last_error: str | None = None  # Why the last step failed.
        self.get_time = config.clock or host.get_time
        schedule = self.collection.schedule
        self._get_period_of_day = lru_cache(1)(
            lambda epoch_day: schedule.get_active_period(get_utc_date(epoch_day * SECONDS_PER_DAY))
        )
        buffer_class = EventBuffer if self.collection.max_events else ValueBuffer
        self._buffer = buffer_class(self.collection, config.segments, store)
        self.save_buffer: Callable[[], None] = self._buffer.save_values
        self.upload_worker = UploadWorker(
            host,
            self.path,
            load_transport,
            store.open_transaction,
            self.get_time,
            self._schedule_step,
        )
        self._consent_updates: list[ConsentUpdate] = []  # Not yet applied to the ledger.
        self._idle_interval = 0.0, 0.0  # No step is due between these two times.
        self._launch_period: int | None = None  # The last period that this launch registered in.
        self._is_ledger_locked = False  # Whether the last step timed out on the lock.
        self._issued_warnings: set[str] = set()

    def set_consent(self, consent: bool | None, renew: bool = False) -> None:
        """Apply `consent` and run a step. `renew` extends it to this release's segments."""
        self.load_consent(consent, renew)
        if consent and not self.run_step() and self.host.is_debugging():
            self._log_idle_reason()

    def load_consent(self, consent: bool | None, renew: bool = False) -> None:
        """Apply `consent` without a step, so that nothing is sent."""
        self.consent, self._launch_period = consent, None
        if self.state is not DeviceState.CLOSED:
            self._set_state(*self._resolve_state(consent))
        update = GRANT_CONSENT if renew else RESUME_CONSENT
        if not consent:
            self.upload_worker.cancel_uploads()
        elif update not in self._consent_updates:
            self._consent_updates.append(update)
        if consent is False:
            self._erase_data()

    def record_values(self, answers: Mapping[str, object]) -> None:
        values, errors = self.collection.prepare_values(answers)
        if errors:
            self._warn_of_invalid_values(errors)
        if self.consent is not False:
            try:
                period = self._get_period_of_day(self.get_time() // SECONDS_PER_DAY)
                if period is not None:
                    self._buffer.add_values(period, values)
            except Exception:  # The clock is invalid, which the next step reports.
                pass

    def submit_values(self, answers: Mapping[str, object]) -> None:
        values, errors = self.collection.prepare_values(answers)
        missing_names = (name for name in self.collection.attributes if name not in answers)
        errors += [f"`{name}` is missing" for name in missing_names]
        if errors:
            self._warn_of_invalid_values(errors)
        if self.consent is not False and not self._buffer.get_unsaved_values():
            self._buffer.set_submission(0, values)
            self.run_step()

    def save_checkpoint(self, answers: Mapping[str, object]) -> str | None:
        """Spool `answers` if the period is open, in case the process dies. Return the run's id."""
        with suppress(Exception):
            period, is_on = self._get_current_period(), self.state is DeviceState.ON
            if is_on and period is not None and self.store.has_open_period(period):
                values = self.collection.prepare_values(answers)[0]
                return self._spool_run(period, values, is_checkpoint=True)
        return None

    def handle_tick(self) -> None:
        if self._is_step_due():
            self.run_step(upload=self.config.allows_timer_uploads, timeout=TIMER_TIMEOUT_SECONDS)
        elif not self.last_error:
            self.save_buffer()

    def handle_exit(self) -> None:
        """Save or spool all buffered values, without starting an upload."""
        if self._is_step_due() or self.last_error:
            self.run_step(upload=False)
        is_on = self.state is DeviceState.ON
        if is_on and (self._is_ledger_locked or not self._buffer.save_at_exit()):
            with suppress(Exception):
                self._spool_buffer()

    def flush_outbox(self, timeout: float) -> None:
        self.run_step(ignore_backoff=True, timeout=timeout)

    def close(self) -> None:
        if self.state is not DeviceState.CLOSED:
            self.handle_exit()
            self._set_state(DeviceState.CLOSED, "closed")

    def run_step(
        self, *, upload: bool = True, ignore_backoff: bool = False, timeout: float = 0
    ) -> bool:
        """Advance the ledger, and return whether an upload started.

        `timeout` extends the upload's default timeout.
        """
        if self.state is not DeviceState.ON:
            return False
        self._is_ledger_locked = False
        try:
            upload = upload and self.upload_worker.has_capacity()
            return self._execute_step(upload, ignore_backoff, timeout)
        except ConsentRevokedError:
            self.set_consent(False)
        except IncompatibleReleaseError as error:
            self._set_state(DeviceState.DISABLED, self._format_conflicts(str(error)))
            self.warn_once(self.reason)
        except Exception as error:
            self._is_ledger_locked = isinstance(error, StateLockedError)
            self._record_error(error)
            with suppress(Exception):
                self._idle_interval = self.get_time(), self.get_time() + _STEP_RETRY_SECONDS
                self.host.set_timer_enabled(self, True)
        return False

    def get_status(self) -> status.DeviceStatus:
        reason = self.reason or self.last_error
        try:
            document = self.store.read_document()
            if not (conflicts := (ledger := self._open_ledger(document)).find_conflicts()):
                return status.build_status(document, ledger.count_spent_windows(), reason)
            reason = reason or self._format_conflicts(", ".join(conflicts))
        except Exception as error:
            reason = reason or self._format_state_error(error)
        return status.DeviceStatus(reason, None, [], None)

    def get_next_due_date(self) -> date | None:
        with suppress(Exception):
            if self.state is DeviceState.ON:
                document = self.store.read_document()
                return status.get_next_due_date(self.collection.schedule, document, self.get_time())
        return None

    def has_ended(self) -> bool:
        """Return whether no further period can open: `ends` has passed, or the clock is invalid."""
        with suppress(Exception):
            return get_utc_date(self.get_time()) > self.collection.schedule.ends
        return True

    def get_segments(self) -> Mapping[str, str]:
        """Return the segment values that are sent, or would be if the user consented now."""
        with suppress(Exception):
            if self.consent:
                return self._open_ledger(self.store.read_document()).get_allowed_segments()
        return self.config.segments

    def warn_once(self, message: str) -> None:
        if message not in self._issued_warnings and len(self._issued_warnings) < _MAX_WARNING_COUNT:
            self.host.emit_warning(message)
            self._issued_warnings.add(message)

    def _execute_step(self, upload: bool, ignore_backoff: bool, timeout: float) -> bool:
        due_entries = []
        with self.store.open_transaction(create=True) as document:
            now = self.get_time()
            step = DeviceStep(document, self.config, now)
            step.apply_consent(self._consent_updates)
            unsaved = self._buffer.get_unsaved_values()
            messages = step.advance_periods(self.store.spool, unsaved, self._launch_period)
            if upload:
                due_entries = outbox.claim_due_entries(document, now, ignore_backoff=ignore_backoff)

        # Nothing may be sent or logged before the transaction has committed.
        self._buffer.retain_periods(set(map(int, document["open"])))
        self.last_error, self._consent_updates, self._idle_interval = None, [], (now, now)
        self._launch_period = self._get_period_of_day(now // SECONDS_PER_DAY)
        for message in messages:
            text = json.dumps(status.format_message(message), separators=(",", ":"))
            self.host.log_debug(f"queued {text}")
        self._schedule_step(document)
        if due_entries:
            self.upload_worker.start_upload(due_entries, timeout)
        self.save_buffer()  # In its own transaction, so that no answer delays or fails the step.
        return bool(due_entries)

    def _schedule_step(self, queue: outbox.Outbox) -> None:
        """Keep the timer enabled while a message is queued, and for any repeating collection.

        That includes one that has ended, because the clock may yet be corrected.
        """
        if self.state is DeviceState.ON and not self.last_error:
            step_time, retry_time = self._idle_interval[0], outbox.get_next_attempt_time(queue)
            midnight = (step_time // SECONDS_PER_DAY + 1) * SECONDS_PER_DAY
            due_time = midnight if retry_time is None else min(midnight, retry_time)
            self._idle_interval = step_time, due_time
            is_enabled = self.collection.schedule.repeats or retry_time is not None
            self.host.set_timer_enabled(self, is_enabled)

    def _is_step_due(self) -> bool:
        with suppress(Exception):
            return not self._idle_interval[0] <= self.get_time() < self._idle_interval[1]
        return False

    def _get_current_period(self) -> int | None:
        return self._get_period_of_day(self.get_time() // SECONDS_PER_DAY)

    def _spool_buffer(self) -> None:
        """Spool this launch even if it recorded nothing, so that the file reveals no answer."""
        unsaved, period = self._buffer.get_unsaved_values(), self._get_current_period()
        if period is None or not (self.collection.schedule.repeats or unsaved):
            return
        if (earlier_period := self._launch_period) is not None and earlier_period < period:
            self._spool_run(earlier_period, unsaved.get(earlier_period, {}))
        self._spool_run(period, unsaved.get(period, {}))
        self._buffer.retain_periods(())

    def _spool_run(
        self, period: int, values: AttributeValues, *, is_checkpoint: bool = False
    ) -> str | None:
        """Skip a period that may be unsampled: its true answers must never reach the disk."""
        is_always_sampled = self.collection.schedule.get_sampling_weight(period) == 1
        if not (is_always_sampled or self.store.has_open_period(period)):
            return None
        run = make_spooled_run(self.config, period, values, is_checkpoint=is_checkpoint)
        return self.store.spool.add_run(run, self.get_time())

    def _open_ledger(self, document: StateDocument) -> BudgetLedger:
        return open_ledger(document, self.collection, self.config.segments)

    def _resolve_state(self, consent: bool | None) -> tuple[DeviceState, str]:
        if consent is False:
            return DeviceState.REFUSED, "consent was refused"
        if reason := self.host.get_disabled_reason(
            os.path.dirname(self.path),
            requires_persistence=self.config.requires_persistent_state,
            allows_tests=self.config.url_is_loopback,
        ):
            return DeviceState.DISABLED, reason
        return (DeviceState.ON, "") if consent else (DeviceState.UNASKED, _UNASKED_REASON)

    def _set_state(self, state: DeviceState, reason: str) -> None:
        self.state, self.reason = state, reason
        self.host.log_debug(f"{self.collection.name} is " + (f"off: {reason}" if reason else "on"))
        if state is not DeviceState.ON:
            self._buffer.stop_saving()
            self.host.set_timer_enabled(self, False)

    def _erase_data(self) -> None:
        self._buffer.retain_periods(())
        self._consent_updates = []
        try:
            with self.store.open_transaction() as document:
                self._open_ledger(document).revoke_consent()
        except Exception as error:
            self._consent_updates = [REVOKE_CONSENT]
            self._record_error(error)
        self.store.remove_answers()
        # An earlier Client keeps running even if the app no longer holds a reference to it.
        for device in self.host.get_registered_devices():
            if device.path == self.path:
                device.set_consent(False)

    def _record_error(self, error: Exception) -> None:
        self.last_error = self._format_state_error(error)
        self.host.log_debug(self.last_error)

    def _format_state_error(self, error: Exception) -> str:
        return f"the state in {self.path} is unusable: {error}"

    def _format_conflicts(self, conflicts: str) -> str:
        name = self.collection.name
        return (
            f"this device knows {name} with different settings ({conflicts}); give the collection "
            f"a new name or, if you are still experimenting, delete {self.path} and run "
            f"`twocoins forget {name}`"
        )

    def _log_idle_reason(self) -> None:
        with suppress(Exception):
            reason = status.get_idle_reason(self.collection, self.store.read_document(), self.path)
            if reason and self.state is DeviceState.ON and not self.last_error:
                self.host.log_debug(reason)

    def _warn_of_invalid_values(self, errors: list[str]) -> None:
        self.warn_once("; ".join(errors) + "; the default applies")
