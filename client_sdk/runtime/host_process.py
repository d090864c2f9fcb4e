"""The device's interface to the process that it runs in."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from . import environment, threads
from .deadline import UploadDeadline


class HostProcess:
    """The clock, environment, choice files, threads and stderr. Test mode supplies a subclass."""

    def get_time(self) -> float:
        return time.time()

    def get_disabled_reason(
        self, directory: str, *, requires_persistence: bool, allows_tests: bool
    ) -> str | None:
        """Return why telemetry must stay off regardless of consent, or None."""
        if reason := environment.get_opt_out_reason():
            return reason
        if not allows_tests and environment.is_test_run():
            return "it runs under a test runner"
        if environment.is_foreign_directory(directory):
            return f"it runs as root, and {directory} belongs to another user"
        if requires_persistence and environment.is_ephemeral_directory(directory):
            return (
                f"{directory} is deleted with this container, so each run would count as a new "
                "device; put it on a volume"
            )
        return None

    def is_interactive(self) -> bool:
        """Return whether the process is in the foreground of a terminal that a user attends."""
        if environment.is_noninteractive():
            return False
        try:
            is_terminal = all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))
        except (AttributeError, ValueError):  # A stream is missing or closed.
            return False
        with suppress(AttributeError, OSError):  # A background job would get SIGTTIN.
            return is_terminal and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
        return is_terminal

    def read_file(self, path: str) -> str | None:
        """Return the text of a file in the state directory, or None if it can't be read."""
        with suppress(OSError, ValueError), open(path) as file:
            return file.read()
        return None

    def list_files(self, directory: str) -> list[str]:
        """Return the sorted paths in `directory`, or none if it can't be read."""
        with suppress(OSError, ValueError):
            return sorted(os.path.join(directory, name) for name in os.listdir(directory))
        return []

    def can_write_file(self, path: str) -> bool:
        """Return whether `write_file` would succeed. This leaves no file behind."""
        if os.path.lexists(path):
            return os.path.isfile(path) and os.access(path, os.W_OK)
        return environment.is_writable(os.path.dirname(path))

    def write_file(self, path: str, text: str) -> None:
        """Write in place, which keeps the file's owner under sudo, and never leaves it empty."""
        directory = os.path.dirname(path)
        if environment.is_foreign_directory(directory) and not os.path.exists(path):
            raise OSError(f"{directory} belongs to another user; run this without sudo")
        environment.create_state_directory(directory)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(text)
            file.truncate()

    def start_upload(self, job: Callable[[], None], path: str, deadline: UploadDeadline) -> None:
        threads.start_upload(job, path, deadline)

    def get_active_uploads(self, path: str) -> list[threads.ActiveUpload]:
        return [upload for upload in threads.get_active_uploads() if upload.path == path]

    def get_registered_devices(self) -> list[threads.TimerTarget]:
        return threads.get_registered_devices()

    def set_timer_enabled(self, device: threads.TimerTarget, is_enabled: bool) -> None:
        (threads.register_device if is_enabled else threads.unregister_device)(device)

    def emit_warning(self, message: str) -> None:
        # Never raise, even if the host turns warnings into errors.
        with suppress(Exception):
            warnings.warn(f"twocoins: {message}", stacklevel=find_caller_frame()[1])

    def is_debugging(self) -> bool:
        return environment.is_set("TWOCOINS_DEBUG")

    def log_debug(self, message: str) -> None:
        if self.is_debugging() and sys.stderr:
            with suppress(Exception):
                print(f"twocoins: {message}", file=sys.stderr)


def _is_sdk_package(package: object) -> bool:
    return f"{package}.".startswith(__name__.removesuffix("runtime.host_process"))


def find_caller_frame() -> tuple[FrameType, int]:
    """Return the innermost frame outside the SDK, and its `stacklevel` from this one's caller."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and _is_sdk_package(frame.f_globals.get("__package__")):
        level, frame = level + 1, frame.f_back
    return frame, level
