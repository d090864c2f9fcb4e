"""Compares squared errors with the research libraries', at the same ε per report.

Each result is the mean squared error of an estimate, times the number of devices.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.stats import beta

from aggregator import estimate_table
from aggregator.estimation.estimator import AttributeEstimates, ReportCounts, estimate_attributes
from aggregator.noise import vectorized
from aggregator.tabular.population import Population, from_table
from client_sdk import Collection
from client_sdk.privacy.attribute_types import OTHER
from client_sdk.privacy.attribute_types.text import MAX_HASH_COUNT
from simulations import randomize_table

from ..context import BenchmarkContext
from ..measure import SampleMean, measure_seconds
from ..table import ResultRow
from ..workloads import make_collection

# The column, ε and the number of devices. The last case is the one in which a peer does best.
_CHOICE_CASES = (
    ("education", 2, 10_000),
    ("education", 4, 10_000),
    ("native_country", 4, 10_000),
    ("native_country", 1, 48_842),
)


def run_trials(population: Population, count: int) -> list[AttributeEstimates]:
    """Run the real sampler and estimator `count` times, skipping the conversion to labels.

    All trials' counters are in memory together: up to 32 MB each for a text attribute.
    """
    collection = population.collection

    def sample_counts() -> np.ndarray:
        noisy = vectorized.randomize_codes(collection, population.codes)
        return np.concatenate(
            [noisy[name].count_counters(collection.attributes[name]) for name in sorted(noisy)]
        )

    table = np.stack([sample_counts() for _ in range(count)])
    return estimate_attributes(
        collection.attributes, [ReportCounts.from_table(collection, table)], count
    )


def benchmark_choice_error(context: BenchmarkContext) -> Iterator[ResultRow]:
    adult = context.load_dataset("adult.csv.gz")
    for column, epsilon, device_count in context.select_size(
        _CHOICE_CASES, [("education", 2, 2000)]
    ):
        answers = adult[column][:device_count].replace("", OTHER)
        labels = [*sorted(set(adult[column]) - {"", OTHER}), OTHER]
        values = list(map(labels.index, answers))
        expected = np.bincount(values, minlength=len(labels)) / len(values)
        collection = make_collection({column: {"choices": labels}}, epsilon=epsilon)
        [ours] = run_trials(
            from_table(collection, {column: answers}), context.select_size(1000, 20)
        )
        sizes = {
            "ranking_trial_count": context.select_size(100, 5),
            "trial_count": context.select_size(200, 20),
        }
        peer_errors = context.call_peer(
            "research",
            "accuracy.measure_choice_errors",
            values=values,
            domain_size=len(labels),
            epsilon=epsilon,
            **sizes,
        )
        for stage, proportions in (("raw", ours.unbiased), ("processed", ours.estimate)):
            error = SampleMean.from_samples(
                len(values) * ((proportions - expected) ** 2).mean(axis=1)
            )
            name, peer = peer_errors[stage]
            label = f"Choice error, {column}, ε = {epsilon}, {stage}, {len(values):,} devices"
            yield ResultRow(label, error, "", SampleMean(*peer), name, 1, within_error=True)


def benchmark_number_error(context: BenchmarkContext) -> Iterator[ResultRow]:
    for file_name, column, (low, high) in (
        ("adult.csv.gz", "hours_per_week", (1, 99)),
        ("jester.csv.gz", "rating", (-10, 10)),
    ):
        true_values = context.load_dataset(file_name)[column].to_numpy(float)
        repeated = np.tile(
            true_values, math.ceil(context.select_size(2_000_000, 1) / len(true_values))
        )
        smaller = repeated[: context.select_size(200_000, 5000)].tolist()
        for epsilon in context.select_size((1, 2, 4, 8), (2,)):
            collection = make_collection(
                {column: {"range": [low, high], "default": low}}, epsilon=epsilon
            )
            ours = SampleMean.from_samples(
                (estimate_per_report(collection, repeated) - repeated) ** 2
            )
            peer = context.call_peer(
                "research",
                "accuracy.measure_laplace_error",
                values=smaller,
                sensitivity=high - low,
                epsilon=epsilon,
            )
            label = f"Number error, {column}, ε = {epsilon}"
            yield ResultRow(label, ours, "", SampleMean(*peer), "diffprivlib Laplace", 1.6)


def estimate_per_report(collection: Collection, true_values: np.ndarray) -> np.ndarray:
    """Return the estimate from each single report. Their mean is the overall estimate."""
    [name] = collection.attributes
    distinct_answers, indexes = np.unique(
        randomize_table(collection, {name: true_values})[name].data, return_inverse=True
    )
    estimates = [
        estimate_table(collection, {name: [answer]})[0]["unbiased"]
        for answer in distinct_answers.tolist()
    ]
    return np.array(estimates)[indexes]


class _WordDistribution:
    """English word frequencies, as the distribution of a text attribute."""

    def __init__(self, context: BenchmarkContext) -> None:
        table = context.load_dataset("words.csv")[: context.select_size(None, 300)]
        self.words = table["word"].to_numpy(object)
        self._probabilities = table["count"] / table["count"].sum()

    def make_collection(self, epsilon: float) -> Collection:
        return make_collection(
            {"word": {"text": True, "candidates": list(self.words)}}, epsilon=epsilon
        )

    def sample_indexes(self, device_count: int) -> np.ndarray:
        return np.random.default_rng().choice(len(self.words), device_count, p=self._probabilities)


def benchmark_text_error(context: BenchmarkContext) -> Iterator[ResultRow]:
    words = _WordDistribution(context)
    domain_size = len(words.words)
    (smaller, larger) = context.select_size((100_000, 1_000_000), (5000, 20_000))

    def measure_peer(mechanism: str, device_count: int, epsilon: float) -> SampleMean:
        arguments = {
            "values": words.sample_indexes(device_count).tolist(),
            "domain_size": domain_size,
            "epsilon": epsilon,
        }
        return SampleMean(
            *context.call_peer(
                "research", "accuracy.measure_text_error", mechanism=mechanism, **arguments
            )
        )

    for epsilon in context.select_size((1, 4, 8), (4,)):
        # Devices are independent in these two, so their error is constant in the count.
        rappor = measure_peer("pure-ldp SUE", context.select_size(5000, 1000), epsilon)
        hashing = measure_peer("pure-ldp OLH", context.select_size(2500, 1000), epsilon)
        for device_count in (smaller, larger):
            values = words.sample_indexes(device_count)
            population = from_table(words.make_collection(epsilon), {"word": words.words[values]})
            [result] = run_trials(population, context.select_size(4, 2))
            expected = np.bincount(values, minlength=domain_size) / device_count
            # Sample by candidate, not by trial: a candidate's collisions repeat in every trial.
            ours = SampleMean.from_samples(
                device_count * ((result.unbiased - expected) ** 2).mean(axis=0)
            )
            label = f"Text error, {device_count:,} devices, ε = {epsilon}"
            comparisons = [(hashing, "optimal local hashing", 1 / 1.3)]
            if device_count == smaller:
                sketch = measure_peer("pure-ldp HCMS", device_count, epsilon)
                comparisons += [(rappor, "basic RAPPOR", 2), (sketch, "Apple's Hadamard sketch", 2)]
            has_target = (epsilon, device_count) == (4, smaller)
            for peer_error, name, target in comparisons:
                yield ResultRow(label, ours, "", peer_error, name, target if has_target else None)


def benchmark_text_decoding(context: BenchmarkContext) -> Iterator[ResultRow]:
    words, device_count = _WordDistribution(context), context.select_size(100_000, 5000)
    collection, values = words.make_collection(4), words.sample_indexes(device_count)
    noisy = randomize_table(collection, {"word": words.words[values]})
    ours = measure_seconds(lambda: estimate_table(collection, noisy))

    def measure_peer(count: int, hash_count: int | None) -> float:
        arguments = {"candidate_count": len(words.words), "epsilon": 4, "hash_count": hash_count}
        return context.call_peer(
            "research", "speed.time_decoding", values=values[:count].tolist(), **arguments
        )

    label = f"Decode {device_count:,} texts against {len(words.words):,} candidates"
    yield ResultRow(
        label,
        ours,
        "s",
        100 * measure_peer(device_count // 100, None),
        "pure-ldp OLH (a hundredth, × 100)",
        20,
    )
    fast_seconds = measure_peer(device_count, MAX_HASH_COUNT)
    yield ResultRow(label, ours, "s", fast_seconds, "pure-ldp fast local hashing")


def benchmark_peer_privacy(context: BenchmarkContext) -> Iterator[ResultRow]:
    epsilon, sample_count = 1, context.select_size(10_000, 500)
    result = context.call_peer(
        "research", "privacy.count_events", epsilon=epsilon, sample_count=sample_count
    )
    bounds = {
        name: compute_epsilon_lower_bound(*counts, sample_count) for name, counts in result.items()
    }
    violations = {name: bound for name, bound in bounds.items() if bound > epsilon}
    for name, bound in violations.items():
        yield ResultRow(
            f"Least ε that is spent when asked for {epsilon}",
            peer_value=bound,
            peer_name=name,
            note="leaks",
        )
    other_bounds = [bound for name, bound in bounds.items() if name not in violations]
    label = f"The same, highest of the other {len(other_bounds)} checks"
    yield ResultRow(label, peer_value=max(other_bounds), note="no leak found")


def compute_epsilon_lower_bound(high_count: int, low_count: int, sample_count: int) -> float:
    """Return a Clopper–Pearson lower bound on the log ratio, with failure probability 1e-6."""
    low = beta.ppf(5e-7, high_count, sample_count - high_count + 1) if high_count else 0
    high = (
        beta.isf(5e-7, low_count + 1, sample_count - low_count) if low_count < sample_count else 1
    )
    return math.log(max(low / high, 1))
