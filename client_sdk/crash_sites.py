"""The definition of a crash site, `VERSION module:qualname`, for devices and for `twocoins sync`.

A site depends only on the app's source, so that every possible one can be listed in advance.
"""

import os
from collections.abc import Container, Iterable, Iterator, Mapping
from types import CodeType

from .collection.collection import VERSION_SEGMENT, Collection
from .privacy.labels import OTHER
from .typing_shim import Any

CRASH_SITE_ATTRIBUTE = "crash_site"


def resolve_version(collections: Iterable[Collection], version: object) -> str:
    """Return `version` as the `version` segments list it, or unchanged if there are none."""
    labels = [
        collection.match_segment_value(VERSION_SEGMENT, version)
        for collection in collections
        if VERSION_SEGMENT in collection.segments
    ]
    if not labels and isinstance(version, str):
        return version
    return next((label for label in labels if label != OTHER), OTHER)


def find_crash_site(version: str, error: BaseException, packages: Container[str]) -> str | None:
    """Return the site of the innermost frame of `error` in `packages`, or None if there is none."""
    site, traceback = None, error.__traceback__
    while traceback:
        code = traceback.tb_frame.f_code
        module_name = get_module_name(traceback.tb_frame.f_globals)
        # Generated code, such as a dataclass's `__init__`, is in no source file.
        if get_package_name(module_name) in packages and not code.co_filename.startswith("<"):
            site = _format_site(version, module_name, code)
        traceback = traceback.tb_next
    return site


def list_crash_sites(version: str, module_name: str, source: str | bytes) -> list[str]:
    """Return every site in one module's `source`, without running it. Raises SyntaxError."""
    module_code = compile(source, module_name, "exec", dont_inherit=True)
    sites = (_format_site(version, module_name, code) for code in _walk_code(module_code))
    return list(dict.fromkeys(sites))


def get_module_name(module_globals: Mapping[str, Any]) -> str:
    """Return the name under which a module is imported, even if it is running as `__main__`."""
    name = str(module_globals.get("__name__"))
    if name != "__main__":
        return name
    if spec := module_globals.get("__spec__"):
        return str(spec.name)
    return os.path.splitext(os.path.basename(module_globals.get("__file__") or name))[0]


def get_package_name(module_name: str) -> str:
    """Return the top-level package of a module."""
    return module_name.partition(".")[0]


def _format_site(version: str, module_name: str, code: CodeType) -> str:
    """Omit anonymous scopes, such as comprehensions: Python versions differ in which exist."""
    scopes = code.co_qualname.split(".")
    names = [name for name in scopes if not name.startswith("<") and name != "__annotate__"]
    return f"{version} {module_name}:{'.'.join(names) or '<module>'}"


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)
