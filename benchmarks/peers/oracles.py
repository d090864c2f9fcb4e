"""One interface to the frequency oracles of pure-ldp and multi-freq-ldpy, on range(domain_size)."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from multi_freq_ldpy.estimators.Histogram_estimator import IBU, MI
from multi_freq_ldpy.pure_frequency_oracles import GRR, HE, LH, SS, UE
from pure_ldp import frequency_oracles as pure_ldp
from pure_ldp.core import FreqOracleServer
from pure_ldp.frequency_oracles.hadamard_response.internal import k2k_hadamard

# It passes an integral float to `randint`, which Python 3.12 and later reject.
k2k_hadamard.random = SimpleNamespace(
    random=random.random, randint=lambda low, high: random.randint(low, int(high))
)


class OracleEstimate(NamedTuple):
    """A frequency oracle's output."""

    raw: np.ndarray  # Unbiased proportions.
    # From multi-freq-ldpy: support counts, report count, true- and false-positive probability.
    statistics: tuple[Any, ...] = ()

    def apply_postprocessing(self) -> dict[str, np.ndarray]:
        """Return the result of each applicable normalization method of either library."""
        domain_size = len(self.raw)
        server = FreqOracleServer(1, domain_size)
        server.n = server.last_estimated = 1
        server.estimate = lambda value, **_: self.raw[value]
        results = {
            name: server.estimate_all(range(domain_size), normalization=method)
            for name, method in {"shifted": 1, "projected": 2, "cut": 3}.items()
        }
        results["rescaled"] = MI(self.raw, 1, 1, 0)
        if self.statistics:
            counts, _, true_positive, false_positive = self.statistics
            channel = np.where(np.eye(domain_size), true_positive, false_positive)
            frequencies = counts / counts.sum()
            results["IBU"] = IBU(domain_size, channel, frequencies, 10_000, 1e-12, "max_abs")
        return results


class FrequencyOracle(NamedTuple):
    """A local randomizer and its estimator."""

    randomize: Callable[[int], Any]
    estimate: Callable[[list[Any]], OracleEstimate]

    def run_trial(self, values: Sequence[int]) -> OracleEstimate:
        return self.estimate(list(map(self.randomize, values)))


def _wrap_pure_ldp(client: Any, server: Any, domain_size: int) -> FrequencyOracle:
    def estimate_proportions(reports: list[Any]) -> OracleEstimate:
        server.reset()
        server.aggregate_all(reports)
        counts = server.estimate_all(range(domain_size), suppress_warnings=True)
        return OracleEstimate(counts / len(reports))

    return FrequencyOracle(client.privatise, estimate_proportions)


def _create_multi_freq_oracle(module: Any, domain_size: int, epsilon: float) -> FrequencyOracle:
    name = module.__name__.rpartition(".")[2]
    client, aggregate = getattr(module, f"{name}_Client"), getattr(module, f"{name}_Aggregator_MI")
    arguments = (epsilon,) if module is UE else (domain_size, epsilon)

    def estimate_proportions(reports: list[Any]) -> OracleEstimate:
        # The library returns only clipped proportions, so capture the inputs of its last step.
        with patch.object(module, "MI", lambda *statistics: statistics):
            statistics = aggregate(reports, *arguments)
        counts, report_count, true_positive, false_positive = statistics
        raw = (counts / report_count - false_positive) / (true_positive - false_positive)
        return OracleEstimate(raw, statistics)

    return FrequencyOracle(lambda value: client(value, domain_size, epsilon), estimate_proportions)


def _create_pure_oracle(
    name: str, domain_size: int, epsilon: float, **options: Any
) -> FrequencyOracle:
    client, server = (
        getattr(pure_ldp, name + role)(epsilon, domain_size, index_mapper=int, **options)
        for role in ("Client", "Server")
    )
    return _wrap_pure_ldp(client, server, domain_size)


def _create_hadamard_mechanism(domain_size: int, epsilon: float) -> FrequencyOracle:
    # The domain must be a power of two. Above ε = 4 the optimal `t` is slow and not competitive.
    options = {"t": 1, "use_optimal_t": epsilon <= 4}
    padded_size = 1 << (domain_size - 1).bit_length()
    padded = _create_pure_oracle("HadamardMech", padded_size, epsilon, **options)
    return FrequencyOracle(
        padded.randomize, lambda reports: OracleEstimate(padded.estimate(reports).raw[:domain_size])
    )


def _create_hadamard_response(domain_size: int, epsilon: float) -> FrequencyOracle:
    server = pure_ldp.HadamardResponseServer(epsilon, domain_size, index_mapper=int)
    hashes = server.get_hash_funcs()
    client = pure_ldp.HadamardResponseClient(epsilon, domain_size, hashes, index_mapper=int)
    return _wrap_pure_ldp(client, server, domain_size)


class _SketchServer(pure_ldp.CMSServer):
    """CMSServer sizes two unused arrays by `d = None`, which numpy no longer accepts."""

    d = property(lambda _: 0, lambda *_: None)


def _create_hadamard_sketch(domain_size: int, epsilon: float, width: int = 1024) -> FrequencyOracle:
    server = _SketchServer(epsilon, width, width, is_hadamard=True)
    client = pure_ldp.CMSClient(epsilon, server.get_hash_funcs(), width, is_hadamard=True)
    return _wrap_pure_ldp(client, server, domain_size)


CHOICE_ORACLES: dict[str, Callable[[int, float], FrequencyOracle]] = {
    "pure-ldp DE": partial(_create_pure_oracle, "DE"),
    "pure-ldp OUE": partial(_create_pure_oracle, "UE", use_oue=True),
    "pure-ldp SUE": partial(_create_pure_oracle, "UE"),
    "pure-ldp OLH": partial(_create_pure_oracle, "LH", use_olh=True),
    "pure-ldp SHE": partial(_create_pure_oracle, "HE"),
    "pure-ldp HM": _create_hadamard_mechanism,
    "pure-ldp HR": _create_hadamard_response,
    "multi-freq-ldpy GRR": partial(_create_multi_freq_oracle, GRR),
    "multi-freq-ldpy SS": partial(_create_multi_freq_oracle, SS),
    "multi-freq-ldpy OUE": partial(_create_multi_freq_oracle, UE),
    "multi-freq-ldpy OLH": partial(_create_multi_freq_oracle, LH),
    "multi-freq-ldpy THE": partial(_create_multi_freq_oracle, HE),
}
ORACLES = CHOICE_ORACLES | {"pure-ldp HCMS": _create_hadamard_sketch}
