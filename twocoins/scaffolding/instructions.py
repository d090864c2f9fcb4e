"""The steps that `init --app` prints: the lines to embed, packaging, serving and releasing."""

import os
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from client_sdk import Collection
from client_sdk.embedding.tool_package import is_same_distribution

from .app_inspection import AppDescription
from .collection_template import quote_string

PLACEHOLDER_URL = "https://t.example.com"
_LINE_WIDTH = 80
_CODE_INDENT = " " * 7
_COMMAND_WIDTH, _PYTHON_WIDTH = _LINE_WIDTH - len(_CODE_INDENT), 100 - len(_CODE_INDENT)


def format_embedding_steps(
    app: AppDescription,
    collections: Mapping[Path, Collection],
    url: str,
    app_arguments: Sequence[str],
    key_path: str,
) -> str:
    """Return numbered steps, with each code block indented.

    `app_arguments` are the options with which `sync` finds the app. `key_path` is the aggregator's
    private key file, which only a collection with a helper uses.
    """
    paths = list(collections)
    file_arguments = [shlex.quote(str(path)) for path in paths]
    requirement, key_option, token_hint = "twocoins-sdk", [], ""
    if any(collection.helper for collection in collections.values()):
        requirement, key_option = "twocoins-sdk[helper]", [shlex.join(["--key", key_path])]
        token_hint = " with the helper's token in TWOCOINS_HELPER_TOKEN"
    url_hint = " Replace the URL with your aggregator's." if url == PLACEHOLDER_URL else ""
    steps = [
        [
            (
                f"Depend on {requirement}, and add this to {os.path.relpath(app.module_path)}."
                + url_hint,
                _render_constructor(app, [path.name for path in paths], url),
            ),
            *_describe_wrapping(app),
        ],
        [_describe_packaging(app, paths)],
        [
            (
                f"Start the aggregator{token_hint}, and test it:",
                _render_command("serve", *file_arguments, *key_option)
                + "\n"
                + _render_command("check", *file_arguments, shlex.join(["--url", url])),
            )
        ],
        [
            (
                "Run this before each release, and with --check in CI:",
                _render_command("sync", *file_arguments, shlex.join(app_arguments)),
            )
        ],
    ]
    lines = []
    for number, parts in enumerate(steps, 1):
        for index, (text, code) in enumerate(parts):
            prefix = "   " if index else f"{number}. "
            paragraph = textwrap.fill(
                text,
                _LINE_WIDTH,
                initial_indent=prefix,
                subsequent_indent="   ",
                break_on_hyphens=False,
            )
            lines += ["", paragraph]
            lines += ["", textwrap.indent(code, _CODE_INDENT)] if code else []
    return "\n".join(lines)


def _render_command(name: str, *quoted_arguments: str) -> str:
    """Return a shell command, continued on further lines if it exceeds `_COMMAND_WIDTH`."""
    lines = [f"twocoins {name}"]
    for argument in quoted_arguments:
        if len(f"{lines[-1]} {argument} \\") <= _COMMAND_WIDTH:
            lines[-1] += f" {argument}"
        else:
            lines.append(f"    {argument}")
    return " \\\n".join(lines)


def _render_constructor(app: AppDescription, file_names: Sequence[str], url: str) -> str:
    """Return at most four lines: the import, and the call in its shortest layout that fits."""
    target = ", ".join(map(quote_string, (app.program, url)))
    arguments = list(map(quote_string, file_names))
    if app.distribution and not is_same_distribution(app.distribution, app.package):
        arguments.append(f"distribution={quote_string(app.distribution)}")
    if app.version and not (app.distribution or app.version_module):  # Only --app-version has it.
        arguments.append(f'segments={{"version": {quote_string(app.version)}}}')
    call, options = "telemetry = Telemetry.for_tool(", ", ".join(arguments)
    layouts = (f"{call}{target}, {options})", f"{call}\n    {target}, {options}\n)")
    fitting = (text for text in layouts if max(map(len, text.splitlines())) <= _PYTHON_WIDTH)
    layout = next(fitting, f"{call}\n    {target},\n    {options})")
    return f"from client_sdk.embedding import Telemetry\n{layout}"


def _describe_wrapping(app: AppDescription) -> list[tuple[str, str]]:
    if app.is_command:
        return [(f"After {app.name} is complete:", f"{app.name} = telemetry.wrap({app.name})")]
    parts = [("Above the function that is your entry point:", "@telemetry.wrap")]
    if app.uses_argparse:
        parts.append(("After parser.parse_args:", "telemetry.set_arguments(parser, args)"))
    return parts


def _describe_packaging(app: AppDescription, paths: Sequence[Path]) -> tuple[str, str]:
    names = [path.name for path in paths]
    file_list = " and ".join(names)
    if not app.is_package:
        return f"Ship {file_list} beside {app.module_path.name}, and check your build for that.", ""
    return (
        f"Ship {file_list} in the package {app.package}. Hatch, Flit, PDM, Poetry and uv include "
        "a package's files. setuptools omits them, unless pyproject.toml has:",
        "[tool.setuptools.package-data]\n"
        f"{quote_string(app.package)} = [{', '.join(map(quote_string, names))}]",
    )
