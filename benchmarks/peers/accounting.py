"""Computes ε with Google's accountant from the noise distribution, independently of our bounds."""

import math
from collections import Counter
from functools import reduce
from typing import Any

import numpy as np
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.special import log_softmax

_DELTA = 1e-9


def compute_epsilons(cases: list[dict[str, Any]]) -> list[float]:
    return [_compute_epsilon(**case) for case in cases]


def _compute_epsilon(budget: float, reports: list[tuple[str, float, int]]) -> float:
    """Compose reports given as (distribution, its parameter, entries that change by 1)."""
    entry_counts: Counter[tuple[str, float]] = Counter()
    for distribution, parameter, entry_count in reports:
        entry_counts[distribution, parameter] += entry_count
    # Each entry's loss is rounded up to a multiple of `step`, so the result is an upper bound.
    step = budget / entry_counts.total() * (0.001 if len(reports) == 1 else 0.02)
    losses = [
        _build_loss(*noise, step).self_compose(count) for noise, count in entry_counts.items()
    ]
    return reduce(lambda left, right: left.compose(right), losses).get_epsilon_for_delta(_DELTA)


def _build_loss(distribution: str, parameter: float, step: float) -> pld.PrivacyLossDistribution:
    """`parameter` is the Gaussian's σ², or the Laplace distribution's scale."""
    is_gaussian = distribution == "discrete_gaussian"
    radius = math.ceil(10 * math.sqrt(parameter) if is_gaussian else 45 * parameter) + 2
    values = np.arange(-radius, radius + 2)

    def build_log_pmf(mean: int) -> dict[int, float]:
        distances = np.abs(values - mean)
        log_weights = -(distances**2 / 2 if is_gaussian else distances) / parameter
        return dict(zip(values.tolist(), log_softmax(log_weights).tolist(), strict=True))

    return pld.from_two_probability_mass_functions(
        build_log_pmf(0),
        build_log_pmf(1),
        value_discretization_interval=step,
        log_mass_truncation_bound=-math.inf,
    )
