"""The baseline server: Flask with one synced sqlite-utils insert per request, and no validation."""

import sqlite3
import threading
from contextlib import closing

import sqlite_utils
from flask import Flask, request


def create_app(path: str) -> Flask:
    app, local = Flask(__name__), threading.local()
    write_lock = threading.Lock()  # Faster than contention in SQLite's busy handler.
    with closing(sqlite_utils.Database(path)) as db:
        db.enable_wal()
        columns = ("id", "collection", "revision", "period", "answers")
        db["reports"].create(dict.fromkeys(columns, str), pk="id")

    @app.post("/v1/reports")
    def upload_report() -> dict[str, int]:
        if not hasattr(local, "reports"):
            db = sqlite_utils.Database(sqlite3.connect(path, timeout=60))
            db.execute("PRAGMA synchronous=FULL")
            local.reports = db["reports"]
        report = request.get_json()
        with write_lock:
            local.reports.insert(report)
        return {"accepted": 1}

    @app.get("/healthz")
    def get_health() -> dict[str, str]:
        return {"status": "ok"}

    return app
