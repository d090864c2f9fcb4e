"""Computes the exact distribution of a randomized function, by following every branch."""

import os
from collections import Counter
from fractions import Fraction
from math import prod

import pytest

from client_sdk.privacy.secure_random import UINT64_RANGE


class RejectedSampleError(Exception):
    """A rejection loop restarted, so the current path only repeats the others."""


class BranchEnumerator:
    """A replacement for the SDK's random sources, for mechanisms with the given thresholds."""

    def __init__(self, thresholds):
        # A 64-bit sample matters only by its side of each threshold and its lowest bit. The samples
        # adjacent to a threshold represent their classes, which detects an off-by-one comparison.
        self._sample_classes, thresholds = [], sorted(thresholds)
        for low, high in zip([0, *thresholds], [*thresholds, UINT64_RANGE], strict=True):
            last = high - 1 - (high - low) % 2
            self._sample_classes += [(low, (high - low + 1) // 2), (last, (high - low) // 2)]
        self._replayed_indexes, self._path = [], []

    def choose_uniformly(self, values):
        return self._take_branch([(value, 1) for value in values])

    def sample_uint64s(self, count):
        return [self._take_branch(self._sample_classes) for _ in range(count)]

    def enumerate_outputs(self, function, patches):
        """Return each output's probability. `patches` has (module, name, replacement) triples."""
        weights = Counter()
        with pytest.MonkeyPatch.context() as patch:
            for module, name, replacement in patches:
                patch.setattr(module, name, replacement)
            patch.delattr(os, "urandom")  # Any other random source would escape the enumeration.
            while True:
                try:
                    output = function()
                    weights[output] += self._compute_path_probability()
                except RejectedSampleError:
                    pass
                if not self._start_next_path():
                    break
        total = weights.total()  # Below 1 only if some paths were rejected.
        return {output: weight / total for output, weight in weights.items()}

    def _take_branch(self, weighted_options):
        depth = len(self._path)
        index = self._replayed_indexes[depth] if depth < len(self._replayed_indexes) else 0
        self._path.append((index, weighted_options))
        return weighted_options[index][0]

    def _compute_path_probability(self):
        return Fraction(
            prod(options[index][1] for index, options in self._path),
            prod(sum(weight for _, weight in options) for _, options in self._path),
        )

    def _start_next_path(self):
        path, self._path = self._path, []
        while path and path[-1][0] == len(path[-1][1]) - 1:
            path.pop()
        self._replayed_indexes = [index for index, _ in path]
        if path:
            self._replayed_indexes[-1] += 1
        return bool(path)
