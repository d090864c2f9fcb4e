"""Simulated aggregates of count sketches."""

import numpy as np

from client_sdk.privacy.attribute_types.sketch import SKETCH_ROW_COUNT, SKETCH_WIDTH, hash_text
from support.dap import make_dap_collection

WEEKLY = {"period": "week", "starts": "2027-01-04", "ends": "2028-01-02"}
SITES = [f"1.{index % 5} app.module:function_{index}" for index in range(5000)]


def make_event_collection(candidates=SITES, noise="gaussian", attributes=(), **settings):
    tables = {"crash_site": {"text": True, "candidates": list(candidates)}, **dict(attributes)}
    settings = {"name": "crashes", "p": 0.9, "max_events": 4, **WEEKLY, **settings}
    return make_dap_collection(tables, helper_options={"noise": noise}, **settings)


def simulate_sketch(collection, counts_by_text, rng, report_count=1000):
    """Return one batch's noisy totals. The noise is continuous, and then rounded."""
    noise, symbol_count = collection.task.noise, SKETCH_WIDTH + 1
    totals = np.zeros((SKETCH_ROW_COUNT, symbol_count))
    for text, count in counts_by_text.items():
        truthful_counts = rng.binomial(count, collection.p, SKETCH_ROW_COUNT)
        totals[range(SKETCH_ROW_COUNT), list(hash_text(text))] += truthful_counts
    no_value_count = report_count - sum(counts_by_text.values())
    totals[:, -1] = rng.binomial(no_value_count, collection.p, SKETCH_ROW_COUNT)
    random_counts = report_count - totals.sum(axis=1).astype(int)
    totals += rng.multinomial(random_counts, np.full(symbol_count, 1 / symbol_count))
    sample = rng.laplace if noise.sampler == "discrete_laplace" else rng.normal
    draws = sample(0, float(noise.scale), (2, SKETCH_ROW_COUNT * SKETCH_WIDTH))
    return np.rint(totals[:, :-1].ravel() + draws.sum(axis=0)).astype(int)
