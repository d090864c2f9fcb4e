"""Accuracy in DAP mode, through the real estimator and the leader's batching rule.

A margin here is a mean of 2,000 half-widths, which varies by under 0.1% of itself. Each
coverage bound has a false-failure rate under 1e-6, even if all rows are perfectly correlated.
"""

import math

import pandas as pd
import pytest
from support.simulations import compute_z_threshold, run_json_command

from benchmarks.sections import small_apps
from client_sdk import Collection
from simulations import plan, with_helper
from simulations.planning import settings
from simulations.trials import counts

TRIAL_COUNT = 2000
MIN_COVERAGE = 0.95 - compute_z_threshold(3) * math.sqrt(0.05 * 0.95 / TRIAL_COUNT)


def assert_margin_is_met(collection, device_count, max_points, attribute):
    """The plan's margin, and the mean of simulated intervals that cover, are both within target."""
    groups = plan(collection, devices=device_count).groups
    [planned] = [group["margin"] for group in groups if attribute in group["attributes"]]
    result = small_apps.measure_intervals(collection, device_count, TRIAL_COUNT)
    [row] = [row for row in result.get_attribute_rows() if row["attribute"] == attribute]
    assert round(100 * max(planned, row["margin"]), 2) <= max_points
    assert row["margin"] == pytest.approx(planned, rel=0.05) and row["coverage"] > MIN_COVERAGE


@pytest.mark.parametrize(("device_count", "max_points"), [(1000, 6.2), (10_000, 1.25)])
def test_margin_of_sixteen_questions(device_count, max_points):
    collection = with_helper(small_apps.SIXTEEN_QUESTION_COLLECTION)
    assert_margin_is_met(collection, device_count, max_points, "a000")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("period", "device_count", "max_points"), [("month", 1550, 5.6), ("quarter", 2200, 3.2)]
)
def test_margin_of_nested_tool(data, period, device_count, max_points):
    collection = Collection.load(data.parent / "cases" / "nested-tool.toml")
    collection = settings.replace_settings(collection, period=period)
    assert_margin_is_met(collection, device_count, max_points, "commands")


def test_example_tool_has_a_useful_margin():
    options = ["--collection", small_apps.EXAMPLE_TOOL_PATH, "--users", 3000, "--helper"]
    assert run_json_command("plan", *options)["margin"] < 0.065
    assert run_json_command("plan", *options, "--period", "quarter")["margin"] < 0.045


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "min_gain"), [(1, 2), (4, 7)])
def test_max_labels_lowers_squared_error_on_real_baskets(data, epsilon, min_gain):
    """Each error is a mean of 16,900 squares, so the gain varies by 2% of itself."""
    baskets = pd.read_csv(data / "groceries.csv.gz")["items"]
    unbounded, bounded = (
        small_apps.measure_label_error(baskets, epsilon, max_labels, 100).value
        for max_labels in (None, 12)
    )
    assert unbounded / bounded > min_gain


def test_coverage_detects_unmodeled_batch_noise(monkeypatch):
    monkeypatch.setattr(counts, "SERVER_COUNT", 4)
    collection = with_helper(small_apps.SIXTEEN_QUESTION_COLLECTION)
    assert small_apps.measure_intervals(collection, 2000, TRIAL_COUNT).coverage < MIN_COVERAGE


@pytest.mark.slow
def test_cli_margin_across_releases():
    margin, coverage = small_apps.measure_across_releases(8000, TRIAL_COUNT)
    assert margin < 0.028 and coverage > MIN_COVERAGE


def test_dap_has_fifty_times_less_squared_error_on_real_survey(data):
    dap, local = small_apps.measure_survey(pd.read_csv(data / "nltcs.csv.gz"), TRIAL_COUNT)
    assert (local.theory / dap.theory) ** 2 > 50 and dap.coverage > MIN_COVERAGE
    for result in (dap, local):  # Each is over 32,000 errors, so 3% is six deviations.
        assert result.error == pytest.approx(result.theory, rel=0.03)


def test_dap_poisoning_shift_is_one_point_instead_of_25():
    assert small_apps.measure_poisoning_shift(with_helper(small_apps.NOTES_COLLECTION)) < 0.015
    assert round(100 * small_apps.measure_poisoning_shift(small_apps.NOTES_COLLECTION)) == 25
