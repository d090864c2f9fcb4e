"""Servers that share a database, start with different files, or reach it through a pooler."""

import getpass
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.common import AUTH_HEADERS, make_collection, make_report
from support.servers import PAST_SCHEDULE, post_reports, run_aggregator, wait_until

from aggregator.errors import InputError
from aggregator.storage.store import Store
from client_sdk import Collection, CollectionError

APP, CONFLICTING = make_collection(), make_collection(p=0.5)
OLD, NEW = (
    make_collection(["a", "b"], **PAST_SCHEDULE),
    make_collection(["b", "c"], **PAST_SCHEDULE),
)


def get_listing(app):
    [result] = app.test_client().get("/v1/collections", headers=AUTH_HEADERS).json["collections"]
    return result


def test_conflicting_file_does_not_unregister_running_replica(make_app, db, caplog):
    first, second = make_app(APP, db=db), make_app(CONFLICTING, db=db)
    # Neither pools reports from the two mechanisms.
    assert [len(get_listing(item)["revisions"]) for item in (first, second)] == [1, 1]
    assert post_reports(first, [make_report(APP), make_report(CONFLICTING)]).json["accepted"] == 1
    assert post_reports(second, [make_report(CONFLICTING)]).json["rejected"][0]["retry"]
    assert get_listing(second) == get_listing(first) == get_listing(make_app(db=db))
    assert "restart with its new file" in caplog.text


def test_name_without_reports_can_change_and_revert(make_app, db):
    for source in (APP, CONFLICTING, APP):
        app = make_app(source, db=db)
        assert get_listing(app)["revision"] == source.revision
    assert post_reports(app, [make_report(APP)]).json["accepted"] == 1


def test_concurrent_first_reports_select_one_conflicting_revision(make_app, db):
    def send_reports(app, source):
        return post_reports(app, [make_report(source) for _ in range(50)]).json["accepted"]

    for _ in range(5):
        apps = [make_app(source, db=db) for source in (APP, CONFLICTING)]
        with ThreadPoolExecutor() as pool:
            assert sorted(pool.map(send_reports, apps, (APP, CONFLICTING))) == [0, 50]
        assert Store(db).delete_reports("app") == 50


def test_most_recently_served_revision_is_current(make_app, db):
    apps = []
    for source in (OLD, NEW, OLD, NEW):
        apps.append(make_app(source, db=db))
        assert {get_listing(app)["revision"] for app in apps} == {source.revision}
    # Revisions that are served together keep their stored order, whatever the argument order.
    assert get_listing(make_app(NEW, OLD, db=db))["revision"] == NEW.revision


def test_description_change_reaches_running_replica(make_app, db):
    app = make_app(make_collection({"a": "First"}), db=db)
    get_listing(app)
    make_app(make_collection({"a": "Second"}), db=db)
    assert get_listing(app)["revisions"][0]["definition"]["attributes"] == {"a": "Second"}


def test_label_list_may_grow_but_not_change(make_app):
    short, long, other = (
        make_collection(
            {"a": {"choices": list(labels)}}, segments={"os": list(labels)}, **PAST_SCHEDULE
        )
        for labels in ("xy", "xyz", "xw")
    )
    reports = [make_report(item, segments={"os": "x"}) for item in (short, long)]
    post_reports(make_app(short), reports[:1])
    assert post_reports(make_app(long), reports).json == {
        "accepted": 1,
        "duplicates": 1,
        "rejected": [],
    }
    make_app(short)
    with pytest.raises(ValueError, match="changes its attribute a"):
        make_app(other)


def test_reserved_segment_name_is_rejected(make_app):
    with pytest.raises(CollectionError, match=r"`segments\.period` clashes"):
        make_app(make_collection(segments={"period": ["x"]}))


def test_startup_parses_each_definition_at_most_once(make_app, monkeypatch):
    sources, parsed = [make_collection(name=f"app{n}") for n in range(20)], []
    from_dict = Collection.from_dict
    monkeypatch.setattr(Collection, "from_dict", lambda d: parsed.append(d) or from_dict(d))
    get_listing(make_app(sources[0]))
    assert not parsed
    make_app(*sources[1:]).test_client().get("/v1/collections", headers=AUTH_HEADERS)
    assert len(parsed) == 1


@contextmanager
def run_pgbouncer(pgbouncer, postgres):
    """Yield the URL of an empty database behind PgBouncer in transaction pooling mode."""
    name = postgres.new_database().rpartition("/")[2]
    user = "postgres" if getpass.getuser() == "root" else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)
        Path(directory, "settings").write_text(
            f"[databases]\n{name} = host={postgres.directory} user=tests\n"
            f"[pgbouncer]\nlisten_port = 5432\nunix_socket_dir = {directory}\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        with subprocess.Popen([pgbouncer, "-q", "settings"], cwd=directory, user=user) as process:
            try:
                wait_until(Path(directory, ".s.PGSQL.5432").exists)
                yield f"postgresql://tests@/{name}?host={directory}"
            finally:
                process.kill()


@pytest.mark.slow
def test_replicas_work_behind_pgbouncer_in_transaction_mode(tmp_path, postgres, program):
    def send_reports(server):
        return [
            (server.post_reports([make_report(APP)]).status_code, server.get_report_count())[0]
            for _ in range(15)
        ]

    with (
        run_pgbouncer(program("pgbouncer", "/usr/sbin/pgbouncer"), postgres) as db,
        run_aggregator(tmp_path, APP, db=db) as first,
        run_aggregator(tmp_path, APP, db=db) as other,
        ThreadPoolExecutor() as pool,
    ):
        assert list(pool.map(send_reports, [first, other] * 2)) == [[200] * 15] * 4
        assert Store(db).delete_reports("app") == 60
        assert first.log.read_text().count("\n") == 2  # Only the two start-up lines.


def test_error_for_deleted_label_says_to_restore_it(make_app):
    old, new = (
        make_collection({"commands": {"any_of": [*labels]}}, **PAST_SCHEDULE)
        for labels in ("abc", "acd")
    )
    post_reports(make_app(old), [make_report(old)])
    with pytest.raises(InputError, match=r'put "b" back in `attributes.commands`') as error:
        make_app(new)
    assert "forget" not in str(error.value)
