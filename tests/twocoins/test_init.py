"""`twocoins init`."""

import re
from datetime import timedelta
from functools import partial

import pytest
from support.common import DAP_INIT_OPTIONS, UNREACHABLE_URL

from aggregator.dap import keys
from client_sdk import Collection


@pytest.fixture
def invoke_init(invoke_cli):
    return partial(invoke_cli, "init")


def load_uncommented(path):
    path.write_text(re.sub(r"^# (\[|\w+ = )", r"\1", path.read_text(), flags=re.MULTILINE))
    return Collection.load(path)


def test_init_generates_distinct_names_and_never_overwrites(invoke_init):
    """The names collide by chance once in 887 million runs."""
    outputs = [invoke_init(file).stdout for file in ("a.toml", "b.toml")]
    names = [Collection.load(file).name for file in ("a.toml", "b.toml")]
    assert names[0] != names[1] and names[0] in outputs[0] and names[1] in outputs[1]
    assert "already exists" in invoke_init("a.toml").stderr


def test_commented_examples_are_valid(invoke_init, tmp_path):
    invoke_init()
    assert Collection.load("telemetry.toml").epsilon == 2
    source = load_uncommented(tmp_path / "telemetry.toml")
    assert len(source.attributes) == 7 and source.headcount
    assert "The colour theme (one of light, dark, auto, other)" in source.explain()


@pytest.mark.parametrize("period", ["day", "week", "month", "quarter"])
def test_schedule_has_whole_periods_and_headcount(invoke_init, period):
    invoke_init("--period", period)
    source = Collection.load("telemetry.toml")
    schedule = source.schedule
    assert schedule.get_start_date(0) == schedule.starts and source.headcount
    assert schedule.get_start_date(schedule.period_count) == schedule.ends + timedelta(days=1)


@pytest.mark.parametrize("period", ["once", "month"])
def test_init_writes_helper_settings(invoke_init, tmp_path, period):
    leader_key, helper_key = keys.generate_key(), keys.generate_key()
    keys.write_key("our.key", leader_key)
    (tmp_path / "helper.pub").write_text(f"{helper_key.public}\n")
    helper_key_option = helper_key.public if period == "once" else "helper.pub"
    helper_options = [
        "--key",
        "our.key",
        f"--helper-key={helper_key_option}",
        "--operator",
        'The "{A}" Fund',
    ]
    invoke_init("--helper", "--period", period, *helper_options, "--helper-url", UNREACHABLE_URL)
    source = Collection.load("telemetry.toml")
    assert (source.key, source.helper.key) == (leader_key.public, helper_key.public)
    assert (source.budget, source.p, source.helper.operator) == (8, 0.9, 'The "{A}" Fund')
    assert len(load_uncommented(tmp_path / "telemetry.toml").attributes) == 7


def test_init_lists_missing_helper_settings(invoke_init):
    assert "Fill in `key`, `helper.operator`, `helper.url`" in invoke_init("--helper").stdout


def test_init_never_writes_private_key(invoke_init, tmp_path):
    keys.write_key("our.key", keys.generate_key())
    assert "must be a public key" in invoke_init("--key", (tmp_path / "our.key").read_text()).stderr
    assert not (tmp_path / "telemetry.toml").exists()


@pytest.mark.parametrize("janus", [False, True])
def test_init_selects_settings_that_helper_supports(invoke_init, janus):
    invoke_init("--period=month", *DAP_INIT_OPTIONS, *["--janus"] * janus)
    helper = Collection.load("telemetry.toml").helper
    assert (helper.task_per_period, helper.noise) == (janus, "laplace" if janus else "gaussian")
