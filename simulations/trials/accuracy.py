"""Measures the error, bias and coverage of the real estimator over repeated trials.

Errors are those of the `unbiased` column, as fractions of each attribute's span.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from aggregator.attribute_types.base import RECORDED
from aggregator.attribute_types.variance import TrueMoments
from aggregator.errors import InputError
from aggregator.estimation.rows import AttributeEstimates
from aggregator.noise.vectorized import Array
from aggregator.tabular.population import Population
from client_sdk import Collection

from ..attribute_models import AnswerDistribution, get_attribute_model
from ..planning import settings
from ..planning.margins import validate_device_count
from ..planning.strategy import ExpectedCounts, get_planning_strategy
from ..planning.variance import predict_variance
from .counts import estimate_batches, estimate_counts

type Row = dict[str, Any]

METRICS = ("error", "theory", "bias", "coverage", "margin")
MAX_CANDIDATE_COUNT = 100
MAX_TRIAL_COUNT = 100_000
_MAX_ESTIMATE_COUNT = 20_000_000
_DEFAULT_ESTIMATES_PER_SETTING = 20_000
_MAX_CHUNK_CELLS = 1 << 22


class Estimand(NamedTuple):
    """One attribute's true answers, and the true values of the rows to estimate."""

    name: str
    distribution: AnswerDistribution
    candidates: list[str]
    rows: Sequence[object]
    true_values: Array
    recorded_fraction: float  # Of devices that have a value. Rows are conditional on having one.

    def predict_variance(
        self, collection: Collection, *, include_sampling: bool, participation: float = 1
    ) -> Array:
        """Return each row's variance, with or without the error of sampling the devices."""
        distribution, rates, recorded = self.distribution, self.true_values, self.recorded_fraction
        model = get_attribute_model(collection.attributes[self.name])
        quantized, exact = model.compute_score_variances(distribution, rates, recorded)
        other_mass = np.maximum((distribution.proportions**2).sum() - rates**2, 0)
        moments = TrueMoments(rates, quantized, other_mass, recorded)
        device_count = distribution.device_count
        counts = get_planning_strategy(collection).predict_counts(device_count * participation)
        total = predict_variance(collection, self.name, moments).compute_total(counts)
        excluded = 0 if include_sampling else exact / (device_count * recorded)
        return np.asarray(np.maximum(total - excluded, 0))


class AttributeTrials(NamedTuple):
    """The trials of one attribute. Arrays are indexed by trial, then by row."""

    estimand: Estimand
    errors: Array  # NaN where no report held the attribute or label.
    low: Array
    high: Array
    predicted_variance: Array  # By row.

    def compute_metrics(self) -> Row:
        truth, errors, is_defined = self.estimand.true_values, self.errors, ~np.isnan(self.errors)
        half_widths = np.maximum(self.high - truth - errors, truth + errors - self.low)
        is_covered = (self.low <= truth + 1e-12) & (self.high >= truth - 1e-12)
        # The errors of a choice's rows sum to zero, so bias is measured on the more common half.
        common_errors = errors[:, truth.argsort()[len(truth) // 2 :]]
        return {
            "error": math.sqrt(_compute_mean(errors[is_defined] ** 2)),
            "theory": math.sqrt(self.predicted_variance.mean()),
            "bias": _compute_mean(common_errors[~np.isnan(common_errors)]),
            "coverage": _compute_mean(is_covered[is_defined]),
            "margin": float(np.nan_to_num(half_widths, nan=1).mean(axis=0).max()),
            "trials": len(errors),
        }


@dataclass(frozen=True)
class SettingResult:
    """The metrics at one privacy setting, with every attribute weighted equally."""

    collection: Collection
    attributes: list[AttributeTrials]
    error: float  # Root mean square.
    theory: float  # The predicted `error`.
    bias: float
    coverage: float
    margin: float  # The mean half-width of the 95% interval, in the widest row.

    @property
    def epsilon(self) -> float:
        return self.collection.trust_model.nominal_epsilon

    def to_dict(self) -> Row:
        setting = settings.get_privacy_setting(self.collection)._asdict()
        metrics = {name: getattr(self, name) for name in METRICS}
        privacy = {"epsilon": self.epsilon, "budget": self.collection.budget}
        return replace_non_finite(setting | privacy | metrics)

    def get_attribute_rows(self) -> list[Row]:
        return [
            replace_non_finite({"attribute": trials.estimand.name, **trials.compute_metrics()})
            for trials in self.attributes
        ]


def build_estimands(population: Population, device_count: int | None) -> list[Estimand]:
    """With a `device_count`, each trial resamples that many devices from the population."""
    if not len(population):
        raise InputError("the population has no devices")
    resample_size = None if device_count is None else validate_device_count(device_count)
    estimands = []
    for name in population.collection.attributes:
        distribution = AnswerDistribution.from_population(population, name, resample_size)
        if population.collection.max_events:  # Events are counted among the devices that report.
            distribution = distribution.freeze_sample()
        decoder, values = distribution.decoder, population.values[name]
        common_codes = distribution.codes[np.argsort(-distribution.counts)[:10]]
        common_values = [values[int(code)] for code in common_codes]
        candidates = decoder.choose_candidates(common_values, MAX_CANDIDATE_COUNT)
        [recorded] = distribution.compute_true_values([RECORDED]) if decoder.is_optional else [1]
        if not recorded:
            raise InputError(f"no device has a value for {name}, so it has no error to measure")
        rows, (low, high) = decoder.get_rows(candidates), decoder.span
        true_values = (np.array(distribution.compute_true_values(rows)) - low) / (high - low)
        estimands.append(Estimand(name, distribution, candidates, rows, true_values, recorded))
    return estimands


def measure_accuracy(
    collection: Collection,
    estimands: Sequence[Estimand],
    trial_count: int | None,
    rng: Generator,
    participation: float = 1,
) -> SettingResult:
    """Run trials at the collection's setting, in which a fraction `participation` reports."""
    row_count = sum(len(estimand.rows) for estimand in estimands)
    max_trial_count = min(MAX_TRIAL_COUNT, _MAX_ESTIMATE_COUNT // row_count)
    if trial_count is not None and not 1 <= trial_count <= max_trial_count:
        raise InputError(f"trials must be from 1 to {max_trial_count:,} for these attributes")
    attributes = []
    for estimand in estimands:
        count = trial_count or _choose_trial_count(collection, estimand, len(estimands))
        attributes.append(_run_trials(collection, estimand, participation, count, rng))
    rows = [trials.compute_metrics() for trials in attributes]
    defined = [row for row in rows if not math.isnan(row["error"])] or rows
    coverages = [row["coverage"] for row in defined]
    return SettingResult(
        collection,
        attributes,
        error=math.sqrt(np.mean([row["error"] ** 2 for row in defined])),
        theory=math.sqrt(np.mean([row["theory"] ** 2 for row in rows])),
        bias=float(np.mean([row["bias"] for row in defined])),
        coverage=float(np.average(coverages, weights=[row["trials"] for row in defined])),
        margin=max(row["margin"] for row in rows),
    )


def replace_non_finite(row: Row) -> Row:
    """Replace NaN and infinity, which JSON lacks, with None."""
    return {
        key: None if value != value or value == math.inf else value for key, value in row.items()
    }


def _run_trials(
    collection: Collection,
    estimand: Estimand,
    participation: float,
    trial_count: int,
    rng: Generator,
) -> AttributeTrials:
    distribution = estimand.distribution
    variance = estimand.predict_variance(
        collection, include_sampling=bool(distribution.resample_size), participation=participation
    )
    device_count = distribution.device_count * participation
    expected = get_planning_strategy(collection).predict_counts(device_count)
    cells_per_trial = max(
        collection.attributes[estimand.name].counter_count,
        len(distribution.codes),
        *(task.length * round(expected.batch_count) for task in collection.trust_model.tasks),
    )
    chunk_size, chunks = max(1, _MAX_CHUNK_CELLS // cells_per_trial), []
    for start in range(0, trial_count, chunk_size):
        count = min(chunk_size, trial_count - start)
        estimates = _sample_estimates(collection, estimand, expected, count, rng)
        columns = np.array([estimates.unbiased, estimates.low, estimates.high])
        if collection.max_events and expected.batch_count:  # These are numbers of devices.
            columns /= expected.report_count
        chunks.append(columns[..., : len(estimand.rows)])
    minimum, maximum = distribution.decoder.span
    unbiased, low, high = (np.concatenate(chunks, axis=1) - minimum) / (maximum - minimum)
    return AttributeTrials(estimand, unbiased - estimand.true_values, low, high, variance)


def _sample_estimates(
    collection: Collection,
    estimand: Estimand,
    expected: ExpectedCounts,
    trial_count: int,
    rng: Generator,
) -> AttributeEstimates:
    name, distribution = estimand.name, estimand.distribution
    model = get_attribute_model(collection.attributes[name])
    if expected.batch_count:
        report_count, batch_count = map(round, expected)
        counts = model.sample_counts(distribution, 1, trial_count, rng, report_count)
        return estimate_batches(
            {collection: report_count}, name, counts, batch_count, rng, estimand.candidates
        )
    sampling_probability = collection.get_sampling_probability(name)
    probability = sampling_probability * expected.report_count / distribution.device_count
    counts = model.sample_counts(distribution, probability, trial_count, rng)
    return estimate_counts(collection, name, counts, estimand.candidates)


def _choose_trial_count(collection: Collection, estimand: Estimand, attribute_count: int) -> int:
    """Run fewer trials of an attribute with many rows or counters."""
    model = get_attribute_model(collection.attributes[estimand.name])
    cost = len(estimand.rows) + model.estimate_trial_cost(estimand.distribution) / 200
    return int(np.clip(_DEFAULT_ESTIMATES_PER_SETTING / (attribute_count * cost), 4, 2000))


def _compute_mean(values: Array) -> float:
    return float(values.mean()) if values.size else math.nan
