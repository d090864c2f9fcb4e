"""Builds URLs and paginates lists. A page's whole state is in its query string."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

from flask import request, url_for

type QueryItems = list[tuple[str, str]]
type Overrides = Mapping[str, object]  # A value of None removes the parameter.

ROWS_PER_PAGE = 20

# These names are reserved or contain a hyphen, so they cannot collide with a segment's.
SEARCH_KEY = "find-text"
ROW_PAGE_KEY, CARD_PAGE_KEY = "page-no", "cards-page"
SORT_KEY = "sort-by"
DOWNLOAD_KEYS = ("format", "by")
PAGE_LOCAL_KEYS = frozenset(
    {SEARCH_KEY, SORT_KEY, ROW_PAGE_KEY, CARD_PAGE_KEY, "value", "attributes", *DOWNLOAD_KEYS}
)
VERSUS_PREFIX = "versus."  # Followed by a segment. It is also local to its page.
CANDIDATES_PREFIX = "candidates."  # Followed by a text attribute's name.


@dataclass(frozen=True)
class ListPage[T]:
    """One page of a paginated list."""

    items: Sequence[T]
    key: str  # The query parameter that holds `number`.
    number: int
    offset: int
    total_count: int

    def slice_items[U](self, items: Sequence[U]) -> ListPage[U]:
        """Return the same page of `items`, which may end after this page."""
        page_items = items[self.offset : self.offset + len(self.items)]
        return ListPage(page_items, self.key, self.number, self.offset, self.total_count)


def paginate_items[T](items: Sequence[T], page_size: int, key: str = ROW_PAGE_KEY) -> ListPage[T]:
    """Return the page that the query parameter `key` selects, clamped to the valid range."""
    page_count = math.ceil(len(items) / page_size)
    number = max(1, min(request.args.get(key, 1, type=int), page_count))
    offset = (number - 1) * page_size
    return ListPage(items[offset : offset + page_size], key, number, offset, len(items))


class UrlBuilder:
    """Builds URLs that keep the current request's query parameters."""

    def __init__(self, query_items: Iterable[tuple[str, str]], collection_name: str = "") -> None:
        self._query_items = list(query_items)
        self._collection_name = collection_name

    @property
    def current_path(self) -> str:
        return url_for(request.endpoint or "", **request.view_args or {})

    def set_parameter(self, key: str, value: str) -> None:
        """Add a default that the page chose to all later URLs."""
        self._query_items = [*self._exclude_keys(key), (key, value)]

    def get_hidden_fields(self, *form_keys: str) -> QueryItems:
        """Return the parameters that a form keeps if it sets `form_keys` and resets pagination."""
        return self._exclude_keys(*form_keys, ROW_PAGE_KEY, CARD_PAGE_KEY)

    def build_current_url(self, overrides: Overrides = frozendict()) -> str:
        """Return this page's URL with `overrides`, keeping its pagination."""
        return _build_url(self.current_path, self._exclude_keys(*overrides), overrides)

    def build_filter_url(self, overrides: Overrides) -> str:
        """Return this page's URL with `overrides`, resetting its pagination."""
        return _build_url(self.current_path, self.get_hidden_fields(*overrides), overrides)

    def build_reset_url(self, *retained_keys: str) -> str:
        """Return this page's URL with only `retained_keys` and any candidates that were entered."""
        items = [
            (key, value)
            for key, value in self._query_items
            if key in retained_keys or key.startswith(CANDIDATES_PREFIX)
        ]
        return _build_url(self.current_path, items, {})

    def build_page_url(
        self, page: str, overrides: Overrides = frozendict(), attribute: str | None = None
    ) -> str:
        """Return the URL of another page of this collection, with the same filters."""
        path = url_for(f"dashboard.{page}", name=self._collection_name, attribute=attribute)
        items = self._exclude_keys(*PAGE_LOCAL_KEYS, *overrides)
        return _build_url(path, [i for i in items if not i[0].startswith(VERSUS_PREFIX)], overrides)

    def build_attribute_url(self, name: str, value: object = None) -> str:
        """Return the URL of an attribute's or segment's page, with the row `value` selected."""
        return self.build_page_url("attribute", {"value": value}, name)

    def _exclude_keys(self, *keys: str) -> QueryItems:
        return [(key, value) for key, value in self._query_items if key not in keys]


def _build_url(path: str, items: QueryItems, overrides: Overrides) -> str:
    # url_for would misinterpret a segment named `name` or `_external`.
    added = [(key, value) for key, value in overrides.items() if value is not None]
    query_string = urlencode([*items, *added], doseq=True)
    return f"{path}?{query_string}" if query_string else path
