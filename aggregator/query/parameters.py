"""A query's parameters, parsed from a query string or from command-line options."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from client_sdk.privacy.attribute_types.text import MAX_CANDIDATE_COUNT

from ..errors import InputError
from ..inference.intervals import check_confidence

# No segment's name contains a dot or a hyphen, so these can't be filters.
_CANDIDATES_PREFIX = "candidates."  # Followed by an attribute.
_VERSUS_PREFIX = "versus."  # Followed by a segment.
SORT_COLUMNS = ("upper_bound",)

type PeriodRange = tuple[str | None, str | None]  # Inclusive labels. None is an open end.
type PeriodWeights = Mapping[tuple[tuple[str, ...], int], float]  # By (group key, period number).


@dataclass(frozen=True)
class Query:
    """What to estimate, from which reports, and in which groups."""

    by: Sequence[str] = ()
    periods: PeriodRange = (None, None)
    versus: PeriodRange = (None, None)  # The baseline of a comparison.
    versus_where: Mapping[str, Sequence[str]] = frozendict()  # Or the filters that it replaces.
    where: Mapping[str, Sequence[str]] = frozendict()  # Each column must have one of its values.
    attributes: Sequence[str] = ()  # Empty means all attributes and segments.
    confidence: float = 0.95
    candidates: Sequence[str] | None = None  # Replaces the file's list, for every text attribute.
    candidates_for: Mapping[str, Sequence[str]] = frozendict()  # The same, by attribute.
    windows: Sequence[range] = ()  # With by=period, the period numbers to pool.
    approximate_top_k: bool = False
    sort_by: str | None = None  # A column of SORT_COLUMNS, by which each list is ordered.
    # Replaces the sampling window's length as a report's weight. Other periods are excluded.
    period_weights: PeriodWeights | None = None

    @property
    def has_baseline(self) -> bool:
        return any(self.versus) or bool(self.versus_where)

    def get_candidates(self, attribute: str) -> Sequence[str] | None:
        return self.candidates_for.get(attribute, self.candidates)

    @classmethod
    def parse(cls, parameters: Mapping[str, Sequence[str]]) -> Query:
        """Parse `parameters`. Empty values are ignored, and other keys are filters.

        Raises:
            InputError: If a value is malformed, or a single-valued parameter is repeated.
        """
        remaining = {
            key: nonempty
            for key, values in parameters.items()
            if (nonempty := list(filter(None, values)))
        }

        def pop_value(key: str) -> str | None:
            first, *others = remaining.pop(key, None) or [""]
            if others:
                raise InputError(f"`{key}` is given more than once")
            return first or None

        def pop_list(key: str) -> list[str]:
            # Split at commas and newlines as CSV does, so that quotes can escape either.
            try:
                text = io.StringIO("\n".join(remaining.pop(key, [])), newline="")
                lines = csv.reader(text, skipinitialspace=True, strict=True)
                items = [item.strip() for line in lines for item in line]
            except csv.Error as error:
                raise InputError(f"`{key}` is not a list separated by commas: {error}") from None
            return list(dict.fromkeys(filter(None, items)))

        try:
            confidence = float(pop_value("confidence") or 0.95)
        except ValueError:
            raise InputError("`confidence` must be one number, such as 0.95") from None
        candidates = pop_list("candidates")
        candidates_for = {
            key.removeprefix(_CANDIDATES_PREFIX): texts
            for key in list(remaining)
            if key.startswith(_CANDIDATES_PREFIX) and (texts := pop_list(key))
        }
        if max(map(len, (candidates, *candidates_for.values()))) > MAX_CANDIDATE_COUNT:
            raise InputError(f"`candidates` has over {MAX_CANDIDATE_COUNT:,} items; name fewer")
        if (sort_by := pop_value("sort-by")) not in (None, *SORT_COLUMNS):
            raise InputError(f"`sort-by` must be {' or '.join(SORT_COLUMNS)}")
        versus_where = {
            key.removeprefix(_VERSUS_PREFIX): remaining.pop(key)
            for key in list(remaining)
            if key.startswith(_VERSUS_PREFIX)
        }
        return cls(
            by=pop_list("by"),
            periods=(pop_value("from"), pop_value("to")),
            versus=(pop_value("versus_from"), pop_value("versus_to")),
            versus_where=versus_where,
            attributes=pop_list("attributes"),
            confidence=check_confidence(confidence),
            candidates=candidates or None,
            candidates_for=candidates_for,
            sort_by=sort_by,
            where=remaining,
        )
