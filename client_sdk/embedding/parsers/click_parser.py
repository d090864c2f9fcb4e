"""The click and typer integration."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ...privacy.labels import OTHER
from ...runtime.import_watcher import ImportWatcher
from ...typing_shim import Any
from .labels import (
    CLICK_CORE_MODULES,
    CommandNode,
    CommandPath,
    FlagSpellings,
    is_instance,
    order_spellings,
)


def walk_commands(app: Any, path: CommandPath = (), parent: Any = None) -> Iterator[CommandNode]:
    is_typer = is_instance(app, "typer.main", "Typer")
    command = sys.modules["typer.main"].get_command(app) if is_typer else app
    settings = command.context_settings | {"info_name": command.name, "parent": parent}
    context = command.context_class(command, **settings)
    flags = [flag for parameter in command.get_params(context) for flag in _list_flags(parameter)]
    yield CommandNode(path, _is_runnable(command), flags)
    for name in command.list_commands(context) if _is_group(command) else ():
        subcommand = command.get_command(context, name)
        if subcommand and name == _get_command_name(context, name, subcommand):
            yield from walk_commands(subcommand, (*path, name), context)


def list_callbacks(app: Any) -> list[object]:
    """Return the functions of the top-level commands, whose modules belong to the app."""
    if is_instance(app, "typer.main", "Typer"):
        commands = [app.registered_callback, *app.registered_commands]
    else:
        commands = [app]
    return [command.callback for command in commands if command and command.callback]


class ClickObserver:
    """While it is started, observes the first invocation of a click command.

    It hooks the real parse, because a second one would run the tool's lazy loaders twice, and would
    miss a default command.

    Attributes:
        error: The exception that ended the command, before click turned it into an exit status.
    """

    def __init__(
        self,
        on_parse: Callable[[list[CommandPath], list[FlagSpellings]], None],
        expected_arguments: Sequence[str] | None,
    ) -> None:
        """`expected_arguments` tell the tool's own command from one that it calls in-process."""
        self.error: BaseException | None = None
        self._on_parse, self._expected_arguments = on_parse, expected_arguments
        self._paths: dict[Any, CommandPath] = {}  # By context.
        self._flags: list[FlagSpellings] = []
        self._has_started_root = False
        self._originals: list[tuple[type, str, Any]] = []
        self._commands: list[CommandPath] = []
        self._is_parsing = self._has_pending_parse = False
        self._import_watcher = ImportWatcher(CLICK_CORE_MODULES, self._install_hooks)

    def start(self) -> None:
        """Hook click now, or when the tool first imports it."""
        self._import_watcher.start()

    def stop(self) -> None:
        self._import_watcher.stop()
        while self._originals:
            setattr(*self._originals.pop())
        if self._has_pending_parse:  # The run ended in a group, for example at a usage error.
            is_unknown = self._commands == [()] and bool(self._paths)
            self._on_parse([(OTHER,)] if is_unknown else self._commands, self._flags)

    def _install_hooks(self, module: Any) -> None:
        hooks: dict[str, Callable[..., Any]]
        hooks = {"make_context": self._make_context, "make_parser": self._make_parser}
        with suppress(AttributeError, StopIteration):  # An unknown version is not observed.
            for name, hook in hooks.items():
                owner = next(base for base in module.Command.__mro__ if name in vars(base))
                self._originals.append((owner, name, vars(owner)[name]))
                setattr(owner, name, _bind_hook(hook, vars(owner)[name]))

    def _make_context(
        self,
        original: Any,
        command: Any,
        info_name: Any,
        args: Any,
        parent: Any = None,
        **extra: Any,
    ) -> Any:
        path = None
        with suppress(Exception):  # It may call the tool's own `list_commands`.
            path = self._resolve_path(command, info_name, args, parent)
        if path is None:
            return original(command, info_name, args, parent=parent, **extra)
        self._is_parsing = True
        self._commands = [known for known in self._commands if known != path[:-1]] + [path]
        try:
            context = original(command, info_name, args, parent=parent, **extra)
            self._paths[context] = path
            if not path:
                context.call_on_close(self._save_error)
            return context
        except BaseException:  # For example, Ctrl-C at an option's prompt.
            self._save_error()
            raise
        finally:
            self._is_parsing, self._has_pending_parse = False, not _is_runnable(command)
            if not self._has_pending_parse:
                self._on_parse(self._commands, self._flags)

    def _resolve_path(self, command: Any, name: Any, args: Any, parent: Any) -> CommandPath | None:
        """Return None for a command outside the observed invocation."""
        if parent in self._paths:
            return *self._paths[parent], _get_command_name(parent, name, command)
        if parent or self._has_started_root or self._expected_arguments not in (None, list(args)):
            return None
        self._has_started_root = True
        return ()

    def _make_parser(self, original: Any, command: Any, ctx: Any) -> Any:
        parser = original(command, ctx)
        parse_args = parser.parse_args

        def record_flags(args: list[str]) -> Any:
            values, _, parameters = result = parse_args(args)
            for parameter in parameters:
                flags = _list_flags(parameter)
                self._flags += flags[-1:] if values.get(parameter.name) is False else flags[:1]
            return result

        if self._is_parsing:
            parser.parse_args = record_flags
        return parser

    def _save_error(self) -> None:
        self.error = sys.exception()


def _bind_hook(hook: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """Return a method that calls `hook`, with the method that it replaces as the first argument."""
    return lambda *arguments, **options: hook(original, *arguments, **options)


def _is_group(command: Any) -> bool:
    return hasattr(command, "list_commands")


def _is_runnable(command: Any) -> bool:
    return not _is_group(command) or bool(command.invoke_without_command)


def _get_command_name(parent: Any, invoked_name: str, command: Any) -> str:
    """Resolve an alias, an abbreviation or a default to the name that the group lists."""
    registered = getattr(parent.command, "commands", {})
    names = [name for name, candidate in registered.items() if candidate is command]
    if not names:  # The group loads its commands lazily.
        names = [name for name in parent.command.list_commands(parent) if name == invoked_name]
    return str(command.name if command.name in names or not names else names[0])


def _list_flags(parameter: Any) -> list[FlagSpellings]:
    """Return the flag of an option, and its `--no-` form if it has one."""
    if parameter.param_type_name != "option":
        return []
    return [order_spellings(names) for names in (parameter.opts, parameter.secondary_opts) if names]
