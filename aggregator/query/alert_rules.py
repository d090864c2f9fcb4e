"""Finds what to alert on. Each rule holds its family-wise error rate over a collection's life.

The rules are stateless and may run at any rate. They return a finding for as long as it holds, so
the caller must deduplicate.
"""

from typing import NamedTuple

import numpy as np

from client_sdk.collection.collection import VERSION_SEGMENT
from client_sdk.crash_sites import CRASH_SITE_ATTRIBUTE

from ..attribute_types import get_decoder
from ..attribute_types.sketch import SketchDecoder
from ..estimation.detection import ALERT_SIGNIFICANCE, get_batch_significance
from ..estimation.rows import ComparisonRow
from ..inference.count_sketch import MAX_RUN_LENGTH, Sketch, detect_in_runs
from ..inference.intervals import compute_z_score
from ..inference.significance import compute_sequential_p_value, get_spending_fraction
from ..inference.unlisted_texts import UnlistedText, iter_unlisted_texts
from .engine import QueryEngine
from .grouping import WINDOW, Grouping
from .parameters import Query
from .releases import (
    CrashSite,
    compare_versions,
    find_predecessors,
    get_per_run_attributes,
    has_crash_sites,
)

# Half of the significance level is for this many versions, and half for all later ones.
_EXPECTED_VERSION_COUNT, _VERSION_RESERVE = 12, 0.5
_TYPICAL_EFFECT = 0.1  # As a fraction of the row's span.


class Regression(NamedTuple):
    """A per-run estimate that is higher in `version` than in `previous`."""

    version: str
    previous: str
    row: ComparisonRow


class UnlistedCrash(NamedTuple):
    """A frequent crash site in `window` that is not among the `candidate_count` listed ones."""

    window: str
    candidate_count: int
    text: UnlistedText


def find_regressions(engine: QueryEngine) -> list[Regression]:
    """Test each version's per-run rates, means and distributions against its predecessor's."""
    decoders = {n: get_decoder(engine.attributes[n]) for n in get_per_run_attributes(engine)}
    tested_rows = {name: d.headline_row for name, d in decoders.items() if d.headline_row}
    # In order of first appearance, so that inserting a version does not change another's level.
    listed = (v for c in engine.revisions.values() for v in c.segments.get(VERSION_SEGMENT, ()))
    indexes = {version: index for index, version in enumerate(dict.fromkeys(listed))}
    query, regressions = Query(), []
    for version, previous in find_predecessors(engine, query).items():
        fraction = get_spending_fraction(
            indexes[version], _EXPECTED_VERSION_COUNT, _VERSION_RESERVE
        )
        for row in compare_versions(engine, query, list(tested_rows), version, previous):
            if row.value != tested_rows[row.attribute] or row.verdict != "higher":
                continue
            assert row.p_value is not None and row.low is not None and row.high is not None
            start, end = decoders[row.attribute].get_span(row.value)
            stderr = (row.high - row.low) / 2 / compute_z_score(query.confidence)
            p_value = compute_sequential_p_value(
                row.p_value, stderr, _TYPICAL_EFFECT * (end - start)
            )
            if p_value <= ALERT_SIGNIFICANCE * fraction / len(tested_rows):
                regressions.append(Regression(version, previous, row))
    return regressions


def find_new_crash_sites(engine: QueryEngine) -> list[CrashSite]:
    """Return the crash sites that are detected in a run that ends in one of the latest periods."""
    if not has_crash_sites(engine):
        return []
    decoder = _get_crash_decoder(engine)
    candidates, entries = decoder.get_rows(), decoder.get_candidate_entries()
    windows = {
        candidates[index]: window
        for window, (batches, significances) in _load_windows(engine).items()
        for index in detect_in_runs(batches, entries, significances)
    }
    query = Query(attributes=[CRASH_SITE_ATTRIBUTE])
    return [
        CrashSite.from_row(engine.current.name, row)
        for row in (engine.estimate_rows(query, only=list(windows)) if windows else ())
        if row.by[WINDOW] == windows[row.value]
    ]


def find_unlisted_crashes(engine: QueryEngine) -> list[UnlistedCrash]:
    """Return the windows whose latest runs hold a frequent crash site that is no candidate."""
    if not has_crash_sites(engine):
        return []
    entries = _get_crash_decoder(engine).get_candidate_entries()
    return [
        UnlistedCrash(window, entries.shape[1], max(texts))
        for window, (batches, significances) in _load_windows(engine).items()
        if (texts := list(iter_unlisted_texts(batches, entries, significances)))
    ]


def _get_crash_decoder(engine: QueryEngine) -> SketchDecoder:
    decoder = get_decoder(engine.attributes[CRASH_SITE_ATTRIBUTE])
    assert isinstance(decoder, SketchDecoder)
    return decoder


def _load_windows(engine: QueryEngine) -> dict[str, tuple[list[Sketch], list[float]]]:
    """Return each window's sketches by batch, and the significance level that each may spend.

    That is 0 for an old batch, since each release's new candidates would add to its error.
    """
    name, batch_count = CRASH_SITE_ATTRIBUTE, len(engine.source.batches)
    decoder = _get_crash_decoder(engine)
    grouping = Grouping(engine.data, Query(attributes=[name]), split_windows=True)
    [counts] = engine.source.iter_answer_counts(grouping, {name: decoder.attribute})
    parts = [c for part in counts.parts for _, c in part.split_by_attribute([name], batch_count)]
    windows: dict[str, tuple[list[Sketch], list[float]]] = {}
    # A period has a batch for each window and task, so a number of batches could skip new ones.
    recent_periods = np.unique(counts.selection.period)[-MAX_RUN_LENGTH:]
    for index, [batch] in decoder.split_batches(parts).items():
        [window] = counts.selection.keys[counts.pooling[index]]
        is_recent = counts.selection.period[index] in recent_periods
        batches, significances = windows.setdefault(window, ([], []))
        batches.append(batch)
        significances.append(is_recent * get_batch_significance(engine.current, index))
    return windows
