"""`twocoins explain` on event collections and `max_labels`."""

import json

import pytest
from support.common import DAP_SETTINGS, MONTHLY, make_collection, write_toml


def test_explain_states_event_sensitivity_noise_and_collusion_loss(invoke_cli, tmp_path):
    helper = DAP_SETTINGS["helper"] | {"noise": "gaussian"}
    settings = DAP_SETTINGS | MONTHLY | {"helper": helper, "max_events": 4}
    path = write_toml(tmp_path / "t.toml", make_collection({"site": {"text": True}}, **settings))
    text = " ".join(invoke_cli("explain", path).stdout.split())
    assert "in each of 4 windows, two devices' reports differ in at most 8" in text
    assert "discrete Gaussian noise with σ = 4.673" in text and "can read your events" in text
    summary = json.loads(invoke_cli("explain", path, "--format", "json").stdout)
    assert (summary["noise"], summary["max_events"]) == ("discrete_gaussian", 4)
    assert summary["collusion_epsilon"] == pytest.approx(2 * 4 * summary["epsilon"])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"epsilon": 4}, "names only one item"), (DAP_SETTINGS, "two reports differ in at most 7")],
)
def test_explain_describes_max_labels(invoke_cli, tmp_path, settings, expected):
    table = {"any_of": [f"label{n}" for n in range(40)], "max_labels": 3}
    path = write_toml(tmp_path / "t.toml", make_collection({"x": table}, **settings))
    text = " ".join(invoke_cli("explain", path).stdout.split())
    assert "up to 3 of label0" in text and expected in text
