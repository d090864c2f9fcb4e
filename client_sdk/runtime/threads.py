"""The SDK's threads, and their interaction with process exit and forks.

One timer thread runs while any device is registered, and each upload has a short-lived thread.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` builds enums, which is slow.
import _thread
import atexit
import os
import sys
import threading
from _weakref import ref  # `weakref.ref`, without the containers in that module.
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import BuiltinFunctionType

from ..typing_shim import TYPE_CHECKING, Protocol
from .deadline import UploadDeadline

if TYPE_CHECKING:
    from typing import TypeVar

    _Result = TypeVar("_Result")

TICK_SECONDS = 5.0
_THREAD_START_TIMEOUT_SECONDS = 5.0

# Held during all state access and deferred imports, and across a fork, so that a child inherits
# neither in an intermediate state.
LOCK = threading.RLock()


class TimerTarget(Protocol):
    """What the timer and the exit handler need from a device."""

    path: str
    save_buffer: Callable[[], None]  # Must not hold a reference to the device.

    def handle_tick(self) -> None: ...
    def handle_exit(self) -> None: ...
    def set_consent(self, consent: bool | None) -> None: ...


class ActiveUpload:
    """An upload whose thread has started."""

    def __init__(self, path: str, deadline: UploadDeadline) -> None:
        self.path = path  # Of the ledger that it belongs to.
        self.deadline = deadline
        self.finished = threading.Event()


_devices: dict[ref[TimerTarget], Callable[[], None]] = {}  # The `save_buffer` of each.
# The newest device for each ledger stays alive even if the app drops its Client.
_retained_devices: dict[str, TimerTarget] = {}
# The `save_buffer` of every other device that was garbage-collected.
_orphaned_savers: list[Callable[[], None]] = []
_uploads: list[ActiveUpload] = []
_timer_stop_event: threading.Event | None = None  # Set it to stop the timer.
is_exiting = False
_has_exit_handler_run = False
_nested_start_lock = _thread.allocate_lock()  # Orders that flag and a thread's start.
process_id = os.getpid()  # Cached, because a system call would slow `record`.


def call_locked(function: Callable[..., _Result], *arguments: object) -> _Result | None:
    """Call `function` under LOCK. Return None without calling it during interpreter shutdown."""
    if sys.is_finalizing():  # No thread can start, and a frozen one may hold LOCK for ever.
        return None
    with LOCK:
        return function(*arguments)


def register_device(device: TimerTarget) -> None:
    """Call `handle_tick` every TICK_SECONDS, and `handle_exit` at exit."""
    _devices[ref(device, _orphan_buffer)] = device.save_buffer
    _retained_devices[device.path] = device
    _start_timer()


def _orphan_buffer(reference: ref[TimerTarget]) -> None:
    if save_buffer := _devices.pop(reference, None):
        _orphaned_savers.append(save_buffer)


def unregister_device(device: TimerTarget) -> None:
    global _timer_stop_event
    _devices.pop(ref(device), None)
    if _retained_devices.get(device.path) is device:
        del _retained_devices[device.path]
    if _timer_stop_event and not _devices:
        _timer_stop_event.set()
        _timer_stop_event = None


def get_registered_devices() -> list[TimerTarget]:
    return [device for reference in _devices.copy() if (device := reference())]


def start_upload(job: Callable[[], None], path: str, deadline: UploadDeadline) -> None:
    upload = ActiveUpload(path, deadline)

    def run_job() -> None:
        try:
            job()
        finally:
            upload.finished.set()

    start_daemon_thread(run_job)
    _uploads[:] = [*get_active_uploads(), upload]


@contextmanager
def import_eagerly(packages: Container[str]) -> Iterator[None]:
    """Suspend `-X lazy_imports=all`, which would defer imports to the upload thread.

    It also resolves the lazy imports in the modules of `packages` that the host has loaded.
    """
    if sys.version_info >= (3, 15) and sys.get_lazy_imports() == "all":
        sys.set_lazy_imports("normal")
        try:
            yield
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in packages:
                    _resolve_lazy_imports(module)
        finally:
            sys.set_lazy_imports("all")
    else:
        yield


def _resolve_lazy_imports(module: object) -> None:
    for name in dir(module):
        with suppress(Exception):  # An optional dependency is missing.
            getattr(module, name)


def get_active_uploads() -> list[ActiveUpload]:
    return [upload for upload in _uploads if not upload.finished.is_set()]


def start_daemon_thread(job: Callable[[], None]) -> None:
    """Start a daemon thread, and wait until it runs.

    A thread that first runs while the interpreter finalizes can crash the host (CPython 108987).
    """
    start_lock = _thread.allocate_lock()
    start_lock.acquire()

    def run_job() -> None:
        start_lock.release()
        job()

    with _block_signals():  # The thread inherits the mask, so it takes no signal from the host.
        _thread.start_new_thread(run_job, ())
    # gevent starts a greenlet. Waiting for it would run the host's, after a fork for a second time.
    if isinstance(_thread.start_new_thread, BuiltinFunctionType):
        start_lock.acquire(timeout=_THREAD_START_TIMEOUT_SECONDS)


def start_nested_thread(job: Callable[[], None]) -> None:
    """Call `start_daemon_thread` from another daemon thread, which finalization does not wait for.

    Raises:
        RuntimeError: The interpreter may start to finalize before the new thread runs.
    """
    with _nested_start_lock:
        if _has_exit_handler_run:
            raise RuntimeError("the process is exiting")
        start_daemon_thread(job)


@contextmanager
def _block_signals() -> Iterator[None]:
    if not hasattr(_signal, "pthread_sigmask"):
        yield
        return
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        yield
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _start_timer() -> None:
    global _timer_stop_event
    if _devices and not _timer_stop_event:
        _timer_stop_event = stop_event = threading.Event()
        try:
            start_daemon_thread(lambda: _run_timer(stop_event))
        except RuntimeError:  # The process is exiting. The next launch continues.
            _timer_stop_event = None


def _run_timer(stop_event: threading.Event) -> None:
    # Poll every TICK_SECONDS: one long wait would miss a system suspend or a clock change.
    # Under gevent the parent's timer survives a fork, and must stop when the child has its own.
    while not stop_event.wait(TICK_SECONDS) and stop_event is _timer_stop_event:
        with LOCK:
            if is_exiting:  # Finalization could interrupt a tick, or the upload that it starts.
                return
            for device in get_registered_devices():
                device.handle_tick()
            _save_orphaned_buffers()


def _save_orphaned_buffers() -> None:
    while _orphaned_savers:
        _orphaned_savers.pop()()


@atexit.register
def _handle_exit() -> None:
    global is_exiting, _has_exit_handler_run
    is_exiting = True
    with suppress(KeyboardInterrupt):  # Ctrl-C ends the wait, without a traceback.
        with LOCK:
            _save_orphaned_buffers()
            for device in get_registered_devices():
                device.handle_exit()
        for upload in get_active_uploads():
            upload.deadline.wait_for_event(upload.finished, is_exiting=True)
    with suppress(KeyboardInterrupt), _nested_start_lock:
        _has_exit_handler_run = True


@cache
def register_worker_finalizer(worker_id: int) -> None:
    """Save buffers when a `multiprocessing` worker ends: its `os._exit` skips `atexit`."""

    def save_buffers() -> None:
        with LOCK:
            for device in get_registered_devices():
                device.save_buffer()
            _save_orphaned_buffers()

    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, save_buffers, exitpriority=0)


def _reset_after_fork() -> None:
    """Start a timer in the child, which may be a daemon that outlives its parent.

    Starting it on the child's next call would let `record` determine whether a report is sent.
    """
    global _timer_stop_event, _nested_start_lock, process_id
    _timer_stop_event, process_id = None, os.getpid()
    _nested_start_lock = _thread.allocate_lock()
    _uploads.clear()
    _start_timer()
    LOCK.release()


def _lock_before_fork() -> None:
    """Take LOCK before `logging`'s lock, as a tick that imports `requests` does.

    If `logging` was imported after this module, its own hook has already taken its lock, and
    waiting with it would deadlock. If the tick imports `logging` during the wait, its hooks will
    release a lock that they never took. Importing it up front would add a fifth to start-up.
    """
    should_acquire = True
    if logging_lock := _get_logging_lock():
        try:
            logging_lock.release()
        except RuntimeError:  # Its hook runs after this one.
            should_acquire = False
    try:
        LOCK.acquire()
    finally:
        if should_acquire and (logging_lock := _get_logging_lock()):
            logging_lock.acquire()


def _get_logging_lock() -> _thread.RLock | None:
    return getattr(sys.modules.get("logging"), "_lock", None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock_before_fork, after_in_parent=LOCK.release, after_in_child=_reset_after_fork
    )
