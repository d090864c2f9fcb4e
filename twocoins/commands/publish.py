"""The `publish` command."""

import click

from aggregator.formatting import format_count
lazy from aggregator.publish.publisher import publish_collection

from ..options import db_option
from ..output import print_wrapped, show_progress


@click.command()
@click.argument("name")
@db_option
@click.option(
    "--out",
    "output_directory",
    required=True,
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="The output directory. Other files in it are kept.",
)
@click.option(
    "--epsilon",
    default=2.0,
    show_default=True,
    help="One device's privacy loss, presence included, for each newly measured period.",
)
@click.option("--again", is_flag=True, help="Measure a `once` collection again, and spend ε again.")
def publish(name: str, db: str, output_directory: str, epsilon: float, again: bool) -> None:
    """Write a public page and tables, with noise that hides each device.

    Each finalized period is measured once. Publishing it again gives the same estimates, and spends
    nothing.
    """
    with show_progress("Publishing") as on_progress:
        result = publish_collection(
            name, db, output_directory, epsilon=epsilon, again=again, on_progress=on_progress
        )
    published = format_count(len(result.published_periods), "period")
    measured = result.measured_count or "none"
    print_wrapped(f"Wrote {published} to {output_directory}, {measured} of them newly measured.")
    print_wrapped(f"All that is published of {name} costs one device ε = {result.epsilon:.5g}.")
    if result.deferred_periods:
        print_wrapped(
            f"No ε is spent until a batch is aggregated: {', '.join(result.deferred_periods)}. "
            "A batch needs 100 reports and a running `serve`; the Health page shows its progress."
        )
    if result.published_periods and not result.has_estimates:
        print_wrapped(
            "The published periods have too few reports for an estimate of any attribute. Their ε "
            "is spent, since skipping them would reveal how few devices reported."
        )
    if result.next_measurement:
        period, day = result.next_measurement
        print_wrapped(f"The next period, {period}, can be published from {day}.")
    if result.withdrawn_periods:
        withdrawn = format_count(len(result.withdrawn_periods), "period")
        print_wrapped(
            f"`forget` has removed the tables of {withdrawn}. Only a `once` collection can be "
            "measured again, with --again."
        )
