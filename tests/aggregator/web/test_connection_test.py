"""The route behind `twocoins check`."""

from support.common import AUTH_HEADERS, make_collection
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.leader import ManualLeader, make_uploads, run_local_helper
from support.servers import PAST_SCHEDULE, dump_tables
from werkzeug import Response

from aggregator.dap import keys


def get_failures(app, collection, headers=None):
    path = f"/v1/collections/{collection.name}/check?revision={collection.revision}"
    summary = app.test_client().get(path, headers=headers).json
    failures = {check["name"]: check["message"] for check in summary["checks"] if not check["ok"]}
    assert summary["ok"] is not bool(failures)
    return failures


def test_check_finds_unknown_name_and_revision_and_stores_nothing(make_app, db):
    app = make_app(make_collection(["a"], **PAST_SCHEDULE), db=db)
    before = dump_tables(db)
    assert not get_failures(app, make_collection(["a"], **PAST_SCHEDULE))
    assert "restart" in get_failures(app, make_collection(["b"], **PAST_SCHEDULE))["revision"]
    assert "app" not in get_failures(app, make_collection(name="typo"))["collection"]
    assert dump_tables(db) == before


def test_check_contacts_helper_only_with_token_and_closes_no_batch(make_app, tmp_path):
    with run_local_helper(tmp_path / "helper.db") as helper:
        collection = make_dap_collection(1, helper.url)
        aggregator = ManualLeader(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
        aggregator.upload(make_uploads(collection, 100))
        assert not get_failures(aggregator.app, collection, AUTH_HEADERS)
        assert aggregator.leader.run_round() and aggregator.count_queued_reports() == 100
        helper.app = Response('{"detail": "private"}', 400)
        assert not get_failures(aggregator.app, collection)
        assert "private" in get_failures(aggregator.app, collection, AUTH_HEADERS)["helper"]
        assert not aggregator.leader.run_round()
        assert "private" not in get_failures(aggregator.app, collection)["helper"]


def test_check_finds_missing_private_key(make_app):
    key = keys.generate_key()
    old, new = make_dap_collection(), make_dap_collection(key=key.public)
    make_app(old, keys=LEADER_KEY, helper_token=HELPER_TOKEN)
    aggregator = ManualLeader(make_app(new, keys=key, helper_token=HELPER_TOKEN))
    assert LEADER_KEY.public in get_failures(aggregator.app, old)["key"]
