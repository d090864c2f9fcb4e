"""The `demo` command."""

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import click

from aggregator.formatting import format_count
from client_sdk.collection.consent_text import get_privacy_paragraphs
lazy from aggregator.tabular.population import Population
lazy from simulations.demo import run
lazy from simulations.demo.strategy import get_demo_strategy

from ..options import (
    CSV_FILE,
    check_columns,
    column_option,
    format_option,
    parse_count,
    privacy_options,
)
from ..output import (
    OutputRow,
    format_interval,
    format_number,
    format_row_label,
    print_data,
    print_derived_p,
    print_table,
    print_wrapped,
    show_progress,
)
from .simulation_options import helper_option, read_csv_population, resolve_collection_options


@click.command()
@click.argument("csv", type=CSV_FILE, required=False)
@privacy_options
@helper_option
@column_option
@click.option(
    "--devices",
    type=parse_count,
    metavar="N",
    help="How many to generate, without a CSV.  [default: 50,000, or 1,000 with a helper]",
)
@click.option("--keep", is_flag=True, help="Add a synthetic year, and leave the dashboard up.")
@format_option
def demo(
    csv: str | None,
    p: float | None,
    epsilon: float | None,
    collection: str | None,
    helper: bool,
    columns: tuple[str, ...],
    devices: float | None,
    keep: bool,
    format_: str,
) -> None:
    """Watch noisy reports add up to true rates.

    Starts an aggregator and has a synthetic population, or the rows of CSV, report to it over
    HTTP. The default privacy is --epsilon 2. With --helper it also starts a helper.
    """
    check_columns(csv, columns)
    if csv and devices is not None:
        raise click.ClickException("the CSV's rows are the devices; drop --devices")
    if csv:
        population = read_csv_population(csv, columns, p, epsilon, collection, helper)
    else:
        default = run.build_default_collection()
        resolved = resolve_collection_options(p, epsilon, collection, helper, default=default)
        population = run.generate_population(resolved, devices)
    # Convert SIGTERM to SystemExit, so that the servers and their files are cleaned up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with run.start_demo(population, serve_history=keep) as running_demo:
        with show_progress("Reporting") as progress:
            rows = running_demo.collect_estimates(progress)
        if format_ == "table":
            _print_results(population, rows, "device" if csv else "synthetic device")
        else:
            print_data(format_, rows, {"estimates": rows})
        if keep:
            _serve_dashboard(running_demo, err=format_ != "table")


def _serve_dashboard(running_demo: run.Demo, *, err: bool) -> None:
    with show_progress("Generating a synthetic year") as progress:
        running_demo.load_history(progress)
    if hint := get_demo_strategy(running_demo.population.collection).history_hint:
        print_wrapped(f"\n{hint}", err=err)
    with suppress(KeyboardInterrupt):
        click.echo(f"\nDashboard: {running_demo.create_sign_in_url()}", err=err)
        click.echo(f"Token: {running_demo.connection.token}\nPress Ctrl-C to stop.", err=err)
        while True:
            time.sleep(3600)


def _print_results(population: Population, rows: Sequence[OutputRow], noun: str) -> None:
    collection, client_count = population.collection, min(run.REAL_CLIENT_COUNT, len(population))
    strategy = get_demo_strategy(collection)
    print_wrapped(
        f"{format_count(len(population), noun)} reported to an aggregator over HTTP: "
        f"{client_count} through real Clients"
        f"{strategy.describe_upload(len(population) > client_count)}\n"
    )
    _print_comparison(rows, strategy.observed_data)
    consent_text = "\n\n".join(get_privacy_paragraphs(collection)[:2])
    print_wrapped(f"\nWhat each user is told:\n\n{consent_text}")
    print_derived_p(collection)


def _print_comparison(rows: Sequence[OutputRow], observed_data: str) -> None:
    coverage = [bool(row["reports"]) and _covers_true_value(row) for row in rows]
    table = [
        [
            format_row_label(row),
            *(format_number(row[key]) for key in ("true", "noisy", "estimate")),
            format_interval(row),
            "yes" if is_covered else "no",
        ]
        for row, is_covered in zip(rows, coverage, strict=True)
    ]
    print_table(["attribute", "true", "noisy", "estimate", "95% interval", "holds truth"], table)
    print_wrapped(
        f"\nThe aggregator saw only the noisy {observed_data}, and removed their known bias. "
        f"{sum(coverage)} of {len(rows)} intervals hold the true value; on average at least 95% do."
    )


def _covers_true_value(row: OutputRow) -> bool:
    low, true_value, high = row["low"], row["true"], row["high"]
    if true_value is None:  # A quantile in the last bucket is unbounded above.
        return high is None
    return (low is None or low <= true_value) and (high is None or true_value <= high)
