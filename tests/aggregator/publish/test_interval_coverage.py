"""Published intervals have nominal coverage, and are not much wider than the dashboard's."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from scipy.stats import binom
from support.common import FALSE_FAILURE_RATE, MONTHLY, make_collection
from support.dap import make_dap_collection
from support.publish import PublishDatabase, make_measurer

from aggregator.attribute_types import get_decoder
from aggregator.estimation.estimator import ReportCounts, estimate_attributes
from aggregator.noise import vectorized
from aggregator.noise.gaussian import convert_release_epsilon
from aggregator.noise.sampling import sample_noise
from aggregator.publish import measurement
from aggregator.publish.tables import PeriodTable
from aggregator.query.count_sources import DapCountSource
from aggregator.storage.batches import CollectedBatch
from aggregator.storage.cells import Cell
from aggregator.tabular.population import from_table

OS_SEGMENT = {"os": ["linux", "mac", "freebsd"]}


def run_trials(directory, collection, population, count):
    """Yield `count` tables with new randomization and noise, each with its counts before noise."""
    db, hierarchy = (
        PublishDatabase(directory / "db", collection),
        measurement.build_hierarchy([collection]),
    )
    node = np.array(
        [hierarchy.segments["os"].index(system) for system in population.segments["os"]]
    )
    devices = hierarchy.aggregate_leaves(np.bincount(node, minlength=4))
    with db.store.begin_transaction() as tx:
        empty_measurer = make_measurer(tx, [collection])
        for _ in range(count):
            counts = np.zeros((4, collection.counter_layout.counter_count), np.int64)
            noisy = vectorized.randomize_codes(collection, population.codes)
            for variant in measurement.list_variants([collection]):
                is_sampled, counters = noisy[variant.name]
                np.add.at(counts[:, variant.columns], (node[is_sampled][:, None], counters), 1)
            table = empty_measurer.measure_period("once", convert_release_epsilon(2))
            table.devices.counts = (table.devices.to_array() + devices[:, None]).tolist()
            table.answers.counts = (
                table.answers.to_array() + hierarchy.aggregate_leaves(counts)
            ).tolist()
            yield PeriodTable(table, "once"), counts.sum(axis=0)


def count_misses(directory, epsilon, count):
    """Count the trials whose interval excludes the true value, by node and row."""
    attributes = {
        "a": "",
        "b": "",
        "theme": {"choices": list("abcdef")},
        "used": {"any_of": ["x", "y"]},
        "seconds": {"buckets": [1, 2, 3]},
        "stars": {"range": [0, 10]},
        "files": {"range": [-50, 50], "default": 0},
    }
    collection, random = (
        make_collection(attributes, epsilon=epsilon, segments=OS_SEGMENT),
        np.random.default_rng(0),
    )
    system = np.repeat(OS_SEGMENT["os"], [7000, 990, 10])
    mac = system == "mac"
    table = {
        "os": system,
        "a": mac,
        "b": random.random(8000) < 0.02,
        "theme": np.where(mac, "b", random.choice(list("aaabc"), 8000)),
        "used": np.where(mac, "x|y", random.choice(["x", ""], 8000)),
        "seconds": random.choice([0.5, 1.5, 1.5, 2.5, np.nan], 8000),
        "stars": np.where(random.random(8000) < 0.2, 9, np.nan),
        "files": np.where(mac, -40, 10),
    }
    population, true_values = from_table(collection, table), {}
    for node_index, mask in enumerate(
        [system != "", *(system == value for value in OS_SEGMENT["os"])]
    ):
        true_values[node_index, "(devices)", "reporting"] = mask.mean()
        for name, attribute in collection.attributes.items():
            decoder, code_counts = (
                get_decoder(attribute),
                np.unique(population.codes[name][mask], return_counts=True),
            )
            for row in (*decoder.get_rows(), *decoder.get_summary_rows()):
                true_values[node_index, name, row] = decoder.compute_true_value(row, *code_counts)
    miss_counts = Counter()
    for table, _ in run_trials(directory, collection, population, count):
        for (node_index, *key), true in true_values.items():
            published_row = table.rows[tuple(key)]
            miss_counts[node_index, *key] += (
                true < published_row.low[node_index] - 1e-6
                or true > published_row.high[node_index] + 1e-6
            )
    return miss_counts


def has_too_many_misses(miss_counts, count):
    return max(miss_counts.values()) > binom.isf(FALSE_FAILURE_RATE / len(miss_counts), count, 0.05)


@pytest.mark.parametrize("epsilon", [1, 28])
def test_local_intervals_have_nominal_coverage(tmp_path, epsilon):
    """At 95% each, a case fails by chance at most once in a million runs."""
    assert not has_too_many_misses(count_misses(tmp_path, epsilon, 80), 80)


@pytest.mark.slow
def test_dap_intervals_have_nominal_coverage(tmp_path, monkeypatch):
    """Two batches, and a release that adds a label. It fails by chance once in a million runs."""
    count, month, stars = 60, "2027-01", {"stars": {"range": [0, 10]}}
    old, new = (
        make_dap_collection(stars | {"used": {"any_of": list(labels)}}, **MONTHLY)
        for labels in ("x", "xy")
    )
    table = {"used": ["x", "x|y", "y", ""] * 500, "stars": [9, None, None, None] * 500}
    db, task, batches = PublishDatabase(tmp_path / "db", old, new), new.task, []
    db.add_messages(new, [({}, [])] * 4000)
    populations = [from_table(collection, table) for collection in (old, new)]

    def make_batch(population):
        collection, noisy = (
            population.collection,
            vectorized.randomize_codes(population.collection, population.codes),
        )
        counts = np.concatenate(
            [noisy[index].count_counters(collection.attributes[index]) for index in sorted(noisy)]
        )
        noise = np.add(*(sample_noise(task.noise, task.length) for _ in range(2)))
        reports = {Cell.from_values("app", collection.revision, month, {}): len(population)}
        return CollectedBatch(
            b"", task.id, month, {}, reports, (counts[task.counter_indexes] + noise).tolist(), ""
        )

    monkeypatch.setattr(DapCountSource, "batches", batches)
    true_values = {("used", "x"): 0.5, ("used", "y"): 0.5, ("stars", "mean"): 9}
    true_values["stars", "recorded"], miss_counts = 0.25, Counter()
    with db.store.begin_transaction() as tx:
        reports = make_measurer(tx, db.revisions)
    for _ in range(count):
        batches[:] = map(make_batch, populations)
        rows = PeriodTable(reports.measure_period(month, convert_release_epsilon(1)), month).rows
        for key, true in true_values.items():
            miss_counts[key] += not rows[key].low[0] <= true <= rows[key].high[0]
    assert not has_too_many_misses(miss_counts, count), miss_counts


def test_coverage_check_detects_intervals_that_omit_added_noise(tmp_path, monkeypatch):
    """The rare segment's are then wrong in most trials, so detection is certain."""
    original = measurement.NoisyCounts.from_counts

    def understate_variance(*arguments):
        return measurement.NoisyCounts(original(*arguments).counts, 1e-9)

    monkeypatch.setattr(measurement.NoisyCounts, "from_counts", understate_variance)
    assert has_too_many_misses(count_misses(tmp_path, 28, 40), 40)


@pytest.mark.parametrize("privacy", [{"p": 0.75}, {"epsilon": 1}, {"epsilon": 2}, {"epsilon": 4}])
def test_root_interval_widths_are_close_to_the_dashboard(tmp_path, privacy):
    """The ratio is under 1.15 and varies by under 0.01, so chance can't fail it."""
    collection, random = (
        make_collection(16, segments=OS_SEGMENT, **privacy),
        np.random.default_rng(0),
    )
    rates = dict(zip(collection.attributes, np.linspace(0.05, 0.6, 16), strict=True))
    table = {name: random.random(10_000) < rate for name, rate in rates.items()}
    population = from_table(collection, table | {"os": random.choice(OS_SEGMENT["os"], 10_000)})
    widths = defaultdict(float)
    for table, counts in run_trials(tmp_path, collection, population, 3):
        for dashboard_estimates in estimate_attributes(
            collection.attributes, [ReportCounts.from_table(collection, counts[None])]
        ):
            public = table.rows[dashboard_estimates.attribute, True]
            widths["usual"] += (dashboard_estimates.high - dashboard_estimates.low).item()
            widths["public"] += public.high[0] - public.low[0]
    assert 0.95 < widths["public"] / widths["usual"] < 1.25
