"""The view of one attribute's or segment's page."""

import math

from flask import Response, make_response, redirect, request

from client_sdk.privacy.attribute_types import OTHER

from ...errors import InputError
from ...presentation import Card, DisplayEstimate
from .card_loader import get_suspect_names, is_mostly_suppressed
from .links import ROWS_PER_PAGE, SEARCH_KEY, UrlBuilder, paginate_items
from .page_context import PageContext
from .request_parameters import get_candidates_key, parse_candidates

MAX_URL_LENGTH = 3200  # It is sent in a Location header, and nginx buffers 4 KB of headers.


def show_attribute(context: PageContext) -> Response:
    """Show one attribute or segment: its rows, and one row by period and by segment."""
    attribute, parameters, loader = context.attribute, context.parameters, context.loader
    candidates_key = get_candidates_key(attribute)
    candidates_text = "\n".join(parameters.args.getlist(candidates_key))
    if "candidates" in request.form:
        candidates_text = request.form["candidates"].replace("\r\n", "\n").strip()
        with parameters.capture_error(candidates_key):
            url = _build_candidates_url(context.urls, candidates_key, candidates_text)
            return make_response(redirect(url, 303))
    values = loader.list_values(attribute)
    matches = list(filter(parameters.matches_search, values)) if parameters.search_text else None
    if context.is_csv_request:
        return context.download_estimates([attribute], matches)
    if not loader.device_rows:
        card = loader.create_card(attribute)
        return context.render_empty_page("attribute.html", card=card, candidates_key=candidates_key)
    index_page = paginate_items(range(len(values if matches is None else matches)), ROWS_PER_PAGE)
    top_k = index_page.offset + ROWS_PER_PAGE
    card = loader.load_card(attribute, top_k)
    matching_card = card if matches is None else loader.load_card(attribute, top_k, matches)
    rows = matching_card.estimates
    has_bounds = any(row.upper_bound is not None for row in card.estimates)
    if has_bounds and context.query.sort_by:
        rows = sorted(rows, key=_get_removal_key)
    latest_card = loader.load_latest_card(card)
    selected = _select_estimate(context, card, (latest_card or card).primary_estimate)
    loader.add_trends([selected] if selected else [])
    breakdowns = loader.load_segment_breakdowns(selected) if selected else {}
    return context.render_page(
        [f"attribute_{card.shape}.html", "attribute.html"],
        candidates_key=candidates_key,
        card=card,
        row_page=index_page.slice_items(rows),
        has_bounds=has_bounds,
        latest_card=latest_card,
        selected=selected,
        breakdowns=breakdowns,
        candidates_text=candidates_text,
        max_candidates_length=MAX_URL_LENGTH // 1000 * 1000,
        suspect_names=get_suspect_names(card.estimates, *breakdowns.values()),
        is_sparse=is_mostly_suppressed(card.estimates),
    )


def _build_candidates_url(urls: UrlBuilder, key: str, candidates_text: str) -> str:
    """Return the page's URL with these candidates. Raise InputError if they are invalid."""
    parse_candidates([candidates_text])
    url = urls.build_filter_url({key: candidates_text or None, "value": None, SEARCH_KEY: None})
    if len(url) > MAX_URL_LENGTH:
        raise InputError(
            f"This list would make the URL longer than its limit of {MAX_URL_LENGTH:,} "
            "characters. Enter fewer candidates, or list them in the collection file"
        )
    return f"{url}#values"


def _get_removal_key(row: DisplayEstimate) -> tuple[bool, float]:
    """Sort the lowest upper bound first. `other` can't be removed, so it is last."""
    return row.value == OTHER, math.inf if row.upper_bound is None else row.upper_bound


def _select_estimate(
    context: PageContext, card: Card, default: DisplayEstimate | None
) -> DisplayEstimate | None:
    """Return the row that the `value` parameter selects, or else `default`.

    The selection is added to the page's links, so that a filter or search does not change it.
    """
    text = request.args.get("value", str(default.value) if default else None)
    if text is None:
        return None
    if card.row_noun:
        context.urls.set_parameter("value", text)
    value = context.engine.find_row_value(card.name, text, context.query)
    if value is not None:
        loaded = {estimate.value: estimate for estimate in (*card.estimates, *card.summaries)}
        # A candidate can rank below those that were loaded.
        return (
            loaded.get(value) or context.loader.load_card(card.name, only=[value]).primary_estimate
        )
    noun = card.row_noun or "row"
    context.parameters.errors["value"] = f"“{text[:80]}” is not a {noun} of {card.name}"
    return None
