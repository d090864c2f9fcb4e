"""The types that the parser integrations share."""

import sys
from collections.abc import Iterable

from ...typing_shim import NamedTuple

CommandPath = tuple[str, ...]  # The canonical names below the root, such as ("keys", "list").
FlagSpellings = tuple[str, ...]  # The names of one option, with the canonical one first.

# The modules that define click's `Command`. Recent versions of typer vendor their own copy.
CLICK_CORE_MODULES = ("click.core", "typer._click.core")


class ParserLabels(NamedTuple):
    """The labels of a tool, in definition order."""

    commands: list[str]
    flags: list[str]


class CommandNode(NamedTuple):
    """One command in a parser's tree."""

    path: CommandPath
    is_runnable: bool  # False for a group that requires a subcommand.
    flags: list[FlagSpellings]


def order_spellings(option_strings: Iterable[str]) -> FlagSpellings:
    """Put the long names first, and otherwise keep the definition order."""
    return tuple(sorted(option_strings, key=lambda name: not name.startswith("--")))


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Like `isinstance`, without importing the class's module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_argparse_parser(app: object) -> bool:
    return is_instance(app, "argparse", "ArgumentParser")


def is_click_app(app: object) -> bool:
    """Return whether `app` is a click command or a `Typer`."""
    is_command = any(is_instance(app, name, "Command") for name in CLICK_CORE_MODULES)
    return is_command or is_instance(app, "typer.main", "Typer")
