"""One attribute's counts in sparse form, and the regrouping that keeps estimation vectorized."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from client_sdk.privacy.aggregate_noise import AggregateNoise

from ..inference.intervals import Floats, Integers

if TYPE_CHECKING:
    from .base import AttributeDecoder


class AttributeCounts(NamedTuple):
    """One attribute's counts under one set of mechanism parameters. Counters start at 0."""

    decoder: AttributeDecoder
    max_weight: Floats  # By group: the largest weight that one of its reports could have.
    group: Integers  # This array and the next four are parallel.
    counter: Integers
    n: NDArray[Any]  # In DAP mode it is fractional, and may be negative.
    weight: Floats  # The inverse probability that a report is sent and holds the answer.
    noise_variance: Floats | None = None  # Of the aggregate noise in `n`.
    noise: AggregateNoise | None = None
    are_events: bool = False  # The subgroups are an event collection's batches, in arrival order.

    def select_entries(self, index: Integers | slice) -> AttributeCounts:
        return self._replace(
            group=self.group[index],
            counter=self.counter[index],
            n=self.n[index],
            weight=self.weight[index],
            noise_variance=None if self.noise_variance is None else self.noise_variance[index],
        )


def stack_counts(
    attributes: Sequence[Sequence[AttributeCounts]], group_count: int
) -> list[AttributeCounts]:
    """Stack attributes that have the same rows: attribute i gets the groups from i·`group_count`.

    Counts with equal parameters are merged, so the cost hardly depends on the number of attributes
    and revisions.
    """
    if len(attributes) == 1 and len(attributes[0]) == 1:
        return list(attributes[0])
    by_parameters: dict[object, list[tuple[int, AttributeCounts]]] = defaultdict(list)
    for index, parts in enumerate(attributes):
        for part in parts:
            attribute = part.decoder.attribute
            key = (
                f"{attribute.compatibility_spec} {attribute.mechanism.to_canonical_dict()}",
                part.noise,
            )
            by_parameters[key].append((index, part))
    stacked = []
    for members in by_parameters.values():
        max_weight = np.zeros((len(attributes), group_count))
        for index, part in members:
            np.maximum(max_weight[index], part.max_weight, out=max_weight[index])
        variances = [part.noise_variance for _, part in members if part.noise_variance is not None]
        stacked.append(
            members[0][1]._replace(
                max_weight=max_weight.ravel(),
                group=np.concatenate([part.group + index * group_count for index, part in members]),
                counter=np.concatenate([part.counter for _, part in members]),
                n=np.concatenate([part.n for _, part in members]),
                weight=np.concatenate([part.weight for _, part in members]),
                noise_variance=np.concatenate(variances) if variances else None,
            )
        )
    return stacked
