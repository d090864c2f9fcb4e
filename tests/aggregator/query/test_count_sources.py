"""The count source interface, as `publish` uses it: within one transaction."""

from support.common import MONTHLY, make_collection, make_report
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.leader import JANUARY_TIMESTAMP, ManualLeader, make_uploads, run_local_helper

from aggregator.query.count_sources import create_count_source
from aggregator.web.service import get_aggregator


def read_source(app, collection):
    """Return the report counts by period, the batch count and the pending periods."""
    with get_aggregator(app).store.begin_transaction() as tx:
        source = create_count_source(tx, {collection.revision: collection})
        counts = {cell.period: count for cell, count in source.read_cell_counts().items()}
        return counts, len(source.batches), source.find_pending_periods()


def test_local_source_ignores_unknown_revisions(make_app, make_reader):
    old, new = (make_collection(count, epsilon=2, budget=48, **MONTHLY) for count in (1, 2))
    app = make_app(old, new)
    make_reader(app, [make_report(old), make_report(old), make_report(new, period=1)])
    assert read_source(app, old) == ({"2027-01": 2}, 0, set())


def test_dap_source_has_pending_period_until_aggregated(make_app, tmp_path):
    with run_local_helper(tmp_path / "helper.db") as helper:
        collection = make_dap_collection(1, helper.url, **MONTHLY)
        leader = ManualLeader(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
        leader.upload(make_uploads(collection, 100, timestamp=JANUARY_TIMESTAMP))
        assert read_source(leader.app, collection) == ({"2027-01": 100}, 0, {"2027-01"})
        leader.collect()
    assert read_source(leader.app, collection) == ({"2027-01": 100}, 1, set())
