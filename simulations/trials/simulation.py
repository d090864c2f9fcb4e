"""Sweeps privacy settings over a population, and selects the most private that meets a margin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from aggregator.errors import InputError
from aggregator.storage.candidates import inline_candidates_files
from aggregator.tabular.csv_reader import ProgressCallback
from aggregator.tabular.population import Population
from aggregator.tabular.privacy_parameters import Odds
from client_sdk import Collection

from ..planning import settings
from ..planning.margins import MAX_DEVICE_COUNT, Z_95, validate_margin
from ..planning.search import find_most_private
from ..planning.strategy import get_planning_strategy
from ..population import made_up
from .accuracy import (
    Estimand,
    Row,
    SettingResult,
    build_estimands,
    measure_accuracy,
    replace_non_finite,
)
from .detection import measure_detection
from .strategy import get_trial_strategy

_EPSILONS = (0.5, 1.0, 2.0, 4.0, 8.0)
DEFAULT_SWEEPS = frozendict(p=(0.1, 0.25, 0.5, 0.75, 0.9), epsilon=_EPSILONS, budget=_EPSILONS)
DEFAULT_DEVICE_COUNT = 10_000
DEFAULT_ATTRIBUTE_COUNT = 8
SYNTHETIC_POPULATION_SIZE = 20_000
_MAX_REFINEMENTS = 4


@dataclass(frozen=True)
class Simulation:
    """The result of `simulate`."""

    population: Population
    is_synthetic: bool  # Whether `simulate` generated the population.
    devices: int
    against: str  # The baseline of errors: "population", or "own" for the devices' own rates.
    margin: float | None  # The target.
    results: list[SettingResult]
    best: SettingResult | None  # The most private setting that met the target.
    detection: list[Row]  # For each result and each text in DAP mode, its limit and measured rates.

    @property
    def featured(self) -> SettingResult:
        """The best result, or else the one nearest to the population's own setting."""
        epsilon = self.population.collection.trust_model.nominal_epsilon
        return self.best or min(self.results, key=lambda result: abs(result.epsilon - epsilon))

    def to_dict(self) -> dict[str, Any]:
        return {
            "devices": self.devices,
            "against": self.against,
            "results": [r.to_dict() | {"attributes": r.get_attribute_rows()} for r in self.results],
            "best": self.best and self.best.to_dict(),
            "detection": self.detection,
        }


def simulate(
    population: Population | Collection,
    sweep: Sequence[Odds] = (),
    *,
    devices: int | None = None,
    margin: float | None = None,
    trials: int | None = None,
    seed: int | None = None,
    progress: ProgressCallback | None = None,
) -> Simulation:
    """Measure the estimator's error at several privacy settings.

    Args:
        population: True answers, or a collection for which to generate synthetic ones.
        sweep: The settings to measure. The default is a standard range. In DAP mode an `epsilon`
            is a budget, and one `p` may set the device's mechanism.
        devices: The number to resample in each trial; errors are then against the population's
            rates. Without it, the population itself reports, and errors are against its own
            rates. For a collection the default is 10,000.
        margin: A target. The most private setting that meets it becomes `best`.
        trials: The number at each setting. The default is up to 2,000.
        seed: Makes the result reproducible.
        progress: Called with the completed fraction.

    Returns:
        The metrics at each setting.

    Raises:
        InputError: An argument is out of range, or a setting does not apply to the collection.
    """
    is_synthetic = isinstance(population, Collection)
    if isinstance(population, Collection):
        population = _generate_population(population, seed)
        devices = DEFAULT_DEVICE_COUNT if devices is None else devices
    if margin is not None:
        validate_margin(margin)
    collection, sweep = get_trial_strategy(population.collection).resolve_sweep(sweep)
    strategy, rng = get_planning_strategy(collection), np.random.default_rng(seed)
    estimands = build_estimands(population, devices)
    defaults = [Odds(key, value) for key in strategy.privacy_keys for value in DEFAULT_SWEEPS[key]]
    distinct_settings = dict.fromkeys(
        sweep or [*defaults, settings.get_privacy_setting(collection)]
    )
    results = []
    for setting in distinct_settings:
        results.append(measure_accuracy(strategy.apply_setting(setting), estimands, trials, rng))
        if progress:
            progress(len(results) / len(distinct_settings))
    if margin and not sweep:
        results += _find_sufficient_settings(collection, estimands, margin, trials, rng)
    by_setting = {settings.get_privacy_setting(result.collection): result for result in results}
    results = [by_setting[s] for s in sorted(by_setting, key=lambda s: (s.key != "p", s.value))]
    sufficient = [result for result in results if margin and result.margin <= margin]
    best = min(sufficient, key=lambda result: result.epsilon, default=None)
    device_count = estimands[0].distribution.device_count
    against = "population" if estimands[0].distribution.resample_size else "own"
    detection = [
        row
        for result in results
        for row in measure_detection(result.collection, device_count, trials, rng)
    ]
    return Simulation(
        population, is_synthetic, device_count, against, margin, results, best, detection
    )


def by_devices(simulation: Simulation, seed: int | None = None) -> dict[int, SettingResult]:
    """Measure a simulation's featured setting at smaller and larger device counts.

    Args:
        simulation: A result of `simulate`.
        seed: Makes the result reproducible.

    Returns:
        The metrics by device count, against the population's rates.
    """
    rng, center = np.random.default_rng(seed), max(simulation.devices, 1000)
    counts = {min(round(center * 10 ** (step / 2)), MAX_DEVICE_COUNT) for step in range(-2, 5)}
    collection, population = simulation.featured.collection, simulation.population
    return {
        count: measure_accuracy(collection, build_estimands(population, count), None, rng)
        for count in sorted(counts)
    }


def compare(
    simulation: Simulation, trials: int | None = None, seed: int | None = None
) -> list[Row]:
    """Compare each `epsilon` setting with two baseline designs at the same privacy loss.

    Args:
        simulation: A result of `simulate`, for yes/no attributes that are asked once.
        trials: The number for each baseline.
        seed: Makes the result reproducible.

    Returns:
        One row per setting. `split` is the error when ε is divided evenly among the answers, and
        `one` when it is all spent on one random answer. `gain` is the better baseline's squared
        error divided by the setting's.

    Raises:
        InputError: The baselines do not apply to the collection, or no setting is an `epsilon`.
    """
    if "p" not in get_planning_strategy(simulation.population.collection).privacy_keys:
        raise InputError("the baselines need yes/no attributes that are asked once, with no helper")
    results = [
        result
        for result in simulation.results
        if settings.get_privacy_setting(result.collection).key == "epsilon"
    ]
    if not results:
        raise InputError("the comparison is at a given ε; give --epsilon in place of --p")
    rng, rows = np.random.default_rng(seed), []
    for result in results:
        strategy, errors = get_planning_strategy(result.collection), {}
        estimands = [attribute.estimand for attribute in result.attributes]
        for design, answer_count in (("split", len(estimands)), ("one", 1)):
            p = settings.resolve_collection(Odds("epsilon", result.epsilon / answer_count)).p or 0
            baseline = strategy.apply_setting(Odds("p", min(p, math.nextafter(1, 0))))
            participation = answer_count / len(estimands)
            errors[design] = measure_accuracy(baseline, estimands, trials, rng, participation).error
        gain = (min(errors.values()) / result.error) ** 2 if result.error else math.nan
        row = {"epsilon": result.epsilon, "error": result.error, **errors, "gain": gain}
        rows.append(replace_non_finite(row))
    return rows


def _find_sufficient_settings(
    collection: Collection,
    estimands: Sequence[Estimand],
    margin: float,
    trial_count: int | None,
    rng: Generator,
) -> list[SettingResult]:
    """For each privacy key, predict the setting that just meets `margin`, and confirm by trials."""

    def predict_margin(candidate: Collection) -> float:
        variances = (e.predict_variance(candidate, include_sampling=True) for e in estimands)
        return Z_95 * math.sqrt(max(variance.max() for variance in variances))

    results = []
    for key in get_planning_strategy(collection).privacy_keys:
        target = margin
        for _ in range(_MAX_REFINEMENTS):  # With few reports, intervals exceed the prediction.
            candidate = find_most_private(collection, key, predict_margin, target)
            if not candidate or not get_planning_strategy(candidate).is_recommendable(collection):
                break
            result = measure_accuracy(candidate, estimands, trial_count, rng)
            if result.margin <= margin:
                results.append(result)
                break
            target = 0.995 * predict_margin(candidate) * margin / result.margin
    return results


def _generate_population(collection: Collection, seed: int | None) -> Population:
    # A single yes/no attribute gets the worst-case rate, so that its margin holds at any rate.
    names = settings.get_yes_no_names(collection)
    rates = {names[0]: 0.5} if len(names) == 1 else None
    return made_up(inline_candidates_files(collection), SYNTHETIC_POPULATION_SIZE, seed, rates)
