"""Central differential privacy: a trusted curator holds true answers and adds noise to totals.

This is the baseline that plans quote. Two data sets are neighbors if one person's value differs;
the number of people is public.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aggregator.errors import InputError
from client_sdk.collection.task import MAX_BUDGET, MIN_BUDGET
from client_sdk.privacy.aggregate_noise import DiscreteLaplaceNoise
from client_sdk.privacy.mechanisms import to_exact_fraction
lazy from aggregator.noise.gaussian import DiscreteGaussianSampler, convert_release_epsilon
lazy from aggregator.noise.sampling import sample_noise
lazy from aggregator.publish.hierarchy import ALL, Hierarchy
lazy from aggregator.tabular.columns import Column, read_table_columns

_GRID_SIZE = 1 << 24  # A range is quantized, so that sums and their noise are integers.
_MAX_LEAF_COUNT = 10_000_000
# Each level's weight in ρ. The first level gains least from its neighbors, and the last most.
_FIRST_LEVEL_WEIGHT, _MIDDLE_LEVEL_WEIGHT, _LAST_LEVEL_WEIGHT = 4, 5, 3


class BudgetExceeded(InputError):
    """A query would exceed the curator's budget. It was refused, and nothing was spent."""


class Laplace:
    """The discrete Laplace mechanism, with scale `sensitivity` / `epsilon`.

    Raises:
        InputError: A parameter is not positive.
    """

    def __init__(self, sensitivity: int, epsilon: float) -> None:
        self.scale = _parse_positive("sensitivity", sensitivity) / _parse_positive(
            "epsilon", epsilon
        )
        self.noise = DiscreteLaplaceNoise(self.scale)

    def draw(self) -> int:
        """Return one exact sample, from the operating system's secure random source."""
        return sample_noise(self.noise, 1)[0]


class NoisyAnswer(NamedTuple):
    """A curator's answer to one query."""

    value: float
    sensitivity: float  # The most that one person can change the true value.
    scale: float  # Of the noise: sensitivity / ε.


class Curator:
    """Answers queries until their total ε would exceed `budget`. It is thread-safe.

    Every query raises BudgetExceeded if it would exceed the budget, and InputError if an argument
    is invalid. In both cases it spends nothing.
    """

    def __init__(self, budget: float) -> None:
        self._budget, self._spent = _parse_positive("budget", budget), Fraction(0)
        self._lock = threading.Lock()

    @property
    def spent(self) -> float:
        """The total ε of the answered queries."""
        return float(self._spent)

    @property
    def remaining(self) -> float:
        """The ε that further queries can spend."""
        return float(self._budget - self._spent)

    def count(self, values: Any, *, epsilon: float) -> NoisyAnswer:
        """Count the true values.

        Args:
            values: One per person. A missing value is false.
            epsilon: The privacy loss to spend.

        Returns:
            The noisy count.
        """
        total = int(np.count_nonzero(np.nan_to_num(_parse_values(values))))
        mechanism = self._create_mechanism(1, epsilon)
        return NoisyAnswer(total + mechanism.draw(), 1, float(mechanism.scale))

    def sum(self, values: Any, low: float, high: float, *, epsilon: float) -> NoisyAnswer:
        """Sum the values, each clipped to a range.

        Args:
            values: One per person. A missing value counts as `low`.
            low: The lower clipping bound.
            high: The upper clipping bound.
            epsilon: The privacy loss to spend.

        Returns:
            The noisy sum.
        """
        width, numbers = high - low, _parse_values(values)
        if not 0 < width < math.inf:
            raise InputError(f"low and high must be finite, with low < high, not {low}, {high}")
        fractions = (np.nan_to_num(numbers, nan=low).clip(low, high) - low) / width
        total = int(np.rint(fractions.clip(0, 1) * _GRID_SIZE).astype(np.int64).sum())
        mechanism = self._create_mechanism(_GRID_SIZE, epsilon)
        value = len(numbers) * low + (total + mechanism.draw()) / _GRID_SIZE * width
        return NoisyAnswer(value, width, float(mechanism.scale / _GRID_SIZE) * width)

    def mean(self, values: Any, low: float, high: float, *, epsilon: float) -> NoisyAnswer:
        """Return the result of `sum` with the same arguments, divided by the number of values."""
        numbers = _parse_values(values)
        if not len(numbers):
            raise InputError("a mean needs at least one value")
        total = self.sum(numbers, low, high, epsilon=epsilon)
        return NoisyAnswer(*(field / len(numbers) for field in total))

    def tables(
        self, people: Any, levels: Mapping[str, Sequence[object]], *, epsilon: float
    ) -> list[dict[str, object]]:
        """Count everyone, then by the first column, then by the first two, and so on.

        Args:
            people: A dict of arrays or a pandas DataFrame, with one row per person.
            levels: Each column's possible values, which must not be derived from the data.
            epsilon: The privacy loss to spend, at δ = 10⁻⁹.

        Returns:
            One row per node of the hierarchy, with an integer `count`. Children sum to parents.
        """
        rho, hierarchy = convert_release_epsilon(epsilon), Hierarchy(levels)
        leaf_count = hierarchy.level_sizes[-1]
        if not levels or "count" in levels or not 0 < leaf_count <= _MAX_LEAF_COUNT:
            raise InputError(
                f'levels must name columns other than "count", whose values make 1 to '
                f"{_MAX_LEAF_COUNT:,} combinations"
            )
        columns = read_table_columns(people, levels)
        indexes = [_encode_column(columns[name], values) for name, values in levels.items()]
        leaves = np.ravel_multi_index(indexes, [len(values) for values in levels.values()])
        counts = hierarchy.aggregate_leaves(np.bincount(leaves, minlength=leaf_count))
        middle_weights = [_MIDDLE_LEVEL_WEIGHT] * (len(levels) - 2)
        weights = [_FIRST_LEVEL_WEIGHT, *middle_weights, _LAST_LEVEL_WEIGHT][: len(levels)]
        # One person changes two counts of each level. The total is public, and gets no noise.
        samplers = [DiscreteGaussianSampler(2, rho * weight / sum(weights)) for weight in weights]
        self._spend_budget(epsilon)
        for sampler, level in zip(samplers, hierarchy.level_slices[1:], strict=True):
            counts[level] = sampler.add_noise(counts[level])
        variances = [0, *(float(sampler.sigma_squared) for sampler in samplers)]
        fitted = hierarchy.fit_integer_counts(*hierarchy.combine_levels(counts, variances))
        root = dict.fromkeys(levels, ALL)
        return [
            {**root, **node, "count": count}
            for node, count in zip(hierarchy.list_nodes(), fitted.tolist(), strict=True)
        ]

    def _create_mechanism(self, sensitivity: int, epsilon: float) -> Laplace:
        mechanism = Laplace(sensitivity, epsilon)  # Validates `epsilon` before it is spent.
        self._spend_budget(epsilon)
        return mechanism

    def _spend_budget(self, epsilon: float) -> None:
        with self._lock:
            if self._spent + to_exact_fraction(epsilon) > self._budget:
                raise BudgetExceeded(
                    f"this query costs ε = {epsilon:g}, and only {self.remaining:g} is left"
                )
            self._spent += to_exact_fraction(epsilon)


def predict_curator_variance(budget: float, sensitivity: int, period_count: int) -> float:
    """Return the noise variance of one total, under the better of pure and zCDP accounting."""
    exact_budget = to_exact_fraction(budget)
    candidates = [DiscreteLaplaceNoise(sensitivity * period_count / exact_budget)]
    if MIN_BUDGET <= exact_budget <= MAX_BUDGET:
        candidates.append(DiscreteLaplaceNoise.calibrate(exact_budget, sensitivity, period_count))
    return min(noise.variance for noise in candidates)


def _encode_column(column: Column, values: Sequence[object]) -> NDArray[np.int64]:
    """Return the index in `values` of each row's cell."""
    cells = Column.from_array(column.name, list(values)).cells
    if len(cells) < len(values):
        raise InputError(f"levels lists a value of {column.name} twice")
    index_by_cell = {cell: index for index, cell in enumerate(cells)}
    lookup = np.array([index_by_cell.get(cell, -1) for cell in column.cells], np.int64)
    indexes = lookup[column.indexes]
    if (indexes < 0).any():
        unlisted = int(column.indexes[indexes.argmin()])
        raise InputError(
            f"{column.locate_cell(unlisted)} holds {column.cells[unlisted]!r}; list it in levels"
        )
    return np.asarray(indexes)


def _parse_positive(name: str, value: float) -> Fraction:
    if not 1e-100 < value < 1e100:
        raise InputError(f"{name} must be a number above 0, not {value:g}")
    return to_exact_fraction(value)


def _parse_values(values: Any) -> NDArray[np.float64]:
    try:
        numbers = np.ma.asarray(values, float).filled(np.nan)
    except TypeError, ValueError:
        numbers = None
    if numbers is None or numbers.ndim != 1:
        raise InputError("values must be a flat list of numbers, one for each person")
    return np.asarray(numbers)
