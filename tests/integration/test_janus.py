"""A real Janus as the helper. Skipped unless JANUS is set; see benchmarks/janus.py."""

import os
from contextlib import ExitStack
from fractions import Fraction

import numpy as np
import pytest
import requests
from support.common import AUTH_HEADERS, run_cli, run_serve_command, write_toml
from support.dap import (
    CLIPPED_LIST,
    EVENTS,
    HELPER_KEY,
    HELPER_TOKEN,
    LEADER_KEY,
    SKETCH,
    ScriptedLeader,
    forge_joint_rand_shares,
    has_laplace_scale,
    make_dap_collection,
    write_key_file,
)
from support.leader import ManualLeader

from benchmarks.janus import run_janus
from client_sdk import Client
from client_sdk.collection.trust_model import dap_report
from client_sdk.dap.messages import build_upload_path
from client_sdk.privacy.aggregate_noise import DiscreteLaplaceNoise
from client_sdk.vdaf.prio3 import Prio3

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("JANUS"), reason="JANUS is not set"),
]
# In the past by the system clock, which is the one that Janus reads.
PAST_MONTHS = {
    "period": "month",
    "starts": "2024-01-01",
    "ends": "2025-12-31",
    "helper_options": {"task_per_period": True},
}


@pytest.fixture
def start_janus(postgres, tmp_path, monkeypatch):
    """Provision Janus with the output of `janus-task`, and return the collection that names it."""
    monkeypatch.setenv("TWOCOINS_HELPER_TOKEN", HELPER_TOKEN)
    with ExitStack() as stack:

        def start_server(attributes, **settings):
            # The helper's URL is not part of a task, so it can be set after Janus has started.
            path = write_toml(tmp_path / "app.toml", make_dap_collection(attributes, **settings))
            key_path = write_key_file(tmp_path, HELPER_KEY)
            tasks_yaml = run_cli("janus-task", path, "--key", key_path, check=True).stdout
            url = stack.enter_context(run_janus(tmp_path, postgres.new_database(), tasks_yaml))
            return make_dap_collection(attributes, url, **settings)

        yield start_server


@pytest.fixture
def make_leader(make_app):
    return lambda collection: ManualLeader(
        make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN)
    )


def test_sdk_reports_yield_true_proportions(start_janus, tmp_path):
    """The tolerance is six standard errors, so the false-failure rate is below 1e-6."""
    collection = start_janus({"dark": "Dark mode", "shell": {"choices": ["bash", "zsh"]}}, p=0.9)
    arguments = ["--key", write_key_file(tmp_path, LEADER_KEY)]
    with run_serve_command(tmp_path, collection, arguments=arguments) as server:
        for index in range(600):
            client = Client(collection, server.url, consent=True, state_dir=tmp_path / str(index))
            client.submit(dark=index % 4 == 0, shell="zsh" if index % 3 else "bash")
            assert client.flush()
        collect_url = f"{server.url}/v1/collections/app/collect"
        assert requests.post(collect_url, headers=AUTH_HEADERS, timeout=60).json()["counted"] == 600
        rows = server.get("/v1/collections/app/estimates").json()["estimates"]
    proportions = {"dark": 1 / 4, "bash": 1 / 3, "zsh": 2 / 3, "other": 0}
    assert len(rows) == len(proportions)
    for row in rows:
        expected = proportions.get(row["attribute"], proportions.get(row["value"]))
        assert abs(row["unbiased"] - expected) < 6 * row["stderr"] < 0.15


def upload_randomized(leader, collection, values_by_device, period):
    """Upload one report per device, and return the sum of their randomized vectors."""
    reports = [collection.randomize(values) for values in values_by_device]
    uploads = [dap_report.build_dap_request(collection, item, period, {}) for item in reports]
    leader.upload([(upload.path, upload.body) for upload in uploads])
    counters = map(collection.get_counter_indexes, reports)
    return np.sum([*map(collection.task.encode_measurement, counters)], axis=0)


def test_clipped_list_has_true_proportions_and_noise_of_both_servers(start_janus, make_leader):
    """The false-failure rate is below 2e-6: the tolerance is 8 standard errors."""
    collection = start_janus(CLIPPED_LIST, p=0.99, **PAST_MONTHS | {"period": "quarter"})
    leader = make_leader(collection)
    # Half of the devices are truncated, and keep 3 of their 6 labels.
    devices = [{"used": ["label0"]}, {"used": [f"label{index}" for index in range(1, 7)]}] * 100
    exact_totals = {
        collection.schedule.format_period(period): upload_randomized(
            leader, collection, devices, period
        )
        for period in range(8)
    }
    assert leader.collect()["counted"] == 1600
    batches = leader.list_batches()
    noise = np.concatenate(
        [batch.aggregate_result - exact_totals[batch.period] for batch in batches]
    )
    scale = DiscreteLaplaceNoise.calibrate(Fraction(8), 2 * 3 + 1, 8).scale
    assert has_laplace_scale(noise, scale, server_count=2)
    assert not has_laplace_scale(noise, scale, server_count=1)

    response = leader.client.get("/v1/collections/app/estimates", headers=AUTH_HEADERS)
    rows = {row["value"]: row for row in response.json["estimates"]}
    proportions = {"label0": 0.5, "(truncated)": 0.5} | {f"label{n}": 0.25 for n in range(1, 7)}
    assert proportions.keys() < rows.keys()
    for label, row in rows.items():
        assert abs(row["unbiased"] - proportions.get(label, 0)) < 8 * row["stderr"] < 0.25


def test_sketch_names_frequent_text_in_its_window(start_janus, make_leader):
    """The false-failure rate is below 1e-6: the tolerance is over 8 standard errors of 6."""
    attributes = {"site": {"text": True, "candidates": ["1.3 app:main", "1.3 app:other"]}}
    collection = start_janus(attributes, p=0.9, **PAST_MONTHS | EVENTS)
    leader = make_leader(collection)
    for period in (13, 14):  # Neither period alone fills a batch.
        upload_randomized(leader, collection, [{"site": "1.3 app:main"}] * 60 + [{}] * 10, period)
    assert leader.collect()["counted"] == 140
    response = leader.client.get("/v1/collections/app/estimates", headers=AUTH_HEADERS)
    row = response.json["estimates"][0]
    assert (row["window"], row["value"]) == ("2024-W14..2024-W26", "1.3 app:main")
    assert row["detected"] and row["estimate"] == pytest.approx(120, abs=55)


def test_event_window_task_aggregates_its_periods_only(start_janus):
    """The false-failure rate is at most 1e-6."""
    collection = start_janus(SKETCH, **PAST_MONTHS | EVENTS)
    first, second = (
        ScriptedLeader(collection.helper.url, collection, task=task)
        for task in collection.task.list_period_tasks()[:2]
    )
    reports = first.make_reports(50, period=0) + first.make_reports(50, period=12)
    reports.append(second.make_prepare_init(*second.make_reports(1, period=13)))
    batch_id = os.urandom(32)
    assert first.run_job(batch_id, reports) == ["accepted"] * 100 + ["hpke_decrypt_error"]
    scale = DiscreteLaplaceNoise.calibrate(Fraction(8), 2 * 4, 4).scale
    assert has_laplace_scale(first.collect_aggregate(batch_id), scale)


def test_janus_rejects_replays_and_draws_noise_once(start_janus):
    """The false-failure rate is at most 1e-6."""
    collection = start_janus(256, **PAST_MONTHS)
    task, noise = collection.task.get_period_task(0), []
    leader = ScriptedLeader(collection.helper.url, collection, task=task)
    for _ in range(4):
        batch_id, reports = os.urandom(32), leader.make_reports(100)
        assert leader.run_job(batch_id, reports) == ["accepted"] * 100
        noise += (aggregate := leader.collect_aggregate(batch_id))
        assert leader.collect_aggregate(batch_id) == aggregate
        assert leader.run_job(os.urandom(32), reports) == ["report_replayed"] * 100
    assert has_laplace_scale(noise, task.noise.scale)


def test_crafted_reports_do_not_lose_batch(start_janus, make_leader, monkeypatch):
    collection = start_janus(6, budget=1000)
    task, leader = collection.task, make_leader(collection)
    reports = [dap_report.shard_and_encrypt(task, [1, 0, 0, 0, 0, 0], 0) for _ in range(100)]
    reports.append(dap_report.shard_and_encrypt(task, [2, 0, 0, 0, 0, 0], 0))

    class ForgingPrio3:
        def __init__(self, *sizes):
            self.shard = lambda _, nonce: forge_joint_rand_shares(Prio3(*sizes), nonce)

    monkeypatch.setattr(dap_report, "Prio3", ForgingPrio3)
    reports.append(dap_report.shard_and_encrypt(task, [1] * 6, 0))
    path = build_upload_path(task.id, collection.revision, {})
    leader.upload([(path, report.encode()) for report in reports])
    assert leader.collect()["rejected"] == 1
    assert leader.list_batches()[0].aggregate_result == [101, 1, 1, 1, 1, 1]
