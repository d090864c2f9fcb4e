"""The per-request state of a collection's page, and its HTML and CSV responses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property, partial

from flask import Response, make_response, redirect, render_template, request

from client_sdk.collection.collection import VERSION_SEGMENT
from client_sdk.collection.schedule import get_utc_date

from ...errors import CollectionNotFoundError
from ...estimation.batching import get_settlement_date
from ...estimation.rows import EstimateRow, flatten_row, get_column_names
from ...query.parameters import Query
from ...query.releases import has_crash_sites
from ...storage.leader_state import LeaderStateTable
from ...storage.scheduler_clock import SchedulerClock
from ..service import get_aggregator
from .authentication import has_session, is_https_request
from .card_loader import CardLoader
from .downloads import build_csv_response
from .health import AggregationHealth, UploadHealth
from .links import DOWNLOAD_KEYS, UrlBuilder
from .period_ranges import build_presets
from .request_parameters import RequestParameters
from .segment_values import estimate_split_cost


class PageContext:
    """One request for a collection's page. Each instance attribute is a template variable."""

    def __init__(self, page: str, name: str, attribute: str = "") -> None:
        """Raise CollectionNotFoundError if `name`, or `attribute` within it, is unknown."""
        self.engine, self.attribute = get_aggregator().create_query_engine(name), attribute
        if attribute and attribute not in {*self.engine.attributes, *self.engine.segments}:
            raise CollectionNotFoundError(f"{attribute[:80]!r} is not an attribute of {name}")
        self.collection, self.schedule = self.engine.current, self.engine.schedule
        self.today = get_utc_date(get_aggregator().clock())
        self.parameters = RequestParameters(request.args, self.engine, attribute)
        self.query = self.parameters.query
        self.urls = UrlBuilder(self.parameters.args.items(multi=True), name)
        self.loader = CardLoader(self.engine, self.query)
        # The current period has only headcounts, which a page with no segments cannot show.
        self._message_periods = [row.period for row in self.engine.count_devices(Query())]
        self.selectable_periods = self.engine.periods
        if page == "overview" or attribute in self.collection.segments:
            self.selectable_periods = self._message_periods

    @property
    def is_csv_request(self) -> bool:
        """False if any parameter is invalid, since only the HTML page can show the error."""
        return request.args.get("format") == "csv" and not self.parameters.errors

    def set_query(self, query: Query) -> None:
        """Replace the parsed query, as when a page ignores a filter or chooses a default."""
        self.query, self.loader = query, CardLoader(self.engine, query)

    def get_selected_names(self) -> list[str]:
        """Return the attributes and segments that match `attributes` and the search text."""
        return [
            name
            for name in self.query.attributes or self.loader.list_names()
            if self.parameters.matches_search(name, self.loader.create_card(name).title)
        ]

    def get_closing_date(self, period: str) -> date | None:
        """Return the day on which the batch of `period` is due, or None if it is asked once."""
        if self.collection.max_events:  # Batches go by arrival, at the end of each period.
            return self.schedule.get_start_date(self.schedule.get_period_index(self.today) + 1)
        day = get_settlement_date(self.schedule, self.schedule.parse_period(period))
        return day and self._scheduler_clock.predict_date(day)

    @cached_property
    def _scheduler_clock(self) -> SchedulerClock:
        with get_aggregator().store.begin_transaction() as tx:
            return LeaderStateTable(tx.db).get_clock(self.collection.name)

    def load_upload_health(self) -> UploadHealth:
        aggregator = get_aggregator()
        aggregator.uploads.event_buffer.flush()  # Include the refusals of the last few seconds.
        with aggregator.store.begin_transaction() as tx:
            return UploadHealth(tx, self.collection, self.today)

    def load_aggregation_health(self) -> AggregationHealth:
        with get_aggregator().store.begin_transaction() as tx:
            return AggregationHealth(tx, self.collection.name)

    def render_page(self, template: str | list[str], **variables: object) -> Response:
        """Render `template`, or the first that exists. An invalid parameter gives status 400."""
        if "format" in request.args:  # A download failed, and the page's forms must not repeat it.
            url = self.urls.build_current_url(dict.fromkeys(DOWNLOAD_KEYS))
            return make_response(redirect(url, 303))
        engine, filters = self.engine, self.query.where
        text = render_template(
            [template] if isinstance(template, str) else [*template],
            **vars(self),
            **variables,
            presets=build_presets(engine, self.selectable_periods),
            segment_filters={name: filters[name] for name in filters if name in engine.segments},
            get_closing_date=self.get_closing_date,
            estimate_split_cost=partial(estimate_split_cost, engine),
            tabs=self._list_tabs(),
            confidence=self.query.confidence,
            has_messages=bool(self._message_periods),
            collection_names=list_collection_names(),
            is_signed_in=has_session(),
        )
        return make_response(text, 400 if self.parameters.errors else 200)

    def render_empty_page(self, template: str, **variables: object) -> Response:
        """Render the layout of `template`, for when no report matches the filters."""
        server_url = request.url_root.rstrip("/")
        if is_https_request():
            server_url = server_url.replace("http:", "https:", 1)
        uploads = self.load_upload_health()
        file_name = get_aggregator().file_names.get(self.collection.name, "telemetry.toml")
        return self.render_page(
            template,
            is_empty=True,
            server_url=server_url,
            file_name=file_name,
            uploads=uploads,
            **variables,
        )

    def build_download_query(self, names: Sequence[str]) -> Query:
        """Return the page's query for `names`, with the `by` that only downloads accept."""
        return replace(self.query, attributes=names, by=self.parameters.parse_parameter("by").by)

    def download_estimates(
        self, names: Sequence[str], only: Sequence[object] | None = None
    ) -> Response:
        """Return the estimates of `names` as CSV, limited to the row values in `only`."""
        query = self.build_download_query(names)
        rows = self.engine.estimate_rows(query, only=only) if names else []
        subject = names[0] if len(names) == 1 else "estimates"
        columns = get_column_names(EstimateRow, self.engine.get_group_columns(query))
        return self.download_rows([subject], query, list(map(flatten_row, rows)), columns)

    def download_rows(
        self,
        subject: Sequence[str],
        query: Query,
        rows: Sequence[Mapping[str, object]],
        columns: Sequence[str] = (),
    ) -> Response:
        """Return `rows` as CSV, with the words of `subject` in the file name."""
        name_parts = [self.collection.name, *subject, self.parameters.search_text]
        return build_csv_response(name_parts, query, rows, columns)

    def _list_tabs(self) -> list[str]:
        engine = self.engine
        has_rates = not self.collection.max_events
        is_visible = {
            "overview": True,
            "releases": VERSION_SEGMENT in engine.segments or has_crash_sites(engine),
            "compare": has_rates and (self.schedule.repeats or bool(engine.splittable_segments)),
            "crosstab": engine.source.supports_crosstabs,
            "privacy": True,
            "health": True,
        }
        return [page for page, value in is_visible.items() if value]


def render_error_page(status: int, message: str) -> Response:
    page = render_template("error.html", status=status, message=message, is_signed_in=has_session())
    return make_response(page, status)


def list_collection_names() -> list[str]:
    aggregator = get_aggregator()
    with aggregator.store.begin_transaction() as tx:
        return sorted(aggregator.catalog.get_visible_revisions(tx))
