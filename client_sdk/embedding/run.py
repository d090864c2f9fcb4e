"""One invocation of a command-line tool, and the classification of its exit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from ..typing_shim import TYPE_CHECKING
from .parsers.labels import CommandPath, FlagSpellings

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

EXIT_INTERRUPTED = 130  # 128 + SIGINT
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


class Run:
    """What is recorded for one invocation. The tool may assign `command`, `flags` and `status`.

    Attributes:
        arguments: The command line, without the program name. It is never recorded.
        command: The command's path, such as "keys list", or None if there is none.
        flags: The option names, without their values.
        status: The exit status, or the exception that ended the run.
    """

    def __init__(self, arguments: Sequence[str], command: str | None, flags: list[str]) -> None:
        self._on_change: Callable[[], None] = lambda: None
        self._assigned_names: set[str] = set()  # What the tool assigns outranks any parser.
        self._chained_commands: list[str] = []  # Those after the first, in a click chain.
        self._spellings_by_flag: dict[str, FlagSpellings] = {}
        self.arguments, self.command, self.flags = arguments, command, flags
        self.status: object = None
        self._assigned_names.clear()

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in ("command", "flags"):
            self._assigned_names.add(name)
            self._on_change()

    def set_arguments(self, parser: ArgumentParser, namespace: Namespace) -> None:
        """Take the command and the flags from argparse. No argument's value is recorded.

        Args:
            parser: The tool's top-level parser.
            namespace: The result of its `parse_args` on this run's `arguments`.
        """
        from .parsers.argparse_parser import parse_arguments

        with suppress(Exception):  # A subclass may not support the private calls that this needs.
            path, flags = parse_arguments(parser, namespace, self.arguments)
            self._assigned_names.clear()
            self._apply_parse([path], flags)

    def _apply_parse(self, paths: Sequence[CommandPath], flags: Sequence[FlagSpellings]) -> None:
        command, *self._chained_commands = [" ".join(path) for path in paths if path] or [""]
        self._spellings_by_flag = {spellings[0]: spellings for spellings in flags}
        parsed = {"command": command or None, "flags": list(self._spellings_by_flag)}
        vars(self).update({name: parsed[name] for name in parsed.keys() - self._assigned_names})
        self._on_change()


def get_exit_status(error: BaseException, click_error: BaseException | None) -> object:
    """Return the `Run.status` of a run that raised `error`.

    `click_error` is the exception, if any, that click handled before it raised `error`.
    """
    if _is_interruption(error) or (isinstance(error, SystemExit) and _is_interruption(click_error)):
        return EXIT_INTERRUPTED
    if isinstance(error, SystemExit):
        return error.code
    exit_code = getattr(error, "exit_code", None)  # click's exceptions define it.
    return exit_code if isinstance(exit_code, int) else error


def is_failure(status: object) -> bool:
    """Return whether `status` is a failure. Ctrl-C and a closed pipe are not failures."""
    if isinstance(status, int):
        return status not in (0, EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE)
    return status is not None


def _is_interruption(error: BaseException | None) -> bool:
    """Return whether `error` is, or is an exit caused by, Ctrl-C, a cancellation or EPIPE."""
    while isinstance(error, SystemExit) or hasattr(error, "exit_code"):
        error = getattr(error, "__context__", None)
    # KeyboardInterrupt and asyncio's CancelledError do not derive from Exception.
    is_cancellation = not isinstance(error, Exception | None) or type(error).__name__ == "Abort"
    return is_cancellation or isinstance(error, BrokenPipeError)
