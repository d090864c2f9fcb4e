"""Command paths and flag names from click, typer and argparse, none of which is imported here.

A run and `twocoins sync` both take their labels from this package, so they agree.
"""

from .labels import ParserLabels, is_argparse_parser, is_click_app

__all__ = ["ParserLabels", "list_labels"]


def list_labels(app: object) -> ParserLabels:
    """Return every command path and flag name that a run of `app` can record.

    Args:
        app: A click command, a `Typer` or an `ArgumentParser`.

    Raises:
        TypeError: `app` is none of these.
    """
    from . import argparse_parser, click_parser

    if is_argparse_parser(app):
        nodes = list(argparse_parser.walk_commands(app))
    elif is_click_app(app):
        nodes = list(click_parser.walk_commands(app))
    else:
        raise TypeError(
            f"expected a click command, a Typer or an ArgumentParser, not {type(app).__name__}"
        )
    commands = (" ".join(node.path) for node in nodes if node.path and node.is_runnable)
    flags = (spellings[0] for node in nodes for spellings in node.flags)
    return ParserLabels(list(dict.fromkeys(commands)), list(dict.fromkeys(flags)))
