"""Attaches to each estimate the periods and revisions that it covers, and their flags."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..attribute_types import get_decoder
from ..estimation.rows import AttributeEstimates, EstimateRow, GroupMetadata, build_estimate_rows
from .cell_table import GroupKey, Selection
from .collection_data import CollectionData
from .grouping import Grouping


class RowFlags(NamedTuple):
    """The period labels, or for `partly_pooled` the groups, that set each flag of a row."""

    provisional: Collection[str]
    partial: Collection[str]
    incomplete: Collection[str] = ()
    partly_pooled: Collection[GroupKey] = ()


def annotate_estimates(
    data: CollectionData,
    grouping: Grouping,
    selection: Selection,
    estimates: Sequence[AttributeEstimates],
    flags: RowFlags,
) -> list[EstimateRow]:
    """Build rows whose metadata covers only the reports that hold the row's attribute."""
    labels = list(map(grouping.get_labels, selection.keys))
    group_count = len(labels)

    @cache
    def describe_groups(revisions: frozenset[str]) -> list[GroupMetadata]:
        revision_sets = [members & revisions for members in selection.revision_sets]
        mask = np.array(list(map(bool, revision_sets)), bool)[selection.revision_set]
        group, period = selection.group[mask], selection.period[mask]
        provisional, partial, incomplete = (
            set(group[np.isin(period, list(map(data.parse_period, periods)))].tolist())
            for periods in (flags.provisional, flags.partial, flags.incomplete)
        )
        # An event collection's last reports arrive after its last period.
        first = np.full(group_count, period.max(initial=data.schedule.period_count))
        last = np.full(group_count, -1)
        np.minimum.at(first, group, period)
        np.maximum.at(last, group, period)
        group_revisions = [frozenset[str]()] * group_count
        for pair in np.unique(group * len(revision_sets) + selection.revision_set[mask]).tolist():
            group_index, set_index = divmod(pair, len(revision_sets))
            group_revisions[group_index] |= revision_sets[set_index]
        return [
            GroupMetadata(
                provisional=index in provisional,
                partial=index in partial,
                partly_pooled=key in flags.partly_pooled,
                incomplete=index in incomplete,
                periods=grouping.get_window(labels[index]) or range(first[index], last[index] + 1),
                revisions=group_revisions[index],
            )
            for index, key in enumerate(selection.keys)
        ]

    metadata = [describe_groups(data.find_revisions(e.attribute)) for e in estimates]
    estimates = [
        _clear_invalid_bounds(data, *pair) for pair in zip(estimates, metadata, strict=True)
    ]
    return build_estimate_rows(estimates, labels, metadata)


def _clear_invalid_bounds(
    data: CollectionData, estimates: AttributeEstimates, groups: Sequence[GroupMetadata]
) -> AttributeEstimates:
    """A choice has no upper bound in a group in which some revision counts it as `other`."""
    name = estimates.attribute
    if data.is_segment(name) or get_decoder(data.attributes[name]).shape != "choice":
        return estimates

    @cache
    def mark_listed_values(revisions: frozenset[str]) -> list[bool]:
        lists = (get_decoder(data.revisions[r].attributes[name]).get_rows() for r in revisions)
        listed = set(estimates.values).intersection(*lists)
        return [value in listed for value in estimates.values]

    is_listed = np.array([mark_listed_values(group.revisions) for group in groups], bool)
    is_listed = is_listed.reshape(estimates.upper_bound.shape)
    return estimates._replace(upper_bound=np.where(is_listed, estimates.upper_bound, np.nan))
