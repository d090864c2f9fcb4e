"""Estimates from DAP aggregates, to which both aggregators have added noise."""

import numpy as np
import pytest
from scipy.signal import fftconvolve
from scipy.stats import binom
from support.common import MONTHLY, make_collection
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.leader import JANUARY_TIMESTAMP, NO_NOISE, ManualLeader, make_uploads, run_local_helper
from support.simulations import run_command

from aggregator.estimation.estimator import BatchAggregates, estimate_attributes
from aggregator.inference.error_models import AggregateNoiseModel, ErrorModel
from client_sdk import protocol


def compute_total_distribution(collection, batch_count, count_probabilities):
    """Return the exact distribution of an entry's total, given that of its count without noise."""
    scale = float(collection.task.noise.scale)
    max_noise = int(30 * scale) + 1
    noise_pmf = np.exp(-abs(np.arange(-max_noise, max_noise + 1)) / scale)
    probabilities = count_probabilities
    for _ in range(2 * batch_count):
        probabilities = fftconvolve(probabilities, noise_pmf / noise_pmf.sum())
    totals = np.arange(len(probabilities)) - 2 * batch_count * max_noise
    return totals[probabilities > 1e-14], probabilities[probabilities > 1e-14]


def estimate_each_total(collection, n, batch_count, totals):
    """Estimate one group per total. Batches are summed, so the first holds the whole total."""
    table = np.zeros((batch_count, len(totals), 1), int)
    table[0, :, 0] = totals
    groups = np.tile(np.arange(len(totals)), batch_count)
    part = BatchAggregates(
        {collection: np.full(len(groups), n // batch_count)}, table.reshape(-1, 1), groups
    )
    return estimate_attributes(collection.attributes, [part], len(totals))[0]


def enumerate_outcomes(budget, n, batch_count, rate):
    collection = make_dap_collection(1, p=0.9, budget=budget, **MONTHLY)
    count_probabilities = binom.pmf(np.arange(n + 1), n, 0.05 + 0.9 * rate)
    totals, probabilities = compute_total_distribution(collection, batch_count, count_probabilities)
    result = estimate_each_total(collection, n, batch_count, totals)
    return (
        result,
        probabilities,
        probabilities @ ((result.low <= rate) & (rate <= result.high))[:, 0],
    )


@pytest.mark.parametrize("budget", [0.3, 2, 50])
@pytest.mark.parametrize(("n", "batch_count"), [(100, 1), (1000, 1), (1200, 6)])
@pytest.mark.parametrize("rate", [0, 0.1, 0.5])
def test_aggregate_estimates_are_unbiased_covering_and_not_suspect(budget, n, batch_count, rate):
    result, probabilities, covered = enumerate_outcomes(budget, n, batch_count, rate)
    assert probabilities @ result.unbiased[:, 0] == pytest.approx(rate, abs=1e-6)
    assert covered >= 0.95 and probabilities @ result.suspect[:, 0] < 1e-8
    stddev = np.sqrt(probabilities @ (result.unbiased[:, 0] - rate) ** 2)
    assert probabilities @ result.stderr[:, 0] == pytest.approx(stddev, rel=0.1)
    assert probabilities @ result.noise[:, 0] >= 0.999 * stddev


def test_coverage_check_detects_wrong_noise_model(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "client_sdk.privacy.aggregate_noise.DiscreteLaplaceNoise.get_critical_value",
            lambda self, draws, confidence: 1.96 + 4.2 * (confidence > 0.99),
        )
        result, probabilities, covered = enumerate_outcomes(0.3, 1000, 1, 0.5)
        assert covered < 0.95 and probabilities @ result.suspect[:, 0] > 1e-8
    monkeypatch.setattr(AggregateNoiseModel, "compute_bound", ErrorModel.compute_bound)
    assert enumerate_outcomes(2, 1000, 1, 0.5)[2] < 0.9


def test_margin_at_ten_thousand_devices():
    collection = make_dap_collection(16, p=0.9, **MONTHLY)
    part = BatchAggregates({collection: np.full(2, 5000)}, np.full((2, 16), 2500), np.zeros(2, int))
    result = estimate_attributes(collection.attributes, [part])[0]
    assert (result.high - result.low).item() / 2 == pytest.approx(0.015, abs=0.0003)


def test_totals_beyond_noise_are_suspect():
    collection = make_dap_collection(1, p=0.9, **MONTHLY)
    result = estimate_each_total(collection, 10_000, 1, np.array([0, 500, 9500, 10_000]))
    assert result.suspect[:, 0].tolist() == [True, False, False, True]


def test_batch_with_grown_list_estimates_labels_and_choices():
    """One batch holds 9,000 reports from before a release that added "b", and 1,000 from after."""
    old, new = (
        make_dap_collection(
            {"used": {"any_of": listed}, "v": {"choices": listed}}, p=0.9, **MONTHLY
        )
        for listed in (["a"], ["a", "b"])
    )
    assert old.task.id == new.task.id
    rng, trial_count, totals = np.random.default_rng(1), 2000, np.zeros((2000, 32), int)
    totals[:, :16] = rng.binomial(10_000, 0.05, (trial_count, 16))
    totals[:, 2] = rng.binomial(9600, 0.05, trial_count) + rng.binomial(400, 0.95, trial_count)
    symbol_probabilities = 0.1 / 16 + 0.9 * np.array([0.94, 0, 0.06, *[0] * 13])
    totals[:, 16:] = rng.multinomial(10_000, symbol_probabilities, trial_count)
    draws = rng.geometric(-np.expm1(-1 / float(new.task.noise.scale)), (4, trial_count, 32))
    totals += draws[:2].sum(axis=0) - draws[2:].sum(axis=0)
    reports = {old: np.full(trial_count, 9000), new: np.full(trial_count, 1000)}
    used, v = estimate_attributes(
        new.attributes, [BatchAggregates(reports, totals, np.arange(trial_count))], trial_count
    )
    assert used.reports[0].tolist() == [10_000, 1000, 10_000] and v.reports[0, 1] == 10_000
    # Seeded. With random seeds the false-failure rate is under 1e-6.
    for result, truth in ((used, 0.4), (v, 0.06)):
        assert (
            abs(result.unbiased[:, 1].mean() - truth) < 5.3 * result.stderr[0, 1] / trial_count**0.5
        )
        covered = (result.low[:, 1] <= truth) & (truth <= result.high[:, 1])
        assert covered.sum() >= binom.ppf(1e-7, trial_count, 0.95)


def test_api_and_show_read_batches(make_app, make_reader, tmp_path):
    with run_local_helper(tmp_path / "helper.db") as helper:
        table = make_dap_collection(
            2, helper.url, **NO_NOISE, segments={"os": ["a", "b", "c"], "v": ["1"]}
        ).to_dict()
        table["helper"]["split"] = ["os"]
        collection = make_collection(**table)
        leader = ManualLeader(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))

        def upload_reports(count, os, vector):
            leader.upload(make_uploads(collection, count, vector, segments={"os": os, "v": "1"}))

        for item in ((180, "a", [1, 0]), (120, "a", [0, 1]), (60, "b", [1, 1]), (40, "c", [0, 0])):
            upload_reports(*item)
        assert leader.collect()["batches"] == 2
        upload_reports(30, "c", [1, 1])
    get = make_reader(leader.app)

    def get_rows(**query):
        rows = get("estimates", attributes="a000", **query)["estimates"]
        return [(row.get("os"), row["reports"], row["partly_pooled"]) for row in rows]

    assert get_rows() == [(None, 400, False)]
    assert get_rows(by="os") == [("a", 300, False), ("pooled", 100, False)]
    assert get_rows(os="b") == [(None, 0, True)] and get_rows(os=["a", "c"]) == [(None, 300, True)]
    assert get_rows(os="pooled") == [(None, 100, False)]
    first, _, a, *_ = get("estimates")["estimates"]
    assert first["unbiased"] == pytest.approx((240 / 400 - 0.125) / 0.75) and first["provisional"]
    assert (a["value"], a["reports"], a["estimate"]) == ("a", 430, 300 / 430)
    assert get_rows(revision="pooled") == [(None, 0, False)]
    assert "`split`" in get("estimates", by="v")["error"]
    assert get("estimates", by="v", attributes="os")["estimates"][0]["v"] == "1"
    assert "no crosstab" in get("crosstab", attributes="a000,a001")["error"]
    [row] = get("devices")["devices"]
    assert (row["reports"], row["waiting"], row["late"]) == (430, 30, 0)
    output = run_command("show", "app", "--db", tmp_path / "twocoins.db", "--by", "os")
    assert "pooled a000" in output and "counted with the helper: 30 reports" in output


def test_heard_counts_only_aggregated_reports(make_app, make_reader, tmp_path):
    with run_local_helper(tmp_path / "helper.db") as helper:
        collection = make_dap_collection(
            1, helper.url, headcount=True, segments={"os": ["a", "b"]}, **MONTHLY
        )
        leader = ManualLeader(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
        leader.upload(
            make_uploads(collection, 100, timestamp=JANUARY_TIMESTAMP, segments={"os": "a"})
        )
        assert leader.collect()["counted"] == 100
        leader.upload(
            make_uploads(collection, 20, timestamp=JANUARY_TIMESTAMP, segments={"os": "b"})
        )
    headcounts = [
        protocol.build_headcount_request(collection, 0, {"os": os}).body.decode()
        for os in "a" * 160 + "b" * 40
    ]
    get = make_reader(leader.app, headcounts)
    [row] = get("devices")["devices"]
    assert (row["reports"], row["late"], row["heard"]) == (120, 20, 0.5)
    assert [row["heard"] for row in get("devices", by="os")["devices"]] == [None, None]
