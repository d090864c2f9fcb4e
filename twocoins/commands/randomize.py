"""The `randomize` command."""

import sys

import click

from aggregator.formatting import format_count
lazy from aggregator.tabular.population import BlankPolicy, from_csv
lazy from aggregator.tabular.randomizing import write_randomized_csv

from ..options import CSV_FILE, column_option, privacy_options, read_privacy
from ..output import print_wrapped, show_progress


@click.command()
@click.argument("csv", type=CSV_FILE)
@privacy_options
@column_option
@click.option(
    "--blank",
    type=click.Choice(["no", "skip"]),
    help="What a blank answer means; required if the file has one. `no`: a no, or the "
    "attribute's default, which is randomized. `skip`: no answer. It stays blank, which shows "
    "who left it.",
)
def randomize(
    csv: str,
    p: float | None,
    epsilon: float | None,
    collection: str | None,
    columns: tuple[str, ...],
    blank: BlankPolicy | None,
) -> None:
    """Turn a CSV of true answers into noisy ones.

    A row is a device and a column an attribute. The rows are printed shuffled, with no column
    that was not randomized, except a collection's segments.
    """
    privacy = read_privacy(p, epsilon, collection)
    with show_progress("Reading") as progress:
        population = from_csv(csv, privacy, columns, progress, blank=blank)
    with show_progress("Randomizing") as progress:
        write_randomized_csv(population, sys.stdout, progress, blank or "no")
    resolved = population.collection
    rows, answers = (
        format_count(len(population), "row"),
        format_count(len(resolved.attributes), "answer"),
    )
    print_wrapped(
        f"Randomized {rows} of {answers}, each row at a cost of ε = {resolved.epsilon:.5g}.",
        err=True,
    )
    if not resolved.trust_model.exposes_reports:
        print_wrapped(
            f"That is the cost of randomized response alone. The file's budget of "
            f"{resolved.budget:g} holds only for reports that are split between its two servers, "
            "and these rows are not.",
            err=True,
        )
