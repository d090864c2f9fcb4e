"""Parses a page's query string. An invalid parameter is ignored, and its error is recorded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from werkzeug.datastructures import MultiDict

from ...errors import InputError
from ...query.engine import QueryEngine
from ...query.parameters import PeriodRange, Query
from .links import CANDIDATES_PREFIX, PAGE_LOCAL_KEYS, SEARCH_KEY, SORT_KEY, VERSUS_PREFIX

_PERIOD_KEYS, _BASELINE_KEYS = ("from", "to"), ("versus_from", "versus_to")
# An empty value is meaningful for these: the empty text, or an open end of the baseline.
_EMPTY_VALUE_KEYS = frozenset({"value", *_BASELINE_KEYS})


def get_candidates_key(attribute: str) -> str:
    """Return the query parameter that holds the candidates of one text attribute."""
    return CANDIDATES_PREFIX + attribute


def parse_candidates(values: Sequence[str]) -> Sequence[str] | None:
    """Split `values` at commas and line ends. Raise InputError for invalid quoting."""
    try:
        return Query.parse({"candidates": values}).candidates
    except InputError:
        raise InputError(
            "A double quote among the candidates is not closed, or has more after it. Quote a "
            "whole line or none of it"
        ) from None


class RequestParameters:
    """The valid part of a query string as `query`, and the messages for the rest as `errors`."""

    def __init__(self, args: MultiDict[str, str], engine: QueryEngine, attribute: str = "") -> None:
        """Parse `args`. `attribute` is the name in the URL's path, if there is one."""
        self._engine = engine
        self._filter_keys = {"period", "revision", *engine.segments}
        self._segments_by_key = {VERSUS_PREFIX + name: name for name in engine.segments}
        self._attributes_by_key = {get_candidates_key(name): name for name in engine.attributes}
        self.args = self._select_known_args(args, attribute)
        self.errors: dict[str, str] = {}  # By parameter. A range uses its first parameter.
        self.search_text = args.get(SEARCH_KEY, "").strip()
        # These are not validated, so that a form can show what was entered.
        self.periods, self.versus = self._get_range(_PERIOD_KEYS), self._get_range(_BASELINE_KEYS)
        self.has_baseline = any(key in args for key in _BASELINE_KEYS)
        self.query = self._build_query()

    @contextmanager
    def capture_error(self, key: str) -> Iterator[None]:
        """Record a ValueError as the error of the parameter `key`."""
        try:
            yield
        except ValueError as error:
            self.errors[key] = str(error)

    def matches_search(self, *texts: object) -> bool:
        """Return whether any of `texts` contains the search text, ignoring case."""
        return any(self.search_text.casefold() in str(text).casefold() for text in texts)

    def parse_parameter(self, key: str) -> Query:
        """Return a query that has only the parameter `key`."""
        return Query.parse({key: self.args.getlist(key)})

    def _select_known_args(self, args: MultiDict[str, str], attribute: str) -> MultiDict[str, str]:
        """Drop empty values and unknown parameters, such as `utm_source`."""
        known_keys = {*PAGE_LOCAL_KEYS, *_PERIOD_KEYS, *_BASELINE_KEYS, "confidence"}
        known_keys |= {*self._filter_keys, *self._segments_by_key, *self._attributes_by_key}
        # An unqualified `candidates` applies only to the attribute that the page shows.
        aliases = {"candidates": get_candidates_key(attribute or args.get("attributes", ""))}
        return MultiDict(
            (aliases.get(key, key), value)
            for key, value in args.items(multi=True)
            if aliases.get(key, key) in known_keys and (value or key in _EMPTY_VALUE_KEYS)
        )

    def _build_query(self) -> Query:
        query = Query()
        with self.capture_error("from"):
            query = replace(query, periods=self._validate_range(self.periods, "The range"))
        with self.capture_error("versus_from"):
            query = replace(query, versus=self._validate_range(self.versus, "The baseline"))
        with self.capture_error("confidence"):
            query = replace(query, confidence=self.parse_parameter("confidence").confidence)
        with self.capture_error(SORT_KEY):
            query = replace(query, sort_by=self.parse_parameter(SORT_KEY).sort_by)
        with self.capture_error("attributes"):
            query = replace(query, attributes=self._parse_attributes())
        filters, baseline_filters, candidates = {}, {}, {}
        for key in self.args:
            with self.capture_error(key):
                if key in self._filter_keys:
                    filters[key] = self._parse_filter(key, key)
                elif segment := self._segments_by_key.get(key):
                    baseline_filters[segment] = self._parse_filter(segment, key)
                elif key in self._attributes_by_key and (
                    texts := parse_candidates(self.args.getlist(key))
                ):
                    candidates[self._attributes_by_key[key]] = texts
        return replace(
            query, where=filters, versus_where=baseline_filters, candidates_for=candidates
        )

    def _get_range(self, keys: Sequence[str]) -> PeriodRange:
        return self.args.get(keys[0]) or None, self.args.get(keys[1]) or None

    def _validate_range(self, period_range: PeriodRange, description: str) -> PeriodRange:
        indexes = [self._engine.schedule.parse_period(label) for label in period_range if label]
        if indexes != sorted(indexes):
            first, last = period_range
            raise InputError(f"{description} runs backwards: {first} comes after {last}")
        return period_range

    def _parse_attributes(self) -> Sequence[str]:
        names = self.parse_parameter("attributes").attributes
        for name in names:
            if name not in self._engine.attributes and name not in self._engine.segments:
                raise InputError(f"{name[:80]!r} is not an attribute of this collection")
        return names

    def _parse_filter(self, column: str, key: str) -> Sequence[str]:
        query = Query.parse({column: self.args.getlist(key)})
        self._engine.check_query(query)
        if not self._engine.source.can_filter(column, query.where[column]):
            raise InputError(
                f"With a helper, answers are not aggregated separately by this {column}"
            )
        return query.where[column]
