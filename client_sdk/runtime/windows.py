"""Keeps state outside AppData under Microsoft Store Python.

That build redirects new files under AppData to a private copy for each minor version, so each
upgrade of Python would otherwise look like a new device with a new budget.
"""

import os
import sys
from contextlib import suppress
from glob import escape, glob

_STORE_PACKAGE = "PythonSoftwareFoundation.Python."


def resolve_state_directory(app_data: str, name: str) -> str:
    """Return the directory for collection `name`, first moving its state out of `app_data`."""
    default_directory = os.path.join(app_data, "twocoins")
    home_directory = os.path.join(os.path.expanduser("~"), ".twocoins")
    if _list_state_files(home_directory, name):
        return home_directory  # Other builds of Python share the state once it has moved.
    if _STORE_PACKAGE not in sys.base_prefix:
        return default_directory
    packages = os.path.join(escape(app_data), "Packages", f"{_STORE_PACKAGE}*")
    directories = [*glob(os.path.join(packages, "LocalCache", "Local", "twocoins"))]
    candidates = [_list_state_files(path, name) for path in [*directories, default_directory]]
    with suppress(OSError):
        newest = max(candidates, key=lambda paths: max(map(os.path.getmtime, paths), default=0))
        for path in newest:
            os.makedirs(home_directory, 0o700, exist_ok=True)
            os.replace(path, os.path.join(home_directory, os.path.basename(path)))
    return home_directory


def _list_state_files(directory: str, name: str) -> list[str]:
    """List the ledger first: if it is in use and can't be moved, nothing else is moved."""
    prefix = escape(os.path.join(directory, name))
    return sorted(glob(f"{prefix}.sqlite*")) + glob(f"{prefix}.choice")
