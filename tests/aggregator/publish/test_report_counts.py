"""Which reports, labels and periods a publication covers.

The added noise is drawn as zero, though the intervals still assume it, so that counts are exact.
"""

from datetime import date

import pytest
from click.testing import CliRunner
from support.common import MONTHLY, make_collection
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.dashboard import extract_text
from support.leader import JANUARY_TIMESTAMP, ManualLeader, make_uploads, run_local_helper
from support.publish import PublishDatabase, read_table_rows

from aggregator.noise.gaussian import DiscreteGaussianSampler
from aggregator.publish.publisher import publish_collection
from twocoins.cli import cli

JANUARY_ONLY = date(2027, 3, 15)  # The first period is finalized, and the second is not.


@pytest.fixture(autouse=True)
def _zero_noise(monkeypatch):
    monkeypatch.setattr(DiscreteGaussianSampler, "add_noise", lambda _, counts: counts)


@pytest.fixture
def helper(tmp_path):
    with run_local_helper(tmp_path / "helper.db") as server:
        yield server


@pytest.fixture
def make_leader(make_app):
    return lambda *sources: ManualLeader(
        make_app(*sources, keys=LEADER_KEY, helper_token=HELPER_TOKEN)
    )


def read_values(directory):
    return {row["value"] for row in read_table_rows(directory) if row["attribute"] == "pick"}


@pytest.mark.parametrize("key", ["choices", "any_of"])
def test_local_label_that_no_report_lists_has_no_row(tmp_path, key):
    old, new = (
        make_collection({"pick": {key: labels}}, epsilon=8, budget=8 * 24, **MONTHLY)
        for labels in (["a"], ["a", "b"])
    )
    database = PublishDatabase(tmp_path / "db", old, new)
    database.add_reports(old, {"pick": ["a"] * 500})
    database.publish(tmp_path, today=JANUARY_ONLY)
    assert read_values(tmp_path) == {"a", "other"}


@pytest.mark.parametrize("key", ["choices", "any_of"])
def test_dap_label_that_no_report_lists_has_no_row(tmp_path, helper, make_leader, key):
    old, new = (
        make_dap_collection({"pick": {key: list(labels)}}, helper.url, **MONTHLY)
        for labels in ("ab", "abc")
    )
    leader = make_leader(old, new)
    leader.upload(make_uploads(old, 100, timestamp=JANUARY_TIMESTAMP))
    leader.collect()
    publish_collection("app", tmp_path / "twocoins.db", tmp_path, today=JANUARY_ONLY)
    assert read_values(tmp_path) == {"a", "b", "other"}


def test_stragglers_in_two_tasks_do_not_defer_a_period(tmp_path, helper, make_leader):
    revisions = [make_dap_collection(count, helper.url, **MONTHLY) for count in (1, 2)]
    leader = make_leader(*revisions)
    for revision in revisions:
        leader.upload(make_uploads(revision, 60, timestamp=JANUARY_TIMESTAMP))
    result = publish_collection("app", tmp_path / "twocoins.db", tmp_path, today=JANUARY_ONLY)
    assert (result.published_periods, result.deferred_periods) == (["2027-01"], [])


@pytest.mark.slow
def test_card_counts_aggregated_reports_and_flags_the_rest(tmp_path, helper, make_leader):
    collection = make_dap_collection({"pick": {"choices": ["a", "b"]}}, helper.url, budget=100)
    leader = make_leader(collection)
    leader.upload(make_uploads(collection, 400))
    leader.collect()
    leader.upload(make_uploads(collection, 300))
    publish_collection("app", tmp_path / "twocoins.db", tmp_path)
    text = extract_text((tmp_path / "index.html").read_text("utf-8"))
    assert "400 reports" in text and "700 reports" not in text and "a incomplete" in text


def test_rejected_uploads_are_not_devices(tmp_path, helper, make_leader):
    collection = make_dap_collection(2, helper.url)
    leader = make_leader(collection)
    leader.upload(make_uploads(collection, 100) + make_uploads(collection, 50, [5, 0]))
    leader.collect()
    publish_collection("app", tmp_path / "twocoins.db", tmp_path)
    assert read_table_rows(tmp_path)[0]["devices"] == "100"


@pytest.mark.slow
def test_totals_include_small_split_segments(tmp_path, helper, make_leader):
    settings = make_dap_collection(
        1, helper.url, p=0.99, budget=1000, segments={"os": ["linux"]}
    ).to_dict()
    collection = make_collection(**settings | {"helper": settings["helper"] | {"split": ["os"]}})
    leader = make_leader(collection)
    leader.upload(make_uploads(collection, 410, [0], segments={"os": "linux"}))
    leader.upload(make_uploads(collection, 90, [1], segments={"os": "other"}))
    leader.collect()
    publish_collection("app", tmp_path / "twocoins.db", tmp_path)
    [rate] = [float(row["share"]) for row in read_table_rows(tmp_path) if row["value"] == "true"]
    assert rate == pytest.approx(0.18, abs=0.01)


def test_once_collection_spends_nothing_before_its_first_batch(tmp_path, helper, make_leader):
    collection = make_dap_collection(1, helper.url)
    make_leader(collection).upload(make_uploads(collection, 99))
    arguments = ["publish", "app", "--db", str(tmp_path / "twocoins.db"), "--out", str(tmp_path)]
    output = " ".join(CliRunner().invoke(cli, arguments).output.split())
    assert "ε = 0." in output and "until a batch is aggregated: once" in output


def test_command_says_when_the_page_has_no_estimate(tmp_path):
    PublishDatabase(tmp_path / "db", make_collection(1))
    arguments = ["publish", "app", "--db", str(tmp_path / "db"), "--out", str(tmp_path)]
    assert "too few reports" in " ".join(CliRunner().invoke(cli, arguments).output.split())
