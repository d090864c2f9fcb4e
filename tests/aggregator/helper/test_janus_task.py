"""The output of `janus-task`. tests/integration/test_janus.py provisions it on a real Janus."""

from fractions import Fraction

import pytest
import yaml
from click.testing import CliRunner
from support.common import MONTHLY, make_collection, write_toml
from support.dap import (
    CLIPPED_LIST,
    EVENTS,
    HELPER_KEY,
    HELPER_TOKEN,
    LEADER_KEY,
    SKETCH,
    make_dap_collection,
    write_key_file,
)

from aggregator.helper import janus
from client_sdk.dap.codec import encode_base64url
from client_sdk.privacy.aggregate_noise import DiscreteLaplaceNoise
from twocoins.cli import cli


def run_janus_task(directory, collection, key=HELPER_KEY, token=HELPER_TOKEN):
    path = write_toml(directory / "app.toml", collection)
    arguments = ["janus-task", str(path), "--key", str(write_key_file(directory, key))]
    return CliRunner().invoke(cli, arguments, env={"TWOCOINS_HELPER_TOKEN": token})


def compute_janus_scale(task):
    [numerator], [denominator] = task["vdaf"]["dp_strategy"]["budget"]["epsilon"]
    return int(task["vdaf"]["length"]) / Fraction(int(numerator), int(denominator))


def test_janus_task_sets_noise_and_disables_expiry(tmp_path):
    collection = make_dap_collection({"dark": "Dark mode", "shell": {"choices": ["bash", "zsh"]}})
    output = run_janus_task(tmp_path, collection).stdout
    [task] = yaml.load(output, yaml.BaseLoader)
    assert compute_janus_scale(task) == collection.task.noise.scale
    assert task["report_expiry_age"] == task["task_expiration"] == "null"
    assert task["query_type"]["max_batch_size"] == "null"
    assert (task["min_batch_size"], task["max_batch_query_count"]) == ("100", "1")
    assert HELPER_TOKEN not in output


@pytest.mark.parametrize(
    ("attributes", "settings", "sensitivity", "first_periods"),
    [
        (4, MONTHLY, 4, range(24)),
        (CLIPPED_LIST, MONTHLY | {"period": "quarter"}, 7, range(8)),
        (SKETCH, EVENTS, 8, range(0, 52, 13)),
    ],
)
def test_janus_task_prints_one_task_per_window(
    tmp_path, attributes, settings, sensitivity, first_periods
):
    collection = make_dap_collection(
        attributes, helper_options={"task_per_period": True}, **settings
    )
    printed_tasks = yaml.load(run_janus_task(tmp_path, collection).stdout, yaml.BaseLoader)
    expected_ids = [
        encode_base64url(collection.task.get_period_task(period).id) for period in first_periods
    ]
    assert [task["task_id"] for task in printed_tasks] == expected_ids
    assert len({task["vdaf_verify_key"] for task in printed_tasks}) == len(first_periods)
    # Each task's noise is calibrated for all windows.
    expected_noise = DiscreteLaplaceNoise.calibrate(Fraction(8), sensitivity, len(first_periods))
    assert {*map(compute_janus_scale, printed_tasks)} == {expected_noise.scale}


def test_big_integer_is_little_endian_base_2_32():
    assert janus._encode_big_integer(5 * 2**32 + 7) == [7, 5]


@pytest.mark.parametrize(
    ("collection", "options", "error"),
    [
        (make_collection(), {}, "has no [helper]"),
        (make_dap_collection(), {"key": LEADER_KEY}, "not the private key for `helper.key`"),
        (make_dap_collection(**MONTHLY), {}, "set `task_per_period = true`"),
        (make_dap_collection(**EVENTS), {}, "set `task_per_period = true`"),
        (
            make_dap_collection(helper_options={"noise": "gaussian"}, **MONTHLY),
            {},
            "remove `noise`",
        ),
        (make_dap_collection(), {"token": "x"}, "at least 22 characters"),
        (make_dap_collection(), {"token": ""}, "set TWOCOINS_HELPER_TOKEN"),
    ],
)
def test_janus_task_names_invalid_input(tmp_path, collection, options, error):
    result = run_janus_task(tmp_path, collection, **options)
    assert result.exit_code == 1 and error in result.output
