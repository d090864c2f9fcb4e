"""Averaging, reconstruction and poisoning attacks, simulated on synthetic devices."""

from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from aggregator.errors import InputError
from aggregator.noise.simulated import simulate_noise_sums
from aggregator.tabular.privacy_parameters import Odds, Privacy
from client_sdk import Collection
from client_sdk.collection.consent_text import compute_max_posterior
from client_sdk.collection.schedule import Schedule

from ..attribute_models import get_attribute_model
from ..curator import Laplace
from ..planning import settings
from ..planning.strategy import get_planning_strategy
from ..planning.variance import validate_signal
from ..population import made_up
from ..trials.accuracy import Estimand, Row, build_estimands
from ..trials.counts import estimate_counts
from ..trials.simulation import DEFAULT_SWEEPS, SYNTHETIC_POPULATION_SIZE
from .strategy import AttackStrategy, create_attack_strategy, score_reconstruction

DEFAULT_ATTACK_PRIVACY = Odds("epsilon", 1.0)
_AVERAGING_DEVICE_COUNT = 4000
_MAX_PERIOD_COUNT = 3660
_DEFAULT_SCHEDULE = Schedule("day", date(2027, 1, 1), date(2027, 12, 31), max_report_count=4)
_RECONSTRUCTION_DEVICE_COUNT = 100
_RECONSTRUCTION_TRIAL_COUNT = 100
_QUERY_COUNTS = (10, 50, 100, 200, 400)
_POISONING_DEVICE_COUNT = 10**9  # Large enough that sampling error is negligible.


class Attack(NamedTuple):
    """The result of an attack. The field names are keys of the command's JSON."""

    name: str
    facts: Row  # The parameters of the scenario.
    rows: list[Row]


def averaging(privacy: Privacy = DEFAULT_ATTACK_PRIVACY, *, seed: int | None = None) -> Attack:
    """Simulate an observer who links all of one device's reports on one yes/no answer.

    The app is launched once a period. The periods are a repeating collection's own, or else a
    year of days with a budget of four reports.

    Args:
        privacy: A collection or `Odds`.
        seed: Makes the result reproducible.

    Returns:
        For each design, the observer's accuracy on a constant answer by number of launches, and
        on the launch at which an answer changed.

    Raises:
        InputError: The collection has fewer than 2 or more than 3,660 periods.
    """
    collection, rng = settings.resolve_collection(privacy), np.random.default_rng(seed)
    strategy, device_count = create_attack_strategy(collection), _AVERAGING_DEVICE_COUNT
    schedule = collection.schedule if collection.schedule.repeats else _DEFAULT_SCHEDULE
    schedule = strategy.apply_schedule(schedule)
    period_count = schedule.period_count
    if not 2 <= period_count <= _MAX_PERIOD_COUNT:
        raise InputError(
            f"this attack needs 2 to {_MAX_PERIOD_COUNT:,} periods, not {period_count:,}"
        )

    answers = rng.integers(2, size=(device_count, 1), dtype=np.uint8)
    observations = strategy.observe_launches(schedule, answers.repeat(period_count, axis=1), rng)
    rows = []
    for launch_count in sorted({round(period_count ** (step / 4)) for step in range(5)}):
        row: Row = {"question": "answer", "launches": launch_count}
        for design, votes in observations.items():
            majority = votes[:, :launch_count].sum(axis=1) * (2.0 * answers[:, 0] - 1)
            row[design] = float(np.mean(np.sign(majority) + 1) / 2)  # A tie scores one half.
        report_count = schedule.get_window_index(launch_count - 1) + 1
        loss = strategy.target.compute_privacy_loss(report_count)
        rows.append(row | {"limit": compute_max_posterior(loss, 0.5)})

    change_points = rng.integers(1, period_count, device_count)
    truth = (np.arange(period_count) >= change_points[:, None]).astype(np.uint8)
    row = {"question": "change", "launches": period_count}
    for design, votes in strategy.observe_launches(schedule, truth, rng).items():
        if design == "memoized":  # A memoized answer changes only when the truth does.
            guesses = (votes != votes[:, :1]).argmax(axis=1)
        else:  # The maximum-likelihood change point minimizes the cumulative vote.
            guesses = votes.cumsum(axis=1, dtype=np.int16)[:, :-1].argmin(axis=1) + 1
        row[design] = float(np.mean(guesses == change_points))
    budget = strategy.target.compute_privacy_loss(schedule.window_count)
    rows.append(row | {"limit": compute_max_posterior(budget, 1 / (period_count - 1))})
    facts = _describe_target(strategy, observations) | {
        "budget": budget,
        "reports": schedule.window_count,
        "unit": schedule.unit,
        "devices": device_count,
    }
    return Attack("averaging", facts, rows)


def reconstruction(privacy: Privacy = DEFAULT_ATTACK_PRIVACY, *, seed: int | None = None) -> Attack:
    """Simulate an attacker who solves published counts over known subsets for each answer.

    Args:
        privacy: A collection or `Odds`.
        seed: Makes the result reproducible.

    Returns:
        For each number of counts and each design, the fraction of answers recovered.
    """
    strategy = create_attack_strategy(settings.resolve_collection(privacy))
    rng, budget = np.random.default_rng(seed), strategy.target.budget
    device_count, trial_count = _RECONSTRUCTION_DEVICE_COUNT, _RECONSTRUCTION_TRIAL_COUNT
    truth = rng.integers(2, size=(device_count, trial_count), dtype=np.uint8)
    noisy, rows = strategy.randomize_bits(truth, rng), []
    for query_count in _QUERY_COUNTS:
        queries = rng.integers(2, size=(query_count, device_count)).astype(float)
        counts = queries @ truth
        # One device can be in every subset, so the sensitivity is the number of queries.
        curator_noise = simulate_noise_sums(
            Laplace(query_count, budget).noise, 1, counts.shape, rng
        )
        row: Row = {
            "counts": query_count,
            "exact": score_reconstruction(queries, counts, truth),
            "laplace": score_reconstruction(queries, counts + curator_noise, truth),
            **strategy.attack_reports(truth, noisy, queries, rng),
        }
        rows.append(row | {"limit": compute_max_posterior(budget, 0.5)})
    facts = _describe_target(strategy, [key for key in row if key != "counts"])
    return Attack("reconstruction", facts | {"people": device_count, "trials": trial_count}, rows)


def poisoning(
    privacy: Privacy | None = None, *, share: float = 0.01, seed: int | None = None
) -> Attack:
    """Simulate malicious devices that skip randomization to raise one estimate.

    They report in every period, always on the target: each attribute's rarest value.

    Args:
        privacy: A collection or `Odds`. The default sweeps p.
        share: The fraction of all devices that are malicious.
        seed: Makes the result reproducible.

    Returns:
        The shift of each target's `unbiased` estimate, as a fraction of its span.

    Raises:
        InputError: `share` is not between 0 and 1.
    """
    if not 0 < share < 1:
        raise InputError(f"the share must lie between 0 and 1, such as 0.01, not {share:g}")
    rng, device_count, rows = np.random.default_rng(seed), _POISONING_DEVICE_COUNT, []
    malicious_count = min(max(round(device_count * share), 1), device_count - 1)
    for setting in [privacy] if privacy else [Odds("p", p) for p in DEFAULT_SWEEPS["p"]]:
        collection = settings.resolve_collection(setting)
        targets = {group.names[0] for group in collection.groups}  # One per attribute group.
        population = made_up(collection, SYNTHETIC_POPULATION_SIZE, seed)
        for estimand in build_estimands(population, device_count - malicious_count):
            if estimand.name in targets:
                rows.append(_measure_shift(collection, estimand, malicious_count, rng))
    return Attack("poisoning", {"share": share, "helper": bool(collection.helper)}, rows)


def _measure_shift(
    collection: Collection, estimand: Estimand, malicious_count: int, rng: Generator
) -> Row:
    name, distribution = estimand.name, estimand.distribution
    row_index = int(estimand.true_values.argmin())
    true_value, attribute = float(estimand.true_values[row_index]), collection.attributes[name]
    model = get_attribute_model(attribute)
    validate_signal(model.decoder)
    expected = get_planning_strategy(collection).predict_counts(distribution.device_count)
    sampling_probability = collection.get_sampling_probability(name)
    probability = sampling_probability * expected.report_count / distribution.device_count
    counts = model.sample_counts(distribution, probability, 1, rng).repeat(2, axis=0)
    counts[1, model.get_poisoned_counters(estimand.rows[row_index])] += malicious_count
    estimates = estimate_counts(collection, name, counts, estimand.candidates)
    before, after = estimates.unbiased[:, row_index]
    low, high = model.decoder.span
    honest_count = distribution.device_count * estimand.recorded_fraction
    return {
        **settings.get_privacy_setting(collection)._asdict(),
        "epsilon": collection.trust_model.nominal_epsilon,
        "attribute": name,
        "target": estimand.rows[row_index],
        "true": true_value,
        "shift": float(after - before) / (high - low),
        "without_noise": malicious_count / (malicious_count + honest_count) * (1 - true_value),
    }


def _describe_target(strategy: AttackStrategy, designs: Iterable[str]) -> Row:
    epsilon = strategy.target.trust_model.nominal_epsilon
    return {"epsilon": epsilon, "helper": strategy.has_helper, "designs": list(designs)}
