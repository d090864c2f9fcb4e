"""Measures each finalized period once, and writes the site from the stored measurements."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, date, datetime
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from client_sdk.collection.schedule import Schedule
from client_sdk.privacy.accounting import convert_rho_to_epsilon

from ..errors import InputError
from ..estimation.batching import PeriodStage, get_period_stage, get_settlement_date
from ..noise.gaussian import convert_release_epsilon
from ..query.count_sources import CountSource, create_count_source
from ..storage.catalog import Catalog
from ..storage.publications import PublicationRecord, PublicationStore
from ..storage.store import Store
from .ledger import PublicationLedger
from .measurement import Measurement
from .measurer import create_measurer
from .static_site import PrivacyStatement, prepare_directory, write_site
from .tables import PeriodTable


class PublishResult(NamedTuple):
    """The outcome of one `publish_collection` call."""

    published_periods: list[str]
    withdrawn_periods: list[str]  # Their measurements were deleted by `forget`.
    measured_count: int  # The periods that this call measured.
    epsilon: float  # One device's privacy loss from all measurements of this collection name.
    deferred_periods: list[str]  # Not measured, since a batch has yet to be aggregated.
    has_estimates: bool  # Whether the page shows an estimate of any attribute.
    next_measurement: tuple[str, date] | None  # The next period, and the day on which it is due.


def publish_collection(
    name: str,
    db: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    *,
    epsilon: float = 2.0,
    again: bool = False,
    today: date | None = None,
    on_progress: Callable[[float], object] = lambda fraction: None,
) -> PublishResult:
    """Write index.html, tables.csv, tables.json and the ledger for one collection.

    Args:
        name: The collection's name.
        db: A SQLite path or a PostgreSQL URL.
        output_directory: Where to write. It is created if needed, and other files are kept.
        epsilon: One device's privacy loss for each newly measured period, at δ = 1e-9.
        again: Measure a `once` collection again, and spend `epsilon` again.
        today: The date that decides which periods are finalized. The default is today in UTC.
        on_progress: Called with the completed fraction, after each period.

    Returns:
        The periods that were published, withdrawn and deferred, and the total privacy loss.

    Raises:
        InputError: If an argument is invalid, the collection is unknown, too large or an event
            collection, it changed during the call, or the ledger conflicts with the database.
    """
    rho, directory = convert_release_epsilon(epsilon), Path(output_directory)
    Store(db, create=False)  # Raises if the database does not exist.
    store = Store(db)  # Enables WAL on a restored backup, so that reads and writes can overlap.
    with store.begin_transaction() as tx:
        revisions_by_id = Catalog().get_revisions(tx, name)  # Before `name` is used in a path.
    if any(revision.max_events for revision in revisions_by_id.values()):
        raise InputError(
            f"{name} is an event collection (it has `max_events`), and those can't be published; "
            "read it with `twocoins show` or on the dashboard"
        )
    ledger = PublicationLedger(directory, name)
    ledger.restore_missing(store)

    with store.begin_transaction() as tx:
        source = create_count_source(tx, Catalog().get_revisions(tx, name))
        schedule, catalog_version = source.current.schedule, tx.get_catalog_version()
        if again and schedule.repeats:
            raise InputError(f"{name} repeats, so each period is measured just once; drop --again")
        prepare_directory(directory)  # An unwritable directory must fail before ε is spent.
        periods = _list_finalized_periods(source, today or datetime.now(UTC).date())
        next_rounds = {r.period: r.round + 1 for r in PublicationStore(tx.db).list_records(name)}
        measurer = create_measurer(tx, source)
        pending = measurer.find_deferred_periods()
        due = [period for period in periods if again or period not in next_rounds]
        deferred = [period for period in due if period in pending]
        due = [period for period in due if period not in pending]
        step_count = len(due) + len(periods)
        for step, period in enumerate(due, 1):
            data = measurer.measure_period(period, rho).to_bytes()
            # Commit before releasing, so that only one draw of noise is ever visible.
            with store.begin_transaction("write") as write_tx:
                if write_tx.get_catalog_version() != catalog_version:  # As after `forget`.
                    raise InputError("the database's collections changed meanwhile; publish again")
                round_index = next_rounds.get(period, 0)
                PublicationStore(write_tx.db).add_measurement(name, period, round_index, rho, data)
            on_progress(step / step_count)

    with store.begin_transaction() as tx:
        publications = PublicationStore(tx.db)
        ledger.save_all(publications)  # Before any estimate is released.
        records = publications.list_records(name)
        latest_by_period = {record.period: record for record in records}
        latest = [latest_by_period[period] for period in periods if period in latest_by_period]
        published = [record for record in latest if record.has_measurement]
        withdrawn = [record.period for record in latest if not record.has_measurement]

        def iter_tables() -> Iterator[PeriodTable]:
            for step, record in enumerate(published, len(due) + 1):
                measurement = Measurement.from_bytes(publications.get_measurement(name, record))
                yield PeriodTable(measurement, record.period)
                on_progress(step / step_count)

        epsilon_by_period = {record.period: _round_epsilon(record.rho) for record in published}
        total_epsilon = _round_epsilon(_compute_total_rho(records, schedule, periods))
        statement = PrivacyStatement(epsilon_by_period, total_epsilon, withdrawn)
        revisions = list(source.revisions.values())
        has_estimates = write_site(directory, revisions, statement, iter_tables())
    return PublishResult(
        list(epsilon_by_period),
        withdrawn,
        len(due),
        total_epsilon,
        deferred,
        has_estimates,
        _find_next_measurement(source, len(periods)),
    )


def _find_next_measurement(source: CountSource, period: int) -> tuple[str, date] | None:
    """Return the label of `period` and the day on which it is due, if it is scheduled."""
    schedule = source.current.schedule
    if period < schedule.period_count and (day := get_settlement_date(schedule, period)):
        return schedule.format_period(period), day + source.aggregation_delay
    return None


def _list_finalized_periods(source: CountSource, today: date) -> list[str]:
    """Select by date alone, so that the result does not reveal which periods have reports."""
    schedule, day = source.current.schedule, today - source.aggregation_delay
    return [
        schedule.format_period(period)
        for period in range(schedule.period_count)
        if get_period_stage(schedule, period, day) in (PeriodStage.SETTLED, PeriodStage.ONCE)
    ]


def _compute_total_rho(
    records: Sequence[PublicationRecord], schedule: Schedule, periods: Sequence[str]
) -> Fraction:
    """Compose `records`. A device reports on one period per sampling window, at most."""
    period_indexes = {label: index for index, label in enumerate(periods)}
    max_rho: dict[object, Fraction] = {}
    for record in records:
        key: object = record  # A withdrawn period may have had another schedule, so it adds fully.
        if record.has_measurement and record.period in period_indexes:
            key = schedule.get_window_index(period_indexes[record.period]), record.round
        max_rho[key] = max(max_rho.get(key, record.rho), record.rho)
    return sum(max_rho.values(), Fraction(0))


@lru_cache  # Most periods have the same ρ.
def _round_epsilon(rho: Fraction) -> float:
    """Return the ε of `rho`, to six significant digits."""
    return float(f"{convert_rho_to_epsilon(rho):.6g}") if rho else 0.0
