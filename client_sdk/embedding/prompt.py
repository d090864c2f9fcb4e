"""The consent prompt. It consumes no type-ahead input, and times out on an unattended terminal."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from .run import EXIT_INTERRUPTED

TIMEOUT_SECONDS = 30.0
_QUESTION = "Send such reports? [y/N] "
_NO_ANSWER_NOTICE = "\nNo yes or no was given, so these reports stay off for now.\n"
_ANSWERS = {"y": True, "yes": True, "on": True, "": False, "n": False, "no": False, "off": False}


def prompt_for_consent(introduction: str, get_explanation: Callable[[], str]) -> bool | None:
    """Ask on stderr, and return the user's choice, or None if there was no clear answer.

    Raises:
        TimeoutError: Nothing was entered within TIMEOUT_SECONDS.
    """
    try:
        if _has_pending_input():
            return None
        _write_text(f"{introduction}\n{_QUESTION}")
        while (answer := _read_answer()) in ("explain", "?"):
            _write_text(f"{get_explanation()}\n{_QUESTION}")
        if answer is None or answer not in _ANSWERS:
            _write_text(_NO_ANSWER_NOTICE)
            return None
        return _ANSWERS[answer]
    except TimeoutError:
        with suppress(OSError, ValueError):
            _write_text(_NO_ANSWER_NOTICE)
        raise
    except KeyboardInterrupt:  # Stop the command, without a traceback.
        raise SystemExit(EXIT_INTERRUPTED) from None
    except Exception:  # OSError, ValueError or termios.error: the terminal is unusable.
        return None


def _write_text(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def _read_answer() -> str | None:
    """Return the normalized line, or None at end of file."""
    line = _read_line(TIMEOUT_SECONDS)
    return line.strip().lower() if line.endswith("\n") else None


if sys.platform == "win32":

    def _has_pending_input() -> bool:
        import msvcrt

        return bool(msvcrt.kbhit())

    def _read_line(timeout: float) -> str:
        deadline = time.monotonic() + timeout
        while not _has_pending_input():
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.05)
        return sys.stdin.readline()

else:

    def _has_pending_input() -> bool:
        """Return whether input is queued, or the terminal is not in canonical (line) mode."""
        import termios

        descriptor = sys.stdin.fileno()
        canonical = termios.tcgetattr(descriptor)
        if not canonical[3] & termios.ICANON or _wait_for_input(0):
            return True
        # An unterminated line is visible only in non-canonical mode. Switching modes merges the
        # queued lines, which is why complete lines are checked first.
        unbuffered = termios.tcgetattr(descriptor)
        unbuffered[3] &= ~termios.ICANON
        unbuffered[6][termios.VMIN], unbuffered[6][termios.VTIME] = 1, 0
        try:
            termios.tcsetattr(descriptor, termios.TCSANOW, unbuffered)
            return _wait_for_input(0)
        finally:
            termios.tcsetattr(descriptor, termios.TCSANOW, canonical)

    def _read_line(timeout: float) -> str:
        """Read one line from the descriptor, so that no later input is buffered."""
        import termios

        if _wait_for_input(timeout):
            return os.read(sys.stdin.fileno(), 4096).decode(errors="replace")
        with suppress(termios.error):  # A partial answer must not reach the tool's own prompt.
            termios.tcflush(sys.stdin.fileno(), termios.TCIFLUSH)
        raise TimeoutError

    def _wait_for_input(timeout: float) -> bool:
        import select

        return bool(select.select([sys.stdin], [], [], timeout)[0])
