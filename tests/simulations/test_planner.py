import math

import numpy as np
import pytest
from support.common import make_collection
from support.simulations import (
    COUNTRY,
    HOME,
    LABELS,
    RATING,
    STARS,
    SURVEY_ATTRIBUTES,
    THEME,
    TOOL_ATTRIBUTES,
    compute_z_threshold,
    make_paced_settings,
)

from aggregator.errors import InputError
from simulations import Odds, from_table, plan, simulate, with_helper
from simulations.planning import settings
from simulations.planning.margins import Z_95, compute_margin


def test_plan_textbook_case():
    result = plan(Odds("p", 0.75), devices=10_000)
    assert round(result.margin, 4) == 0.0131
    assert (result.p, round(result.epsilon, 4), result.lines) == (0.75, 1.9459, "p = 0.75")
    assert result.belief_after_answer == pytest.approx(0.7 / (0.7 + 0.9))
    assert result.detectable_change == pytest.approx(2.8016 * math.sqrt(2) / 150, rel=1e-4)
    assert result.laplace_margin == pytest.approx(0.0098, rel=1e-3)


@pytest.mark.parametrize("rate", [None, 0.02])
@pytest.mark.parametrize("devices", [300, 10_000, 10**9])
@pytest.mark.parametrize("attributes", [1, 16])
@pytest.mark.parametrize("odds", [Odds("p", 0.75), Odds("p", 0.05), Odds("epsilon", 2.0)])
def test_plan_directions_are_inverses(odds, attributes, devices, rate):
    arguments = {"attributes": attributes, "rate": rate}
    margin = plan(odds, devices=devices, **arguments).margin
    if margin < 1:
        assert plan(odds, margin=margin, **arguments).devices == devices
        if (odds.value, attributes) == (0.75, 16):
            return  # That costs ε = 31, which a plan never recommends.
        actual = plan(devices=devices, margin=margin, **arguments).settings
        assert {item["key"]: item["value"] for item in actual}[odds.key] == odds.value
    else:
        assert (odds, devices) == (Odds("p", 0.05), 300)


@pytest.mark.parametrize(
    "attributes", [{"home": HOME}, {"rating": RATING}, SURVEY_ATTRIBUTES, TOOL_ATTRIBUTES]
)
def test_plan_directions_are_inverses_for_every_type_and_keep_pacing(attributes):
    collection = make_collection(attributes, **make_paced_settings(3.0, 5))
    margin = plan(collection, devices=200_000).margin
    assert plan(collection, margin=margin).devices == 200_000
    actual = plan(
        make_collection(attributes, **make_paced_settings(1.0, 5)), devices=200_000, margin=margin
    )
    # Just under 3, a text has one bucket fewer, which suits the worst rate.
    assert 2.9 < actual.epsilon <= 3 and actual.margin <= margin * (1 + 1e-9)
    assert actual.lines == f"epsilon = {actual.epsilon}\nbudget = {round(5 * actual.epsilon, 2)}"
    assert actual.collection.schedule.window_count == 5


BALANCED_VALUES = [0, 1]
GRID = [
    (make_collection(1), BALANCED_VALUES, None),
    (make_collection(3, p=0.2), BALANCED_VALUES, None),
    (make_collection(1), [1] + [0] * 19, 0.05),
    (make_collection(16, epsilon=2), BALANCED_VALUES, None),
    (make_collection(16, epsilon=8), [1] + [0] * 9, 0.1),
    (make_collection(4, **make_paced_settings(2.0, 4)), BALANCED_VALUES, None),
    # Windows of 5 months, and one of 4.
    (make_collection(2, **make_paced_settings(1.0, 5)), BALANCED_VALUES, None),
    (make_collection({"x": THEME}, epsilon=2), ["dark", "auto"], 0.5),
    (
        make_collection({"x": THEME, "y": THEME}, **make_paced_settings(1.0, 3)),
        ["dark", "auto"],
        0.5,
    ),
    (make_collection({"x": RATING}, epsilon=1), [-10, 10], None),
    (make_collection({"x": RATING}, **make_paced_settings(4.0, 2)), [-10, 10], None),
    (make_collection({"x": {"choices": list("abcdef")}}, epsilon=0.5), ["a", "b"], 0.5),
    (make_collection({"x": LABELS}, **make_paced_settings(4.0, 2)), ["label0", ""], None),
    (make_collection({"x": STARS, "y": STARS | {"weight": 3}}, epsilon=2), [0, 10], None),
    (with_helper(make_collection(2, **make_paced_settings(0.1, 1))), BALANCED_VALUES, None),
]


@pytest.mark.parametrize(("collection", "values", "rate"), GRID)
@pytest.mark.slow
def test_planned_margin_is_within_5_percent_of_simulated(collection, values, rate):
    trials, devices = 12_000, 400_000
    assert compute_z_threshold(len(GRID)) * math.sqrt(0.5 / trials) < 0.04
    population = from_table(collection, dict.fromkeys(collection.attributes, values))
    odds = [settings.get_privacy_setting(collection)]
    (result,) = simulate(population, odds, devices=devices, trials=trials, seed=1).results
    first = result.attributes[0]
    measured = Z_95 * math.sqrt(np.mean(first.errors[:, first.estimand.true_values.argmax()] ** 2))
    planned = plan(collection, devices=devices, rate=rate).margin
    assert measured == pytest.approx(planned, rel=0.05)
    assert result.margin == pytest.approx(planned, rel=0.05)


@pytest.mark.slow
def test_planned_text_margin_matches_estimator():
    collection = make_collection({"home": {"text": True, "candidates": ["rare"]}}, epsilon=1)
    population = from_table(collection, {"home": ["common"]})
    for devices in (50_000, 10**9):  # Sampling matters most, then collisions do.
        simulation = simulate(population, [Odds("epsilon", 1)], devices=devices, trials=30, seed=1)
        errors, high = simulation.results[0].attributes[0][1:4:2]
        planned = plan(collection, devices=devices, rate=0).margin
        assert np.median(high - errors) == pytest.approx(planned, rel=0.05)


def test_plan_offers_both_settings_and_not_the_derived_p():
    result = plan(devices=50_000, margin=0.02, attributes=16)
    offered_settings = [(row["key"], row["value"]) for row in result.settings]
    assert offered_settings == [("epsilon", 2.02), ("p", 0.22)]
    assert result.settings[1]["epsilon"] == pytest.approx(16 * math.log(1.22 / 0.78))
    assert (result.p, result.lines) == (None, "epsilon = 2.02")
    assert round(result.shared_coin_p, 2) == 0.62
    assert result.belief_after_answer == result.belief_after_report


def test_plan_never_recommends_weak_privacy():
    with pytest.raises(InputError, match="no setting that still protects users"):
        plan(devices=10_000, margin=0.0131, attributes=256)
    twelve_reports = make_collection(1, **make_paced_settings(1.0, 12))
    with pytest.raises(InputError, match="no setting that still protects users"):
        plan(twelve_reports, devices=2200, margin=0.033)  # It takes ε = 2.5, 12 times.


@pytest.mark.slow
def test_search_finds_setting_below_discontinuity():
    attributes = {f"a{number}": "A" for number in range(16)} | {"theme": THEME}
    margins = {
        step / 10: compute_margin(make_collection(attributes, epsilon=step / 10), 10**5)
        for step in range(60, 130)
    }
    assert margins[12.0] > margins[11.9]
    for margin in list(margins.values())[::4]:
        actual = plan(make_collection(attributes, epsilon=13), devices=10**5, margin=margin)
        assert actual.margin <= margin * (1 + 1e-9)
        assert actual.epsilon <= min(epsilon for epsilon in margins if margins[epsilon] <= margin)


def test_plan_divides_devices_among_segments():
    collection = make_collection(1, segments={"os": list("abcd"), "tier": list("xyz")})
    result = plan(collection, devices=10_000)
    variance_ratios = {row["by"]: (row["margin"] / result.margin) ** 2 for row in result.splits}
    assert variance_ratios == pytest.approx({"os": 4, "tier": 3, "os,tier": 12})


def test_unattainable_margin_names_remedy():
    required_count = plan(Odds("epsilon", 2.0), margin=0.01).devices
    with pytest.raises(
        InputError, match=f"(?s)no setting.* {required_count:,} devices would give ±1 "
    ):
        plan(devices=100, margin=0.01)
    with pytest.raises(InputError, match=r"hash collisions.* a billion give 0\.00884"):
        plan(make_collection({"home": HOME}, epsilon=1), margin=0.005)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": 100}, "give two"),
        ({"devices": 100, "users": 200, "margin": 0.1}, "not both"),
        *(({"users": 9, "margin": 0.5, "return_rate": r}, "return rate") for r in (0, 2, math.nan)),
        ({"privacy": Odds("p", 0.5), "devices": 100, "margin": 0.1}, "give two"),
        *(({"devices": n, "margin": 0.1}, "whole number") for n in (0, -1, 1.5, math.nan, 1e16)),
        *(({"devices": 9, "margin": m}, "margin must") for m in (0, 2, math.nan, math.inf)),
        *(({"devices": 9, "margin": 0.5, "rate": r}, "rate must") for r in (-1, 5, math.nan)),
        *(({"devices": 9, "margin": 0.5, "attributes": n}, "1 to 256") for n in (0, 257)),
        ({"privacy": Odds("p", 0.5), "margin": 1e-300}, "no number of devices"),
        ({"privacy": Odds("p", 1e-17), "devices": 5}, "so noisy"),
        ({"privacy": make_collection(), "devices": 5, "attributes": 3}, "drop --attributes"),
    ],
)
def test_plan_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        plan(**arguments)


def test_plan_handles_extreme_inputs():
    assert plan(Odds("p", 0.75), devices=1).margin == pytest.approx(Z_95 / 1.5)
    assert 0 < plan(devices=10**15, margin=0.9).epsilon < 1e-6
    wide = make_collection({"x": {"choices": list(map(str, range(1024)))}, "y": COUNTRY}, epsilon=1)
    assert plan(wide, devices=10**6, margin=0.01).margin == pytest.approx(0.01, rel=0.01)


def test_plan_users_excludes_those_who_never_return():
    monthly = make_collection(2, **make_paced_settings(2.0, 4))
    result = plan(monthly, users=3000)
    assert (result.users, result.devices) == (3000, 1500)
    assert result.margin == plan(monthly, devices=1500).margin
    assert plan(monthly, margin=result.margin).users == 3000
    assert plan(monthly, users=3000, return_rate=0.8).devices == 2400
    assert plan(settings.replace_settings(monthly, period="week"), users=3000).devices == 816
    assert plan(make_collection(2), users=3000).devices == 3000  # A `once` report needs no return.
