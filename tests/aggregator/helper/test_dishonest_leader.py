"""The helper's guarantees against a dishonest leader, on a helper process on loopback."""

import json
import math
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.stats import binom
from support.common import FALSE_FAILURE_RATE, MONTHLY
from support.dap import (
    HELPER_KEY,
    HELPER_TOKEN,
    HelperResponseError,
    ScriptedLeader,
    has_laplace_scale,
    make_dap_collection,
    run_helper,
)

from aggregator.dap import keys
from aggregator.helper.web import create_helper
from aggregator.noise import laplace
from client_sdk.collection.task import Task
from client_sdk.dap.codec import encode_base64url
from client_sdk.vdaf import field128

BATCH_A, BATCH_B = b"a" * 32, b"b" * 32
OTHER_TOKEN = "another-authentication-token"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("helper")


@pytest.fixture(scope="module")
def url(directory):
    with run_helper(directory, secrets=f"{HELPER_TOKEN},{OTHER_TOKEN}") as server:
        yield server.url


def make_leader(helper, attributes=4, **settings):
    """Return a leader with a newly provisioned task."""
    collection = make_dap_collection(attributes, name=f"app-{os.urandom(4).hex()}", **settings)
    leader = ScriptedLeader(helper, collection)
    leader.collection = collection
    leader.provision_task()
    return leader


def isolate_target(leader):
    """Batch one report with 99 zero vectors. Return its true vector and the noisy aggregate."""
    true_vector, batch = [random.getrandbits(1) for _ in range(leader.task.length)], os.urandom(32)
    leader.run_job(batch, leader.make_reports(1, true_vector) + leader.make_reports(99))
    return np.array(true_vector), np.array(leader.collect_aggregate(batch))


@pytest.mark.slow
def test_isolated_report_keeps_full_noise(url):
    """Each of the two checks has a false-failure rate of at most 1e-6."""
    leader = make_leader(url, 256, budget=100)  # Large enough for a measurable leak.
    scale = float(leader.task.noise.scale)
    true_vector, observed = np.concatenate([isolate_target(leader) for _ in range(3)], axis=1)
    assert has_laplace_scale(observed - true_vector, scale)

    # The optimal guess of an entry succeeds exactly as often as ε = 1/scale allows.
    success_probability = 1 / (1 + math.exp(-1 / scale))
    min_correct, max_correct = binom.interval(
        1 - FALSE_FAILURE_RATE, len(true_vector), success_probability
    )
    assert (
        min_correct
        <= ((observed >= 1) == true_vector).sum()
        <= max_correct
        < 0.8 * len(true_vector)
    )


@pytest.mark.parametrize("noise_fraction", [0, 0.25])
def test_noise_check_detects_insufficient_noise(tmp_path, monkeypatch, noise_fraction):
    original_sampler = laplace.sample_laplace
    monkeypatch.setattr(
        laplace, "sample_laplace", lambda scale: int(noise_fraction * original_sampler(scale))
    )
    leader = make_leader(create_helper(HELPER_KEY, tmp_path / "helper.db", HELPER_TOKEN), 256)
    true_vector, observed = isolate_target(leader)
    assert not has_laplace_scale(observed - true_vector, leader.task.noise.scale)


@pytest.mark.parametrize(
    "settings", [{"budget": 1}, {"budget": 8}, {"budget": 8, **MONTHLY}], ids=str
)
@pytest.mark.parametrize("attributes", [1, 16, 256])
def test_isolating_every_report_stays_within_budget(attributes, settings):
    """Exact, without zCDP: each entry has a privacy loss of ±1/scale, so the sum is binomial."""
    task = make_dap_collection(attributes, **settings).task
    entries, step = attributes * task.schedule.period_count, 1 / float(task.noise.scale)
    positive_counts = np.arange(entries + 1)
    probabilities = binom.pmf(positive_counts, entries, 1 / (1 + math.exp(-step)))
    excess_loss = np.maximum((2 * positive_counts - entries) * step - settings["budget"], 0)
    assert probabilities @ -np.expm1(-excess_loss) <= 1e-9


def test_undersized_batch_is_not_collected(url):
    leader = make_leader(url)
    leader.run_job(BATCH_A, leader.make_reports(99) + leader.make_reports(5, [2, 0, 0, 0]))
    for claimed_count in (99, 100, 104):
        with pytest.raises(HelperResponseError, match="invalidBatchSize"):
            leader.request_aggregate_share(BATCH_A, report_count=claimed_count)


def test_replay_is_rejected_across_jobs_batches_and_tokens(url):
    leader = make_leader(url)
    target = leader.make_reports(1)
    assert leader.run_job(BATCH_A, target) == ["accepted"]
    assert leader.run_job(BATCH_A, target) == leader.run_job(BATCH_B, target) == ["report_replayed"]
    leader.run_job(BATCH_A, leader.make_reports(99))
    leader.request_aggregate_share(BATCH_A)

    second_leader = ScriptedLeader(url, leader.collection, OTHER_TOKEN)
    assert second_leader.provision_task() == 200
    assert second_leader.run_job(BATCH_B, target) == ["report_replayed"]
    # The second token did not change the task's verification key.
    assert second_leader.run_job(BATCH_B, second_leader.make_reports(1)) == ["vdaf_prep_error"]
    second_leader.verify_key = leader.verify_key
    assert second_leader.run_job(BATCH_B, target + second_leader.make_reports(1)) == [
        "report_replayed",
        "accepted",
    ]


def test_modified_id_or_timestamp_fails_decryption(url):
    leader = make_leader(url)
    for change in [{"id": os.urandom(16)}, {"time": 86_400}]:
        prepare_init = leader.make_prepare_init(*leader.make_reports(1))
        modified = prepare_init._replace(header=prepare_init.header._replace(**change))
        assert leader.run_job(BATCH_A, [modified]) == ["hpke_decrypt_error"]


def test_failed_preparation_consumes_report_id(url):
    leader = make_leader(url)
    prepare_init = leader.make_prepare_init(*leader.make_reports(1))
    probe = prepare_init._replace(
        payload=prepare_init.payload[:5] + bytes(16) + prepare_init.payload[21:]
    )
    assert leader.run_job(BATCH_A, [probe]) == ["vdaf_prep_error"]
    assert leader.run_job(BATCH_A, [prepare_init]) == ["report_replayed"]


def test_collected_batch_is_immutable(url):
    leader = make_leader(url)
    leader.run_job(BATCH_A, leader.make_reports(100))
    first, target = leader.request_aggregate_share(BATCH_A), leader.make_reports(1)
    assert leader.run_job(BATCH_A, target) == ["batch_collected"]
    assert leader.run_job(BATCH_B, target) == ["accepted"]  # The rejection did not consume its id.
    other = ScriptedLeader(url, leader.collection, OTHER_TOKEN)
    other.output_shares = leader.output_shares
    assert (
        leader.request_aggregate_share(BATCH_A) == other.request_aggregate_share(BATCH_A) == first
    )


def test_concurrent_replicas_aggregate_and_collect_once(db):
    leader = make_leader(create_helper(HELPER_KEY, db, HELPER_TOKEN))
    replicas = [
        ScriptedLeader(create_helper(HELPER_KEY, db, HELPER_TOKEN), leader.collection)
        for _ in range(4)
    ]
    prepare_inits, late_inits = (
        [*map(leader.make_prepare_init, leader.make_reports(count))] for count in (100, 20)
    )
    for replica in replicas:
        replica.prepare_states, replica.output_shares = leader.prepare_states, leader.output_shares
    batches = [os.urandom(32) for _ in replicas]

    def request_share(replica):
        try:
            return replica.request_aggregate_share(batch)
        except HelperResponseError as error:  # The late job committed first.
            assert "batchMismatch" in str(error)

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(
            pool.map(
                lambda replica, batch: replica.run_job(batch, prepare_inits), replicas, batches
            )
        )
        assert sorted(outcomes) == [["accepted"] * 100] + [["report_replayed"] * 100] * 3
        batch = batches[outcomes.index(["accepted"] * 100)]
        late_job = pool.submit(leader.run_job, batch, late_inits)
        responses = {*pool.map(request_share, replicas)}
    assert {*late_job.result()} in ({"accepted"}, {"batch_collected"})
    assert responses - {None} <= {leader.request_aggregate_share(batch)}


TASK_MUTATIONS = {
    "a larger budget": lambda task: task["terms"].update(budget="1000"),
    "fewer periods": lambda task: task["terms"].update(ends="2027-01-31"),
    "a lower sensitivity": lambda task: task.update(layout=[["all", 4, True]]),
    "another aggregator": lambda task: task.update(key=keys.generate_key().public),
    "another name": lambda task: task["terms"].update(name="other"),
}


@pytest.mark.parametrize("mutate", TASK_MUTATIONS.values(), ids=TASK_MUTATIONS)
def test_modified_task_decrypts_no_report(url, mutate):
    leader = make_leader(url, **MONTHLY)
    prepare_init = leader.make_prepare_init(*leader.make_reports(1))
    description = json.loads(json.dumps(leader.task.description))
    mutate(description)
    with pytest.raises(HelperResponseError, match="not the hash of its description"):
        leader.provision_task(description)

    leader.path = f"/tasks/{encode_base64url(Task(description).id)}"
    assert leader.provision_task(description) == 201
    assert leader.run_job(BATCH_A, [prepare_init]) == ["hpke_decrypt_error"]


def test_helper_files_hold_no_plaintext_share(url, directory):
    leader = make_leader(url, **MONTHLY)
    vector, reports = [1, 0, 1, 1], []
    for _ in range(2):
        reports += (job := leader.make_reports(50, vector))
        leader.run_job(BATCH_A, job)
    noisy = leader.collect_aggregate(BATCH_A)

    # The two shares add up to the vector, so the leader's determine the helper's.
    shares = [
        field128.subtract_vectors(vector, leader_share)
        for leader_share in leader.output_shares[BATCH_A].values()
    ]
    noisy_share = field128.subtract_vectors(
        noisy, field128.sum_vectors(leader.output_shares[BATCH_A].values())
    )
    totals = [field128.sum_vectors(shares[:50]), field128.sum_vectors(shares), noisy_share]
    stored = b"".join(file.read_bytes() for file in directory.iterdir())
    assert reports[0].header.id in stored and b"collected a batch of 100" in stored
    for element in [item[0] for item in shares + totals]:
        encodings = [
            field128.encode_vector([element]),
            element.to_bytes(16),
            b"%d" % element,
            b"%x" % element,
        ]
        assert not any(item in stored for item in encodings)
    assert HELPER_TOKEN.encode() not in stored and HELPER_KEY.secret not in stored
    assert reports[0].helper_share.payload not in stored
    assert "127.0.0.1" not in (directory / "helper.log").read_text()
