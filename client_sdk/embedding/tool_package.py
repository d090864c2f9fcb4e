"""Finds a tool's collection files and version from the module that embeds the SDK.

`importlib.resources` and `importlib.metadata` take longer to import than the whole SDK, so they are
loaded only if the package is not an ordinary directory or has no metadata beside it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress

from ..crash_sites import get_module_name, get_package_name
from ..typing_shim import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..collection.collection import CollectionSource


class ToolPackage:
    """The top-level package, or the single module, that has `module_globals`."""

    def __init__(self, module_globals: Mapping[str, Any]) -> None:
        self.name = get_package_name(get_module_name(module_globals))
        self._module_globals = module_globals
        parent_name = getattr(module_globals.get("__spec__"), "parent", "")
        self._is_package = bool(parent_name)
        module_directory = os.path.dirname(module_globals.get("__file__", ""))
        steps = [os.pardir] * parent_name.count(".")
        self._directory = os.path.abspath(os.path.join(module_directory, *steps))

    def find_file(self, file_name: str) -> CollectionSource:
        """Return a file in the package's directory, or beside the single module."""
        if os.path.isdir(self._directory) or not self._is_package:
            return os.path.join(self._directory, file_name)
        from importlib import resources  # The package is in an archive.

        return resources.files(self.name) / file_name

    def find_version(self, distribution: str) -> str | None:
        """Return the version of an installed wheel, else `__version__`, else any metadata's."""
        return (
            self._read_wheel_version(distribution)
            or self._get_version_attribute()
            or _read_metadata_version(distribution)
        )

    def _read_wheel_version(self, distribution: str) -> str | None:
        """Read the name of the `NAME-VERSION.dist-info` directory beside the package."""
        site_directory = os.path.dirname(self._directory) if self._is_package else self._directory
        with suppress(OSError, ValueError):  # ValueError: there is none, or more than one.
            [stem] = (
                name.removesuffix(".dist-info")
                for name in os.listdir(site_directory)
                if name.endswith(".dist-info")
                and is_same_distribution(name.partition("-")[0], distribution)
            )
            return stem.partition("-")[2]
        return None

    def _get_version_attribute(self) -> str | None:
        package_globals = getattr(sys.modules.get(self.name), "__dict__", {})
        versions = (names.get("__version__") for names in (self._module_globals, package_globals))
        return next((version for version in versions if isinstance(version, str)), None)


def is_same_distribution(left: str, right: str) -> bool:
    """Compare two names as installers do, ignoring case and the kind of separator."""
    return len({name.lower().replace("-", "_").replace(".", "_") for name in (left, right)}) == 1


def _read_metadata_version(distribution: str) -> str | None:
    with suppress(Exception):  # It is not installed, or its metadata is corrupt.
        from importlib import metadata

        return metadata.version(distribution)
    return None
