"""Splits a comparison into the queries of its two sides.

Two values of a segment are compared within the periods that they share. That alone is not enough:
a new version has most of its reports in the later ones. So each side's reports are reweighted to
one mix of periods, in which a period counts by the precision of its own difference. Without
aggregate noise these are the Mantel–Haenszel weights. They depend on report counts, not answers.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import InputError
from .cell_table import PERIOD, GroupKey
from .collection_data import CollectionData
from .grouping import Grouping, parse_period_range
from .parameters import PeriodWeights, Query

type QueryPair = tuple[Query, Query]

_REPORT_VARIANCE = 1 / 4  # Of a yes/no answer at a rate of one half.


def split_comparison(data: CollectionData, query: Query, names: Sequence[str]) -> list[QueryPair]:
    """Return pairs of (query, baseline) that together cover the attributes and segments `names`.

    Raises:
        InputError: If the two sides of `query` overlap, or can't be compared.
    """
    if data.current.max_events:
        raise InputError(
            f"{data.current.name} counts only each device's first event in a window, so its "
            "counts fall even if nothing is fixed, and can't be compared"
        )
    if not query.versus_where:
        _check_period_ranges(data, query)
        query = replace(query, attributes=names)
        return [(query, replace(query, periods=query.versus))] if names else []
    _check_segment_values(query)
    sides = query, replace(query, where={**query.where, **query.versus_where})
    # Attributes that different revisions ask can have reports in different periods.
    names_by_revisions: dict[frozenset[str] | None, list[str]] = defaultdict(list)
    for name in names:
        revisions = None if data.is_segment(name) else data.find_revisions(name)
        names_by_revisions[revisions].append(name)
    return [
        _weight_sides(data, [replace(side, attributes=members) for side in sides], revisions)
        for revisions, members in names_by_revisions.items()
    ]


def _weight_sides(
    data: CollectionData, sides: Sequence[Query], revisions: frozenset[str] | None
) -> QueryPair:
    """Set `period_weights` from the reports of `revisions`, or if None from segments' messages."""
    groupings = [Grouping(data, replace(side, by=[*side.by, PERIOD])) for side in sides]
    if revisions is None:
        noise_variance, headcounts = 0.0, data.current.headcount
        counts = [data.source.count_messages(g, headcounts=headcounts) for g in groupings]
    else:
        noise_variance = data.current.trust_model.aggregate_noise_variance
        counts = [data.source.count_answers(grouping, revisions) for grouping in groupings]
    precisions = {
        key: 1 / sum(_REPORT_VARIANCE / n[key] + noise_variance / n[key] ** 2 for n in counts)
        for key in counts[0] & counts[1]
    }
    query, baseline = (
        replace(side, period_weights=_compute_weights(data, precisions, side_counts))
        for side, side_counts in zip(sides, counts, strict=True)
    )
    return query, baseline


def _compute_weights(
    data: CollectionData, precisions: Mapping[GroupKey, float], counts: Counter[GroupKey]
) -> PeriodWeights:
    """Make each period's total weight proportional to its precision, with a mean weight of 1."""
    scale = sum(counts[key] for key in precisions) / (sum(precisions.values()) or 1)
    return {
        (key[:-1], data.parse_period(key[-1])): scale * precision / counts[key]
        for key, precision in precisions.items()
    }


def _check_period_ranges(data: CollectionData, query: Query) -> None:
    if not data.schedule.repeats:
        raise InputError(
            f"{data.current.name} is asked once, so it has no periods to compare; compare two "
            "values of a segment, as in os=linux&versus.os=mac"
        )
    first, last = parse_period_range(data, query.periods)
    versus_first, versus_last = parse_period_range(data, query.versus)
    if max(first, versus_first) <= min(last, versus_last):
        raise InputError(
            "give two ranges that do not overlap (`from` and `to`, and `versus_from` and "
            "`versus_to`), or two values of a segment, as in version=1.3&versus.version=1.2"
        )
    if PERIOD in query.by:
        raise InputError("a comparison of two ranges can't be split by period")


def _check_segment_values(query: Query) -> None:
    if any(query.versus):
        raise InputError(
            "give either `versus.SEGMENT` or `versus_from` and `versus_to`: two values of a "
            "segment are compared within the same periods"
        )
    if PERIOD in query.versus_where:
        raise InputError("compare periods with `versus_from` and `versus_to`, not `versus.period`")
    for column in query.versus_where:
        name = column[:80]
        if column not in query.where:
            raise InputError(f"`versus.{name}` needs `{name}`, the value to compare with it")
        if column in query.by:
            raise InputError(f"a comparison with `versus.{name}` can't be split by {name}")
    if all(set(values) & set(query.where[c]) for c, values in query.versus_where.items()):
        raise InputError(f"`{name}` and `versus.{name}` must have no value in common")
