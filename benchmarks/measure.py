"""Timing and sampling error. Peer environments import it, so it must run on bare Python 3.11."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self


class SampleMean(NamedTuple):
    """A mean and its standard error."""

    value: float
    stderr: float

    @classmethod
    def from_samples(cls, samples: Iterable[float]) -> Self:
        values = list(map(float, samples))
        mean = statistics.fmean(values)
        sum_of_squares = math.fsum((value - mean) ** 2 for value in values)
        return cls(mean, math.sqrt(sum_of_squares / (len(values) - 1) / len(values)))


def measure_seconds(function: Callable[[], object], repeats: int = 5, call_count: int = 1) -> float:
    """Return the duration of one call: the median over `repeats` rounds of `call_count` calls."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        durations.append((time.perf_counter() - start_time) / call_count)
    return statistics.median(durations)
