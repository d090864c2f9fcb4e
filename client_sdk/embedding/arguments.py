"""Extracts the command and flags from a command line, without access to the tool's parser."""

import os
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import dropwhile, pairwise, takewhile

from ..privacy.attribute_types import OTHER
from ..typing_shim import NamedTuple

TELEMETRY_COMMAND = "telemetry"  # The default subcommand. No run of it is recorded.
ACTIONS = ("on", "off", "status", "explain")
_HELP_FLAGS = frozenset({"-h", "--help", "-V", "--version"})
_HELP_COMMANDS = ("help", "version")


class RunType(Enum):
    """Whether a command line invokes the tool's telemetry subcommand."""

    NORMAL = auto()
    MANAGEMENT = auto()
    AMBIGUOUS = auto()  # Only the tool's parser can tell, as in `tool -x y t off`.


class CommandLine(NamedTuple):
    """The result of `parse_command_line`."""

    command: str | None
    flags: list[str]
    run_type: RunType
    requests_help: bool


def parse_command_line(
    arguments: Sequence[str], management_command: str, listed_commands: Iterable[str]
) -> CommandLine:
    """Guess the command and the flags. The tool's parser replaces the guess, if it is available.

    `management_command` is what users type to invoke `Telemetry.manage`.
    """
    *parent_words, subcommand = management_command.split()
    tokens = list(takewhile("--".__ne__, arguments))
    flags = [token.partition("=")[0] for token in tokens if _is_flag(token)]
    words = [token for token in tokens if not token.startswith("-")]
    command = _find_command(words, [*listed_commands, subcommand]) if words else None
    requests_help = not _HELP_FLAGS.isdisjoint(flags) or any(
        word in _HELP_COMMANDS for word in words[:1]
    )
    if subcommand in (command, *flags):
        return CommandLine(subcommand, flags, RunType.MANAGEMENT, requests_help)
    # What follows another listed command are its arguments, but an option may be anywhere.
    first_word = command.split()[0] if command and command != OTHER else None
    is_other_command = tokens[:1] == [first_word] and first_word not in parent_words
    is_normal = is_other_command and not subcommand.startswith("-")
    run_type = RunType.NORMAL if is_normal else _classify_run(tokens, subcommand)
    return CommandLine(command, flags, run_type, requests_help)


def find_management_action(arguments: Sequence[str], command: str) -> str | None:
    """Return the action if `arguments` invoke `command`, which includes the program's name."""
    tokens = [part for argument in arguments for part in argument.split("=", 1)]
    words = command.split()
    for count in range(1, len(words) + 1):
        if tokens[:count] == words[-count:]:
            return " ".join(tokens[count:]) or "status"
    return None


def is_shell_completion() -> bool:
    """Return whether a shell is running the tool for tab completion."""
    names = (name for name in os.environ if name.startswith("_"))
    return any(name.endswith(("_COMPLETE", "_ARGCOMPLETE")) for name in names)


def _find_command(words: Sequence[str], commands: Sequence[str]) -> str:
    """Return the longest of `commands` that starts at the first word that any of them starts with.

    That need not be the first word, which may be an option's value.
    """
    paths = {command: command.casefold().split() for command in commands}
    first_words = {path[0] for path in paths.values()}
    remaining = list(dropwhile(lambda word: word not in first_words, map(str.casefold, words)))
    matches = (command for command, path in paths.items() if remaining[: len(path)] == path)
    return max(matches, key=len, default=OTHER)


def _classify_run(tokens: Sequence[str], subcommand: str) -> RunType:
    """Look for `subcommand`, or a prefix that a parser may accept, followed by an action."""
    parts = [part for token in tokens for part in token.split("=", 1)]
    for index, (word, action) in enumerate(pairwise(parts)):
        if word.strip("-") and subcommand.startswith(word) and action in ACTIONS:
            return RunType.AMBIGUOUS if index else RunType.MANAGEMENT
    return RunType.NORMAL


def _is_flag(argument: str) -> bool:
    """Return whether `argument` is an option, and neither "-" nor a negative number."""
    return argument.startswith("-") and argument.lstrip("-")[:1] not in "0123456789."
