"""The public interface of the SDK."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from .collection.collection import VERSION_SEGMENT
from .crash_sites import (
    CRASH_SITE_ATTRIBUTE,
    find_crash_site,
    get_module_name,
    get_package_name,
    resolve_version,
)
from .device import factory
from .device.answers import expand_iterators, select_values
from .device.config import build_device_configs, load_collections
from .device.state_machine import Device
from .device.status import Status, build_preview, merge_statuses
from .privacy.attribute_types import OTHER
from .runtime.host_process import find_caller_frame
from .runtime.threads import LOCK, call_locked
from .typing_shim import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datetime import date

    from .collection.collection import Collection
    from .device.config import CollectionArgument


class Client:
    """Reports on an app's collections from this device. Create one at every start-up.

    Only the constructor raises. Later misuse emits a warning, once.

    Args:
        collection: A path, a package resource or a `Collection`, or a list of repeating ones.
        url: The aggregator's base URL, without credentials or a query.
        consent: The user's stored choice, or None if they have not been asked.
        segments: This device's segment values. A missing or unlisted one is sent as "other".
        packages: The top-level packages in which a crash site can be. Defaults to the caller's.
        state_dir: Replaces the default state directory. Each directory has its own budget.
        clock: Replaces `time.time`.

    Attributes:
        collections: The loaded collections.
        collection: The first of them.

    Raises:
        CollectionError: A collection is invalid, or its helper needs a missing library.
        OSError: A collection file can't be read.
        TypeError: An argument has the wrong type.
        ValueError: `url` is invalid, or `segments` has a name that no collection has.
    """

    def __init__(
        self,
        collection: CollectionArgument,
        url: str,
        *,
        consent: bool | None,
        segments: Mapping[str, object] | None = None,
        packages: Sequence[str] | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.collections: tuple[Collection, ...] = load_collections(collection)
        self.collection = self.collections[0]
        if not _is_consent(consent):
            raise TypeError("consent must be True, False, or None if the user was not yet asked")
        self._packages = _parse_packages(packages)
        segments = {} if segments is None else segments
        configs = build_device_configs(
            self.collections, url, segments, state_dir, clock, self._allows_timer_uploads()
        )
        self._own_devices = [factory.create_device(config) for config in configs]
        version = segments.get(VERSION_SEGMENT, OTHER)
        self._version = resolve_version(self.collections, version)
        if self._version == OTHER != version:
            self._device.warn_once(
                f"version {version!r} matches no value of the `version` segment, and is sent as "
                f'"{OTHER}"; append it to that list'
            )
        self._apply_initial_consent(consent)

    @property
    def _devices(self) -> list[Device]:
        override = factory.override
        return [*map(override.resolve_device, self._own_devices)] if override else self._own_devices

    @property
    def _device(self) -> Device:
        """The first device, which also emits the warnings that concern no one collection."""
        return self._devices[0]

    def _allows_timer_uploads(self) -> bool:
        return True

    def _apply_initial_consent(self, consent: bool | None) -> None:
        for device in self._devices:
            call_locked(device.set_consent, consent)

    @property
    def consent(self) -> bool | None:
        """The current consent: True, False, or None if the user has not been asked."""
        choices = (device.consent for device in self._devices)
        return max((choice for choice in choices if choice is not None), default=None)

    def set_consent(self, consent: bool | None, *, renew: bool = False) -> None:
        """Change consent, for every collection.

        Args:
            consent: True applies the buffered calls. False erases answers and queued reports.
            renew: Whether the user has just been asked again, which extends consent to the
                segments added since they first agreed.
        """
        if not _is_consent(consent):
            self._device.warn_once("set_consent takes True, False or None; using None")
            consent = None
        for device in self._devices:
            call_locked(device.set_consent, consent, renew)

    def submit(self, /, **answers: object) -> None:
        """Build and send the only report of a `once` collection. Later calls do nothing.

        Args:
            **answers: A true value for every attribute.
        """
        if self.collection.schedule.repeats:
            return self._device.warn_once(
                f"{self.collection.name} repeats: call record, not submit"
            )
        call_locked(self._device.submit_values, answers)

    def record(self, /, **answers: object) -> None:
        """Record values for the current period of repeating collections. It never uploads.

        Args:
            **answers: True values by attribute name. Each goes to the collections that have the
                attribute, and is reduced over the period as `keep` says. In an event collection,
                the call is one event.
        """
        if not self.collection.schedule.repeats:
            name = self.collection.name
            return self._device.warn_once(f"{name} is asked once: call submit, not record")
        if not sys.is_finalizing():  # `call_locked`, inlined: apps call this in loops.
            with LOCK:
                if len(devices := self._devices) == 1:
                    return devices[0].record_values(answers)
                _distribute_values(devices, answers)

    def record_exception(self, error: BaseException) -> None:
        """Record the site of `error` as `crash_site`. Nothing else about it is read.

        Args:
            error: An exception that was raised. If no frame is in `packages`, nothing is recorded.
        """
        if not isinstance(error, BaseException):
            return self._device.warn_once("record_exception takes an exception")
        if site := self._find_crash_site(error):
            self.record(**{CRASH_SITE_ATTRIBUTE: site})

    def flush(self, timeout: float = 5.0) -> bool:
        """Build the reports that are due, and upload now, ignoring the backoff.

        Args:
            timeout: The maximum time to block, in seconds.

        Returns:
            Whether the state is usable and no message remains queued.
        """
        if not isinstance(timeout, int | float) or timeout != timeout:
            self._device.warn_once("flush takes a timeout in seconds; using 5")
            timeout = 5.0
        start_time, timeout = time.monotonic(), min(max(timeout, 0), 3600)
        devices, deadline = self._devices, start_time + timeout
        # An active upload gets half of the timeout, so that a report is seldom sent twice.
        for device in devices:
            device.upload_worker.wait_for_uploads(start_time + timeout / 2)
        for device in devices:
            call_locked(device.flush_outbox, deadline - time.monotonic())
        for device in devices:
            device.upload_worker.wait_for_uploads(deadline)
        status, has_error = self.status(), any(device.last_error for device in devices)
        return status.spent is not None and not status.waiting and not has_error

    def close(self) -> None:
        """Save buffered values and turn this `Client` off. Queued reports stay queued."""
        for device in self._devices:
            call_locked(device.close)

    def status(self) -> Status:
        """Return the state, the joint privacy loss so far and the queued messages."""
        statuses = call_locked(lambda: [device.get_status() for device in self._devices])
        if not statuses:
            return Status(False, "exiting", None, None, [], None)
        return merge_statuses(self.collections, statuses)

    def next_due(self) -> date | None:
        """Return the first UTC date on which a report may be sent, or None if none will be."""
        due_dates = (call_locked(device.get_next_due_date) for device in self._devices)
        return min(filter(None, due_dates), default=None)

    def preview(self) -> dict[str, Any]:
        """Return the first collection's report of synthetic answers. It costs no privacy."""
        return build_preview(self.collection, call_locked(self._device.get_segments))

    def _find_crash_site(self, error: BaseException) -> str | None:
        return find_crash_site(self._version, error, self._packages)


def _distribute_values(devices: Sequence[Device], answers: Mapping[str, object]) -> None:
    answers = expand_iterators(answers)
    for device in devices:
        if values := select_values(device.collection, answers):
            device.record_values(values)
    for name in answers:
        if not any(name in device.collection.attributes for device in devices):
            devices[0].warn_once(f"`{name}` is not an attribute of any of the collections")


def _is_consent(value: object) -> bool:
    return value is None or isinstance(value, bool)


def _parse_packages(packages: Iterable[str] | None) -> set[str]:
    if packages is None:
        return {get_package_name(get_module_name(find_caller_frame()[0].f_globals))}
    is_list = isinstance(packages, list | tuple)
    if not (is_list and all(isinstance(name, str) and "." not in name for name in packages)):
        raise TypeError('packages must be a list of top-level package names, such as ["acme"]')
    return set(packages)
