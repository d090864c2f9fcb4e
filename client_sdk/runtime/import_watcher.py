"""Notifies of a module's first import, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType, SimpleNamespace

from ..typing_shim import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class ImportWatcher:
    """A meta path finder. While started, it calls `on_import` with each module in `names`."""

    def __init__(self, names: Sequence[str], on_import: Callable[[ModuleType], None]) -> None:
        self._names, self._on_import = names, on_import

    def start(self) -> None:
        """Report the modules that are already imported, and watch for the others."""
        for module in filter(None, map(sys.modules.get, self._names)):
            self._on_import(module)
        sys.meta_path = [self, *sys.meta_path]  # A new list: an import may be iterating the old.

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Return the next finder's spec, with a loader that calls `_execute_module`."""
        if name not in self._names or self not in sys.meta_path:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in finders if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = SimpleNamespace(
                create_module=spec.loader.create_module,
                exec_module=partial(self._execute_module, spec, spec.loader),
            )
        return spec  # type: ignore[no-any-return]

    def _execute_module(self, spec: ModuleSpec, loader: Any, module: ModuleType) -> None:
        module.__loader__ = spec.loader = loader
        loader.exec_module(module)
        if self in sys.meta_path:
            self._on_import(module)
