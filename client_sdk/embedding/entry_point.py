"""Wraps a tool's entry point, so that each call is recorded as a run."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import update_wrapper
from types import CoroutineType

from ..crash_sites import get_module_name, get_package_name
from ..typing_shim import Any
from .parsers.click_parser import list_callbacks
from .parsers.labels import is_click_app
from .recorder import RunRecorder
from .run import Run

_CO_COROUTINE = 0x80  # inspect.CO_COROUTINE. Importing `inspect` would slow start-up.

# Takes the command line, or None for `sys.argv`, and whether the entry point is a click app.
RecorderFactory = Callable[[Sequence[str] | None, bool], RunRecorder]


class _ClickAppProxy:
    """Stands in for a click command or a `Typer`, so that plugins and tests can still use it."""

    def __init__(self, app: Any, create_recorder: RecorderFactory) -> None:
        update_wrapper(self, app, updated=())
        self._app, self._create_recorder = app, create_recorder

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        command_line = arguments[0] if arguments else options.get("args")
        with self._create_recorder(command_line, True) as run:
            return _set_status(run, self._app(*arguments, **options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_app"), name)


def wrap_entry_point(
    main: Callable[..., Any], create_recorder: RecorderFactory
) -> Callable[..., Any]:
    if is_click_app(main):
        return _ClickAppProxy(main, create_recorder)

    async def await_result(result: Awaitable[object], recorder: RunRecorder) -> object:
        with recorder as run:
            return _set_status(run, await result)

    def call_main(*arguments: Any, **options: Any) -> Any:
        recorder = create_recorder(None, False)
        with recorder as run:
            result = main(*arguments, **options)
            if isinstance(result, CoroutineType):
                recorder.extend_run()
                return await_result(result, recorder)
            return _set_status(run, result)

    async def await_main(*arguments: Any, **options: Any) -> Any:
        return await call_main(*arguments, **options)

    is_async = getattr(getattr(main, "__code__", None), "co_flags", 0) & _CO_COROUTINE
    return update_wrapper(await_main if is_async else call_main, main, updated=())


def list_entry_point_packages(main: object) -> set[str]:
    """Return the top-level packages that define `main` or, in a click app, its callbacks."""
    functions = list_callbacks(main) if is_click_app(main) else [getattr(main, "func", main)]
    modules = (sys.modules.get(getattr(function, "__module__", "")) for function in functions)
    return {get_package_name(get_module_name(vars(module))) for module in modules if module}


def _set_status(run: Run, result: object) -> object:
    """Use `result` as the exit status if it is an integer, and return it."""
    if isinstance(result, int) and not isinstance(result, bool):
        run.status = result
    return result
