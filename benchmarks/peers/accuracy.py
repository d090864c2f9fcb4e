"""The peers' mean squared errors, each multiplied by the number of devices."""

import time
import warnings
from collections import defaultdict
from functools import partial

import numpy as np

from ..measure import SampleMean, measure_seconds
from .oracles import CHOICE_ORACLES, ORACLES

warnings.simplefilter("ignore")
_RANKING_DEVICE_COUNT = 100  # Per trial that ranks the mechanisms.
_MIN_TRIAL_COUNT = 20  # On all devices.


def _compute_error(proportions: np.ndarray, values: list[int]) -> float:
    expected = np.bincount(values, minlength=len(proportions)) / len(values)
    return len(values) * np.mean((proportions - expected) ** 2)


def measure_choice_errors(
    values: list[int], domain_size: int, epsilon: float, ranking_trial_count: int, trial_count: int
) -> dict[str, tuple[str, SampleMean]]:
    """Return the lowest raw error and the lowest post-processed error, with their mechanisms."""
    oracles = {name: factory(domain_size, epsilon) for name, factory in CHOICE_ORACLES.items()}
    # The scaled raw error does not depend on the device count, so small samples suffice to rank.
    shape = ranking_trial_count, _RANKING_DEVICE_COUNT
    samples = np.random.default_rng().choice(values, shape).tolist()
    ranking_errors = {
        name: sum(_compute_error(oracle.run_trial(sample).raw, sample) for sample in samples)
        for name, oracle in oracles.items()
    }
    # Subset selection is optimal in theory, so it is measured whatever its rank.
    reference = "multi-freq-ldpy SS"
    del ranking_errors[reference]
    if domain_size / (np.exp(epsilon) + 1) < 1.5:
        # At subset size 1 it equals GRR and DE, which are fast enough for more trials.
        reference, trial_count = "multi-freq-ldpy GRR", 5 * trial_count
        del ranking_errors[reference], ranking_errors["pure-ldp DE"]
    errors = {"raw": defaultdict(list), "processed": defaultdict(list)}

    def record_trial(name: str) -> None:
        estimate = oracles[name].run_trial(values)
        errors["raw"][name].append(_compute_error(estimate.raw, values))
        for method, proportions in estimate.apply_postprocessing().items():
            errors["processed"][f"{name}, {method}"].append(_compute_error(proportions, values))

    trial_seconds = measure_seconds(partial(record_trial, reference), trial_count)
    # The others differ 50-fold in speed, so the best of them gets a deadline, not a trial count.
    runner_up = min(ranking_errors, key=ranking_errors.get)
    deadline = time.perf_counter() + trial_seconds * trial_count / 2
    while len(errors["raw"][runner_up]) < _MIN_TRIAL_COUNT or time.perf_counter() < deadline:
        record_trial(runner_up)
    return {stage: _select_lowest(stage_errors) for stage, stage_errors in errors.items()}


def _select_lowest(errors: dict[str, list[float]]) -> tuple[str, SampleMean]:
    # Compare upper bounds: otherwise the mechanism with the fewest trials often wins by chance.
    means = {name: SampleMean.from_samples(samples) for name, samples in errors.items()}
    return min(means.items(), key=lambda item: item[1].value + 2 * item[1].stderr)


def measure_text_error(
    mechanism: str, values: list[int], domain_size: int, epsilon: float
) -> SampleMean:
    """Return the raw error of one trial. Candidates' errors are nearly independent samples."""
    proportions = ORACLES[mechanism](domain_size, epsilon).run_trial(values).raw
    expected = np.bincount(values, minlength=domain_size) / len(values)
    return SampleMean.from_samples(len(values) * (proportions - expected) ** 2)


def measure_laplace_error(values: list[float], sensitivity: float, epsilon: float) -> SampleMean:
    from diffprivlib.mechanisms import Laplace

    randomize = Laplace(epsilon=epsilon, sensitivity=sensitivity).randomise
    return SampleMean.from_samples((randomize(value) - value) ** 2 for value in values)
