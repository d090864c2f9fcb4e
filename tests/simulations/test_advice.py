import math
import re

import numpy as np
import pytest
from support.common import make_collection, write_toml
from support.simulations import (
    HOME,
    LABELS,
    THEME,
    TOOL_ATTRIBUTES,
    make_paced_settings,
    run_command,
    run_json_command,
)

from aggregator.errors import InputError
from aggregator.estimation.estimator import ReportCounts, estimate_attributes
from aggregator.presentation import DisplayEstimate
from benchmarks.sections.small_apps import make_cli_collection
from simulations import Odds, made_up, plan, simulate, with_helper
from simulations.planning import settings
from simulations.planning.arrivals import predict_batch_sizes

CLI_COLLECTION = settings.replace_settings(make_cli_collection(), budget=16)


def simulate_margin(collection, devices):
    population, odds = made_up(collection, 5000, seed=1), [settings.get_privacy_setting(collection)]
    return simulate(population, odds, devices=devices, trials=200, seed=1).results[0].margin


def test_weights_cut_cli_margin_by_30_percent():
    """Simulated margins are means of 200 half-widths, and vary by under 1% of themselves."""
    result = plan(CLI_COLLECTION, devices=8000)
    weights = result.weights["weights"]
    assert weights.keys() == CLI_COLLECTION.attributes.keys() and max(weights.values()) < 20
    weighted = settings.with_weights(CLI_COLLECTION, weights)
    assert result.weights["margin"] == plan(weighted, devices=8000).margin < 0.7 * result.margin
    assert simulate_margin(weighted, 8000) < 0.7 * simulate_margin(CLI_COLLECTION, 8000)
    assert weighted.epsilon == CLI_COLLECTION.epsilon
    assert plan(weighted, devices=8000).weights is None


def test_weights_are_shared_by_yes_no_attributes():
    attributes = {f"a{number}": "A" for number in range(40)} | {"x": THEME, "y": THEME}
    weights = plan(make_collection(attributes, epsilon=2), devices=9000).weights["weights"]
    assert len({weights[f"a{number}"] for number in range(40)}) == 1 and weights["a0"] > 1


@pytest.mark.parametrize(
    "collection",
    [
        make_collection(4),
        make_collection({"x": THEME, "y": THEME}, epsilon=2),
        make_collection(TOOL_ATTRIBUTES, epsilon=30),
    ],
)
def test_weights_are_omitted_when_they_gain_nothing(collection):
    assert plan(collection, devices=9000).weights is None


def test_warning_matches_dashboard_suppression():
    collection, verdicts = make_collection(1, p=0.5), set()
    for devices in range(95, 106):
        [actual] = estimate_attributes(
            collection.attributes, [ReportCounts.from_table(collection, np.array([[devices, 0]]))]
        )
        noise = actual.noise.item()
        is_suppressed = bool(DisplayEstimate(reports=devices, noise=noise).suppression_reason)
        assert bool(plan(collection, devices=devices, rate=0.01).withheld) == is_suppressed
        verdicts.add(is_suppressed)
    assert verdicts == {True, False}


def test_remedies_state_correct_margins():
    result = plan(CLI_COLLECTION, devices=8000)
    assert result.withheld == ["flags"]
    remedies = {remedy["change"]: remedy for remedy in result.remedies}
    assert remedies.keys() >= {"weights", "pool", "reports", "choice", "fewer", "helper", "devices"}
    months, devices = (
        int(re.search(r"[\d,]+", remedies[key]["words"])[0].replace(",", ""))
        for key in ("pool", "devices")
    )
    tables = settings.get_attribute_tables(CLI_COLLECTION)
    for name in ("commands", "flags"):
        tables[name] = {"choices": tables[name]["any_of"], "keep": "random"}
    for change, collection, count in [
        ("pool", CLI_COLLECTION, 8000 * months),
        ("choice", settings.replace_settings(CLI_COLLECTION, attributes=tables), 8000),
        ("helper", with_helper(CLI_COLLECTION), 8000),
        ("devices", CLI_COLLECTION, devices),
    ]:
        stated_margin = remedies[change]["margin"]
        assert plan(collection, devices=count).margin == pytest.approx(stated_margin, 1e-3)
        assert stated_margin <= 0.1
    fewer_reports = settings.replace_settings(CLI_COLLECTION, epsilon=8)
    assert remedies["reports"]["margin"] == plan(fewer_reports, devices=8000).margin


def test_remedies_hold_when_applied_literally(tmp_path):
    collection = make_collection({"a": {"weight": 3}, "theme": THEME, "home": HOME}, epsilon=2)
    remedies = {remedy["change"]: remedy for remedy in plan(collection, devices=200).remedies}
    stated_weights = {
        name: int(n) for name, n in re.findall(r"(\w+) (\d+)[,)]", remedies["weights"]["words"])
    }
    applied = settings.with_weights(collection, {"a": 3} | stated_weights)
    assert plan(applied, devices=200).margin == remedies["weights"]["margin"]
    assert "only 1 of the 3" in remedies["fewer"]["words"]
    for name, table in settings.get_attribute_tables(collection).items():
        reduced = settings.replace_settings(collection, attributes={name: table})
        assert plan(reduced, devices=200).margin <= remedies["fewer"]["margin"]
    path = write_toml(tmp_path / "a.toml", make_collection({"a": {"weight": 3}}, epsilon=2))
    assert "or `weight`" in run_command("plan", "--collection", path, "--devices", 200, "--helper")


def test_plan_reports_exceeded_budget():
    arguments = "--devices", 100_000, "--margin", 0.03, "--months", 24, "--attributes", 16
    assert "budget of 7.34, more than your 4." in run_command("plan", *arguments, "--budget", 4)


def test_unattainable_margin_gets_remedies_and_no_setting(tmp_path):
    path = write_toml(tmp_path / "tool.toml", CLI_COLLECTION)
    text = run_command("plan", "--collection", path, "--devices", 8000, "--margin", 0.05, status=1)
    assert all(part in text for part in ("Pooling", 'keep = "random"', "Asking only", "helper"))
    assert re.findall(r"(?:epsilon|ε) = ([\d.]+)", text) == ["4", "8"]
    text = run_command("plan", "--collection", path, "--devices", 8000)
    assert "would suppress the rows of flags" in text and "suggested weight" in text


def test_dap_variant_is_omitted_if_infeasible():
    collection = make_collection({"a": "A", "home": HOME}, **make_paced_settings(2.0, 4))
    expected = plan(with_helper(collection), devices=5000).margin
    assert plan(collection, devices=5000).helper["margin"] == expected
    assert plan(collection, devices=99).helper is None
    too_long = make_collection(dict.fromkeys("abc", HOME), epsilon=1)
    assert plan(too_long, devices=5000).helper is None


def test_improvements_hold_when_applied_literally():
    gaussian = with_helper(settings.replace_settings(make_cli_collection(), ends="2002-12-31"))
    collection = settings.replace_helper_settings(gaussian, noise="laplace")
    tables = settings.get_attribute_tables(collection)
    for name in ("commands", "flags"):
        tables[name]["max_labels"] = 8
    changes = {
        "max_labels": {"attributes": tables},
        "noise": {"helper": gaussian.to_dict()["helper"]},
        "quarter": {"period": "quarter"},
        "lifetime": {"ends": "2001-12-31"},
    }
    changes["combined"] = {
        key: value for change in changes.values() for key, value in change.items()
    }
    result = plan(collection, devices=2000)
    remedies = {remedy["change"]: remedy for remedy in result.remedies}
    assert not result.withheld and remedies.keys() == changes.keys()
    for name, change in changes.items():
        variant = settings.replace_settings(collection, **change)
        assert plan(variant, devices=2000).margin == remedies[name]["margin"] < 0.9 * result.margin
    assert "max_labels = 8 on commands" in remedies["max_labels"]["words"]
    assert plan(collection, devices=10**6).remedies == []  # Sampling error then dominates.


def test_gaussian_noise_is_not_advised_for_janus():
    collection = with_helper(make_cli_collection())
    collection = settings.replace_helper_settings(collection, noise="laplace", task_per_period=True)
    assert "noise" not in {remedy["change"] for remedy in plan(collection, devices=2000).remedies}


@pytest.mark.parametrize(("budget", "sigma", "margin"), [(1, 113.2, 3.7), (8, 16.2, 1.2)])
def test_dap_margin_includes_aggregate_noise(budget, sigma, margin):
    options = ["--attributes", 16, "--months", 24, "--devices", 10_000]
    actual = run_json_command("plan", "--helper", "--epsilon", budget, *options)
    assert (actual["epsilon"], actual["p"], actual["helper"]["batches"]) == (budget, 0.9, 1)
    assert round(actual["helper"]["scale"], 1) == sigma
    assert round(100 * actual["margin"], 1) == margin


def test_dap_plan_directions_are_inverses():
    collection = with_helper(make_collection(TOOL_ATTRIBUTES, **make_paced_settings(1.0, 3)), p=0.8)
    margin = plan(collection, devices=6000).margin
    assert plan(collection, margin=margin).devices == 6000
    result = plan(with_helper(collection, 1), devices=6000, margin=margin)
    assert result.lines == "p = 0.8\nbudget = 3.0"
    with pytest.raises(InputError, match="no setting that still protects users"):
        plan(collection, devices=6000, margin=margin / 5)


def test_spare_label_count_keeps_the_task():
    collection = with_helper(make_collection({"x": LABELS}, **make_paced_settings(1.0, 3)))
    helper = plan(collection, devices=6000).helper
    assert helper["room"] == {"x": 9} and helper["margin_in_two_tasks"] > 1.2 * helper["margin"]
    for appended_count, keeps_task in ((9, True), (10, False)):
        labels = {"any_of": [*LABELS["any_of"], *map(str, range(appended_count))]}
        release = settings.replace_settings(collection, attributes={"x": labels})
        assert (release.task.id == collection.task.id) == keeps_task


def test_split_by_single_listed_version_allows_for_next_release():
    single, double = (
        plan(with_helper(make_collection(4, segments={"version": versions})), devices=3000)
        for versions in (["1.2"], ["1.2", "1.3"])
    )
    assert single.helper["margin_if_split"] == double.helper["margin_if_split"]
    assert single.helper["margin_if_split"]["version"] > single.margin


def test_long_version_list_is_planned_as_the_versions_in_use():
    four, many = (
        plan(with_helper(make_collection(4, segments={"version": versions})), devices=1500)
        for versions in ([f"1.{minor}" for minor in range(count)] for count in (4, 24))
    )
    assert many.helper["margin_if_split"] == four.helper["margin_if_split"]
    assert many.helper["margin_if_split"]["version"] > many.margin


def test_split_gives_each_partition_its_own_batches():
    unsplit = with_helper(
        make_collection(4, segments={"os": list("abc")}, **make_paced_settings(1.0, 1))
    )
    split = settings.replace_settings(
        unsplit, helper=unsplit.to_dict()["helper"] | {"split": ["os"]}
    )
    result, part = plan(split, devices=9000), plan(unsplit, devices=3000).margin
    assert plan(unsplit, devices=9000).splits == [] and result.helper["batches"] == 3
    assert result.splits[0]["margin"] == pytest.approx(part) == result.margin * math.sqrt(3)
    assert plan(split, devices=600).splits[0]["margin"] is None
    assert plan(unsplit, devices=9000).helper["margin_if_split"] == {"os": result.margin}
    assert plan(unsplit, devices=250).helper["margin_if_split"] == {"os": None}


def test_predict_batch_sizes_follows_batching_rule():
    monthly = with_helper(make_collection(**make_paced_settings(8.0, 1))).get_task()
    assert [predict_batch_sizes(monthly, n) for n in (99, 155, 3100)] == [(), (155,), (3100,)]
    assert predict_batch_sizes(monthly, 310_000) == (61_250, 248_750)  # 7/8 of the first week.
    once = with_helper(Odds("p", 0.5).build_collection("a")).get_task()
    assert predict_batch_sizes(once, 3100) == (100, 300, 1200, 1500)


def test_dap_plan_gives_settlement_date(tmp_path):
    path = write_toml(tmp_path / "a.toml", make_collection(**make_paced_settings(2.0, 4)))
    text = run_command("plan", "--collection", path, "--devices", 2000, "--helper")
    assert "closes 31 days after it ends: for 2027-01, on 2027-03-04." in text
    text = run_command("plan", "--months", 12, "--devices", 2000, "--helper")
    assert "closes 31 days after it ends." in text
