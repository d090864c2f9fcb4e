"""The stored form of one period's noisy counts, and the layout of its arrays.

The tags and encoded field names of these structs are stored, so changing one needs a migration.
"""

import json
import zlib
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field, msgpack

from client_sdk import Collection
from client_sdk.collection.task import Task
from client_sdk.privacy.attribute_types import OTHER, Attribute

from ..attribute_types import get_decoder
from ..inference.intervals import Integers
from ..noise.gaussian import DiscreteGaussianSampler
from .hierarchy import Hierarchy


class NoisyCounts(Struct, tag="Noisy"):
    """A matrix of counts with independent noise of one variance."""

    counts: list[list[int]]
    variance: float

    @classmethod
    def from_counts(cls, counts: Integers, squared_sensitivity: int, rho: Fraction) -> NoisyCounts:
        """Add noise for `rho`-zCDP, given the squared L2 sensitivity of `counts`."""
        sampler = DiscreteGaussianSampler(max(squared_sensitivity, 1), rho)
        return cls(sampler.add_noise(counts).tolist(), float(sampler.sigma_squared))

    def to_array(self) -> Integers:
        return np.array(self.counts, np.int64)


class NoisyAggregates(Struct, tag="Helped"):
    """A period's answers in DAP mode. Tasks are in the order of `list_tasks`."""

    totals: NoisyCounts  # One row, with each task's entries concatenated.
    report_counts: NoisyCounts = field(name="counted")  # One row: aggregated reports by revision.
    batch_counts: list[int] = field(name="batches")  # By task. These have no noise.


class Measurement(Struct):
    """All that `publish` reads from one period's reports."""

    definitions: list[str]  # The JSON of each served revision, with the current one last.
    devices: NoisyCounts  # By node: its reports and, with `headcount`, its headcounts.
    answers: NoisyCounts | NoisyAggregates  # In local mode, by node: each variant's counters.

    @classmethod
    def from_bytes(cls, data: bytes) -> Measurement:
        return msgpack.decode(zlib.decompress(data), type=cls)

    def to_bytes(self) -> bytes:
        return zlib.compress(msgpack.encode(self))

    def parse_revisions(self) -> list[Collection]:
        return list(map(_parse_definition, self.definitions))


class AttributeVariant(NamedTuple):
    """An attribute with one mechanism. Its revisions share counters, so noise is added once."""

    name: str
    attribute: Attribute
    sampling_probability: float
    columns: slice  # Its counters within `Measurement.answers`.
    revisions: list[Collection]


def build_hierarchy(revisions: Sequence[Collection]) -> Hierarchy:
    """Return the current revision's segments, with every value that any revision lists."""
    segments = {}
    for name in revisions[-1].segments:
        values = (
            value for revision in revisions[::-1] for value in revision.segments.get(name, ())
        )
        segments[name] = [*dict.fromkeys(value for value in values if value != OTHER), OTHER]
    return Hierarchy(segments)


def list_variants(revisions: Sequence[Collection]) -> list[AttributeVariant]:
    """Return the variants of each publishable attribute, from the latest revision backward."""
    variants: dict[str, AttributeVariant] = {}
    offset = 0
    for revision in reversed(revisions):
        for name, attribute in revision.attributes.items():
            if not get_decoder(attribute).is_publishable:
                continue
            probability = revision.get_sampling_probability(name)
            mechanism = attribute.mechanism.to_canonical_dict()
            key = f"{name} {attribute.compatibility_spec} {mechanism} {probability}"
            if key not in variants:
                columns = slice(offset, offset + attribute.counter_count)
                variants[key] = AttributeVariant(name, attribute, probability, columns, [])
                offset = columns.stop
            variants[key].revisions.append(revision)
    return list(variants.values())


def list_tasks(revisions: Sequence[Collection]) -> list[Task]:
    """Return the distinct DAP tasks of `revisions`, in order of first use."""
    tasks = {task.id: task for revision in revisions for task in revision.trust_model.tasks}
    return list(tasks.values())


@lru_cache(maxsize=256)
def _parse_definition(definition: str) -> Collection:
    return Collection.from_dict(json.loads(definition))
