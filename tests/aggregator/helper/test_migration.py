"""Opens schema-1.sql, a dump of a helper database that release 0.2.0 wrote. Never regenerate it.

schema-1.json holds the leader's side of its batches. Every report's vector is [1, 0, 1, 0].
"""

import json
import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from click.testing import CliRunner
from support.common import MONTHLY
from support.dap import (
    HELPER_KEY,
    HELPER_TOKEN,
    ScriptedLeader,
    make_dap_collection,
    write_key_file,
)

from aggregator.dap import keys, messages
from aggregator.errors import DatabaseUnavailableError, InputError
from aggregator.helper.web import create_helper
from client_sdk.dap.messages import DapReport
from client_sdk.vdaf import field128
from twocoins.cli import cli

DUMP = Path(__file__).with_name("schema-1.sql").read_text("utf-8")
LEADER_STATE = json.loads(Path(__file__).with_name("schema-1.json").read_text("utf-8"))
OPEN_BATCH, COLLECTED_BATCH, NEW_BATCH = b"o" * 32, b"c" * 32, b"n" * 32


@pytest.fixture
def version_1_db(db):
    if db.startswith("postgresql://"):
        dump = re.sub(r"X'(\w*)'", r"'\\x\1'", DUMP).replace("BLOB", "BYTEA")
        with psycopg.connect(db, autocommit=True) as connection:
            connection.execute(dump.replace("WITHOUT ROWID", ""))
    else:
        with closing(sqlite3.connect(db)) as connection:
            connection.executescript(DUMP)
    return db


def write_version_1_key(directory, key):
    """Release 0.2.0 wrote only the first line."""
    path = write_key_file(directory, key)
    path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])
    return path


@pytest.fixture
def migrated_helper(version_1_db, tmp_path):
    return create_helper(write_version_1_key(tmp_path, HELPER_KEY), version_1_db, HELPER_TOKEN)


def request_stored_share(leader, batch_id, state):
    checksum = bytes.fromhex(state["checksum"])
    return leader.request_aggregate_share(
        batch_id, report_count=state["report_count"], checksum=checksum
    )


def test_migration_keeps_tasks_report_ids_and_collected_shares(migrated_helper):
    leader = ScriptedLeader(
        migrated_helper, make_dap_collection(name="monthly", budget=1000, **MONTHLY)
    )
    state = LEADER_STATE["monthly"]
    assert leader.provision_task() == 200
    report = DapReport.decode(bytes.fromhex(state["consumed_report"]))
    assert leader.run_job(NEW_BATCH, [report, *leader.make_reports(1)]) == [
        "report_replayed",
        "accepted",
    ]
    response = request_stored_share(leader, COLLECTED_BATCH, state["collected"])
    assert response.hex() == state["collected"]["response"]


def test_open_batch_accepts_one_period_that_ended_before_migration(
    version_1_db, tmp_path, monkeypatch
):
    collection = make_dap_collection(name="monthly", budget=1000, **MONTHLY)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: collection.schedule.get_timestamp(2))
        helper = create_helper(
            write_version_1_key(tmp_path, HELPER_KEY), version_1_db, HELPER_TOKEN
        )
    leader = ScriptedLeader(helper, collection)
    reports = [leader.make_reports(1, period=period)[0] for period in (2, 1, 0, 3)]
    expected = ["batch_saturated", "accepted", "report_dropped", "batch_saturated"]
    assert leader.run_job(OPEN_BATCH, reports) == expected
    assert leader.run_job(OPEN_BATCH, reports[2:]) == expected[2:]
    assert leader.run_job(NEW_BATCH, reports[:1]) == ["accepted"]


def test_open_batch_is_collected_with_its_stored_share(migrated_helper):
    leader = ScriptedLeader(
        migrated_helper, make_dap_collection(name="monthly", budget=1000, **MONTHLY)
    )
    state = LEADER_STATE["monthly"]["open"]
    ciphertext = messages.decode_aggregate_share(request_stored_share(leader, OPEN_BATCH, state))
    helper_share = leader.key.decrypt(
        ciphertext, messages.build_aggregate_share_binding(leader.task.id, OPEN_BATCH)
    )
    shares = [
        field128.decode_vector(helper_share),
        field128.decode_vector(bytes.fromhex(state["leader_share"])),
    ]
    # The noise has a scale under 0.2, so an error above 5 has a probability under 1e-9.
    assert leader.task.noise.scale < 0.2
    assert [*map(field128.to_signed_int, field128.sum_vectors(shares))] == pytest.approx(
        [100, 0, 100, 0], abs=5
    )


def test_open_batch_of_single_period_task_continues(migrated_helper):
    leader = ScriptedLeader(migrated_helper, make_dap_collection(name="once", budget=1000))
    assert leader.run_job(OPEN_BATCH, leader.make_reports(1)) == ["accepted"]


def test_migration_binds_rotated_key_without_task(version_1_db, tmp_path):
    rotated_path = write_version_1_key(tmp_path, keys.HpkePrivateKey(7, bytes([7]) * 32))
    with pytest.raises(InputError, match="does not belong to the key"):
        create_helper(rotated_path, version_1_db, HELPER_TOKEN)
    create_helper(
        [rotated_path, write_version_1_key(tmp_path, HELPER_KEY)], version_1_db, HELPER_TOKEN
    )
    create_helper(rotated_path, version_1_db, HELPER_TOKEN)


@pytest.mark.parametrize("has_database", [False, True])
def test_version_1_key_without_task_starts_once_marked_unused(version_1_db, tmp_path, has_database):
    key = keys.generate_key()
    path, db = write_version_1_key(tmp_path, key), version_1_db if has_database else tmp_path / "db"
    with pytest.raises((InputError, DatabaseUnavailableError), match="keygen --mark-unused"):
        create_helper(path, db, HELPER_TOKEN)
    arguments = ["keygen", "--mark-unused", str(path)]
    assert CliRunner().invoke(cli, arguments, input="\n").exit_code == 1
    assert not keys.has_unused_marker(path)
    assert key.public in CliRunner().invoke(cli, arguments, input="y\n").stdout
    create_helper(path, db, HELPER_TOKEN)
    result = CliRunner().invoke(cli, arguments, input="y\n")
    assert result.exit_code == 1 and "has served" in result.stderr
