"""The audit of a DAP task's input shares and aggregate noise."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from aggregator.noise.sampling import sample_noise
from aggregator.noise.simulated import compute_noise_cdf
from aggregator.noise.vectorized import Array
from client_sdk.collection.task import Task
from client_sdk.privacy.aggregate_noise import AggregateNoise
lazy from client_sdk.vdaf.prio3 import Prio3

from .bounds import Feature, Observer

FEATURE_COUNT = 4  # Of both checks together.
_MAX_SHARE_SAMPLES = 2000  # A leaking share shows in most samples, and each one needs a proof.
_MAX_SHARE_ENTRIES = 100_000
_SHARE_CLAIM = "either alone"
# Noise with no finite pure ε is tested at this point of its privacy profile. Events as rare as the
# budget's δ can't be sampled, and a Gaussian's whole profile follows from any one point.
_AUDIT_DELTA = 0.25


class ServerCheck(NamedTuple):
    """A claimed privacy loss, and the observer that tests it."""

    sampler_name: str
    claim_name: str
    epsilon: float
    max_loss_probability: float
    observe: Observer
    max_sample_count: int = sys.maxsize
    delta: float = 0


def build_server_checks(task: Task, on_samples: Callable[[int], None]) -> list[ServerCheck]:
    # The loss of a shift of 1 is too small to measure, so the total is shifted further. An odd
    # shift also exposes noise that takes only even values.
    shift = math.floor(task.noise.scale) * 2 + 1
    claim = _compute_noise_claim(task.noise, shift)
    noise_claim = f"a total that moves by {shift}" + (f", δ = {claim.delta}" if claim.delta else "")

    def observe_noise(input_index: int, count: int) -> Iterator[tuple[Feature, Array]]:
        totals = input_index * shift + np.array(sample_noise(task.noise, count))
        on_samples(count)
        yield (
            (noise_claim, "region"),
            (totals > claim.threshold) * 1 + (totals >= shift - claim.threshold),
        )
        yield (noise_claim, "value"), totals

    def observe_shares(input_index: int, count: int) -> Iterator[tuple[Feature, Array]]:
        vdaf = Prio3(task.length, task.chunk_length)
        shares = [vdaf.shard([input_index] * task.length, os.urandom(16)) for _ in range(count)]
        on_samples(count)
        yield (_SHARE_CLAIM, "leader"), np.array([sharded.leader[0] for sharded in shares])
        yield (_SHARE_CLAIM, "helper"), np.array([sharded.helper[0] for sharded in shares])

    share_sample_count = max(min(_MAX_SHARE_SAMPLES, _MAX_SHARE_ENTRIES // task.length), 100)
    return [
        ServerCheck("shares", _SHARE_CLAIM, 0, 1, observe_shares, share_sample_count),
        ServerCheck(
            "servers",
            noise_claim,
            claim.epsilon,
            claim.probability,
            observe_noise,
            delta=claim.delta,
        ),
    ]


class _NoiseClaim(NamedTuple):
    """The privacy loss of a shifted total, and the event that attains it."""

    epsilon: float
    delta: float
    threshold: int  # The event is that a total is at most this.
    probability: float  # Of the event without the shift, less `delta`.


def _compute_noise_claim(noise: AggregateNoise, shift: int) -> _NoiseClaim:
    if math.isfinite(pure_epsilon := noise.get_pure_epsilon(shift)):
        return _NoiseClaim(pure_epsilon, 0, 0, 0.5)
    # The likelihood ratio is monotone in the total, so the worst event is a tail.
    thresholds = np.unique(np.linspace(-shift, shift, 2001).astype(np.int64))
    excess = compute_noise_cdf(noise, thresholds) - _AUDIT_DELTA
    shifted = compute_noise_cdf(noise, thresholds - shift)
    ratios = excess / np.maximum(shifted, sys.float_info.min)
    best = ratios.argmax()
    return _NoiseClaim(math.log(ratios[best]), _AUDIT_DELTA, int(thresholds[best]), excess[best])
