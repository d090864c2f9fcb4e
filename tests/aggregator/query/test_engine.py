"""Weights, crosstabs and comparisons."""

from itertools import product

import msgspec
import numpy as np
import pytest
from scipy.stats import binom
from support.common import FALSE_FAILURE_RATE, MONTHLY, make_collection, make_report

from aggregator.estimation.comparisons import Difference
from aggregator.estimation.crosstabs import OUTCOMES, PairCounts, estimate_crosstab
from aggregator.estimation.estimator import ReportCounts, estimate_attributes
from aggregator.estimation.rows import build_estimate_rows
from aggregator.tabular import population
from aggregator.tabular.privacy_parameters import Odds
from aggregator.tabular.randomizing import generate_reports

HIGH_CONFIDENCE = 1 - 1e-8  # Up to 100 intervals have a false-failure rate of 1e-6.


def test_report_weight_is_window_length_over_sampling_probability(make_app, make_reader, db):
    settings = {"epsilon": 1, "budget": 10, **MONTHLY}
    old, new = make_collection(["x"], **settings), make_collection(["x", "y", "z"], **settings)
    assert [old.schedule.get_sampling_weight(period) for period in (0, 3)] == [3, 2]
    messages = [make_report(old, {"x": 1}, 0)] + [make_report(new, {"x": 0}, 3) for _ in range(4)]
    x, y, _ = make_reader(make_app(old, new, db=db), messages)("estimates")["estimates"]
    assert (x["reports"], x["devices"]) == (5, 3 + 4 * 2 * 3)
    assert x["unbiased"] == pytest.approx((3 / 27 - (1 - old.p) / 2) / old.p)
    assert (y["reports"], y["devices"], y["estimate"], y["low"]) == (0, 0, None, None)


def test_estimates_pool_revisions_with_different_parameters(make_app, make_reader):
    settings = {"epsilon": 4, "budget": 96, **MONTHLY}
    number = {"n": {"range": [0, 10], "default": 0}}
    old = make_collection({"x": ""} | number, **settings)
    new = make_collection({f"a{n}": "" for n in range(8)} | {"x": ""} | number, **settings)
    assert old.p != new.p
    tables = [
        {name: np.full(6000, value) for name in collection.attributes}
        for collection, value in ((old, 1), (new, 0))
    ]
    messages = [
        line
        for collection, table in zip((old, new), tables, strict=True)
        for line in generate_reports(population.from_table(collection, table))
    ]
    *_, x, n = make_reader(make_app(old, new), messages)("estimates", confidence=HIGH_CONFIDENCE)[
        "estimates"
    ]
    assert x["low"] <= 0.5 <= x["high"] < x["low"] + 0.2
    assert n["low"] <= 0.5 <= n["high"] < n["low"] + 0.7
    assert x["devices"] == pytest.approx(12_000, rel=0.1)  # 6 standard deviations.


def compute_pair_probabilities(collection, joint):
    """Derive each randomized pair's probability from the mechanism, not from the estimator."""
    p = collection.p
    if collection.groups[0].mechanism.shared:
        return p * np.array(joint) + (1 - p) / 4
    transition = [[(1 + p) / 2 if a == b else (1 - p) / 2 for a in (1, 0)] for b in (1, 0)]
    return np.kron(transition, transition) @ joint


@pytest.mark.parametrize("privacy", [{"p": 0.6}, {"epsilon": 2}])
@pytest.mark.parametrize("joint", [(0.002, 0.098, 0.1, 0.8), (0.5, 0, 0, 0.5)])
def test_crosstab_recovers_joint_rates(privacy, joint):
    collection = make_collection(4, **privacy)
    n = np.rint(compute_pair_probabilities(collection, joint) * 1e9).astype(int).tolist()
    result = estimate_crosstab(["a000", "a001"], [PairCounts(collection, 1, n)], 0.95)
    assert [row.unbiased for row in result.joint] == pytest.approx(joint, abs=1e-8)
    b_given_a = result.conditional[0]
    assert b_given_a.low <= joint[0] / (joint[0] + joint[1]) <= b_given_a.high
    assert b_given_a.high - b_given_a.low < 0.002


@pytest.mark.parametrize(("privacy", "n"), [({"p": 0.75}, 2000), ({"epsilon": 3}, 30)])
def test_crosstab_intervals_cover(privacy, n):
    """Seeded. With random seeds the false-failure rate is under 1e-6."""
    collection, joint = make_collection(2, **privacy), (0.05, 0.25, 0.3, 0.4)
    samples = (
        np.random.default_rng(1)
        .multinomial(n, compute_pair_probabilities(collection, joint), 100)
        .tolist()
    )
    truths = [*joint, 0.05 / 0.3, 0.3 / 0.7, 0.05 / 0.35, 0.25 / 0.65]
    covered_counts = np.zeros(8)
    for sample in samples:
        result = estimate_crosstab(["a000", "a001"], [PairCounts(collection, 1, sample)], 0.95)
        pairs = zip(result.joint + result.conditional, truths, strict=True)
        covered_counts += [row.low <= truth <= row.high for row, truth in pairs]
    assert covered_counts.min() >= binom.ppf(FALSE_FAILURE_RATE / 8, 100, 0.95)


@pytest.mark.parametrize("privacy", [Odds("p", 0.75), Odds("epsilon", 8)])
@pytest.mark.slow
def test_crosstab_matches_real_joint_rates(make_app, make_reader, data, privacy):
    dataset = population.from_csv(data / "msweb.csv.gz", privacy)
    get = make_reader(make_app(dataset.collection), generate_reports(dataset))
    for pair in ("free_downloads,internet_explorer", "support_desktop,isapi", "regwiz,games"):
        a, b = (dataset.codes[name] for name in pair.split(","))
        result = get("crosstab", attributes=pair, confidence=HIGH_CONFIDENCE)
        for row, (first, second) in zip(result["joint"], OUTCOMES, strict=True):
            assert row["low"] <= np.mean((a == first) & (b == second)) <= row["high"]
            assert row["high"] - row["low"] < 0.13


def test_crosstab_reads_pair_counts_from_database(make_app, make_reader, db):
    collection = make_collection(12, p=0.5, segments={"os": ["a", "b"]})
    zeros = dict.fromkeys(collection.attributes, 0)
    pairs = {(1, 1): 1, (1, 0): 2, (0, 1): 3, (0, 0): 4}
    messages = [
        make_report(collection, zeros | {"a000": a, "a010": b}, segments={"os": os})
        for ((a, b), n), os in product(pairs.items(), "ab")
        for _ in range(n)
    ]
    result = make_reader(make_app(collection, db=db), messages)(
        "crosstab", attributes="a000,a010", os="a"
    )
    expected = estimate_crosstab(
        ["a000", "a010"], [PairCounts(collection, 1, list(pairs.values()))], 0.95
    )
    assert result == msgspec.to_builtins(expected) | {"meaning": "share of devices"}


def test_crosstab_requires_two_answers_per_report(make_app, make_reader):
    collection = make_collection(4, epsilon=1)
    result = make_reader(make_app(collection), [make_report(collection)])(
        "crosstab", attributes="a000,a001"
    )
    assert "k = 1" in result["error"]


@pytest.mark.parametrize("rates", [(0, 0), (0.01, 0.01), (0.5, 0.5), (0.1, 0.4), (1, 0)])
@pytest.mark.parametrize("sizes", [(10, 10), (15, 150)])
def test_difference_interval_covers(rates, sizes):
    """Summed exactly over every pair of outcomes."""
    collection, sides = make_collection(1, p=0.75), []
    for rate, n in zip(rates, sizes, strict=True):
        yes = np.arange(n + 1)
        counts = ReportCounts.from_table(collection, np.stack([n - yes, yes], axis=1))
        unclipped = estimate_attributes(collection.attributes, [counts], n + 1, for_comparison=True)
        result = build_estimate_rows(unclipped, [{}] * (n + 1))
        sides.append(zip(result, binom.pmf(yes, n, 0.125 + 0.75 * rate), strict=True))
    covered = 0
    for (row, probability), (versus, versus_probability) in product(*sides):
        low, high = Difference(row, versus).interval
        is_covered = low - 1e-12 <= rates[0] - rates[1] <= high + 1e-12
        covered += probability * versus_probability * is_covered
    assert covered >= 0.95


def test_compare_returns_verdict(make_app, make_reader):
    collection = make_collection(["x"], epsilon=2, budget=48, **MONTHLY)
    yes_counts = {0: 20, 1: 21, 2: 60}
    messages = [
        make_report(collection, {"x": int(n < s)}, p)
        for p, s in yes_counts.items()
        for n in range(100)
    ]
    get = make_reader(make_app(collection), messages)

    def get_verdict(month, versus):
        query = {"from": month, "to": month, "versus_from": versus, "versus_to": versus}
        result = get("compare", **query)
        return result.get("error") or result["comparisons"][0]["verdict"]

    assert get_verdict("2027-02", "2027-01") == "no clear change"
    assert get_verdict("2027-03", "2027-01") == "higher"
    assert get_verdict("2027-01", "2027-03") == "lower"
    assert get_verdict("2027-04", "2027-01") == "no reports"
    assert "do not overlap" in get_verdict("2027-01", "2027-01")
