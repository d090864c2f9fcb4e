"""What a segment's report counts imply: which values to compare, and what `split` would cost."""

import math
from collections import Counter
from typing import NamedTuple

from ...query.engine import QueryEngine
from ...query.grouping import Grouping
from ...query.ordering import is_version_list
from ...query.parameters import Query

_REPORT_VARIANCE = 1 / 4  # Of a yes/no answer at a rate of one half.


class SplitCost(NamedTuple):
    """The effect that splitting by a segment would have had on one period."""

    period: str
    batch_count: int
    margin_ratio: float  # Of a yes/no estimate for all devices, with the split to without.


def select_default_pair(engine: QueryEngine, segment: str) -> list[str]:
    """Return a value and its baseline: the two newest versions, or else the two most frequent."""
    counted, _ = engine.source.count_aggregated(Grouping(engine.data, Query(by=[segment])))
    counts = Counter({value: count for (value,), count in counted.items()})
    values = list(engine.segments[segment])
    if is_version_list(values):
        values = [value for value in reversed(values) if is_version_list([value])]
        values.sort(key=lambda value: not counts[value])
    else:
        values.sort(key=lambda value: -counts[value])
    return [*dict.fromkeys([*values, *engine.segments[segment]])][:2]


def estimate_split_cost(engine: QueryEngine, segment: str) -> SplitCost | None:
    """Use the latest finalized period, or else the latest. Return None if there are no reports."""
    if not engine.periods:
        return None
    period = ([p for p in engine.periods if not engine.is_provisional(p)] or engine.periods)[-1]
    counts = [r.reports for r in engine.count_devices(Query(by=[segment])) if r.period == period]
    trust_model = engine.current.trust_model
    # Values with too few reports share one batch, or join another if they are still too few.
    large = [count for count in counts if count >= trust_model.min_batch_size]
    batch_count = max(len(large) + (sum(counts) - sum(large) >= trust_model.min_batch_size), 1)
    sampling, noise = _REPORT_VARIANCE * sum(counts), trust_model.aggregate_noise_variance
    ratio = math.sqrt((sampling + batch_count * noise) / (sampling + noise))
    return SplitCost(period, batch_count, ratio)
