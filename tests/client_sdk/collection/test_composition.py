"""The joint privacy loss of several collections."""

import pytest
from support.common import DAP_SETTINGS, MONTHLY, make_collection

from client_sdk.collection.composition import compute_joint_epsilon

USAGE = make_collection(**DAP_SETTINGS | MONTHLY)
EVENTS = make_collection(**DAP_SETTINGS | MONTHLY, max_events=4)
PURE_ONCE = make_collection(2, **DAP_SETTINGS)
ZCDP_ONCE = make_collection(200, **DAP_SETTINGS)
LOCAL = make_collection(epsilon=2, budget=7, **MONTHLY)  # Three reports.


@pytest.mark.parametrize(
    ("collections", "expected"),
    [
        ([USAGE], 8),
        ([USAGE, EVENTS], 11.829),
        ([USAGE, ZCDP_ONCE], 11.829),
        ([USAGE, PURE_ONCE], 16),
        ([LOCAL, LOCAL], 12),
        ([USAGE, EVENTS, LOCAL], 17.829),
    ],
)
def test_joint_epsilon_adds_rho_only_if_calibrated_in_rho(collections, expected):
    assert compute_joint_epsilon(collections) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(("counts", "expected"), [([0, 0, 0], 0), ([12, 2, 1], 10), ([0, 9, 0], 8)])
def test_joint_epsilon_of_partial_lifetimes(counts, expected):
    assert compute_joint_epsilon([USAGE, EVENTS, LOCAL], counts) == pytest.approx(expected)
