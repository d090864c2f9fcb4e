"""The privacy loss of adding or removing one device, in the measurements and in the files."""

import json
import math
import os
import re
from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import beta
from support.common import FALSE_FAILURE_RATE, MONTHLY, make_collection
from support.dap import make_dap_collection
from support.publish import PublishDatabase, make_measurer, read_files, read_table_rows

from aggregator.noise.gaussian import DiscreteGaussianSampler
from aggregator.publish import measurer, tables
from aggregator.publish.hierarchy import Hierarchy
from aggregator.storage.batches import BatchTable, CollectedBatch
from aggregator.storage.cells import Cell
from aggregator.storage.publications import PublicationStore

RHO = Fraction(1, 20)
SEGMENTS = {"os": ["linux", "freebsd"], "plan": ["free"]}
RARE_SEGMENTS = {"os": "freebsd", "plan": "other"}
ATTRIBUTES = {
    "a": "",
    "b": "",
    "theme": {"choices": list("abcdefghij")},
    "used": {"any_of": list("abcde"), "weight": 2},
    "seconds": {"buckets": [1, 2, 3]},
    "stars": {"range": [0, 10]},
}
CLIPPED_LIST = {"any_of": list("abcdefghij"), "max_labels": 2}


def make_monthly_collection(attributes, epsilon, segments=SEGMENTS):
    keys = {"epsilon": epsilon, "budget": 2 * epsilon, "headcount": True, **MONTHLY}
    return make_collection(attributes, segments=segments, **keys)


@pytest.fixture
def record_measurement(monkeypatch):
    """Return a function that measures a period, and lists each true count with its noise's σ²."""
    observations, add = [], DiscreteGaussianSampler.add_noise

    def record_call(noise, counts):
        observations.extend((count, noise.sigma_squared) for count in counts.ravel().tolist())
        return add(noise, counts)

    def measure(db):
        observations.clear()
        with db.store.begin_transaction() as tx:
            make_measurer(tx, db.revisions).measure_period(
                db.revisions[0].schedule.format_period(0), RHO
            )
        return list(observations)

    monkeypatch.setattr(DiscreteGaussianSampler, "add_noise", record_call)
    return measure


def compute_rho(one, other):
    """Return the exact ρ between two measurements, which must have the same queries and noise."""
    assert [noise for _, noise in one] == [noise for _, noise in other]
    return sum((a - b) ** 2 / (2 * noise) for (a, noise), (b, _) in zip(one, other, strict=True))


@pytest.mark.parametrize(
    "revisions",
    [
        [make_collection(16)],
        [make_collection(16, epsilon=4, segments=SEGMENTS)],
        [make_monthly_collection(ATTRIBUTES, 0.5)],
        [make_monthly_collection(ATTRIBUTES | {"site": {"text": True}}, 9)],
        [make_monthly_collection(ATTRIBUTES, 30)],
        [make_monthly_collection({"used": CLIPPED_LIST}, 2)],
        [make_monthly_collection({"used": CLIPPED_LIST}, 40)],
        [
            make_monthly_collection(ATTRIBUTES, 4, {"os": ["beos"]}),
            make_monthly_collection({"a": ""}, 4),
            make_monthly_collection(ATTRIBUTES, 4),
        ],
    ],
    ids=range(8),
)
def test_local_measurement_costs_at_most_rho_per_device(tmp_path, record_measurement, revisions):
    """The costliest report type is missed by chance less than once in a million runs."""
    db, costs = PublishDatabase(tmp_path / "db", *revisions), []
    before = record_measurement(db)
    for collection in revisions:
        answer_samples = [collection.randomize({}) for _ in range(400)]
        report_types = {
            (len(collection.get_counter_indexes(sample)), "site" in sample): sample
            for sample in answer_samples
        }
        segments = collection.match_segments(RARE_SEGMENTS)
        for answers in report_types.values():
            db.add_messages(collection, [(segments, collection.get_counter_indexes(answers))])
            db.add_messages(collection, [(segments, None)] if collection.headcount else [])
            costs.append(compute_rho(before, before := record_measurement(db)))
    assert RHO * Fraction(999, 1000) < max(costs) <= RHO


def test_dap_measurement_costs_at_most_rho_per_device(tmp_path, record_measurement, monkeypatch):
    attributes = {name: attribute for name, attribute in ATTRIBUTES.items() if name != "used"}
    attributes["used"] = {"any_of": ["x"]}
    attributes |= {"clipped": CLIPPED_LIST, "site": {"text": True}}
    collection = make_dap_collection(attributes, segments=SEGMENTS, headcount=True, **MONTHLY)
    db, task = PublishDatabase(tmp_path / "db", collection), collection.task
    cell = Cell.from_values("app", collection.revision, "2027-01", RARE_SEGMENTS)
    batch = CollectedBatch(b"", task.id, "2027-01", {}, {cell: 100}, [7] * task.length, "")
    monkeypatch.setattr(BatchTable, "list_collected", lambda *_: [batch])
    before = record_measurement(db)
    # The heaviest honest vector: every label, and one entry of each one-hot row.
    ones = [
        int(not part.one_hot or not index % (part.length // (part.row_count or 1)))
        for part in task.fields
        for index in range(part.length)
    ]
    batch = batch._replace(report_counts={cell: 101}, aggregate_result=[7 + one for one in ones])
    db.add_messages(collection, [(RARE_SEGMENTS, []), (RARE_SEGMENTS, None)])
    assert RHO * Fraction(999, 1000) < compute_rho(before, record_measurement(db)) <= RHO


def test_site_depends_only_on_the_measurements(tmp_path, monkeypatch):
    """Given the same noisy counts, an empty database and a full one publish the same bytes."""
    old, new = (
        make_monthly_collection(ATTRIBUTES, 4, {"os": ["beos"]}),
        make_monthly_collection(ATTRIBUTES, 4),
    )
    empty, full = (PublishDatabase(tmp_path / name, old, new) for name in ("empty.db", "full.db"))
    monkeypatch.setattr(PublicationStore, "get_ledger_key", lambda _: bytes(64))
    for collection in (old, new):
        messages = [
            (
                collection.match_segments(RARE_SEGMENTS),
                collection.get_counter_indexes(collection.randomize({})),
            )
        ] * 50
        full.add_messages(collection, messages, period=1)
    monkeypatch.setattr(
        DiscreteGaussianSampler,
        "add_noise",
        lambda _, counts: np.random.default_rng(0).integers(-9, 99, counts.shape),
    )
    for db, output_directory in ((empty, "empty"), (full, "full")):
        assert (
            len(
                db.publish(
                    tmp_path / output_directory, today=new.schedule.get_start_date(4)
                ).published_periods
            )
            == 2
        )
    assert read_files(tmp_path / "empty") == read_files(tmp_path / "full")


def estimate_epsilon_bound(directory, epsilon, runs):
    """Return a lower bound on ε, from each file's estimates for one rare device's segment.

    It overstates less than once in a million runs.
    """
    collection, observations = make_collection(["a"], segments={"os": ["linux", "freebsd"]}), []
    for rare in (0, 1):
        db, output_directory, result = (
            PublishDatabase(directory / f"{rare}.db", collection),
            directory / str(rare),
            [],
        )
        db.add_messages(
            collection, [({"os": "linux"}, [0])] * 500 + [({"os": "freebsd"}, [1])] * rare
        )
        for _ in range(runs):
            db.publish(output_directory, epsilon=epsilon, again=True)
            page = (output_directory / "index.html").read_text("utf-8")
            matches = re.findall(r"freebsd.*?<b>([\d.]+)%</b>.*?([\d.]+)%", page, re.DOTALL)[:1]
            selected = list(map(float, *matches, strict=False)) if matches else [-1, -1]
            for rows in (
                read_table_rows(output_directory),
                json.loads((output_directory / "tables.json").read_bytes())["rows"],
            ):
                rows = [row for row in rows if row["os"] == "freebsd"]
                observation = [float(row[key]) for row in rows for key in ("devices", "high")]
                selected += [len(rows), *(observation or [-1] * 4)]
            result.append(selected)
        observations.append(np.array(result))
    thresholds = np.array([0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 1, 2, 5, 10, 20, 40])
    above = np.stack(
        [
            (observation[:, :, None] >= thresholds).sum(axis=0).ravel()
            for observation in observations
        ]
    )
    events = np.hstack([above, runs - above])
    alpha = FALSE_FAILURE_RATE / (2 * events.size)
    lower = np.nan_to_num(beta.ppf(alpha, events, runs - events + 1))
    upper = np.nan_to_num(beta.isf(alpha, events + 1, runs - events), nan=1)
    return math.log(((lower - 1e-9) / upper[::-1]).max())


@pytest.mark.slow
def test_audit_bound_is_within_the_stated_epsilon(tmp_path):
    """So few runs show only a gross leak. Set AUDIT_RUNS for more."""
    assert estimate_epsilon_bound(tmp_path, 0.25, int(os.environ.get("AUDIT_RUNS", 40))) <= 0.25


@pytest.mark.slow
def test_audit_detects_a_measurer_that_skips_empty_nodes(tmp_path, monkeypatch):
    """The row is there in every run or in none, so detection is certain."""
    original_init = measurer.PeriodMeasurer.__init__

    def init_without_empty_nodes(self, tx, source):
        used = sorted({json.loads(cell.segments)["os"] for cell in tx.get_report_counts("app")})
        for module in (measurer, tables):
            monkeypatch.setattr(module, "build_hierarchy", lambda _: Hierarchy({"os": used}))
        original_init(self, tx, source)

    monkeypatch.setattr(measurer.PeriodMeasurer, "__init__", init_without_empty_nodes)
    assert estimate_epsilon_bound(tmp_path, 0.25, 38) > 0.25
