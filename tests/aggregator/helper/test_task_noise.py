"""The helper adds the noise that each kind of task requires, computed here from its formula."""

import os

import pytest
from support.common import MONTHLY
from support.dap import (
    CLIPPED_LIST,
    EVENTS,
    HELPER_KEY,
    HELPER_TOKEN,
    SKETCH,
    ScriptedLeader,
    has_gaussian_variance,
    make_dap_collection,
)

from aggregator.helper.web import create_helper
from client_sdk.privacy.accounting import convert_epsilon_to_rho


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attributes", "settings", "lifetime_sensitivity", "batch_count"),
    [
        (CLIPPED_LIST, MONTHLY | {"period": "quarter"}, (2 * 3 + 1) * 8, 3),
        (SKETCH, EVENTS, 2 * 4 * 4, 1),
    ],
)
def test_aggregate_share_has_gaussian_noise_for_lifetime_sensitivity(
    tmp_path, attributes, settings, lifetime_sensitivity, batch_count
):
    """The false-failure rate of a case is below 1e-6."""
    collection = make_dap_collection(attributes, helper_options={"noise": "gaussian"}, **settings)
    leader = ScriptedLeader(create_helper(HELPER_KEY, tmp_path / "db", HELPER_TOKEN), collection)
    leader.provision_task()
    noise = []
    for _ in range(batch_count):
        leader.run_job(batch_id := os.urandom(32), leader.make_reports(100))
        noise += leader.collect_aggregate(batch_id)
    variance = lifetime_sensitivity / (2 * convert_epsilon_to_rho(collection.task.budget))
    assert has_gaussian_variance(noise, variance)
    assert not has_gaussian_variance(noise, variance / 2)
