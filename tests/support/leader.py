"""An in-process leader and helper, and DAP uploads for them."""

import re
import sqlite3
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

from werkzeug.serving import WSGIRequestHandler, make_server

from aggregator.helper.web import create_helper
from aggregator.storage.batches import BatchTable
from aggregator.storage.leader_state import LeaderStateTable
from aggregator.storage.scheduler_clock import SchedulerClock
from aggregator.web.service import get_aggregator
from client_sdk.collection.trust_model.dap_report import shard_and_encrypt
from client_sdk.dap.messages import build_upload_path
from client_sdk.dap.version import PROBLEM_TYPE_PREFIX
from support.common import AUTH_HEADERS
from support.dap import HELPER_KEY, HELPER_TOKEN

JANUARY_TIMESTAMP = 1_798_761_600  # The start of the first period of MONTHLY.
NO_NOISE = {"budget": 1000}  # With one period, the noise is then zero almost surely.


class _SilentRequestHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def run_wsgi_app(app):
    """Serve `app` on loopback, and yield its URL."""
    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=_SilentRequestHandler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def run_local_helper(db):
    """Serve the real helper. A test can replace `helper.app` with any WSGI app."""
    helper = SimpleNamespace(real_app=create_helper(HELPER_KEY, db, HELPER_TOKEN))
    helper.app = helper.real_app
    with run_wsgi_app(lambda *arguments: helper.app(*arguments)) as helper.url:
        yield helper


def load_dump(db, path):
    """Load a SQLite dump into an empty SQLite or PostgreSQL database."""
    dump = path.read_text("utf-8")
    if db.startswith("postgresql://"):
        import psycopg

        dump = re.sub(r"X'(\w*)'", r"'\\x\1'", dump).replace("BLOB", "BYTEA")
        with psycopg.connect(db, autocommit=True) as connection:
            connection.execute(dump.replace("WITHOUT ROWID", ""))
    else:
        with closing(sqlite3.connect(db)) as connection:
            connection.executescript(dump)


def make_uploads(collection, count, vector=None, timestamp=0, segments=None):
    """Return the path and body of `count` reports with the measurement `vector`."""
    task = collection.task.get_period_task(collection.schedule.get_period_at(timestamp) or 0)
    path = build_upload_path(task.id, collection.revision, segments or {})
    vector = vector or [1] + [0] * (task.length - 1)
    return [(path, shard_and_encrypt(task, vector, timestamp).encode()) for _ in range(count)]


class ManualLeader:
    """An aggregator whose leader thread is stopped, so that a test runs each round."""

    def __init__(self, app):
        self.app, self.client, self.leader = app, app.test_client(), get_aggregator(app).leader
        self.store = get_aggregator(app).store
        self.leader.stop()

    def put(self, path, body):
        """PUT one report. Return "accepted", "duplicate" or the DAP problem type."""
        response = self.client.put(path, data=body)
        if response.status_code == 201:
            return "accepted" if response.json["accepted"] else "duplicate"
        assert (response.status_code, response.mimetype) == (400, "application/problem+json")
        return response.json["type"].removeprefix(PROBLEM_TYPE_PREFIX)

    def upload(self, reports):
        """Submit all reports at once, so that they share a commit."""
        uploads, responses = get_aggregator(self.app).uploads, []
        completed = threading.Semaphore(0)

        def record_response(response):
            responses.append(response)
            completed.release()

        route, url_adapter = uploads.routes["dap"], self.app.url_map.bind("")
        for path, body in reports:
            _, arguments = url_adapter.match(path, "PUT")
            uploads.submit_upload(route, arguments, "127.0.0.1", {}, body, record_response)
        assert all(completed.acquire(timeout=30) for _ in reports)
        assert [response for response in responses if response.status != 201] == []

    def collect(self, name="app"):
        """POST to the `collect` route, and return the response's JSON."""
        return self.client.post(f"/v1/collections/{name}/collect", headers=AUTH_HEADERS).json

    def run_until(self, clock, day):
        """Poll on `day`, as if the leader had been running meanwhile."""
        clock.set(day)
        assert self._poll_after(clock, 3600)

    def skip_retention_period(self, clock):
        """Run one round as if the leader had polled regularly for the next 91 days."""
        return self._poll_after(clock, 91 * 86_400)

    def _poll_after(self, clock, seconds):
        clock.now += seconds
        poll_time = int(clock.now) - 3600
        with self.store.begin_transaction("write") as tx:
            LeaderStateTable(tx.db).set_clock("app", SchedulerClock(poll_time, poll_time))
        return self.leader.run_round()

    @contextmanager
    def open_batch_table(self):
        with self.store.begin_transaction() as tx:
            yield BatchTable(tx.db)

    def list_batches(self):
        with self.open_batch_table() as table:
            return table.list_collected("app")

    def list_periods(self):
        with self.open_batch_table() as table:
            return table.get_progress("app")

    def get_helper_status(self):
        with self.open_batch_table() as table:
            return table.get_helper_status("app")

    def get_progress(self):
        """Return the counted, waiting, late and rejected reports of the only period."""
        [period] = self.list_periods()
        return period.counted, period.waiting, period.late, period.rejected

    def get_metrics(self):
        return self.client.get("/metrics", headers=AUTH_HEADERS).text

    def count_devices(self):
        with self.store.begin_transaction() as tx:
            return sum(tx.get_report_counts("app").values())

    def count_queued_reports(self):
        """Return the number of stored reports that are in no job."""
        with self.store.begin_transaction() as tx:
            return tx.db.execute("SELECT count(*) FROM waiting")[0][0]
