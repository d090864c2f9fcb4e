"""From a crash on a real device to the webhook, through both servers."""

import numpy as np
import pytest
from support import bad_release
from support.bad_release import FREQUENT_SITE, RARE_SITE, Scenario

pytestmark = pytest.mark.slow


def test_crash_is_named_and_alerted_once_across_kills(tmp_path):
    """70 devices are over 15 standard errors above the threshold, so a miss is below 1e-9."""
    first_week = {device: FREQUENT_SITE if device < 70 else None for device in range(100)}
    second_week = dict.fromkeys(range(100), FREQUENT_SITE)
    launches = [{0: first_week, 7: second_week}.get(day, {}) for day in range(23)]
    named_days, alerts = bad_release.run_with_real_servers(launches, [FREQUENT_SITE], tmp_path)
    assert named_days[FREQUENT_SITE] == 14  # The end of the week in which the reports arrived.
    [(day, alert)] = [item for item in alerts if item[1].get("value") == FREQUENT_SITE]
    assert (day, alert["version"], alert["site"]) == (14, "1.3", "app.module:function_8")
    assert abs(alert["estimate"] - 70) < 25


def test_frequent_crash_is_named_and_rare_crash_is_not():
    """The run is seeded, so it is deterministic."""
    scenario = Scenario({FREQUENT_SITE: 0.25, RARE_SITE: 0.002}, release_day=14)
    collection, rng = bad_release.make_crash_collection(), np.random.default_rng(1)
    named_days, alert_days = bad_release.run_with_synthetic_batches(scenario, collection, rng)
    assert named_days[FREQUENT_SITE] <= alert_days[FREQUENT_SITE] <= 28
    assert RARE_SITE not in named_days | alert_days
