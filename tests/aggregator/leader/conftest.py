import pytest
from support.common import FakeClock
from support.dap import HELPER_TOKEN, LEADER_KEY
from support.leader import ManualLeader, run_local_helper


@pytest.fixture
def clock():
    return FakeClock("2027-02-01")


@pytest.fixture
def helper(tmp_path):
    with run_local_helper(tmp_path / "helper.db") as local_helper:
        yield local_helper


@pytest.fixture
def make_leader(make_app):
    def create_leader(*collections, keys=LEADER_KEY, helper_token=HELPER_TOKEN, **options):
        return ManualLeader(make_app(*collections, keys=keys, helper_token=helper_token, **options))

    return create_leader
