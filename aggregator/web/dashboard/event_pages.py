"""The views of an event collection, whose estimates are numbers of devices in each window."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from flask import Response

from ...estimation.notes import EVENT_MEANING
from ...estimation.rows import EstimateRow
from ...presentation import Card, DisplayEstimate
from ...presentation.number_formats import COUNT_FORMAT
from ...query.grouping import WINDOW
from ...query.parameters import Query
from .card_loader import convert_estimate_row, get_suspect_names
from .links import paginate_items
from .page_context import PageContext

_WINDOWS_PER_PAGE = 4
_MAX_TEXT_COUNT = 200


def show_events(context: PageContext) -> Response:
    """Show every attribute, or the one in the path, for each window, newest first."""
    # A sum over some of a window's periods would be an arbitrary part of its first events.
    query = context.query
    context.set_query(Query(confidence=query.confidence, candidates_for=query.candidates_for))
    parameters, loader = context.parameters, context.loader
    names = [context.attribute] if context.attribute else list(context.engine.attributes)
    matches = None
    if context.attribute and parameters.search_text:
        matches = list(filter(parameters.matches_search, loader.list_values(context.attribute)))
    if context.is_csv_request:
        return context.download_estimates(names, matches)
    if not loader.device_rows:
        return context.render_empty_page("events.html")
    windows = _load_windows(context, names, matches)
    cards = [card for window_cards in windows.values() for card in window_cards]
    return context.render_page(
        "events.html",
        window_page=paginate_items(sorted(windows.items(), reverse=True), _WINDOWS_PER_PAGE),
        event_meaning=EVENT_MEANING,
        aggregation=context.load_aggregation_health(),
        suspect_names=get_suspect_names(*(card.estimates for card in cards)),
    )


def convert_event_row(card: Card, row: EstimateRow) -> DisplayEstimate:
    """Return `row` as a number of devices, which is never suppressed."""
    estimate = convert_estimate_row(card, row)
    return replace(estimate, number_format=COUNT_FORMAT, noise=0, is_detected=bool(row.detected))


def _load_windows(
    context: PageContext, names: Sequence[str], only: Sequence[object] | None
) -> dict[str, list[Card]]:
    """Return the cards of each window that has an aggregated batch."""
    engine, query = context.engine, replace(context.query, attributes=names)
    rows_by_card: dict[tuple[str, str], list[EstimateRow]] = defaultdict(list)
    for row in engine.estimate_rows(query, only=only, top_k=_MAX_TEXT_COUNT):
        if row.reports:
            rows_by_card[row.by[WINDOW], row.attribute].append(row)
    windows = defaultdict(list)
    for (window, name), rows in rows_by_card.items():
        card = context.loader.create_card(name)
        card.add_estimates(convert_event_row(card, row) for row in rows)
        card.row_count = len(context.loader.list_values(name))
        card.notes = list(filter(None, map(engine.get_row_note, rows)))
        windows[window].append(card)
    return windows
