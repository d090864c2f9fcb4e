"""Lists the crash sites of an app's packages, by the SDK's definition."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from client_sdk.crash_sites import list_crash_sites

from .typed_module import GENERATED_DOCSTRING


def collect_crash_sites(source_paths: Iterable[Path], version: str) -> list[str]:
    """Return the sites under `source_paths`, each of which is a top-level package or module."""
    sites = []
    for source_path in source_paths:
        for module_name, path in _walk_modules(source_path):
            source = path.read_bytes()
            if GENERATED_DOCSTRING.encode() in source:
                continue  # `sync --types` writes it after this scan, and its functions never raise.
            # A file that does not compile, such as a template, can have no frame.
            with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
                sites += list_crash_sites(version, module_name, source)
    return list(dict.fromkeys(sites))


def _walk_modules(source_path: Path) -> Iterator[tuple[str, Path]]:
    """Yield the dotted name and the file of each module."""
    for path in sorted(source_path.rglob("*.py")) if source_path.is_dir() else [source_path]:
        parts = path.relative_to(source_path.parent).with_suffix("").parts
        yield ".".join(parts).removesuffix(".__init__"), path
