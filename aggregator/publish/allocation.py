"""Converts estimated proportions to integer device counts that are consistent at every node."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..attribute_types.base import PROPORTION_SPAN, RECORDED, Span
from ..attribute_types.buckets import interpolate_quantile
from ..inference.intervals import Floats, Integers
from .hierarchy import Hierarchy
from .proportions import NodeEstimates

_DECIMALS = 6  # For a span of 1 or more. A narrower span gets more.


class PublishedRow(NamedTuple):
    """One row of the published table. Arrays are by node."""

    devices: Integers  # That the row is true of or, for a mean or a quantile, that it covers.
    estimate: Floats  # NaN at a node with no devices.
    low: Floats
    high: Floats


def build_row(
    devices: Integers, estimate: Floats, low: Floats, high: Floats, span: Span = PROPORTION_SPAN
) -> PublishedRow:
    """Round a row, and widen its interval if the fit moved `estimate` outside it."""
    decimals = _DECIMALS - min(math.floor(math.log10(span[1] - span[0])), 0)
    arrays = estimate, np.fmin(low, estimate), np.fmax(high, estimate)
    # Adding 0.0 converts −0.0 to 0.0.
    return PublishedRow(devices, *(array.round(decimals) + 0.0 for array in arrays))


def compute_proportions(counts: Integers, totals: Integers | int) -> Floats:
    """Return `counts` / `totals`, with NaN where a total is 0."""
    return np.asarray(counts / np.where(totals, totals, np.nan))


def allocate_devices(
    hierarchy: Hierarchy, estimates: Mapping[str, NodeEstimates], devices: Integers
) -> dict[tuple[str, object], PublishedRow]:
    """Return the rows by attribute and value, given the number of `devices` at each node."""
    # A rate, a label or a summary proportion splits the devices in two. All are fitted in one pass.
    binary_rows = [
        (name, index)
        for name, attribute_estimates in estimates.items()
        for index in range(len(attribute_estimates.rows))
        if _is_binary_row(attribute_estimates, index)
    ]
    counts: dict[str, dict[int, Integers]] = {name: {} for name in estimates}
    if binary_rows:
        rate = np.stack([estimates[name].estimate[:, i] for name, i in binary_rows], axis=1)
        variance = np.stack([estimates[name].variance[:, i] for name, i in binary_rows], axis=1)
        tables = _fit_counts(hierarchy, np.stack([rate, 1 - rate], axis=2), variance, devices)
        for (name, index), yes_counts in zip(binary_rows, tables[:, :, 0].T, strict=True):
            counts[name][index] = yes_counts
    return {
        (name, value): row
        for name in estimates
        for value, row in _iter_attribute_rows(hierarchy, estimates[name], counts[name], devices)
    }


def _is_binary_row(estimates: NodeEstimates, index: int) -> bool:
    decoder, is_summary = estimates.decoder, index >= estimates.main_row_count
    return decoder.is_proportion(estimates.rows[index]) and (is_summary or not decoder.is_exclusive)


def _iter_attribute_rows(
    hierarchy: Hierarchy,
    estimates: NodeEstimates,
    binary_counts: Mapping[int, Integers],
    devices: Integers,
) -> Iterator[tuple[object, PublishedRow]]:
    """Yield one attribute's rows, given the fitted counts of its binary rows by row index."""
    decoder, main_count, counts = estimates.decoder, estimates.main_row_count, dict(binary_counts)
    # The main rows' denominator is `recorded`, if the attribute has that row.
    denominator = counts[estimates.rows.index(RECORDED)] if decoder.is_optional else devices
    if decoder.is_exclusive:
        proportions = estimates.estimate[:, None, :main_count]
        variance = estimates.variance[:, :main_count].mean(axis=1, keepdims=True)
        histogram = _fit_counts(hierarchy, proportions, variance, denominator)[:, 0]
        counts |= dict(enumerate(histogram.T))
    for index, value in enumerate(estimates.rows):
        if index in counts:
            totals = denominator if index < main_count else devices
            estimate = compute_proportions(counts[index], totals)
        elif value in decoder.quantiles:
            rank = decoder.quantiles[str(value)]
            distributions = compute_proportions(histogram, denominator[:, None]).tolist()
            estimate = np.array(
                [interpolate_quantile(decoder.edges, d, rank) for d in distributions]
            )
        else:
            mean = estimates.estimate[:, index].clip(*decoder.span)
            estimate = np.where(denominator > 0, mean, np.nan)
        bounds = estimates.low[:, index], estimates.high[:, index]
        row_devices = counts.get(index, denominator)
        yield value, build_row(row_devices, estimate, *bounds, decoder.get_span(value))


def _fit_counts(
    hierarchy: Hierarchy, proportions: Floats, variance: Floats, devices: Integers
) -> Integers:
    """Convert `proportions`, by [node, question, answer], to consistent integer counts."""
    count_variance = variance * (devices[:, None] + 1.0) ** 2
    counts = proportions * devices[:, None, None]
    return hierarchy.fit_integer_tables(counts, count_variance, devices)
