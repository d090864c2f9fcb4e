"""The estimator's inputs, and their division by attribute."""

from collections.abc import Collection as NameSet
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from client_sdk import Collection

from ..attribute_types import get_decoder
from ..attribute_types.counts import AttributeCounts
from ..inference.intervals import Floats, Integers


class ReportCounts(NamedTuple):
    """The sparse counts of one revision's reports, as parallel arrays. A counter may repeat."""

    collection: Collection
    group: Integers  # The output group, such as a period, a segment value or a trial.
    counter: Integers  # As numbered by the collection's layout.
    n: Integers
    weight: Floats  # The number of periods in the report's sampling window.

    @classmethod
    def from_table(cls, collection: Collection, table: Integers, weight: float = 1) -> ReportCounts:
        """Build from dense counts by [group, counter]."""
        group, counter = np.nonzero(table)
        n = table[group, counter]
        return cls(collection, group, counter, n, np.full(len(n), float(weight)))

    def split_by_attribute(
        self, names: NameSet[str], group_count: int
    ) -> Iterator[tuple[str, AttributeCounts]]:
        """Yield the counts of each attribute in `names` that this revision has."""
        collection = self.collection
        # Taken over all attributes: a report could have held this one even if it did not.
        max_weight = np.zeros(group_count)
        np.maximum.at(max_weight, self.group, self.weight)
        starts = list(collection.counter_layout.offsets.values())
        attribute_index = (np.searchsorted(starts, self.counter, "right") - 1).astype(np.uint8)
        order = np.argsort(attribute_index, kind="stable")
        offsets = np.searchsorted(attribute_index[order], np.arange(len(starts) + 1)).tolist()
        for index, (name, start) in enumerate(collection.counter_layout.offsets.items()):
            if name in names:
                entries = order[offsets[index] : offsets[index + 1]]
                probability = collection.get_sampling_probability(name)
                counts = AttributeCounts(
                    decoder=get_decoder(collection.attributes[name]),
                    max_weight=max_weight / probability,
                    group=self.group[entries],
                    counter=self.counter[entries] - start,
                    n=self.n[entries],
                    weight=self.weight[entries] / probability,
                )
                yield name, counts


class BatchAggregates(NamedTuple):
    """The aggregates of one DAP task's batches. Each array's first index is the batch."""

    reports: Mapping[Collection, Integers]  # The report counts of each revision.
    totals: Integers  # By [batch, entry], including both aggregators' noise.
    group: Integers
    extra_variance: float = 0  # Of any further noise in each total.
    weight: Floats | float = 1  # Of each report in the batch.

    def split_by_attribute(
        self, names: NameSet[str], group_count: int
    ) -> Iterator[tuple[str, AttributeCounts]]:
        """Yield the counts of each attribute in `names`."""
        collection = next(iter(self.reports))
        task = collection.get_task()
        noise_variance = collection.trust_model.aggregate_noise_variance + self.extra_variance
        weight, max_weight = np.full(len(self.group), self.weight, float), np.zeros(group_count)
        np.maximum.at(max_weight, self.group, weight)
        stop = 0
        for field in task.fields:
            start, stop = stop, stop + field.length
            if field.name not in names:
                continue
            revisions = [
                (get_decoder(c.attributes[field.name]), n) for c, n in self.reports.items()
            ]
            decoder = max((d for d, _ in revisions), key=lambda d: len(d.get_rows(())))
            n, variance = decoder.decode_aggregate(
                self.totals[:, start:stop], revisions, noise_variance
            )
            batch, counter = np.indices(n.shape).reshape(2, -1)
            counts = AttributeCounts(
                decoder=decoder,
                max_weight=max_weight,
                group=self.group[batch],
                counter=counter,
                n=n.ravel(),
                weight=weight[batch],
                noise_variance=variance.ravel(),
                noise=task.noise,
                are_events=bool(collection.max_events),
            )
            yield field.name, counts
