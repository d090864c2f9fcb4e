"""Imports an app, and writes its commands, flags and metadata as JSON.

Usage: python probe.py MODULE NAME SDK_DIRECTORY OUTPUT_PATH [PACKAGE...]

This script runs in the app's interpreter, which may be Python 3.11 and may have no part of
twocoins installed. It imports only the standard library, and the SDK by its path.
"""

import argparse
import asyncio
import importlib
import importlib.metadata
import inspect
import json
import os
import sys
import traceback
from contextlib import suppress
from functools import reduce
from types import ModuleType
from typing import Any, NoReturn

_SDK_ALIAS = "_twocoins_sdk"  # The app may import another version as `client_sdk`.
_MIN_PYTHON_VERSION = (3, 11)


class ProbeError(Exception):
    """The app can't be inspected, for a reason that needs no traceback."""


class _ParserCapturedError(BaseException):
    """Unwinds the app's `main` as soon as its parser is complete."""


def import_sdk_parsers(sdk_directory: str) -> Any:
    """Return `client_sdk.embedding.parsers`, which defines command paths and flag names."""
    if sys.version_info < _MIN_PYTHON_VERSION:
        raise ProbeError("twocoins-sdk needs Python 3.11 or later; pass a newer one as --python")
    sys.modules[_SDK_ALIAS] = package = ModuleType(_SDK_ALIAS)
    package.__path__ = [sdk_directory]
    return importlib.import_module(f"{_SDK_ALIAS}.embedding.parsers")


def call_for_parser(function: Any) -> object:
    """Call `function` with --help in `sys.argv`, and return the parser that it returns or runs."""

    def capture_parser(parser: object, *arguments: object, **options: object) -> NoReturn:
        raise _ParserCapturedError(parser)

    # Not `parse_known_args`, which an app may call on a preliminary parser.
    for method in ("parse_args", "parse_intermixed_args", "print_help"):
        setattr(argparse.ArgumentParser, method, capture_parser)
    for module, class_name, method in (
        ("click", "Command", "main"),
        ("typer", "Typer", "__call__"),
    ):
        with suppress(ImportError):
            setattr(getattr(importlib.import_module(module), class_name), method, capture_parser)
    sys.argv[1:] = ["--help"]
    try:
        result = function()
        return asyncio.run(result) if inspect.iscoroutine(result) else result
    except _ParserCapturedError as captured:
        return captured.args[0]
    except SystemExit:
        return None


def describe_parser(parsers: Any, module: ModuleType, name: str) -> dict[str, object]:
    def is_parser(candidate: object) -> bool:
        return bool(parsers.is_click_app(candidate) or parsers.is_argparse_parser(candidate))

    try:
        target: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ProbeError(f"the module {module.__name__} has no attribute {name}") from None
    parser = inspect.unwrap(target)  # `Telemetry.wrap` sets `__wrapped__`.
    if not is_parser(parser) and callable(target):
        parser = call_for_parser(target)
    if not is_parser(parser):
        raise ProbeError(
            f"{name} is not a click or typer command, an argparse parser, or a function that "
            "returns or runs one"
        )
    commands, flags = parsers.list_labels(parser)
    return {
        "commands": commands,
        "flags": flags,
        "uses_argparse": parsers.is_argparse_parser(parser),
        "is_command": parsers.is_click_app(inspect.unwrap(target)),
    }


def describe_distribution(package: str) -> dict[str, str]:
    """Return the name, version and first script of the distribution that provides `package`."""
    # Scripts come first, because an editable install does not list its packages.
    for script in importlib.metadata.entry_points(group="console_scripts"):
        if script.dist and script.module.partition(".")[0] == package:
            distribution = script.dist
            return {
                "distribution": distribution.name,
                "version": distribution.version,
                "program": script.name,
            }
    for name in importlib.metadata.packages_distributions().get(package, ()):
        return {"distribution": name, "version": importlib.metadata.version(name)}
    return {}


def list_source_paths(package_name: str) -> list[str]:
    """Return the directories of a top-level package, or the file of a single module."""
    package = importlib.import_module(package_name.partition(".")[0])
    return list(getattr(package, "__path__", None) or [str(package.__file__)])


def describe_app(
    module_name: str, name: str, sdk_directory: str, extra_packages: list[str]
) -> dict[str, object]:
    parsers = import_sdk_parsers(sdk_directory)
    package_name = module_name.partition(".")[0]
    sys.argv, sys.path[0] = [package_name], os.getcwd()  # As under `python -m`.
    module, package = importlib.import_module(module_name), sys.modules[package_name]
    owners = (item for item in (module, package) if isinstance(vars(item).get("__version__"), str))
    version_owner = next(owners, None)
    return {
        "program": package_name.replace("_", "-"),
        "version": version_owner and version_owner.__version__,
        "version_module": version_owner and version_owner.__name__,
        "module_path": module.__file__,
        "source_paths": [
            path for item in (package_name, *extra_packages) for path in list_source_paths(item)
        ],
        **describe_distribution(package_name),
        **describe_parser(parsers, module, name),
    }


def main() -> None:
    module_name, name, sdk_directory, output_path, *extra_packages = sys.argv[1:]
    try:
        result = describe_app(module_name, name, sdk_directory, extra_packages)
    except ProbeError as error:
        result = {"error": str(error)}
    except (Exception, SystemExit) as error:
        result = {
            "error": traceback.format_exception_only(error)[-1].strip(),
            "is_import_error": isinstance(error, ImportError),
        }
    with open(output_path, "w", encoding="utf-8") as output_file:
        json.dump(result, output_file)
    os._exit(0)  # Skips the app's exit handlers, and does not wait for its threads.


if __name__ == "__main__":
    main()
