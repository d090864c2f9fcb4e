"""Estimates from what is sent without noise: device counts and segment proportions."""

from dataclasses import replace

import numpy as np

from ..estimation.estimator import check_row_count, estimate_segment_proportions
from ..estimation.rows import AttributeEstimates, DeviceCountRow
from ..inference.intervals import compute_device_count_interval
from .cell_table import PERIOD, Selection, get_column_value, resolve_period
from .collection_data import CollectionData
from .grouping import Grouping
from .parameters import Query
from .periods import PeriodStatus


def estimate_segment(
    data: CollectionData,
    status: PeriodStatus,
    grouping: Grouping,
    segment: str,
    values: list[str],
    confidence: float,
    for_comparison: bool,
) -> tuple[Selection, AttributeEstimates]:
    """Estimate the proportions of `values`: among active devices with `headcount`."""
    table = data.source.get_cell_table(
        {segment, *grouping.columns}, grouping.where, headcounts=data.current.headcount
    )
    selection = grouping.select_cells(table)
    check_row_count(len(selection.keys) * len(values))
    indexes = {value: index for index, value in enumerate(values)}
    codes = [indexes.get(get_column_value(c, segment), len(values)) for c in table.combinations]
    value_index = np.array(codes, np.int64)[table.combination_index]
    # If headcounts were lost, those that arrived are only a sample of the reporting devices.
    scales = [
        status.report_counts[p] / status.headcounts[p] if status.is_undercounted(p) else 1
        for p in table.periods
    ]
    weights = selection.weight * np.array(scales)[table.period_index[selection.cell]]
    counts = selection.group, value_index[selection.cell], table.counts[selection.cell], weights
    return selection, estimate_segment_proportions(
        segment, values, counts, len(selection.keys), confidence, for_comparison
    )


def count_devices(data: CollectionData, status: PeriodStatus, query: Query) -> list[DeviceCountRow]:
    """Return a row for each period, within each group of the query's other `by` columns."""
    by = [column for column in query.by if column != PERIOD]
    grouping = Grouping(data, replace(query, by=[*by, PERIOD], windows=()))
    reports = data.source.count_messages(grouping)
    headcounts = data.source.count_messages(grouping, headcounts=True)
    counted, pooled = data.source.count_aggregated(grouping)
    # A headcount has the segments of a period's first launch and a report those of its last, so
    # their ratio is meaningful only for a whole period. Aggregation progress is also by period.
    is_whole_period = grouping.columns == {PERIOD}
    periods = status.report_counts | status.headcounts
    weights = {p: resolve_period(data.schedule, p)[1] for p in periods}
    has_headcount, rows = data.current.headcount, []
    for key in grouping.sort_keys(reports | headcounts):
        period = key[-1]
        weight = weights[period]
        low, high = compute_device_count_interval(reports[key], weight, query.confidence)
        active_interval = compute_device_count_interval(headcounts[key], weight, query.confidence)
        progress = data.source.progress.get(period) if is_whole_period else None
        undercounted = status.is_undercounted(period)
        has_response_rate = headcounts[key] and is_whole_period and not undercounted
        row = DeviceCountRow(
            period=period,
            reports=reports[key],
            devices=reports[key] * weight,
            low=low,
            high=high,
            active=headcounts[key] * weight if has_headcount else None,
            active_low=active_interval[0] if has_headcount else None,
            active_high=active_interval[1] if has_headcount else None,
            heard=counted[key] / headcounts[key] if has_response_rate else None,
            waiting=progress.waiting if progress else None,
            late=progress.late if progress else None,
            provisional=period in status.provisional,
            partial=period in status.partial,
            counted=counted[key],
            pooled=pooled[key],
            undercounted=undercounted,
            by=dict(zip(by, key[:-1], strict=True)),
        )
        rows.append(row)
    return rows
