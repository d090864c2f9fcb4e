"""The command group. A command's module is imported only when the command is used."""

from collections import UserDict
from importlib import import_module
from typing import Any

import click

lazy from aggregator.errors import InputError
lazy from client_sdk import CollectionError

# Each command's line in --help, in the order in which a new user needs them.
_SUMMARIES = {
    "demo": "Watch noisy reports add up to true rates.",
    "init": "Write a commented collection file.",
    "sync": "Update collection files from a tool's source.",
    "renew": "Write the file that continues a collection after it ends.",
    "explain": "Say in plain words what a collection sends and costs.",
    "resolve": "Print a collection's mechanism parameters as JSON.",
    "plan": "Find the users, margin or privacy from the other two.",
    "simulate": "Measure the error at several settings of p and ε.",
    "serve": "Run the aggregator for these collection files.",
    "check": "Test the URL, the served revision and the helper.",
    "show": "Print a collection's estimates from the database.",
    "publish": "Write a public page and tables that hide each device.",
    "forget": "Permanently remove a collection's reports.",
    "keygen": "Write a new private key for an aggregator or a helper.",
    "helper": "Run the second server, for other people's collections.",
    "janus-task": "Print the tasks that make Janus a collection's helper.",
    "randomize": "Turn a CSV of true answers into noisy ones.",
    "estimate": "Turn a CSV of noisy answers into true rates.",
    "audit": "Measure the privacy loss of the real samplers.",
    "attack": "Show what an attacker learns or distorts.",
}


class _LazyCommands(UserDict[str, Any]):
    """Maps each name to the function of that name in its module of `twocoins.commands`."""

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        identifier = name.replace("-", "_")
        return getattr(import_module(f".commands.{identifier}", __package__), identifier)


class _CommandGroup(click.Group):
    """Reports an expected exception as a one-line error, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (CollectionError, InputError) as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            raise click.ClickException(message) from None
        except MemoryError:
            raise click.ClickException("there is not enough memory for a job this size") from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # Not sorted.

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))


@click.group(
    cls=_CommandGroup,
    commands=_LazyCommands(_SUMMARIES),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="twocoins")
def cli() -> None:
    """Telemetry that can't spy. Start with `twocoins demo`."""
