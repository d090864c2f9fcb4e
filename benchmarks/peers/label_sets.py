"""The peers' mean squared errors on sets of labels, each multiplied by the number of devices."""

import math
import random
from collections.abc import Callable

import numpy as np
import opendp.prelude as dp

from ..measure import SampleMean
from .oracles import CHOICE_ORACLES


def _estimate_with_opendp(
    sets: list[list[int]], domain_size: int, max_size: int, epsilon: float
) -> np.ndarray:
    """OpenDP's randomized response on a bit vector of bounded weight."""
    dp.enable_features("contrib")
    flip_rate = 2 / (1 + math.exp(epsilon / (2 * max_size)))  # ε = 2m·ln((2 − f) / f)
    packed_size = 8 * math.ceil(domain_size / 8)
    space = dp.bitvector_domain(max_weight=max_size, size=packed_size), dp.discrete_distance()
    randomize = dp.m.make_randomized_response_bitvec(*space, f=flip_rate)
    assert math.isclose(randomize.map(1), epsilon, rel_tol=1e-6)
    counts = np.zeros(domain_size)
    for members in sets:
        bits = np.zeros(domain_size, np.uint8)
        bits[members] = 1
        output = np.frombuffer(randomize(np.packbits(bits).tobytes()), np.uint8)
        counts += np.unpackbits(output, count=domain_size)
    return (counts / len(sets) - flip_rate / 2) / (1 - flip_rate)


def _estimate_by_padding_and_sampling(
    sets: list[list[int]], domain_size: int, max_size: int, epsilon: float
) -> np.ndarray:
    """Pad each set with a dummy, and report one member by multi-freq-ldpy's subset selection."""
    oracle = CHOICE_ORACLES["multi-freq-ldpy SS"](domain_size + 1, epsilon)
    padded = (members + [domain_size] * (max_size - len(members)) for members in sets)
    return oracle.run_trial(list(map(random.choice, padded))).raw[:domain_size] * max_size


_ESTIMATORS: dict[str, Callable[..., np.ndarray]] = {
    "OpenDP bit vector": _estimate_with_opendp,
    "padding and sampling over multi-freq-ldpy SS": _estimate_by_padding_and_sampling,
}


def measure_set_errors(
    sets: list[list[int]], domain_size: int, max_size: int, epsilon: float, trial_count: int
) -> dict[str, SampleMean]:
    """Return each mechanism's raw error against the sets before clipping to `max_size`."""
    expected = np.bincount(np.concatenate(sets), minlength=domain_size) / len(sets)
    errors: dict[str, list[float]] = {name: [] for name in _ESTIMATORS}
    for _ in range(trial_count):
        clipped = [random.sample(members, min(len(members), max_size)) for members in sets]
        for name, estimate in _ESTIMATORS.items():
            proportions = estimate(clipped, domain_size, max_size, epsilon)
            errors[name] += list(len(sets) * (proportions - expected) ** 2)
    return {name: SampleMean.from_samples(samples) for name, samples in errors.items()}
