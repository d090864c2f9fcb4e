"""Runs inf-tda, a variant of the TopDown algorithm."""

import math
import statistics
import time

import numpy as np
import pandas as pd
from InfTDA import inf_tda

_DELTA = 1e-9


def release_tables(
    columns: dict[str, list[str]], levels: dict[str, list[str]], rho: float, trial_count: int
) -> dict[str, object]:
    """Return each trial's leaf counts, and the median duration from records to counts."""
    records, leaves = pd.DataFrame(columns), pd.MultiIndex.from_product(levels.values())
    # inf-tda takes (ε, δ). Its own conversion maps this ε back to `rho`.
    epsilon = rho + 2 * math.sqrt(rho * math.log(1 / _DELTA))
    results, durations = [], []
    for _ in range(trial_count):
        start_time = time.perf_counter()
        counts = inf_tda(records.value_counts().reindex(leaves, fill_value=0), (epsilon, _DELTA), 1)
        durations.append(time.perf_counter() - start_time)
        results.append(np.asarray(counts.reindex(leaves, fill_value=0)).tolist())
    return {"counts": results, "seconds": statistics.median(durations)}
