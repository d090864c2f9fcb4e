"""The dashboard's routes. `UrlBuilder` finds each page by its endpoint."""

from collections.abc import Callable
from functools import partial

from flask import Blueprint, Response

from ...errors import CollectionNotFoundError
from ..service import get_aggregator
from . import attribute_page, compare_page, event_pages, pages, releases_page
from .authentication import require_authentication
from .page_context import PageContext, list_collection_names

type View = Callable[[PageContext], Response]

# By endpoint: the path under /collections/<name>, and the view.
_PAGES: frozendict[str, tuple[str, View]] = frozendict(
    overview=("", pages.show_overview),
    devices=("/devices", pages.download_devices),
    attribute=("/attributes/<attribute>", attribute_page.show_attribute),
    releases=("/releases", releases_page.show_releases),
    compare=("/compare", compare_page.show_compare),
    crosstab=("/crosstab", pages.show_crosstab),
    privacy=("/privacy", pages.show_privacy),
    health=("/health", pages.show_health),
)
# These replace those of _PAGES for an event collection, which has nothing to compare.
_EVENT_VIEWS: frozendict[str, View] = frozendict.fromkeys(
    ("overview", "attribute", "compare"), event_pages.show_events
)


def create_pages_blueprint() -> Blueprint:
    """Return the routes that require authentication."""
    blueprint = Blueprint("dashboard", __name__, template_folder="templates")
    blueprint.before_request(require_authentication)
    # Every page accepts POST, for the sign-in form and the candidates form.
    add_rule = partial(blueprint.add_url_rule, methods=["GET", "POST"], strict_slashes=False)
    add_rule("/", "home", _show_home)
    for page, (path, _) in _PAGES.items():
        add_rule(f"/collections/<name>{path}", page, partial(_show_page, page))
    return blueprint


def _show_home() -> Response:
    """Show the overview of the first served collection."""
    served = get_aggregator().catalog.served_collections
    names = [collection.name for collection in served] or list_collection_names()
    if not names:
        raise CollectionNotFoundError(
            "there are no collections; give the aggregator a collection file"
        )
    return _show_page("overview", names[0])


def _show_page(page: str, name: str, attribute: str = "") -> Response:
    context, (_, view) = PageContext(page, name, attribute), _PAGES[page]
    if context.collection.max_events:
        view = _EVENT_VIEWS.get(page, view)
    return view(context)
