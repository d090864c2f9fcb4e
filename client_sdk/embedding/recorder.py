"""The context manager that turns one run of a tool into attribute values."""

import os
import time
from collections.abc import Callable, Iterable, Sequence

from ..collection.collection import Collection
from ..crash_sites import CRASH_SITE_ATTRIBUTE
from ..device.answers import select_values
from ..device.state_machine import Device
from ..privacy.labels import ERROR_ATTRIBUTE, NO_ERROR, OTHER
from ..runtime.threads import call_locked
from ..typing_shim import NamedTuple
from .parsers.click_parser import ClickObserver
from .run import Run, get_exit_status, is_failure

_COMMAND_ATTRIBUTES = frozenset({"command", "commands", "flags"})


class RunHooks(NamedTuple):
    """What a `RunRecorder` needs from its `Telemetry`."""

    get_devices: Callable[[], Sequence[Device]]
    start_run: Callable[[], bool]  # This and `finish_run` return whether to record the run.
    finish_run: Callable[[], bool]
    find_crash_site: Callable[[BaseException], str | None]


class RunRecorder:
    """Records a `Run` when it ends, and checkpoints its command in case the process dies first.

    It is a class because `@contextmanager` assigns `__traceback__`, which a frozen exception
    rejects.
    """

    def __init__(self, run: Run, hooks: RunHooks, is_click_app: bool) -> None:
        self._run, self._hooks = run, hooks
        self._observer = ClickObserver(run._apply_parse, None if is_click_app else run.arguments)
        self._checkpoints: dict[Device, tuple[str, bool]] = {}  # The id, and if it has `command`.
        self._counted_devices: set[Device] = set()  # Those whose ledger has this run's `command`.
        self._is_active = self._is_extended = False

    def extend_run(self) -> None:
        """Continue the run in the next `with` block. An `ExitStack` would import `inspect`."""
        self._is_extended = True

    def __enter__(self) -> Run:
        if self._is_extended:
            self._is_extended = False
            return self._run
        self._is_active = self._hooks.start_run()
        self._process_id = os.getpid()
        if self._is_active:
            self._run._on_change = self._save_checkpoints
            self._save_checkpoints()
            self._observer.start()
        self._start_time = time.monotonic()
        return self._run

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._is_extended:
            return
        seconds = time.monotonic() - self._start_time
        is_recording, self._is_active = self._is_recording(), False
        self._observer.stop()
        if error is not None:
            self._run.status = get_exit_status(error, self._observer.error)
        if is_recording and self._hooks.finish_run():
            for device in self._hooks.get_devices():
                self._record_run(device, seconds)

    def _is_recording(self) -> bool:
        return self._is_active and os.getpid() == self._process_id  # A fork is not a second run.

    def _record_run(self, device: Device, seconds: float) -> None:
        collection, status = device.collection, self._run.status
        is_crash = isinstance(status, Exception)
        if collection.max_events and not is_crash:
            return
        values = _get_command_values(self._run, collection) | {
            "seconds": seconds,
            "failed": is_failure(status),
            ERROR_ATTRIBUTE: _get_error_label(collection, status),
        }
        if isinstance(status, Exception):
            values[CRASH_SITE_ATTRIBUTE] = self._hooks.find_crash_site(status)
        values = self._discard_checkpoint(device, values)
        call_locked(device.record_values, _select_present_values(collection, values))

    def _save_checkpoints(self) -> None:
        """Save one even without a command or flag, so that no file's existence reveals one."""
        for device in self._hooks.get_devices() if self._is_recording() else ():
            collection = device.collection
            if collection.max_events or _COMMAND_ATTRIBUTES.isdisjoint(collection.attributes):
                continue
            values = self._discard_checkpoint(device, _get_command_values(self._run, collection))
            if run_id := call_locked(device.save_checkpoint, values):
                self._checkpoints[device] = run_id, "command" in values

    def _discard_checkpoint(self, device: Device, values: dict[str, object]) -> dict[str, object]:
        """Return `values`, without `command` if another process has replayed this run's."""
        if device in self._checkpoints:
            run_id, has_command = self._checkpoints.pop(device)
            if not device.store.spool.remove_run(run_id) and has_command:
                self._counted_devices.add(device)
        if device in self._counted_devices:
            return {name: value for name, value in values.items() if name != "command"}
        return values


def list_command_labels(collections: Iterable[Collection]) -> list[str]:
    """Return the commands that any of `collections` lists."""
    return [
        label
        for collection in collections
        for name in ("commands", "command")
        for label in _get_labels(collection, name)
    ]


def _get_labels(collection: Collection, attribute: str) -> Sequence[str]:
    """Return the labels of `attribute` except "other", which is last. Other types have none."""
    return getattr(collection.attributes.get(attribute), "labels", ())[:-1]


def _get_command_values(run: Run, collection: Collection) -> dict[str, object]:
    """Prefer the labels that `collection` lists, which may be groups or short flags."""
    values: dict[str, object] = {"command": run.command, "commands": run.command}
    values["flags"] = run.flags
    if run._spellings_by_flag and isinstance(run.flags, list):
        listed_flags = _get_labels(collection, "flags")
        spellings = (run._spellings_by_flag.get(str(flag), (flag,)) for flag in run.flags)
        values["flags"] = [
            next((name for name in names if name in listed_flags), names[0]) for names in spellings
        ]
    if isinstance(run.command, str):
        commands = [run.command, *run._chained_commands]
        labels = [_match_command(path, _get_labels(collection, "commands")) for path in commands]
        values["commands"] = labels if run._chained_commands else labels[0]
        values["command"] = _match_command(run.command, _get_labels(collection, "command"))
    return _select_present_values(collection, values)


def _match_command(path: str, labels: Sequence[str]) -> str:
    """Return the group of `path` if that is listed without any of its commands, or else `path`."""
    group = path
    while group not in labels and " " in group:
        group = group.rpartition(" ")[0]
    is_whole_group = group in labels and not any(item.startswith(f"{group} ") for item in labels)
    return group if is_whole_group else path


def _get_error_label(collection: Collection, status: object) -> str | None:
    """Return the nearest listed exception class, or NO_ERROR if that is listed and applies."""
    labels = {label.casefold() for label in _get_labels(collection, ERROR_ATTRIBUTE)}
    if not isinstance(status, Exception):
        # With `keep = "last"` it is the default. Recording it would erase an earlier exception.
        is_recorded = (
            NO_ERROR in labels and collection.attributes[ERROR_ATTRIBUTE].reducer != "last"
        )
        return NO_ERROR if is_recorded else None
    names = (error_class.__name__ for error_class in type(status).__mro__)
    return next((name for name in names if name.casefold() in labels), OTHER)


def _select_present_values(collection: Collection, values: dict[str, object]) -> dict[str, object]:
    return select_values(collection, {k: v for k, v in values.items() if v is not None})
