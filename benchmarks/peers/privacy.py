"""Audits whether the peers' randomizers satisfy their nominal ε.

Each audit counts how often an event occurs for the input 0 and for the input 1. A ratio above e^ε
is a violation. A lower ratio proves nothing about other events.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from pure_ldp.frequency_oracles import RAPPORClient, RAPPORServer

from .oracles import ORACLES, FrequencyOracle

warnings.simplefilter("ignore")
_DOMAIN_SIZE = 16


def _is_zero_more_likely(oracle: FrequencyOracle, report: Any) -> bool:
    proportions = oracle.estimate([report]).raw
    return proportions[0] > proportions[1] + 1e-9


def count_events(epsilon: float, sample_count: int) -> dict[str, list[int]]:
    oracles = {name: factory(_DOMAIN_SIZE, epsilon) for name, factory in ORACLES.items()}
    oracles["pure-ldp HCMS"] = ORACLES["pure-ldp HCMS"](2, epsilon, width=16)
    audits: dict[str, tuple[Callable[[int], Any], Callable[[Any], bool]]] = {
        name: (oracle.randomize, partial(_is_zero_more_likely, oracle))
        for name, oracle in oracles.items()
    }
    audits["multi-freq-ldpy SS, by the order of its set"] = (
        oracles["multi-freq-ldpy SS"].randomize,
        lambda report: report[0] == 0,
    )

    noise_probability = 2 / (1 + math.exp(epsilon / 2))
    server = RAPPORServer(noise_probability, 64, 1, _DOMAIN_SIZE, num_of_cohorts=1)
    [[hash_to_bit]] = hashes = server.get_hash_funcs()
    other = next(value for value in range(1, 100) if hash_to_bit(str(value)) != hash_to_bit("0"))
    client = RAPPORClient(noise_probability, 64, hashes, 1, index_mapper=lambda x: x * other)
    other_bit = hash_to_bit(str(other))
    audits["pure-ldp RAPPOR"] = client.privatise, lambda report: not report[0][other_bit]

    return {
        name: [sum(bool(event(randomize(value))) for _ in range(sample_count)) for value in (0, 1)]
        for name, (randomize, event) in audits.items()
    }
