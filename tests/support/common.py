"""Helpers that several test files share."""

import atexit
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import requests

from client_sdk import Collection, protocol

PROJECT_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = PROJECT_ROOT.parent / "shared" / "data"  # Optional; tests skip without it.
TOKEN = "test-token"
AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
JSON_LINES_HEADERS = {"Content-Type": protocol.JSON_LINES_MEDIA_TYPE}
FALSE_FAILURE_RATE = 1e-6  # The maximum for each statistical test.

# Bound for the life of the process and never listening, so every connection is refused.
_unreachable_socket = socket.socket()
_unreachable_socket.bind(("127.0.0.1", 0))
atexit.register(_unreachable_socket.close)
UNREACHABLE_URL = f"http://127.0.0.1:{_unreachable_socket.getsockname()[1]}"

MONTHLY = {"period": "month", "starts": "2027-01-01", "ends": "2028-12-31"}
# The settings of a collection whose helper is unreachable.
DAP_SETTINGS = {
    "p": 0.9,
    "budget": 8,
    "key": "AQAgAAEAAQAg" + "A" * 42 + "E",
    "helper": {
        "operator": "The Example Foundation",
        "url": UNREACHABLE_URL,
        "key": "AgAgAAEAAQAg" + "B" * 42 + "E",
    },
}
DAP_INIT_OPTIONS = (
    "--helper",
    f"--key={DAP_SETTINGS['key']}",
    *(f"--helper-{key}={DAP_SETTINGS['helper'][key]}" for key in ("url", "key")),
    "--operator=Example",
)


def make_collection(attributes=("dark_mode", "screen_reader"), **settings):
    """`attributes` is a count, names or a table. p defaults to 0.75, unless `epsilon` is set."""
    if isinstance(attributes, int):
        attributes = [f"a{number:03}" for number in range(attributes)]
    if not isinstance(attributes, dict):
        attributes = {name: f"Has {name}" for name in attributes}
    privacy = {} if "epsilon" in settings else {"p": 0.75}
    return Collection.from_dict({"name": "app", **privacy, **settings, "attributes": attributes})


def write_toml(path, collection):
    def format_value(value):
        if isinstance(value, dict):
            return (
                "{"
                + ", ".join(f"{key} = {format_value(item)}" for key, item in value.items())
                + "}"
            )
        return json.dumps(value, ensure_ascii=False)

    lines = [f"{key} = {format_value(value)}\n" for key, value in collection.to_dict().items()]
    path.write_text("".join(lines), "utf-8")
    return path


class FakeClock:
    """A replacement for `time.time` that moves only when it is set."""

    def __init__(self, iso_time="2027-01-15"):
        self.set(iso_time)

    def set(self, iso_time):
        self.now = datetime.fromisoformat(str(iso_time)).replace(tzinfo=UTC).timestamp()

    def __call__(self):
        return self.now


def make_report(collection, /, answers=None, period=0, segments=None, **overrides):
    """Return a report as a dict. `answers` are already randomized, and default to a fresh draw."""
    randomized = collection.randomize({}) if answers is None else answers
    return json.loads(protocol.encode_report(collection, randomized, period, segments)) | overrides


def encode_batch(reports):
    return "\n".join(item if isinstance(item, str) else json.dumps(item) for item in reports)


def run_cli(*arguments, **options):
    """Run the command line in a subprocess."""
    command = [sys.executable, "-m", "twocoins", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, **options)


def read_code_blocks(page, language):
    """Return the fenced `language` blocks of `page`, a path relative to the project root."""
    text = (PROJECT_ROOT / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


class ServerProcess:
    """An HTTP client for a running server."""

    def __init__(self, process, url):
        self.process, self.url = process, url

    def get(self, path, **parameters):
        return requests.get(self.url + path, parameters, headers=AUTH_HEADERS, timeout=30)

    def post_reports(self, reports):
        return requests.post(
            self.url + protocol.REPORTS_PATH,
            encode_batch(reports),
            headers=JSON_LINES_HEADERS,
            timeout=30,
        )

    def get_report_count(self):
        return sum(item["reports"] for item in self.get("/v1/collections").json()["collections"])


@contextmanager
def run_serve_command(directory, *collections, db=None, port=0, arguments=(), **options):
    """Run `twocoins serve` in a subprocess, on loopback."""
    files = [write_toml(directory / f"served-{n}.toml", item) for n, item in enumerate(collections)]
    command = [sys.executable, "-m", "twocoins", "serve", *files, *arguments]
    command += ["--db", db or directory / "twocoins.db", "--port", str(port)]
    environment = os.environ | {"TWOCOINS_TOKEN": TOKEN}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, **options
    ) as process:
        try:
            first_line = process.stdout.readline()
            assert first_line.startswith("Taking reports at "), first_line
            yield ServerProcess(process, first_line.split()[-1])
        finally:
            process.terminate()
