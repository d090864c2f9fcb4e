"""The `simulate` command."""

from collections.abc import Sequence

import click

from client_sdk import Collection
lazy from aggregator.tabular.population import Population
lazy from aggregator.tabular.privacy_parameters import Odds
lazy from simulations.html_report import write_html_report
lazy from simulations.planning.settings import DEFAULT_PRIVACY
lazy from simulations.trials import simulation, summary

from ..options import (
    CSV_FILE,
    EXISTING_FILE,
    FRACTION,
    P_HELP,
    check_columns,
    column_option,
    devices_option,
    format_option,
    margin_option,
    seed_option,
)
from ..output import OutputRow, print_data, print_table, print_wrapped, show_progress
from .simulation_options import helper_option, read_csv_population, resolve_collection_options


@click.command()
@click.argument("csv", type=CSV_FILE, required=False)
@click.option("--p", type=FRACTION, multiple=True, help=f"{P_HELP} Repeatable.")
@click.option("--epsilon", type=float, multiple=True, help="Try this ε. Repeatable.")
@click.option(
    "--collection", type=EXISTING_FILE, help="Take the attributes and pacing from this file."
)
@helper_option
@column_option
@click.option("--attributes", type=int, help="How many yes/no ones to generate.  [default: 8]")
@devices_option
@margin_option
@click.option("--trials", type=int, help="At each setting.  [default: up to 2,000]")
@click.option("--compare", is_flag=True, help="Show the error of two baseline designs instead.")
@seed_option
@click.option("--report", type=click.Path(dir_okay=False), help="Write an HTML page of plots.")
@format_option
def simulate(
    csv: str | None,
    p: tuple[float, ...],
    epsilon: tuple[float, ...],
    collection: str | None,
    helper: bool,
    columns: tuple[str, ...],
    attributes: int | None,
    devices: int | None,
    margin: float | None,
    trials: int | None,
    compare: bool,
    seed: int | None,
    report: str | None,
    format_: str,
) -> None:
    """Measure the error at several settings of p and ε.

    Each trial samples --devices (by default 10,000) from a synthetic population. With a CSV of
    true answers, its own rows report in each trial, unless you give --devices.
    """
    population = _resolve_population(csv, columns, collection, helper, attributes)
    sweep = [*(Odds("p", value) for value in p), *(Odds("epsilon", value) for value in epsilon)]
    with show_progress("Simulating") as progress:
        result = simulation.simulate(
            population,
            sweep,
            devices=devices,
            margin=margin,
            trials=trials,
            seed=seed,
            progress=progress,
        )
    if compare:
        _print_comparison(result, simulation.compare(result, trials, seed), format_)
    else:
        _print_simulation(result, format_, show_hint=not report and not margin)
    if report:
        write_html_report(result, report, seed)
        print_wrapped(f"\nWrote {report}.", err=format_ != "table")


def _resolve_population(
    csv_path: str | None,
    columns: tuple[str, ...],
    collection_path: str | None,
    use_helper: bool,
    attribute_count: int | None,
) -> Population | Collection:
    check_columns(csv_path, columns)
    if attribute_count is not None and (csv_path or collection_path):
        raise click.ClickException("the file already has its attributes; drop --attributes")
    if csv_path:
        return read_csv_population(csv_path, columns, None, None, collection_path, use_helper)
    if attribute_count is None and not collection_path:
        attribute_count = simulation.DEFAULT_ATTRIBUTE_COUNT
    return resolve_collection_options(
        None, None, collection_path, use_helper, attribute_count, DEFAULT_PRIVACY
    )


def _print_simulation(result: simulation.Simulation, format_: str, *, show_hint: bool) -> None:
    if format_ != "table":
        print_data(format_, [setting.to_dict() for setting in result.results], result.to_dict())
        return
    print_wrapped(summary.describe_setup(result) + "\n")
    for header, *rows in summary.build_tables(result):
        print_table(header, rows)
        click.echo()
    print_wrapped("\n\n".join(summary.describe_results(result)))
    if show_hint:
        print_wrapped(
            "\nNext, add --margin 0.02 to pick a setting, or --report plots.html to see plots."
        )


def _print_comparison(
    result: simulation.Simulation, rows: Sequence[OutputRow], format_: str
) -> None:
    if format_ != "table":
        print_data(format_, rows, {"comparison": rows})
        return
    print_wrapped(summary.describe_setup(result) + "\n")
    keys = ["error", "split", "one", "gain"]
    table = [[f"{row['epsilon']:g}", *summary.format_metrics(row, keys)] for row in rows]
    print_table(["epsilon", "error", "if ε is split", "if one is asked", "gain"], table)
    print_wrapped(
        "\nGain is how many times lower the squared error is than the better of the other two."
    )
