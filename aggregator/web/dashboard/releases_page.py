"""The view of the Releases page: each version's adoption, crash sites and per-run attributes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from flask import Response

from client_sdk.collection.collection import VERSION_SEGMENT
from client_sdk.crash_sites import CRASH_SITE_ATTRIBUTE
from client_sdk.privacy.attribute_types import OTHER
from client_sdk.privacy.attribute_types.clipped import TRUNCATED

from ...attribute_types.sketch import UNEXPLAINED
from ...estimation.detection import compute_detectable_count
from ...estimation.notes import describe_unlisted_text
from ...estimation.rows import ComparisonRow
from ...inference.count_sketch import MAX_RUN_LENGTH
from ...presentation import Card, DisplayEstimate, create_card
from ...query.alert_rules import find_unlisted_crashes
from ...query.engine import QueryEngine
from ...query.grouping import WINDOW
from ...query.parameters import Query
from ...query.releases import (
    CrashSite,
    Release,
    get_per_run_attributes,
    has_crash_sites,
    list_crash_sites,
    list_releases,
)
from ..service import get_aggregator
from .card_loader import CardLoader, convert_estimate_row
from .comparison import RowChange, convert_comparison_row
from .event_pages import convert_event_row
from .links import paginate_items
from .page_context import PageContext

_RELEASES_PER_PAGE = 10
_MIN_ADOPTION = 0.01  # Below it, a problem is shown only in its row.

type ReleaseStatus = Literal[
    "crashing", "regressed", "unlisted", "no-regression", "no-crash", "unknown"
]


class RunChange(NamedTuple):
    """One line of a release's comparison with the version before."""

    tested: RowChange  # The row that has the verdict.
    shown: RowChange  # The row whose two values are shown: for a histogram, the median.
    is_regression: bool = False


@dataclass(frozen=True)
class ReleaseRow:
    """What the page shows of one version."""

    version: str
    previous: str | None
    adoption: DisplayEstimate | None
    # By event collection and site, the most frequent first. Each estimate's label is its window.
    crash_sites: dict[tuple[str, str], list[DisplayEstimate]]
    changes: list[RunChange]
    has_crash_data: bool  # A frequent crash site would have been named by now.
    has_unlisted_crash: bool  # A frequent crash site is no candidate, so its version is unknown.

    @property
    def regressions(self) -> list[RunChange]:
        return [change for change in self.changes if change.is_regression]

    @property
    def is_compared(self) -> bool:
        """Whether a rate or quantity had enough reports to be tested against `previous`."""
        tested = (change.tested for change in self.changes)
        return any(
            row.card.headline_row is not None and not row.suppression_reason for row in tested
        )

    @property
    def needs_attention(self) -> bool:
        is_in_use = self.adoption is None or self.adoption.high >= _MIN_ADOPTION
        return is_in_use and bool(self.crash_sites or self.regressions)

    @property
    def status(self) -> ReleaseStatus:
        if self.crash_sites:
            return "crashing"
        if self.regressions:
            return "regressed"
        if self.has_unlisted_crash:
            return "unlisted"
        if self.is_compared:
            return "no-regression"
        return "no-crash" if self.has_crash_data else "unknown"


class CrashSource(NamedTuple):
    """An event collection that has crash sites."""

    name: str
    unit: str  # Of its periods.
    detectable_count: int | None  # None until it has an aggregated batch.
    unlisted_note: str = ""  # Empty unless a frequent crash site is no candidate.


def show_releases(context: PageContext) -> Response:
    """Show a row for each version, newest first."""
    engine = context.engine
    where = {name: v for name, v in context.query.where.items() if name != VERSION_SEGMENT}
    context.set_query(replace(context.query, where=where))
    event_engines = _create_crash_engines(engine)
    sources = list(map(_load_crash_source, event_engines))
    releases = list_releases(engine, event_engines, context.query)
    if not releases and not context.loader.device_rows:
        return context.render_empty_page("releases.html")
    report_counts = Counter[str]()
    if VERSION_SEGMENT in engine.segments:
        for row in engine.count_devices(replace(context.query, by=[VERSION_SEGMENT])):
            report_counts[row.by[VERSION_SEGMENT]] += row.reports
    rows = [
        _build_row(context.loader, release, sources, report_counts[release.version])
        for release in releases
        if release.crash_sites
        or report_counts[release.version]
        or (release.adoption and release.adoption.estimate)
    ]
    latest = next((row for row in rows if row.version != OTHER), None)
    # The page opens with the newest problem that devices still have, and with the latest release.
    findings = [row for row in rows if row.needs_attention][:1]
    if latest and latest not in findings:
        findings.append(latest)
    return context.render_page(
        "releases.html",
        releases=rows,
        latest=latest,
        findings=findings,
        adoption_card=_load_adoption_card(context) if report_counts else None,
        release_page=paginate_items(rows, _RELEASES_PER_PAGE),
        crash_sources=sources,
        has_per_run_attributes=any(get_per_run_attributes(engine)),
    )


def find_recent_crash_site(context: PageContext) -> CrashSite | None:
    """Return the most frequent site of the latest window that has any, if that is recent."""
    if VERSION_SEGMENT not in context.engine.segments:
        return None
    for engine in _create_crash_engines(context.engine):
        window_length = len(engine.current.get_task().windows.get_window_periods(0))
        cutoff = engine.schedule.get_period_index(context.today) - window_length
        sites = [site for site in list_crash_sites(engine) if site.row.periods.stop > cutoff]
        if sites:
            return max(sites, key=lambda site: (site.row.by[WINDOW], site.row.estimate))
    return None


def _create_crash_engines(engine: QueryEngine) -> list[QueryEngine]:
    """Return the engines that have crash sites, among the served collections of the same app."""
    aggregator, current = get_aggregator(), engine.current
    served = (c for c in aggregator.catalog.served_collections if c.app_name == current.app_name)
    other_names = {c.name for c in served if c.max_events} - {current.name}
    engines = [engine, *map(aggregator.create_query_engine, sorted(other_names))]
    return list(filter(has_crash_sites, engines))


def _load_adoption_card(context: PageContext) -> Card | None:
    return context.loader.load_latest_card(context.loader.load_card(VERSION_SEGMENT))


def _build_row(
    loader: CardLoader, release: Release, sources: Sequence[CrashSource], report_count: int
) -> ReleaseRow:
    version_card = create_card(VERSION_SEGMENT, None)
    crash_sites: dict[tuple[str, str], list[DisplayEstimate]] = {}
    for site in sorted(release.crash_sites, key=lambda site: -(site.row.estimate or 0)):
        estimate = convert_event_row(version_card, site.row)
        estimate.label = site.row.by[WINDOW].replace("..", " to ")
        crash_sites.setdefault((site.collection, site.site), []).append(estimate)
    changes = [
        change
        for _, rows in groupby(release.changes, attrgetter("attribute"))
        for change in _summarize_attribute(loader, list(rows))
    ]
    return ReleaseRow(
        release.version,
        release.previous,
        convert_estimate_row(version_card, release.adoption) if release.adoption else None,
        crash_sites,
        sorted(changes, key=lambda change: not change.is_regression),
        has_crash_data=report_count > 0 and any(source.detectable_count for source in sources),
        has_unlisted_crash=any(source.unlisted_note for source in sources),
    )


def _summarize_attribute(loader: CardLoader, rows: Sequence[ComparisonRow]) -> Iterator[RunChange]:
    """Yield one line for a quantity, and for a list a line for each label that changed."""
    card = loader.create_card(rows[0].attribute)
    changes = {row.value: convert_comparison_row(card, row) for row in rows}
    if card.headline_row is None:  # More use of a label is neither good nor bad.
        significant = [change for change in changes.values() if change.is_significant]
        if significant and TRUNCATED in changes and not changes[TRUNCATED].is_significant:
            significant.append(changes[TRUNCATED])
        yield from (RunChange(change, change) for change in significant)
        return
    tested = changes[card.headline_row]
    yield RunChange(tested, changes.get("p50", tested), tested.verdict == "higher")


def _load_crash_source(engine: QueryEngine) -> CrashSource:
    collection, batches = engine.current, engine.source.batches
    if not batches:
        return CrashSource(collection.name, collection.schedule.unit, None)
    query = Query(attributes=[CRASH_SITE_ATTRIBUTE])
    latest_rows = engine.estimate_rows(query, only=[UNEXPLAINED])[-1:]
    # A window's significance level is divided among the runs that end at each of its batches.
    test_count = MAX_RUN_LENGTH * len(collection.get_task().windows.get_window_periods(0))
    detectable_count = compute_detectable_count(
        collection,
        CRASH_SITE_ATTRIBUTE,
        report_count=sum(batches[-1].report_counts.values()),
        candidate_count=len(engine.get_row_values(CRASH_SITE_ATTRIBUTE, query)),
        significance=(1 - query.confidence) / test_count,
    )
    # The row tests a whole window's sum, in which a recent crash is less significant.
    is_unlisted = any(row.detected for row in latest_rows) or find_unlisted_crashes(engine)
    note = describe_unlisted_text(CRASH_SITE_ATTRIBUTE) if is_unlisted else ""
    return CrashSource(collection.name, collection.schedule.unit, detectable_count, note)
