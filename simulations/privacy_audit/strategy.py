"""What an attacker observes under each trust model."""

from abc import ABC, abstractmethod
from typing import ClassVar, override

import numpy as np
from numpy.random import Generator

from aggregator.noise.simulated import simulate_noise_sums
from aggregator.noise.vectorized import Array, randomize_codes
from aggregator.tabular.privacy_parameters import Odds
from client_sdk import Collection
from client_sdk.collection.schedule import Schedule

from ..planning import settings

_SECRET = "secret"


class AttackStrategy(ABC):
    """Attacks on one yes/no answer that gets all of a collection's ε: the worst case."""

    has_helper: ClassVar[bool]

    def __init__(self, collection: Collection) -> None:
        self.target = self._build_target(collection)

    @abstractmethod
    def _build_target(self, collection: Collection) -> Collection:
        """Return a `once` collection with one yes/no attribute, at the same privacy level."""

    def apply_schedule(self, schedule: Schedule) -> Schedule:
        """Make the target repeat on `schedule`'s periods, and return the effective schedule."""
        return schedule

    @abstractmethod
    def observe_launches(
        self, schedule: Schedule, truth: Array, rng: Generator
    ) -> dict[str, Array]:
        """Return, by design, each device's observed vote at each launch: 1, −1, or 0 for none."""

    @abstractmethod
    def attack_reports(
        self, truth: Array, noisy: Array, queries: Array, rng: Generator
    ) -> dict[str, float]:
        """Return, by design, the fraction of `truth` that the counting `queries` recover."""

    def randomize_bits(self, truth: Array, rng: Generator) -> Array:
        answers = randomize_codes(self.target, {_SECRET: truth.ravel()}, rng.bytes)[_SECRET]
        return answers.counters.reshape(truth.shape)


class LocalAttackStrategy(AttackStrategy):
    """The attacker reads every randomized report."""

    has_helper = False

    @override
    def _build_target(self, collection: Collection) -> Collection:
        if len(collection.attributes) == 1:
            return settings.get_privacy_setting(collection).build_collection([_SECRET])
        return Odds("epsilon", collection.epsilon).build_collection([_SECRET])

    @override
    def observe_launches(
        self, schedule: Schedule, truth: Array, rng: Generator
    ) -> dict[str, Array]:
        fresh = _to_votes(self.randomize_bits(truth, rng))
        memo = self.randomize_bits(np.tile(np.array([0, 1], np.uint8), (len(truth), 1)), rng)
        memoized = _to_votes(np.where(truth, memo[:, 1:], memo[:, :1]))
        devices, paced = np.arange(len(truth)), np.zeros_like(fresh)
        for window in map(schedule.get_window_periods, range(schedule.window_count)):
            periods = rng.integers(window.start, window.stop, len(truth))
            paced[devices, periods] = fresh[devices, periods]
        return {"fresh": fresh, "memoized": memoized, "paced": paced}

    @override
    def attack_reports(
        self, truth: Array, noisy: Array, queries: Array, rng: Generator
    ) -> dict[str, float]:
        return {"randomized": score_reconstruction(queries, queries @ noisy, truth)}


class DapAttackStrategy(AttackStrategy):
    """The attacker is both servers colluding, or the leader alone."""

    has_helper = True

    @override
    def _build_target(self, collection: Collection) -> Collection:
        target = settings.DEFAULT_PRIVACY.build_collection([_SECRET])
        target = settings.with_helper(target, collection.budget, collection.p)
        return settings.replace_helper_settings(target, noise=collection.get_helper().noise)

    @override
    def apply_schedule(self, schedule: Schedule) -> Schedule:
        # Every period is reported, and the noise is calibrated for all of them.
        self.target = settings.replace_settings(
            self.target, period=schedule.unit, starts=schedule.starts, ends=schedule.ends
        )
        return self.target.schedule

    @override
    def observe_launches(
        self, schedule: Schedule, truth: Array, rng: Generator
    ) -> dict[str, Array]:
        noisy = self.randomize_bits(truth, rng)
        isolated = self._isolate_reports(noisy, rng)
        return {"colluding": _to_votes(noisy), "isolated": _to_votes(isolated)}

    @override
    def attack_reports(
        self, truth: Array, noisy: Array, queries: Array, rng: Generator
    ) -> dict[str, float]:
        # Batches cannot overlap, so each query isolates one device. The others are guessed.
        accuracy = np.mean(self._isolate_reports(noisy, rng) == truth)
        return {"isolated": float(0.5 + (accuracy - 0.5) * min(len(queries) / len(truth), 1))}

    def _isolate_reports(self, noisy: Array, rng: Generator) -> Array:
        """Guess each answer as a leader that fills the rest of its batch with known reports.

        Subtracting those and its own noise leaves the answer plus the helper's noise.
        """
        helper_noise = simulate_noise_sums(self.target.get_task().noise, 1, noisy.shape, rng)
        return np.asarray(noisy + helper_noise > 0)


_STRATEGIES: dict[str, type[AttackStrategy]] = {
    "local": LocalAttackStrategy,
    "dap": DapAttackStrategy,
}


def create_attack_strategy(collection: Collection) -> AttackStrategy:
    return _STRATEGIES[collection.trust_model.name](collection)


def score_reconstruction(queries: Array, counts: Array, truth: Array) -> float:
    """Return the fraction of `truth` that least squares recovers, from a prior of one half."""
    solution = np.linalg.pinv(queries) @ (counts - queries.sum(axis=1, keepdims=True) / 2)
    return float(np.mean((solution > 0) == truth))


def _to_votes(bits: Array) -> Array:
    return np.asarray(2 * bits.astype(np.int8) - 1)
