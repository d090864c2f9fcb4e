"""`plan` and `simulate` on event collections, and on other texts with a helper."""

import pytest
from scipy.stats import binom
from support.common import FALSE_FAILURE_RATE, write_toml
from support.simulations import THEME, run_command, run_json_command
from support.sketches import make_event_collection

from simulations import Odds, plan, simulate
from simulations.planning import settings

CRASHES = make_event_collection([])


def test_detectable_count_depends_on_noise_and_not_on_lifetime():
    def get_count(collection):
        return plan(collection, devices=1000).detectable_count

    assert get_count(CRASHES) <= 25
    assert (
        get_count(CRASHES)
        < get_count(settings.replace_helper_settings(CRASHES, noise="laplace"))
        <= 40
    )
    assert get_count(settings.replace_settings(CRASHES, ends="2030-01-01")) == get_count(CRASHES)
    assert get_count(settings.replace_settings(CRASHES, max_events=1)) < get_count(CRASHES)
    assert get_count(settings.replace_settings(CRASHES, attributes={"crashed": "Crashed"})) is None


def test_plan_counts_the_candidates_file(tmp_path):
    (tmp_path / "sites.txt").write_text("1.0 app:main\n1.0 app:load\n")
    table = {"text": True, "candidates_file": "sites.txt"}
    path = write_toml(
        tmp_path / "crashes.toml", make_event_collection(attributes={"crash_site": table})
    )
    actual = run_json_command("plan", "--collection", path, "--users", 3000)
    [limit] = actual["detection"]
    assert limit["candidates"] == 2
    assert actual["detectable_count"] == limit["detectable_count"] < limit["alert_count"]
    text = run_command("plan", "--collection", path, "--users", 3000)
    assert f"once {limit['detectable_count']} devices" in text and "invisible, by design" in text


def test_plan_lets_a_batch_span_several_periods():
    assert plan(CRASHES, devices=20).detectable_count
    with pytest.raises(ValueError, match="nothing until 100"):
        plan(CRASHES, devices=5)


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["gaussian", "laplace"])
def test_simulation_confirms_detectable_count(noise):
    collection, trial_count = settings.replace_helper_settings(CRASHES, noise=noise), 400
    [row] = simulate(
        collection, [Odds("epsilon", 8)], devices=1000, trials=trial_count, seed=1
    ).detection
    assert row["detectable_count"] == plan(collection, devices=1000).detectable_count
    assert (
        binom.ppf(FALSE_FAILURE_RATE / 2, trial_count, 0.9)
        <= trial_count * row["named"]
        < trial_count
    )
    assert trial_count * row["false_names"] <= binom.isf(FALSE_FAILURE_RATE / 2, trial_count, 0.05)


def test_commands_accept_every_event_attribute_type(tmp_path):
    attributes = {"crashed": "Crashed", "theme": THEME, "set": {"any_of": ["a"]}}
    path = write_toml(tmp_path / "events.toml", make_event_collection([], attributes=attributes))
    options = ["--collection", path, "--devices", 1000]
    assert "devices in each batch" in run_command("plan", *options)
    assert "another named" in run_command("simulate", *options, "--epsilon", 8, "--trials", 4)
    assert "theme" in run_command("attack", "poisoning", "--collection", path)
    assert "demo --helper --keep" in run_command("demo", *options, status=1)
