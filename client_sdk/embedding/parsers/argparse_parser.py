"""The argparse integration. argparse has no public way to list a parser's actions."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ...typing_shim import TYPE_CHECKING, Any
from .labels import CommandNode, CommandPath, FlagSpellings, is_instance, order_spellings

if TYPE_CHECKING:
    from typing import NoReturn


def walk_commands(parser: Any, path: CommandPath = ()) -> Iterator[CommandNode]:
    subparsers = _find_subparsers_action(parser)
    flags = [spellings for action in parser._actions for spellings in _list_flags(action)]
    yield CommandNode(path, not (subparsers and subparsers.required), flags)
    for name, subparser in subparsers.choices.items() if subparsers else ():
        if name == _get_command_name(subparsers, name):
            yield from walk_commands(subparser, (*path, name))


def parse_arguments(
    parser: Any, namespace: object, arguments: Sequence[str]
) -> tuple[CommandPath, list[FlagSpellings]]:
    """Return the command and the flags that `parser` finds in `arguments`.

    `namespace` alone can't show an option that was given its default value. It does show a
    subcommand that the tool chose in the absence of one.
    """
    path: CommandPath = ()
    flags, used_dests = [], set()
    while True:
        matches = _match_actions(parser, arguments)
        for action in matches:
            is_negated = getattr(namespace, action.dest, None) is False
            flags += _list_flags(action)[-1:] if is_negated else _list_flags(action)[:1]
        if not (subparsers := _find_subparsers_action(parser)):
            return path, flags
        # A nested parser may reuse its parent's `dest`, which then holds the parent's command.
        stored_name = getattr(namespace, subparsers.dest, None)
        default_name: Any = None if subparsers.dest in used_dests else stored_name
        name, *arguments = matches.get(subparsers) or [default_name]
        if not isinstance(name, str) or name not in subparsers.choices:
            return path, flags
        used_dests.add(subparsers.dest)
        parser, path = subparsers.choices[name], (*path, _get_command_name(subparsers, name))


def _match_actions(parser: Any, arguments: Sequence[str]) -> dict[Any, list[str]]:
    """Parse with a copy of `parser` that converts no value and runs no action."""
    argparse = sys.modules["argparse"]
    matches = {}

    def record_match(action: Any, strings: list[str]) -> Any:
        matches[action] = strings[1:] if strings[:1] == ["--"] else strings
        return argparse.SUPPRESS  # Makes argparse skip the action.

    def raise_error(message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)

    observer = copy.copy(parser)
    vars(observer).update(
        _get_values=record_match,
        _get_value=lambda action, string: string,
        _warning=lambda message: None,
        error=raise_error,
        fromfile_prefix_chars=None,  # The file may be a pipe, which can be read only once.
    )
    with suppress(argparse.ArgumentError):
        argparse.ArgumentParser.parse_known_args(observer, list(arguments))
    return matches


def _find_subparsers_action(parser: Any) -> Any:
    actions = (a for a in parser._actions if is_instance(a, "argparse", "_SubParsersAction"))
    return next(actions, None)


def _get_command_name(subparsers: Any, name: str) -> str:
    """Resolve an alias. argparse registers a command's own name first."""
    choices: dict[str, object] = subparsers.choices
    return next(key for key, subparser in choices.items() if subparser is choices[name])


def _list_flags(action: Any) -> list[FlagSpellings]:
    """Return the flag of an option, and its `--no-` form if it has one."""
    names = action.option_strings
    is_negatable = is_instance(action, "argparse", "BooleanOptionalAction")
    negated = [n for n in names if is_negatable and f"--{n.removeprefix('--no-')}" in names]
    groups = [name for name in names if name not in negated], negated
    return [order_spellings(group) for group in groups if group]
