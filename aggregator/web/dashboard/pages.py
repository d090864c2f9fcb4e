"""The views of the Overview, Crosstab, Privacy and Health pages."""

from dataclasses import replace
from functools import partial

from flask import Response, make_response, redirect
from msgspec.structs import asdict

from client_sdk.collection.consent_text import get_opening_sentences, get_privacy_paragraphs

from ...errors import InputError
from ...estimation.rows import DeviceCountRow, flatten_row, get_column_names
from ...presentation.privacy_losses import list_privacy_losses
from ..service import get_aggregator
from .card_loader import convert_crosstab_row, get_suspect_names, is_mostly_suppressed
from .health import REFUSAL_DESCRIPTIONS, REJECTION_DESCRIPTIONS
from .links import CARD_PAGE_KEY, ROWS_PER_PAGE, paginate_items
from .page_context import PageContext
from .releases_page import find_recent_crash_site

CARDS_PER_PAGE = 8
DAYS_PER_PAGE = 10


def show_overview(context: PageContext) -> Response:
    """Show the device counts, and a card for each attribute and segment."""
    loader, names = context.loader, context.get_selected_names()
    if context.is_csv_request:
        return context.download_estimates(names)
    if not loader.device_rows:
        return context.render_empty_page("overview.html")
    available = [c for c in map(loader.create_card, names) if loader.has_answers or c.is_segment]
    rate_cards = loader.load_rate_cards([card.name for card in available if card.is_yes_no])
    rate_page = paginate_items(rate_cards, ROWS_PER_PAGE)
    loader.add_trends([card.estimates[0] for card in rate_page.items])
    other_names = [card.name for card in available if not card.is_yes_no]
    card_page = paginate_items(other_names, CARDS_PER_PAGE, CARD_PAGE_KEY)
    other_cards = list(map(loader.load_overview_card, card_page.items))
    estimates = [
        estimate
        for card in (*rate_cards, *other_cards)
        if not card.is_segment
        for estimate in card.estimates
    ]
    return context.render_page(
        "overview.html",
        crash_site=find_recent_crash_site(context),
        rate_page=rate_page,
        card_page=card_page,
        other_cards=other_cards,
        aggregation=context.load_aggregation_health(),
        suspect_names=get_suspect_names(estimates),
        is_sparse=is_mostly_suppressed(estimates),
    )


def download_devices(context: PageContext) -> Response:
    """Download the overview's table of device counts."""
    if context.parameters.errors:  # The overview shows them.
        return make_response(redirect(context.urls.build_page_url("overview"), 303))
    rows = list(map(flatten_row, context.loader.device_rows))
    return context.download_rows(["devices"], context.query, rows, get_column_names(DeviceCountRow))


def show_crosstab(context: PageContext) -> Response:
    """Show the joint and conditional rates of two yes/no attributes."""
    engine, loader = context.engine, context.loader
    if not loader.device_rows and not context.is_csv_request:
        return context.render_empty_page("crosstab.html")
    rate_names = [key for key in engine.attributes if loader.create_card(key).is_yes_no]
    pair = context.query.attributes or rate_names[:2]
    render_crosstab = partial(
        context.render_page, "crosstab.html", rate_names=rate_names, pair=pair
    )
    if len(rate_names) < 2 or not engine.source.supports_crosstabs:
        return render_crosstab()
    if len(pair) != 2 or not set(pair) <= set(rate_names):
        context.parameters.errors["attributes"] = "Choose two different yes/no attributes"
        return render_crosstab()
    query = replace(context.query, attributes=pair)
    try:
        crosstab = engine.estimate_crosstab(query)
    except InputError as error:  # No report can hold both answers. The request is valid.
        return render_crosstab(unavailable_reason=str(error))
    if context.is_csv_request:
        return context.download_rows([*pair, "crosstab"], query, list(map(asdict, crosstab.joint)))
    marginals = loader.load_rate_cards(pair) if crosstab.suspect else []
    return render_crosstab(
        crosstab=crosstab,
        joint=[convert_crosstab_row(row, crosstab.reports) for row in crosstab.joint],
        conditional=[convert_crosstab_row(row, crosstab.reports) for row in crosstab.conditional],
        suspect_names=get_suspect_names(card.estimates[0] for card in marginals),
    )


def show_privacy(context: PageContext) -> Response:
    """Show the privacy guarantee and consent text of the current revision."""
    return context.render_page(
        "privacy.html",
        opening_sentences=get_opening_sentences([context.collection]),
        privacy_losses=list_privacy_losses(context.collection),
        consent_paragraphs=get_privacy_paragraphs(context.collection),
    )


def show_health(context: PageContext) -> Response:
    """Show upload outcomes, revisions and the state of aggregation."""
    uploads = context.load_upload_health()
    with get_aggregator().store.begin_transaction() as tx:
        revision_counts = tx.count_reports_by_revision()
    return context.render_page(
        "health.html",
        uploads=uploads,
        aggregation=context.load_aggregation_health(),
        recent_counts=uploads.get_recent_counts(context.today),
        day_page=paginate_items(list(uploads.combined.by_day.items()), DAYS_PER_PAGE),
        revision_counts=revision_counts,
        rejection_descriptions=REJECTION_DESCRIPTIONS,
        refusal_descriptions=REFUSAL_DESCRIPTIONS,
    )
