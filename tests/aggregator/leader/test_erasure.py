"""Aggregated reports and plaintext shares must not remain in the database's files."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest
from support.dap import ScriptedLeader, make_dap_collection
from support.leader import NO_NOISE, make_uploads
from support.servers import execute_sql, wait_until
from werkzeug import Request, Response

from aggregator.storage import erasure
from aggregator.storage.databases import PostgreSQL
from client_sdk.dap.messages import DapReport
from client_sdk.vdaf import field128


def read_files(paths):
    """Read in another process: closing a SQLite file here would drop this process's locks."""
    return subprocess.check_output(["cat", *paths])


def count_reports(reports, content):
    return sum(body[-20:] in content for _, body in reports)


def test_sqlite_files_hold_no_aggregated_report_or_plaintext_share(make_leader, helper, tmp_path):
    collection = make_dap_collection(1, helper.url)
    aggregator, reports = make_leader(collection), make_uploads(collection, 100)
    reference_leader = ScriptedLeader(helper.url, collection)
    for _, body in reports:
        reference_leader.make_prepare_init(DapReport.decode(body))
    shares = [state.out_share for state in reference_leader.prepare_states.values()]
    # Noise changes only the low bytes of a sum.
    plaintexts = [
        field128.encode_vector(share)[4:] for share in [*shares, field128.sum_vectors(shares)]
    ]

    def count_traces():
        content = read_files(tmp_path.glob("twocoins.db*"))
        return count_reports(reports, content), sum(text in content for text in plaintexts)

    aggregator.upload(reports)
    assert count_traces() == (100, 0)
    helper.app = Request.application(
        lambda request: Response(status=400) if "shares" in request.path else helper.real_app
    )
    assert "error" in aggregator.collect() and count_traces() == (0, 0)
    helper.app = helper.real_app
    assert aggregator.collect()["counted"] == 100 and count_traces() == (0, 0)


@pytest.mark.slow
def test_postgres_table_files_hold_no_aggregated_report(make_leader, helper, postgres):
    collection, url = make_dap_collection(1, helper.url), postgres.new_database()
    aggregator, reports = make_leader(collection, db=url), make_uploads(collection, 100)
    [(data_directory,)] = execute_sql(url, "SHOW data_directory")
    [(oid,)] = execute_sql(url, "SELECT oid FROM pg_database WHERE datname = current_database()")

    def count_traces():
        execute_sql(url, "ANALYZE")
        execute_sql(url, "CHECKPOINT")
        return count_reports(reports, read_files(Path(data_directory, "base", str(oid)).iterdir()))

    aggregator.upload(reports)
    assert count_traces() == 100
    with psycopg.connect(url) as backup:
        backup.execute("SELECT FROM waiting")  # This lock prevents the erasure.
        assert aggregator.collect()["counted"] == 100 and count_traces() == 100
    assert aggregator.leader.run_round() and count_traces() == 0


@pytest.mark.slow
def test_documented_settings_erase_postgres_log(make_leader, helper, postgres):
    collection = make_dap_collection(1, helper.url)
    with TemporaryDirectory() as directory, ExitStack() as stack:
        server = type(postgres)(postgres.bin_directory, directory)  # With a short log.
        server.start()
        stack.callback(server.crash)
        url, reports = server.new_database(), make_uploads(collection, 100)
        aggregator = make_leader(collection, db=url)

        def count_traces():
            assert aggregator.leader.run_round()  # An idle server would not switch segments.
            execute_sql(url, "CHECKPOINT")
            return count_reports(reports, read_files(Path(directory).glob("data/pg_wal/0*")))

        aggregator.upload(reports)
        assert aggregator.collect()["counted"] == 100 and count_traces() == 100
        with Path(directory, "data/postgresql.conf").open("a") as config_file:
            config_file.write("wal_recycle = off\narchive_timeout = 1s\n")
        execute_sql(url, "SELECT pg_reload_conf()")
        wait_until(lambda: count_traces() == 0)


@pytest.mark.slow
def test_postgres_erasure_blocks_no_upload_and_loses_none(
    make_leader, helper, postgres, monkeypatch
):
    collection = make_dap_collection(1, helper.url, **NO_NOISE)
    aggregator = make_leader(collection, db=postgres.new_database())
    aggregator.upload(make_uploads(collection, 100))
    execute, statements = PostgreSQL.execute, []

    def execute_and_upload(db, sql, parameters=()):
        rows = execute(db, sql, parameters)
        if sql.startswith(("UPDATE waiting SET", "UPDATE erasure", "TRUNCATE")):
            statements.append(sql)
            aggregator.upload(make_uploads(collection, 1))
        return rows

    with monkeypatch.context() as patch:
        patch.setattr(erasure, "_MAX_MOVED_ROWS", 30)
        patch.setattr(PostgreSQL, "execute", execute_and_upload)
        assert aggregator.store.erase_deleted_reports()
    assert sum(sql.startswith("TRUNCATE") for sql in statements) == 2
    aggregator.collect()
    assert [b.aggregate_result for b in aggregator.list_batches()] == [[100 + len(statements)]]


@pytest.mark.slow
def test_sqlite_stores_waiting_reports_compactly_and_reuses_space(
    make_leader, helper, tmp_path, clock
):
    collection = make_dap_collection(16, helper.url)
    aggregator, [(path, body)] = make_leader(collection, clock=clock), make_uploads(collection, 1)

    def upload_and_get_file_size(count):
        aggregator.upload([(path, os.urandom(16) + body[16:]) for _ in range(count)])
        assert aggregator.store.erase_deleted_reports()
        return (tmp_path / "twocoins.db").stat().st_size

    empty_size, full_size = upload_and_get_file_size(0), upload_and_get_file_size(5000)
    assert len(body) == 806 and (full_size - empty_size) / 5000 < 1100
    assert aggregator.store.delete_reports("app", "2027-02-01") == 5000
    assert upload_and_get_file_size(4500) == full_size
