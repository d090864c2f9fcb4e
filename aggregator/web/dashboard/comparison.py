"""The Compare page's data: the differences between two ranges of periods or segment values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from client_sdk.privacy.attribute_types.clipped import TRUNCATED

from ...estimation.rows import ComparisonRow
from ...presentation import TOP_ROW_COUNT, Card, DisplayEstimate
from ...query.engine import QueryEngine
from ...query.parameters import Query
from .card_loader import CardLoader

_SPARSE_VERDICTS = ("no reports", "too few reports")
_NOT_COMPARABLE = "not comparable"


class RowChange(NamedTuple):
    """The difference in one row between the baseline and the compared range."""

    card: Card
    difference: DisplayEstimate
    before: float
    after: float
    verdict: str

    @property
    def is_summary(self) -> bool:
        """Whether it summarizes or qualifies its attribute's other rows."""
        return not self.card.is_main_row(self.difference.value)

    @property
    def is_significant(self) -> bool:
        return self.verdict in ("higher", "lower")

    @property
    def suppression_reason(self) -> str:
        """The text to show in place of the difference, or "" if the difference is shown."""
        return self.verdict if self.verdict in (*_SPARSE_VERDICTS, _NOT_COMPARABLE) else ""


@dataclass(frozen=True)
class ComparisonSummary:
    """The rows to show, most significant first, and statistics over all compared rows."""

    changes: Sequence[RowChange] = ()
    inconclusive_reason: str = ""  # Replaces the number of changes as the page's heading.
    examined_count: int = 0
    significant_count: int = 0
    suppressed_count: int = 0
    suspect_names: Sequence[str] = ()
    is_provisional: bool = False
    notes: Sequence[str] = ()  # On the `max_labels` attributes of the compared side.
    periods: range = range(0)  # From the first to the last period of either side.


def summarize_comparison(
    engine: QueryEngine, query: Query, names: Sequence[str]
) -> ComparisonSummary:
    """Compare the attributes and segments in `names` with the baseline of `query`."""
    baseline = replace(query, periods=query.versus)
    if query.versus_where:
        baseline = replace(query, where={**query.where, **query.versus_where})
    loaders = [CardLoader(engine, side) for side in (query, baseline)]
    compared = "The compared value" if query.versus_where else "The compared range"
    for loader, side in zip(loaders, (compared, "The baseline"), strict=True):
        if not loader.device_rows:
            reason = f"{side} has no reports, so there is nothing to compare"
            return ComparisonSummary(inconclusive_reason=reason)
    shows_all_rows = len(query.attributes) == 1
    cards = {name: loaders[0].create_card(name) for name in names}
    if not shows_all_rows:
        # The highest of many unused candidates are noise, and would appear to change.
        candidates = {
            name: _find_detected_candidates(name, loaders)
            for name, card in cards.items()
            if card.has_candidates
        }
        cards = {name: card for name, card in cards.items() if candidates.get(name, True)}
        query = replace(query, candidates_for=candidates)
    changes_by_name: dict[str, list[RowChange]] = {name: [] for name in cards}
    for row in engine.compare_rows(replace(query, attributes=list(cards))) if cards else ():
        card = cards[row.attribute]
        if not card.is_quantile_row(row.value):  # Too coarse: the buckets are compared instead.
            changes_by_name[row.attribute].append(convert_comparison_row(card, row))
    examined, visible = [], []
    for changes in changes_by_name.values():
        changes.sort(key=lambda change: (change.is_summary, -change.before - change.after))
        examined += changes
        visible += [
            change
            for index, change in enumerate(changes)
            if shows_all_rows or index < TOP_ROW_COUNT or change.is_significant or change.is_summary
        ]
    periods = [period for change in examined for period in change.difference.periods]
    return ComparisonSummary(
        periods=range(min(periods, default=0), max(periods, default=-1) + 1),
        notes=[
            note
            for change in examined
            if change.difference.value == TRUNCATED
            for note in loaders[0].load_card(change.card.name, only=[TRUNCATED]).notes
        ],
        changes=sorted(visible, key=_get_significance_key),
        inconclusive_reason=_get_inconclusive_reason(examined, query),
        examined_count=len(examined),
        significant_count=sum(change.is_significant for change in examined),
        suppressed_count=sum(bool(change.suppression_reason) for change in examined),
        suspect_names=list(dict.fromkeys(c.card.name for c in examined if c.difference.suspect)),
        is_provisional=any(change.difference.provisional for change in examined),
    )


def _find_detected_candidates(name: str, loaders: Sequence[CardLoader]) -> list[str]:
    estimates = (estimate for loader in loaders for estimate in loader.load_card(name).estimates)
    return list(dict.fromkeys(str(e.value) for e in estimates if e.is_detected))


def convert_comparison_row(card: Card, row: ComparisonRow) -> RowChange:
    """Return `row` with the labels and number formats of `card`."""
    difference = replace(
        card.create_estimate(row.value),
        estimate=row.difference or 0,
        low=row.low or 0,
        high=row.high or 0,
        reports=min(row.reports, row.versus_reports),
        noise=math.inf if row.difference is None else row.noise,
        periods=row.periods,
        provisional=row.provisional,
        partial=row.partial,
        partly_pooled=row.partly_pooled,
        incomplete=row.incomplete,
        suspect=row.suspect,
    )
    return RowChange(card, difference, row.versus_estimate or 0, row.estimate or 0, row.verdict)


def _get_inconclusive_reason(changes: Sequence[RowChange], query: Query) -> str:
    """Return why "No clear change" would be misleading, or "" if it would not be."""
    if not changes:
        return "There is nothing to compare under these filters"
    if not any(change.difference.reports for change in changes):
        return "No period has reports on both" if query.versus_where else "No reports on one side"
    if any(change.is_significant for change in changes):
        return ""
    if all(change.verdict == _NOT_COMPARABLE for change in changes):
        return "Not comparable, since the list of values changed"
    if 2 * sum(change.verdict in _SPARSE_VERDICTS for change in changes) > len(changes):
        return "Too few reports to tell"
    if any(change.verdict == "partial period" for change in changes):
        return "No verdict, since a period is cut short"
    return ""


def _get_significance_key(change: RowChange) -> tuple[bool, bool, float]:
    if not change.is_significant:
        return True, bool(change.suppression_reason), 0
    # Rank by the bound nearest zero, so that an outlier with a wide interval is not first.
    difference = change.difference
    nearest_bound = min(abs(difference.low), abs(difference.high))
    return False, False, -nearest_bound / difference.number_format.span_length
