"""Release health: each version's adoption, its per-run attributes, and its crash sites."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from client_sdk.collection.collection import VERSION_SEGMENT
from client_sdk.crash_sites import CRASH_SITE_ATTRIBUTE
from client_sdk.privacy.attribute_types import OTHER

from ..attribute_types import get_decoder
from ..attribute_types.sketch import UNEXPLAINED
from ..estimation.rows import ComparisonRow, EstimateRow
from .cell_table import PERIOD
from .engine import QueryEngine
from .grouping import Grouping
from .ordering import sort_segment_values
from .parameters import Query

_MAX_CRASH_SITE_COUNT = 1000
_DEFAULT_QUERY = Query()
_MIN_OVERLAP_RATIO = 0.1  # A baseline needs this fraction of the best one's shared reports.


class CrashSite(NamedTuple):
    """A detected crash site, in one window of an event collection."""

    collection: str
    version: str
    site: str  # As module:qualname.
    row: EstimateRow  # In devices.

    @classmethod
    def from_row(cls, collection: str, row: EstimateRow) -> CrashSite:
        version, _, site = str(row.value).rpartition(" ")
        return cls(collection, version or OTHER, site, row)


class Release(NamedTuple):
    """What is known about one version."""

    version: str
    previous: str | None  # See `find_predecessors`.
    adoption: EstimateRow | None  # Its proportion in the latest period.
    changes: list[ComparisonRow]  # Its per-run attributes minus those of `previous`.
    crash_sites: list[CrashSite]


def list_releases(
    engine: QueryEngine, event_engines: Iterable[QueryEngine] = (), query: Query = _DEFAULT_QUERY
) -> list[Release]:
    """Return each version that is listed or has a crash site, newest first, and then `other`.

    Args:
        engine: A collection with a `version` segment, or an event collection.
        event_engines: The collections to take crash sites from, besides that of `engine`.
        query: The periods, filters and confidence level. Crash sites use only the last.
    """
    sites = defaultdict(list)
    for event_engine in {e.current.name: e for e in (*event_engines, engine)}.values():
        for site in list_crash_sites(event_engine, query.confidence):
            sites[site.version].append(site)
    where = {column: values for column, values in query.where.items() if column != VERSION_SEGMENT}
    query = Query(periods=query.periods, where=where, confidence=query.confidence)
    adoption = _estimate_adoption(engine, query)
    predecessors = find_predecessors(engine, query)
    names = list(get_per_run_attributes(engine))
    versions = sort_segment_values([*engine.segments.get(VERSION_SEGMENT, ()), *sites])
    releases = []
    for version in sorted(versions, key=lambda version: version != OTHER)[::-1]:
        previous, row = predecessors.get(version), adoption.get(version)
        if version != OTHER or sites[version] or (row and row.estimate):
            changes = compare_versions(engine, query, names, version, previous) if previous else []
            releases.append(Release(version, previous, row, changes, sites[version]))
    return releases


def list_crash_sites(engine: QueryEngine, confidence: float = 0.95) -> list[CrashSite]:
    """Return an event collection's detected crash sites: by window, and most frequent first."""
    if not has_crash_sites(engine):
        return []
    query = Query(attributes=[CRASH_SITE_ATTRIBUTE], confidence=confidence)
    return [
        CrashSite.from_row(engine.current.name, row)
        for row in engine.estimate_rows(query, top_k=_MAX_CRASH_SITE_COUNT)
        if row.detected and row.value != UNEXPLAINED
    ]


def has_crash_sites(engine: QueryEngine) -> bool:
    attribute = engine.attributes.get(CRASH_SITE_ATTRIBUTE)
    is_text = attribute is not None and get_decoder(attribute).requires_candidates
    return is_text and bool(engine.current.max_events)


def get_per_run_attributes(engine: QueryEngine) -> Iterator[str]:
    """Yield the current attributes that describe the runs of one version, except texts."""
    for name, attribute in engine.current.attributes.items():
        if attribute.reducer == "random" and not get_decoder(attribute).requires_candidates:
            yield name


def find_predecessors(engine: QueryEngine, query: Query) -> dict[str, str]:
    """Map each version that has reports to the newest older one that is a usable baseline.

    That skips one with few reports in the same periods, such as a prerelease, which would hide a
    regression. The choice depends on report counts, not answers.
    """
    if VERSION_SEGMENT not in engine.segments:
        return {}
    grouping = Grouping(engine.data, replace(query, by=[VERSION_SEGMENT, PERIOD]))
    aggregated_counts = engine.source.count_aggregated(grouping)[0]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for version, period in +engine.source.count_messages(grouping):
        counts[version][period] = aggregated_counts[version, period]
    versions = [v for v in engine.segments[VERSION_SEGMENT] if v != OTHER and v in counts]
    predecessors = {}
    for index, version in enumerate(versions[1:], 1):
        overlaps = {older: (counts[version] & counts[older]).total() for older in versions[:index]}
        min_overlap = _MIN_OVERLAP_RATIO * max(overlaps.values())
        predecessors[version] = next(v for v in reversed(overlaps) if overlaps[v] >= min_overlap)
    return predecessors


def compare_versions(
    engine: QueryEngine, query: Query, names: Sequence[str], version: str, previous: str
) -> list[ComparisonRow]:
    """Compare the attributes `names`. With a helper, that needs the version in `split`."""
    if not names or not engine.source.can_split(VERSION_SEGMENT):
        return []
    where, versus_where = {**query.where, VERSION_SEGMENT: [version]}, {VERSION_SEGMENT: [previous]}
    return engine.compare_rows(
        replace(query, attributes=names, where=where, versus_where=versus_where)
    )


def _estimate_adoption(engine: QueryEngine, query: Query) -> dict[object, EstimateRow]:
    if VERSION_SEGMENT not in engine.segments:
        return {}
    rows = engine.estimate_rows(replace(query, attributes=[VERSION_SEGMENT], by=[PERIOD]))
    return {row.value: row for row in rows}  # The latest period is last.
