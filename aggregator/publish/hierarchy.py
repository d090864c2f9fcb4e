"""The tree of segment values, and consistent counts over it."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, product
from operator import mul

import numpy as np

from ..inference.intervals import Floats, Integers
from .fitting import fit_to_margins, fit_to_totals, round_to_margins, round_to_totals, shrink_counts

ALL = "all"  # The value of a segment that a node is not split by.


class Hierarchy:
    """A tree whose root is all devices, and whose level i is split by the first i segments.

    The first axis of each array is the node, in breadth-first order.
    """

    def __init__(self, segments: Mapping[str, Sequence[object]]) -> None:
        self.segments = segments
        fanouts = [len(values) for values in segments.values()]
        self.level_sizes = list(accumulate(fanouts, mul, initial=1))
        offsets = accumulate(self.level_sizes, initial=0)
        self.level_slices = [slice(start, stop) for start, stop in pairwise(offsets)]
        # For each segment: its number of values, and the slices of the parent and child levels.
        self._splits = list(zip(fanouts, pairwise(self.level_slices), strict=True))

    def list_nodes(self) -> list[dict[str, object]]:
        """Return each node's values of the segments that its level is split by."""
        # A value that equals ALL must be distinguishable from a total.
        value_lists = [
            [f"{ALL} (the value)" if value == ALL else value for value in values]
            for values in self.segments.values()
        ]
        return [
            dict(zip(self.segments, path, strict=False))
            for depth in range(len(value_lists) + 1)
            for path in product(*value_lists[:depth])
        ]

    def list_leaves(self) -> list[tuple[object, ...]]:
        """Return each leaf's value of every segment."""
        return list(product(*self.segments.values()))

    def aggregate_leaves(self, leaf_counts: Integers) -> Integers:
        """Return the counts of every node, given those of the leaves."""
        leaf_count, *value_shape = leaf_counts.shape
        levels = (
            leaf_counts.reshape(size, leaf_count // size, *value_shape).sum(axis=1)
            for size in self.level_sizes
        )
        return np.concatenate(list(levels))

    def combine_levels(self, noisy: Integers, variances: Sequence[float]) -> tuple[Floats, Floats]:
        """Return each node's best linear unbiased estimate, and its variance.

        `variances` has the noise variance of each level. This is the two-pass algorithm of Hay et
        al. (2010).
        """
        counts, level_variances = noisy.astype(float), list(variances)
        for level, (fanout, (parents, children)) in reversed(list(enumerate(self._splits))):
            parent_variance, child_variance = level_variances[level : level + 2]
            child_weight = parent_variance / (parent_variance + fanout * child_variance)
            child_sums = _group_siblings(counts, children, fanout).sum(axis=1)
            counts[parents] += child_weight * (child_sums - counts[parents])
            level_variances[level] *= 1 - child_weight
        for level, (fanout, (parents, children)) in enumerate(self._splits):
            siblings = _group_siblings(counts, children, fanout)
            siblings += ((counts[parents] - siblings.sum(axis=1)) / fanout)[:, None]
            parent_variance, child_variance = level_variances[level : level + 2]
            level_variances[level + 1] = (
                child_variance * (1 - 1 / fanout) + parent_variance / fanout**2
            )
        return counts, np.repeat(level_variances, self.level_sizes)

    def fit_integer_counts(self, counts: Floats, variances: Floats | None = None) -> Integers:
        """Return non-negative integers, fitted top-down so that each node sums its children.

        With each node's `variances`, small nodes are shrunk toward their level's distribution. That
        lowers the total error but adds bias, so omit it for counts that get an interval.
        """
        result = np.empty(len(counts), np.int64)
        result[0] = max(round(counts[0]), 0)
        for fanout, (parents, children) in self._splits:
            siblings, weights = _group_siblings(counts, children, fanout), np.ones(1)
            totals = result[parents]
            if variances is not None and len(siblings) > 1 and fanout > 1:
                siblings, weights = shrink_counts(siblings, totals, variances[children.start])
            fitted = fit_to_totals(siblings, totals, weights)
            result[children] = round_to_totals(fitted, totals).ravel()
        return result

    def fit_integer_tables(self, counts: Floats, variances: Floats, devices: Integers) -> Integers:
        """Like `fit_integer_counts`, but each question's answers also sum to the node's `devices`.

        `counts` is by [node, question, answer], and `variances` by [node, question].
        """
        result = np.empty(counts.shape, np.int64)
        root_totals = np.full(counts.shape[1], devices[0])
        result[0] = round_to_totals(fit_to_totals(counts[0], root_totals), root_totals)
        for fanout, (parents, children) in self._splits:
            # One table for each parent and question, by [child, answer].
            tables = _group_siblings(counts, children, fanout).swapaxes(1, 2)
            weights = _group_siblings(variances, children, fanout).swapaxes(1, 2)[..., None]
            row_totals = np.broadcast_to(
                devices[children].reshape(-1, 1, fanout), tables.shape[:-1]
            )
            fitted = fit_to_margins(tables, weights, row_totals, result[parents])
            rounded = round_to_margins(fitted, row_totals, result[parents])
            result[children] = rounded.swapaxes(1, 2).reshape(-1, *counts.shape[1:])
        return result


def _group_siblings(values: Floats, level: slice, fanout: int) -> Floats:
    """Return a writable view of one level of `values`, by [parent, child, …]."""
    return values[level].reshape(len(values[level]) // fanout, fanout, *values.shape[1:])
