import pytest
from support.dap import HELPER_KEY, HELPER_TOKEN, ScriptedLeader, make_dap_collection

from aggregator.helper.web import create_helper


@pytest.fixture
def leader(db):
    """A leader whose task is provisioned on a helper, for each database backend."""
    leader = ScriptedLeader(create_helper(HELPER_KEY, db, HELPER_TOKEN), make_dap_collection())
    assert leader.provision_task() == 201
    return leader
