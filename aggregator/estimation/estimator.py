"""Estimates attributes and segments from counts, in blocks of bounded memory."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from client_sdk.privacy.attribute_types import Attribute

from ..attribute_types import AttributeDecoder, get_decoder
from ..attribute_types.counts import AttributeCounts, stack_counts
from ..attribute_types.estimates import EstimateArrays, Request
from ..attribute_types.yes_no import SurveyDecoder
from ..errors import InputError
from ..inference.error_models import ErrorModel, FinitePopulationModel
from ..inference.intervals import Integers, WeightedSums, check_confidence
from .counts import BatchAggregates, ReportCounts
from .rows import AttributeEstimates, build_estimate_rows, flatten_row

__all__ = [
    "AttributeEstimates",
    "BatchAggregates",
    "ReportCounts",
    "Row",
    "check_row_count",
    "estimate_attributes",
    "estimate_segment_proportions",
    "estimate_survey",
    "to_api_rows",
]

type Row = dict[str, Any]
type Candidates = Sequence[str] | Mapping[str, Sequence[str] | None] | None

MAX_ROW_COUNT = 1_000_000


def estimate_attributes(
    attributes: Mapping[str, Attribute],
    parts: Sequence[ReportCounts | BatchAggregates],
    group_count: int = 1,
    confidence: float = 0.95,
    candidates: Candidates = None,
    *,
    only: Sequence[object] | None = None,
    top_k: int | None = None,
    approximate_top_k: bool = False,
    for_comparison: bool = False,
    pooling: Integers | None = None,
) -> list[AttributeEstimates]:
    """Pool the counts in `parts`, and estimate each attribute in each group.

    Args:
        attributes: The attributes to estimate, by name.
        parts: Counts from any number of revisions or tasks.
        group_count: The number of output groups.
        confidence: The confidence level of the intervals.
        candidates: Texts to estimate instead of the file's: for every text, or by attribute.
        only: If given, estimate only the rows with these values.
        top_k: If given, return only this many of a text's candidates, highest first.
        approximate_top_k: Search faster, at the risk of missing one of the top candidates.
        for_comparison: Leave intervals unclipped, and add the rows that only a comparison has.
        pooling: The output group of each group in `parts`, if those are finer, such as single
            periods. A row is then suspect if it is in any one of them.

    Returns:
        The estimates of each attribute that has any rows, in the order of `attributes`. They
        are numbers of devices for an event collection, and otherwise proportions or means.

    Raises:
        InputError: If `confidence` is invalid, or the result would exceed `MAX_ROW_COUNT` rows.
    """
    check_confidence(confidence)
    pooling = np.arange(group_count) if pooling is None else pooling
    texts = candidates if isinstance(candidates, Mapping) else dict.fromkeys(attributes, candidates)
    decoders = {n: get_decoder(a).bind_candidates(texts.get(n)) for n, a in attributes.items()}
    counts: dict[str, list[AttributeCounts]] = {name: [] for name in attributes}
    for part in parts:
        for name, attribute_counts in part.split_by_attribute(attributes.keys(), len(pooling)):
            counts[name].append(attribute_counts)

    rows_by_name: dict[str, Sequence[object]] = {}
    stacks: dict[Hashable, list[str]] = defaultdict(list)
    for name, decoder in decoders.items():
        rows: Sequence[object] = [*decoder.get_rows(), *decoder.get_summary_rows()]
        if for_comparison:
            rows = [*rows, *decoder.comparison_rows]
        if only is not None:
            rows = list(filter(set(only).__contains__, rows))
        if top_k:
            request = Request(rows, pooling, group_count, confidence)
            rows = decoder.select_top_rows(counts[name], request, top_k, approximate_top_k)
        if rows:
            rows_by_name[name] = rows
            stacks[decoder.get_stacking_key(rows)].append(name)
    check_row_count(group_count * sum(map(len, rows_by_name.values())))

    estimates: dict[str, AttributeEstimates] = {}
    for names in stacks.values():
        decoder, rows = decoders[names[0]], rows_by_name[names[0]]
        stacked = stack_counts([counts[name] for name in names], len(pooling))
        stacked_pooling = (np.arange(len(names))[:, None] * group_count + pooling).ravel()
        request = Request(
            rows, stacked_pooling, len(names) * group_count, confidence, clip=not for_comparison
        )
        arrays = _estimate_groups(decoder, stacked, request)
        for index, name in enumerate(names):
            groups = slice(index * group_count, (index + 1) * group_count)
            estimates[name] = _select_groups(name, decoder, rows, arrays, groups)
    return [estimates[name] for name in rows_by_name]


def estimate_survey(
    attribute: str, counts: Integers, probabilities: tuple[float, float], confidence: float = 0.95
) -> AttributeEstimates:
    """Estimate a yes/no rate under any randomized response design.

    Args:
        attribute: The name to give the result.
        counts: The numbers of noes and yeses, by [group, answer].
        probabilities: The probability of a yes given a true yes, and given a true no.
        confidence: The confidence level of the intervals.

    Raises:
        InputError: If the probabilities are equal or outside [0, 1], or `confidence` is invalid.
    """
    check_confidence(confidence)
    if not all(0 <= p <= 1 for p in probabilities) or probabilities[0] == probabilities[1]:
        raise InputError("the two probabilities of a yes must be between 0 and 1, and differ")
    group_count, decoder = len(counts), SurveyDecoder(probabilities)
    group, counter = np.indices(counts.shape).reshape(2, -1)
    part = AttributeCounts(
        decoder, np.ones(group_count), group, counter, counts.ravel(), np.ones(counts.size)
    )
    request = Request([True], np.arange(group_count), group_count, confidence)
    arrays = _estimate_groups(decoder, [part], request)
    return _select_groups(attribute, decoder, [True], arrays, slice(None))


def estimate_segment_proportions(
    segment: str,
    values: Sequence[str],
    counts: Sequence[NDArray[Any]],
    group_count: int,
    confidence: float,
    for_comparison: bool = False,
) -> AttributeEstimates:
    """Estimate the proportion of each of a segment's `values`. Segments are sent without noise.

    Args:
        segment: The name to give the result.
        values: The values to estimate.
        counts: Four parallel arrays: the group, the index in `values` (its length for any other
            value), the number of messages, and their weight.
        group_count: The number of output groups.
        confidence: The confidence level of the intervals.
        for_comparison: Treat the devices as a sample even if all of them report. Otherwise one
            more device would be a significant change.
    """
    group, value_index, n, weight = counts
    width = len(values) + 1
    index = group * width + value_index
    tables = [
        np.bincount(index, n * weight**power, group_count * width).reshape(-1, width)
        for power in range(3)
    ]
    message_count, w, w2 = (table.sum(axis=1, keepdims=True) for table in tables)
    max_weight = np.zeros((group_count, 1))
    np.maximum.at(max_weight[:, 0], group, weight)
    value_w, value_w2 = tables[1][:, :-1], tables[2][:, :-1]
    sums = WeightedSums(w, w2, value_w, value_w2, value_w2, max_weight, 0, 1)
    model = ErrorModel() if for_comparison else FinitePopulationModel()
    with np.errstate(invalid="ignore", divide="ignore"):
        low, high = model.compute_interval(sums, confidence)
        stderr, noise = model.compute_stderr(sums), np.sqrt((w2 - w).clip(0)) / w / 2
    no_flags = np.zeros(value_w.shape, bool)
    return AttributeEstimates(
        attribute=segment,
        values=values,
        reports=np.broadcast_to(message_count.astype(np.int64), value_w.shape),
        devices=np.broadcast_to(w, value_w.shape),
        estimate=sums.mean,
        unbiased=sums.mean,
        stderr=stderr,
        low=low,
        high=high,
        suspect=no_flags,
        misfit=no_flags,
        noise=np.broadcast_to(noise, value_w.shape),
        upper_bound=np.full(value_w.shape, np.nan),
    )


def to_api_rows(
    estimates: Sequence[AttributeEstimates], labels: Sequence[Mapping[str, str]] = ({},)
) -> list[Row]:
    """Convert `estimates` to the API's rows. `labels` holds each group's `by` columns."""
    return list(map(flatten_row, build_estimate_rows(estimates, labels)))


def check_row_count(row_count: int) -> None:
    if row_count > MAX_ROW_COUNT:
        raise InputError(
            f"the result would have over {MAX_ROW_COUNT:,} rows; add a filter, use fewer `by` "
            "columns, or name only some attributes and segments in `attributes`"
        )


def _estimate_groups(
    decoder: AttributeDecoder, parts: Sequence[AttributeCounts], request: Request
) -> EstimateArrays:
    # A group with no reports divides by zero, and gets NaN.
    with np.errstate(invalid="ignore", divide="ignore"):
        arrays = decoder.estimate_groups(parts, request)
    return arrays.convert_to_counts() if any(part.are_events for part in parts) else arrays


def _select_groups(
    name: str,
    decoder: AttributeDecoder,
    rows: Sequence[object],
    arrays: EstimateArrays,
    groups: slice,
) -> AttributeEstimates:
    columns = {field: array[groups] for field, array in arrays._asdict().items()}
    report_counts = np.rint(columns.pop("reports")).astype(np.int64)
    if not decoder.requires_candidates:
        del columns["detected"]
    return AttributeEstimates(name, rows, report_counts, **columns)
