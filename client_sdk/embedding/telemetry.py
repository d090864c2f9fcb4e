"""A `Client` for command-line tools. It works with click, typer, argparse and any other parser."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

from ..client import Client
from ..collection.collection import VERSION_SEGMENT
from ..device.config import list_segment_names, load_collections
from ..device.state_machine import DeviceState
from ..runtime.host_process import find_caller_frame
from ..typing_shim import TYPE_CHECKING, Any, Self
from .arguments import (
    ACTIONS,
    TELEMETRY_COMMAND,
    CommandLine,
    RunType,
    find_management_action,
    is_shell_completion,
    parse_command_line,
)
from .choice import get_choice_path
from .consent import ConsentManager
from .entry_point import list_entry_point_packages, wrap_entry_point
from .recorder import RunHooks, RunRecorder, list_command_labels
from .run import Run
from .tool_package import ToolPackage

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace
    from typing import ParamSpec, TypeVar

    from ..device.config import CollectionArgument

    _Parameters = ParamSpec("_Parameters")
    _Result = TypeVar("_Result")


class Telemetry(Client):
    """A `Client` that prompts for consent, stores the choice and records each run.

    It does nothing until `wrap`, `run` or `manage` is used. `for_tool` fills in most arguments.

    Args:
        collection: As for `Client`. Each must have a `period`. They share one prompt.
        url: As for `Client`.
        command: What users type to reach `manage`, such as "acme telemetry".
        handle_command: Whether `wrap` and `run` answer `command` themselves, and then exit.
        segments: As for `Client`.
        packages: As for `Client`. The default also includes the wrapped entry point's package.
        state_dir: As for `Client`.
        clock: As for `Client`.

    Raises:
        OSError: A collection file can't be read.
        TypeError: An argument has the wrong type.
        ValueError: `url`, `segments` or a collection is invalid, or one has no `period`.
    """

    ACTIONS = ACTIONS

    def __init__(
        self,
        collection: CollectionArgument,
        url: str,
        *,
        command: str,
        handle_command: bool = False,
        segments: Mapping[str, object] | None = None,
        packages: Sequence[str] | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        if not isinstance(command, str) or not command.strip():
            raise TypeError('command must be what users type, such as "acme telemetry"')
        super().__init__(
            collection,
            url,
            consent=None,
            segments=segments,
            packages=packages,
            state_dir=state_dir,
            clock=clock,
        )
        if not self.collection.schedule.repeats:
            raise ValueError(f"{self.collection.name} needs a `period`, such as a month, for runs")
        self._command, self._handles_command = command, handle_command
        self._choice_path = get_choice_path(command, state_dir)
        self._has_default_packages = packages is None
        self._current_run: Run | None = None
        self._was_managed = False

    @classmethod
    def for_tool(
        cls,
        program: str,
        url: str,
        *file_names: str,
        distribution: str | None = None,
        segments: Mapping[str, object] | None = None,
        packages: Sequence[str] | None = None,
        state_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Create the `Telemetry` of the calling package, which answers `PROGRAM telemetry` itself.

        Args:
            program: What users type to run the tool.
            url: As for `Client`.
            *file_names: The collection files, in the caller's top-level package.
            distribution: The name under which the tool is installed. Defaults to the package's.
            segments: As for `Client`. `version` defaults to the distribution's, or `__version__`.
            packages: As for `Telemetry`.
            state_dir: As for `Client`.

        Returns:
            An instance with `handle_command=True`.

        Raises:
            OSError: A collection file can't be read.
            ValueError: `url`, `segments` or a collection is invalid, or one has no `period`.
        """
        package = ToolPackage(find_caller_frame()[0].f_globals)
        collections = load_collections([package.find_file(name) for name in file_names])
        segments, distribution = dict(segments or {}), distribution or package.name
        needs_version = VERSION_SEGMENT in list_segment_names(collections) - segments.keys()
        if needs_version and (version := package.find_version(distribution)):
            segments[VERSION_SEGMENT] = version
        telemetry = cls(
            collections,
            url,
            command=f"{program} {TELEMETRY_COMMAND}",
            handle_command=True,
            segments=segments,
            packages=packages,
            state_dir=state_dir,
        )
        if needs_version and VERSION_SEGMENT not in segments:
            telemetry._device.warn_once(
                f'distribution {distribution!r} is not installed, so the version is "other"; '
                "install it, or define `__version__`"
            )
        return telemetry

    @property
    def _consent_manager(self) -> ConsentManager:
        return ConsentManager(self._devices, self._choice_path, self._command)

    def _apply_initial_consent(self, consent: bool | None) -> None:
        """Defer start-up: a run that turns telemetry off must send nothing first."""

    def _allows_timer_uploads(self) -> bool:
        """An upload in the middle of a run would give the server a lower bound on `seconds`."""
        return not any("seconds" in collection.attributes for collection in self.collections)

    def set_consent(self, consent: bool | None, *, renew: bool = False) -> None:
        """Change consent for every collection, and store the choice for later runs.

        Args:
            consent: As for `Client.set_consent`.
            renew: As for `Client.set_consent`.
        """
        if error_message := self._store_consent(consent, renew=renew):
            self._device.warn_once(error_message)

    def wrap(self, main: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        """Make each call of `main` a `run`.

        Args:
            main: The tool's entry point: a click command, a `Typer`, or a function, which may be
                `async`. If it returns an integer, that is the exit status.

        Returns:
            A callable with the same parameters, result and exceptions. It forwards the attributes
            of a click command or a `Typer`.
        """
        if self._has_default_packages:
            self._packages |= list_entry_point_packages(main)
        return wrap_entry_point(main, self._create_recorder)

    def run(self, arguments: Sequence[str] | None = None) -> AbstractContextManager[Run, None]:
        """Apply the stored choice, prompt if there is none, and record the `with` block as a run.

        Args:
            arguments: The command line without the program name. Defaults to `sys.argv[1:]`.

        Returns:
            A context manager that yields the `Run`, which the tool may correct.
        """
        return self._create_recorder(arguments, False)

    def set_arguments(self, parser: ArgumentParser, namespace: Namespace) -> None:
        """Call `Run.set_arguments` on the current run, if there is one. Use it under `wrap`.

        Args:
            parser: The tool's top-level parser.
            namespace: The result of its `parse_args`.
        """
        if self._current_run:
            self._current_run.set_arguments(parser, namespace)

    def manage(self, action: str = "status") -> str:
        """Run the telemetry subcommand. Only "on" can start an upload.

        Args:
            action: One of `ACTIONS`. Any other value returns the usage text.

        Returns:
            The text to print.
        """
        self._was_managed, manager = True, self._consent_manager
        lines = [f"Use `{self._command} {'|'.join(ACTIONS)}`."]
        if action == "explain":
            lines = [manager.format_explanation()]
        elif action == "status":
            manager.load_choice()
            lines = self._format_status()
        elif action in ("on", "off"):
            error_message = self._store_consent(action == "on", renew=True)
            lines = [manager.format_summary(), ""] if action == "on" else []
            lines += self._format_status()
            if error_message:
                lines.append(f"But {error_message}.")
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # Not every encoding has ε.
        return "\n".join(lines).encode(encoding, "replace").decode(encoding)

    def _create_recorder(self, arguments: Sequence[str] | None, is_click_app: bool) -> RunRecorder:
        tokens = [str(argument) for argument in (sys.argv[1:] if arguments is None else arguments)]
        command_line = parse_command_line(
            tokens, self._command, list_command_labels(self.collections)
        )
        if self._handles_command:  # Only `_start_run` calls `manage`, so no upload need wait.
            command_line = command_line._replace(run_type=RunType.NORMAL)
        run = Run(tokens, None, []) if is_click_app else Run(tokens, *command_line[:2])
        hooks = RunHooks(
            lambda: self._devices,
            partial(self._start_run, run, command_line),
            partial(self._finish_run, command_line),
            self._find_crash_site,
        )
        return RunRecorder(run, hooks, is_click_app)

    def _start_run(self, run: Run, command_line: CommandLine) -> bool:
        if is_shell_completion():
            return False
        if self._handles_command and (
            action := find_management_action(run.arguments, self._command)
        ):
            print(self.manage(action))
            raise SystemExit(0 if action in ACTIONS or command_line.requests_help else 2)
        if command_line.run_type is RunType.MANAGEMENT:
            return False
        self._current_run, self._was_managed = run, False
        if command_line.run_type is RunType.NORMAL:
            self._consent_manager.start_devices(may_interrupt=not command_line.requests_help)
        return True

    def _finish_run(self, command_line: CommandLine) -> bool:
        """Start an ambiguous run only now, when it is known not to have called `manage`."""
        self._current_run = None
        if command_line.run_type is RunType.AMBIGUOUS:
            if self._was_managed:
                return False
            self._consent_manager.start_devices(may_interrupt=False)
        return True

    def _store_consent(self, consent: bool | None, *, renew: bool) -> str | None:
        """Return an error message if the choice could not be stored."""
        # Store first, or a run that starts concurrently could undo a refusal.
        choice = consent if isinstance(consent, bool) else None
        error_message = self._consent_manager.store_consent(choice)
        super().set_consent(consent, renew=renew)
        return error_message

    def _format_status(self) -> list[str]:
        status = self.status()
        lines = ["Telemetry is on." if status.on else f"Telemetry is off: {status.reason}."]
        lines += [
            f"{device.collection.name} is off: {device.reason}."
            for device in self._devices
            if status.on and device.reason
        ]
        if all(device.state is DeviceState.UNASKED for device in self._devices):
            lines.append(f"Turn it on with `{self._command} on`.")
        if status.on and (due_date := self.next_due()):
            lines.append(f"The next report is due on {due_date} at the earliest.")
        elif status.on:
            lines.append("No more reports are due.")
        if status.spent is not None and status.left is not None:
            budget = status.spent + status.left
            lines.append(f"Privacy spent: ε = {status.spent:.4g} of {budget:.4g}.")
        lines += [f"Waiting to be sent: {_describe_message(item)}" for item in status.waiting]
        if status.waiting and status.last_error:
            lines.append(f"The last upload failed: {status.last_error}")
        return lines


def _describe_message(message: Mapping[str, Any]) -> str:
    if "encrypted" not in message:
        return json.dumps(message)
    byte_count = len(message["encrypted"].rstrip("=")) * 3 // 4
    return f"an encrypted report of {byte_count:,} bytes, to {message['path'].split('/tasks/')[0]}"
