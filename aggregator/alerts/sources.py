"""Converts findings into alerts. The statistical tests are in `query.alert_rules`."""

from collections.abc import Iterator
from datetime import UTC, datetime

from client_sdk.collection.schedule import SECONDS_PER_DAY

from ..query.alert_rules import find_new_crash_sites, find_regressions, find_unlisted_crashes
from ..query.engine import QueryEngine
from ..storage.batches import BatchTable
from ..storage.leader_state import LeaderStateTable
from ..storage.store import Transaction
from .messages import Alert, quote_text

MAX_BLOCKED_SECONDS = SECONDS_PER_DAY


def iter_release_alerts(engine: QueryEngine) -> Iterator[Alert]:
    """Yield an alert for each crash site, listed or not, and for each regression."""
    name = engine.current.name
    for crash_site in find_new_crash_sites(engine):
        row = crash_site.row
        summary = (
            f"new crash site {quote_text(row.value)}, reported by about {row.estimate:,.0f} "
            f"devices ({row.low:,.0f} to {row.high:,.0f})"
        )
        figures: dict[str, object] = {"version": crash_site.version, "site": crash_site.site}
        figures |= _get_fields(row, "attribute", "value", "estimate", "low", "high", "reports")
        yield Alert(name, "crash_site", (row.attribute, row.value), summary, figures)
    for window, candidate_count, (device_count, report_count) in find_unlisted_crashes(engine):
        summary = (
            f"about {device_count:,.0f} devices report a crash site that is not listed. To name "
            "it, run `twocoins sync` on each release's source and restart `twocoins serve`"
        )
        figures = {"window": window, "estimate": device_count, "reports": round(report_count)}
        # `sync` only appends, so a crash that it fails to list has a new subject.
        yield Alert(name, "unlisted_crash", (window, candidate_count), summary, figures)
    for version, previous, change in find_regressions(engine):
        summary = (
            f"{quote_text(change.attribute)} is higher in version {quote_text(version)} than in "
            f"{quote_text(previous)}: {change.estimate:.3g} against {change.versus_estimate:.3g}"
        )
        figures = {"version": version, "previous_version": previous}
        figures |= _get_fields(change, "attribute", "value", "estimate", "versus_estimate")
        figures |= _get_fields(change, "difference", "low", "high", "reports", "versus_reports")
        yield Alert(name, "regression", (version, change.attribute), summary, figures)


def iter_blocked_alerts(tx: Transaction, name: str, now: float) -> Iterator[Alert]:
    """Yield an alert if aggregation has been blocked for MAX_BLOCKED_SECONDS."""
    blocked_time = LeaderStateTable(tx.db).get_blocked_time(name)
    if blocked_time is not None and now - blocked_time >= MAX_BLOCKED_SECONDS:
        since = f"{datetime.fromtimestamp(blocked_time, UTC):%Y-%m-%dT%H:%M:%SZ}"
        error = BatchTable(tx.db).get_helper_status(name).error
        summary = f"aggregation has been blocked since {since}: {quote_text(error)}"
        figures = {"since": since, "error": error}
        yield Alert(name, "aggregation_blocked", (blocked_time,), summary, figures)


def _get_fields(row: object, *names: str) -> dict[str, object]:
    return {name: getattr(row, name) for name in names}
