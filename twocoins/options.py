"""Options that several commands share, and loaders for the values that they name."""

import re
from collections.abc import Callable
from typing import Any

import click

from client_sdk import Collection, CollectionError
lazy from aggregator.attribute_types import check_names
lazy from aggregator.tabular.population import Population, from_csv
lazy from aggregator.tabular.privacy_parameters import Odds, Privacy

from .output import print_wrapped, show_progress

EXISTING_FILE = click.Path(exists=True, dir_okay=False)


class _CsvPath(click.Path):
    """A path that rejects a collection file with a hint."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value).endswith(".toml"):
            self.fail(f"this takes a CSV; for a collection file, write --collection {value}")
        return super().convert(value, param, ctx)


def parse_count(text: str) -> float:
    """Parse a count such as 10000, 10,000 or 1e4."""
    try:
        return float(re.sub(r"(?<=\d),(?=\d{3}(,|$))", "", str(text)))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number, such as 10000") from None


class _FractionType(click.types.FloatParamType):
    """A float that may be written as a fraction."""

    name = "number"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        numerator, slash, denominator = str(value).partition("/")
        try:
            return float(numerator) / float(denominator) if slash else float(numerator)
        except ValueError, ZeroDivisionError:
            self.fail(f"{value!r} is not a number, such as 0.75 or 2/3")


FRACTION = _FractionType()
P_HELP = (
    "The probability of reporting the true answer. Otherwise the answer is random, so (1+p)/2 of "
    "answers are true."
)
CSV_FILE = _CsvPath(exists=True, dir_okay=False, allow_dash=True)

format_option = click.option(
    "--format",
    "format_",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    help="The output format.  [default: table]",
)
column_option = click.option(
    "--column", "columns", multiple=True, metavar="NAME", help="Only this column. Repeatable."
)
confidence_option = click.option(
    "--confidence", default=0.95, show_default=True, help="The confidence level of intervals."
)
candidate_option = click.option(
    "--candidate",
    "candidates",
    multiple=True,
    metavar="TEXT",
    help="Count this text, instead of the file's candidates. Repeatable.",
)
devices_option = click.option(
    "--devices", type=parse_count, metavar="N", help="Consenting devices active in a period."
)
margin_option = click.option(
    "--margin", type=float, help="The half-width of the 95% interval: 0.02 is ±2 points."
)
seed_option = click.option("--seed", type=click.IntRange(0), metavar="N", help="The random seed.")
db_option = click.option(
    "--db",
    default="twocoins.db",
    envvar="TWOCOINS_DB",
    show_default=True,
    show_envvar=True,
    help="A SQLite file, or a postgresql:// URL.",
)


def environment_option[F: Callable[..., Any]](
    flag: str, default: object, help_text: str, **settings: Any
) -> Callable[[F], F]:
    """Return an option that falls back to a variable: TWOCOINS_RATE_LIMIT for --rate-limit."""
    variable = "TWOCOINS_" + flag.lstrip("-").replace("-", "_").upper()
    settings |= {"show_default": True, "show_envvar": True}
    return click.option(flag, default=default, envvar=variable, help=help_text, **settings)


def privacy_options[F: Callable[..., Any]](command: F) -> F:
    """Add --p, --epsilon and --collection, the arguments of `read_privacy`."""
    for option in (
        click.option(
            "--collection", type=EXISTING_FILE, help="Use this collection file's mechanisms."
        ),
        click.option("--epsilon", type=float, help="The privacy loss of one report."),
        click.option("--p", type=FRACTION, help=P_HELP),
    ):
        command = option(command)
    return command


def app_options[F: Callable[..., Any]](command: F) -> F:
    """Add --app, --python and --app-version, the arguments of `inspect_app`."""
    for option in (
        click.option("--app-version", metavar="VERSION", help="Overrides the app's own version."),
        click.option(
            "--python",
            metavar="PATH",
            help="The app's interpreter.  [default: that of ./.venv or the active environment]",
        ),
        click.option(
            "--app",
            "app_reference",
            metavar="MODULE:NAME",
            help="A click or typer command, an argparse parser, or a function that returns or "
            "runs one.",
        ),
    ):
        command = option(command)
    return command


def load_collection(path: str) -> Collection:
    """Load a collection file, and check that the aggregator could serve it."""
    collection = Collection.load(path)
    try:
        check_names(collection)
    except CollectionError as error:
        raise CollectionError(f"{path}: {error}") from None
    return collection


def read_privacy(
    p: float | None, epsilon: float | None, collection: str | None, default: Privacy | None = None
) -> Privacy:
    """Return the privacy parameters of the one option that is set, or else `default`."""
    set_options = [value for value in (p, epsilon, collection) if value is not None]
    if default and not set_options:
        return default
    if len(set_options) != 1:
        raise click.ClickException("give exactly one of --p, --epsilon and --collection")
    if collection:
        return load_collection(collection)
    parameter = Odds("p", p) if p is not None else Odds("epsilon", epsilon or 0)
    parameter.validate_value()
    return parameter


def read_population(csv: str, privacy: Privacy, columns: tuple[str, ...]) -> Population:
    """Read true answers for a simulation. A blank cell means that nothing was recorded."""
    with show_progress("Reading") as update_progress:
        population = from_csv(csv, privacy, columns, update_progress)
    if population.blanks:
        print_wrapped("Blank answers are taken as no, or as the attribute's default.", err=True)
    return population


def check_columns(csv: str | None, columns: tuple[str, ...]) -> None:
    if columns and not csv:
        raise click.ClickException("--column picks from a CSV; name one")
