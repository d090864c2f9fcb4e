"""Searches for the lowest privacy loss that meets a target margin."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from aggregator.tabular.privacy_parameters import Odds
from client_sdk import Collection, CollectionError

from ..attribute_models import get_attribute_model
from .strategy import get_planning_strategy

# Candidates are the values with three significant digits, up to p = 0.999999 or ε = 999.
_VALUES_PER_DECADE = 900
_MIN_EXPONENTS = {"p": -9, "epsilon": -9, "budget": -3}
_CANDIDATE_COUNTS = {
    "p": 9 * _VALUES_PER_DECADE + 3,
    "epsilon": 12 * _VALUES_PER_DECADE,
    "budget": 6 * _VALUES_PER_DECADE,
}


def find_most_private(
    collection: Collection,
    key: str,
    compute_margin: Callable[[Collection], float],
    target_margin: float,
) -> Collection | None:
    """Return the collection at the lowest value of `key` that meets `target_margin`, if any."""
    strategy, indexes = get_planning_strategy(collection), range(_CANDIDATE_COUNTS[key])
    get_report_shape = cache(_get_report_shape)

    @cache
    def build_candidate(index: int) -> Collection | None:
        try:
            return strategy.apply_setting(Odds(key, _get_candidate_value(key, index)))
        except CollectionError:  # The value is so high that no noise remains.
            return None

    def meets_target(index: int) -> bool:
        candidate = build_candidate(index)
        return candidate is None or compute_margin(candidate) <= target_margin

    def find_previous_shape(end: int, component: int) -> int:
        """Return the last index below `end` at which this component of the shape is lower."""

        def get_sort_key(index: int) -> tuple[float, ...]:
            if candidate := build_candidate(index):
                return candidate.groups_per_report, get_report_shape(candidate)[component]
            return (math.inf,)

        return bisect_left(indexes, get_sort_key(end), hi=end, key=get_sort_key) - 1

    # The margin falls as ε rises, but can jump up where the report's shape changes. After each
    # bisection, test the candidates just below the nearest such discontinuities.
    end, components = indexes[-1], range(len(get_report_shape(collection)) * (key == "epsilon"))
    while True:
        best = bisect_left(indexes, True, hi=end, key=meets_target)
        previous = (find_previous_shape(best, component) for component in components)
        end = next((index for index in previous if index >= 0 and meets_target(index)), best)
        if end == best:
            return build_candidate(best) if meets_target(best) else None


def _get_report_shape(collection: Collection) -> tuple[int, ...]:
    """Return sizes that never fall as ε rises, for a fixed number of groups per report."""
    attributes = (collection.attributes[group.names[0]] for group in collection.groups)
    sizes = (get_attribute_model(attribute).output_size for attribute in attributes)
    return collection.groups_per_report, *map(sum, zip(*sizes, strict=True))


def _get_candidate_value(key: str, index: int) -> float:
    decade, offset = divmod(index, _VALUES_PER_DECADE)
    if key == "p" and decade == 9:
        return float("0.9999" + "9" * offset)
    return float(f"{100 + offset}e{decade + _MIN_EXPONENTS[key] - 2}")
