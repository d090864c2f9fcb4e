"""`twocoins forget`: delete a collection's reports."""

from datetime import datetime

import click

from aggregator.formatting import format_count
lazy from aggregator.storage.catalog import Catalog
lazy from aggregator.storage.store import Store

from ..options import db_option
from ..output import print_wrapped


@click.command()
@click.argument("name")
@db_option
@click.option(
    "--day",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="YYYY-MM-DD",
    help="Only the reports that arrived on this day (UTC).",
)
@click.option("--yes", "-y", "is_confirmed", is_flag=True, help="Do not ask for confirmation.")
def forget(name: str, db: str, day: datetime | None, is_confirmed: bool) -> None:
    """Permanently remove a collection's reports, after confirmation.

    Without --day this also frees the name for other settings.
    """
    store = Store(db, create=False)
    with store.begin_transaction() as tx:
        revisions = Catalog().get_revisions(tx, name).values()
        report_count = sum(tx.get_report_counts(name, by=()).values())
    iso_day, scope = None, f"of {name}"
    if day:
        iso_day = day.date().isoformat()
        scope += f" that arrived on {iso_day}"
        report_count = store.count_uploads(name, iso_day)
        if not report_count and not store.count_uploads(name, iso_day, "headcount"):
            raise click.ClickException(
                f"there are no reports {scope}; --day is the day of arrival, in UTC"
            )
    if not is_confirmed:
        question = f"Remove {format_count(report_count, 'report')} {scope} permanently?"
        click.confirm(question, abort=True)
    removed_count = store.delete_reports(name, iso_day)
    print_wrapped(f"Removed {format_count(removed_count, 'report')} {scope}.")
    can_remove_all = all(revision.trust_model.exposes_reports for revision in revisions)
    if day and not can_remove_all and removed_count < report_count:
        print_wrapped("The others are already in a batch, which cannot be undone.")
