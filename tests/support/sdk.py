"""Shared by the SDK's tests: collections, a fault-injecting proxy and host app processes.

The collections' dates are in the past, so that a real aggregator accepts their periods.
"""

import json
import os
import select
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from client_sdk import protocol
from client_sdk.device.state_store import StateStore
from client_sdk.embedding import prompt
from client_sdk.runtime.host_process import HostProcess
from support.common import DAP_SETTINGS, FakeClock, make_collection, write_toml

TWO_YEARS = {"period": "month", "starts": "2020-01-01", "ends": "2021-12-31"}
MIXED_ATTRIBUTES = {
    "a": "A",
    "b": "B",
    "theme": {"choices": ["light", "dark"]},
    "rating": {"range": [0, 10], "default": 0},
    "site": {"text": True},
}
REDUCER_ATTRIBUTES = {
    "used": {"any_of": ["add", "drop", "list"]},
    "total": {"range": [0, 255], "keep": "sum"},
    "most": {"buckets": [1, 10], "keep": "max"},
    "took": {"buckets": [1, 10], "keep": "random"},
    "failed": {"keep": "random"},
}
BOOLEAN_ATTRIBUTES = {"a": "A", "b": "B", "c": "C"}
# At this ε, a report differs from the true answers with probability below 1e-9.
NOISELESS_EPSILON = 30
ONCE_COLLECTION = make_collection(BOOLEAN_ATTRIBUTES, name="once", epsilon=NOISELESS_EPSILON)
MONTHLY_COLLECTION = make_collection(
    BOOLEAN_ATTRIBUTES,
    name="monthly",
    epsilon=NOISELESS_EPSILON,
    budget=24 * NOISELESS_EPSILON,
    **TWO_YEARS,
)
MIXED_COLLECTION = make_collection(
    MIXED_ATTRIBUTES,
    name="mixed",
    epsilon=4 * NOISELESS_EPSILON,
    budget=96 * NOISELESS_EPSILON,
    **TWO_YEARS,
)
WIDE_COLLECTION = make_collection(24, name="many", epsilon=45, budget=24 * 45, **TWO_YEARS)
REDUCER_COLLECTION = make_collection(
    REDUCER_ATTRIBUTES,
    name="keeping",
    epsilon=4 * NOISELESS_EPSILON,
    budget=96 * NOISELESS_EPSILON,
    **TWO_YEARS,
)
CRASH_COLLECTION = make_collection(
    {"crash_site": {"text": True}}, name="crashes", max_events=4, **DAP_SETTINGS, **TWO_YEARS
)
JANUARY, FEBRUARY = FakeClock("2020-01-15").now, FakeClock("2020-02-15").now
HOUR, DAY = 3600, 86_400
# Python 3.12 and later warn about a fork in a process with threads.
WARNINGS = ["-W", "default", "-W", "ignore:This process:DeprecationWarning"]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met before the timeout"
        time.sleep(0.005)


def read_document(directory, collection):
    return StateStore(str(directory / f"{collection.name}.sqlite")).read_document()


def simulate_input(monkeypatch, text):
    """Make the terminal interactive, and answer each prompt with `text`."""
    monkeypatch.setattr(HostProcess, "is_interactive", lambda _: True)
    monkeypatch.setattr(prompt, "_has_pending_input", lambda: False)
    monkeypatch.setattr(prompt, "_read_line", lambda timeout: text)


class RecordedRequest(NamedTuple):
    target: str
    headers: dict
    body: str


class _ProxyHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        network, fault = self.server, self.server.fault
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length).decode("latin-1")
        if len(body) < length:
            return
        network.received.append(RecordedRequest(self.path, dict(self.headers), body))
        if fault == "silent":
            network.recovered.wait(60)
        elif fault == "dripping":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n")
            while not network.recovered.wait(0.05):
                self.wfile.write(b" ")
        elif fault == "held":
            network.recovered.wait(60)
            self._send_response(*self._forward_request(body))
        elif fault == "reply lost":
            self._forward_request(body)
        else:
            self._send_response(*(fault or self._forward_request(body)))

    do_GET = do_PUT = do_POST

    def do_CONNECT(self):
        self.server.received.append(RecordedRequest(self.path, dict(self.headers), ""))
        host, port = self.path.split(":")
        assert host == "127.0.0.1"
        with socket.create_connection((host, port)) as remote:
            self._send_response(200, {}, b"")
            peers = {remote: self.connection, self.connection: remote}
            while data := (readable := select.select(list(peers), [], [])[0][0]).recv(65_536):
                peers[readable].sendall(data)

    def _acknowledge_report(self, body):
        with self.server.lock:
            if is_new := json.loads(body) not in self.server.accepted:
                self.server.accepted.append(json.loads(body))
        status, response = protocol.build_response(int(is_new), int(not is_new), [])
        return status, {}, json.dumps(response).encode()

    def _forward_request(self, body):
        if not self.server.aggregator_url:
            return self._acknowledge_report(body)
        connection = HTTPConnection(self.server.aggregator_url.removeprefix("http://"), timeout=30)
        connection.request(
            "POST", protocol.REPORTS_PATH, body, {"Content-Type": protocol.JSON_MEDIA_TYPE}
        )
        response = connection.getresponse()
        reply = response.read()
        connection.close()
        if json.loads(reply).get("accepted"):
            self.server.accepted.append(json.loads(body))
        return response.status, {"Set-Cookie": "who=you"}, reply

    def _send_response(self, status, headers, body):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class FaultProxy(ThreadingHTTPServer):
    """Sits between devices and an aggregator, and also acts as an HTTP proxy.

    `fault` is None, "silent", "dripping", "held", "reply lost", or a (status, headers, body) tuple.
    If `aggregator_url` is None, the proxy acknowledges and deduplicates reports itself.
    """

    request_queue_size = 64

    def __init__(self, aggregator_url, tls=None):
        super().__init__(("127.0.0.1", 0), _ProxyHandler, bind_and_activate=False)
        self.server_bind()  # Connections are refused until `start`.
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_address[1]}"
        self.aggregator_url, self.fault = aggregator_url, None
        self.lock = threading.Lock()
        self.received, self.accepted = [], []
        self.recovered, self._is_started = threading.Event(), False

    def start(self):
        if not self._is_started:
            self._is_started = True
            self.server_activate()
            threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def recover(self):
        self.fault = None
        self.recovered.set()
        self.start()

    def get_bodies(self):
        return {item.body for item in self.received}

    def handle_error(self, *_):
        pass  # Devices may disconnect at any time.

    def __exit__(self, *_):
        self.recovered.set()
        if self._is_started:
            self.shutdown()
        self.server_close()


class HostApp:
    """Runs scripts as host apps. A script calls `create_client(now, consent)`."""

    EXIT_CODE = 7
    PRELUDE = """
import os, sys, time
from client_sdk import Client
from client_sdk.delivery import upload_worker

# For a loaded machine.
upload_worker.FIRST_TIMEOUT_SECONDS = upload_worker.RETRY_TIMEOUT_SECONDS = 30
FILE, URL, STATE = sys.argv[1:]
JANUARY, FEBRUARY = {january}, {february}

def create_client(now=JANUARY, consent=True, url=URL, state=STATE):
    clock = now if callable(now) else lambda: now
    return Client(FILE, url, consent=consent, state_dir=state, clock=clock)
"""

    def __init__(self, directory, url):
        self.directory, self.url, self.state_dir = directory, url, directory / "state"

    @contextmanager
    def start_script(self, collection, script, *, wrapper=(), **environment):
        file = self.directory / f"{collection.name}.toml"
        if not file.exists():
            write_toml(file, collection)
        code = self.PRELUDE.format(january=JANUARY, february=FEBRUARY) + textwrap.dedent(script)
        code += f"\nsys.exit({self.EXIT_CODE})"
        command = [*wrapper, sys.executable, *WARNINGS, "-c", code, file, self.url, self.state_dir]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, text=True, env=os.environ | environment, **pipes) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    process.kill()

    def assert_clean_exit(self, process):
        output = process.communicate(timeout=120)
        assert (*output, process.returncode) == ("", "", self.EXIT_CODE), "".join(output)

    def run_concurrently(self, collection, scripts):
        """Run `scripts` together. `print(flush=True); input()` is their barrier."""
        with ExitStack() as stack:
            processes = [
                stack.enter_context(self.start_script(collection, item)) for item in scripts
            ]
            for process in processes:
                process.stdout.readline()
            for process in processes:
                print(file=process.stdin, flush=True)
            for process in processes:
                self.assert_clean_exit(process)

    def run_script(self, collection, script, **environment):
        """Run `script`, and assert that it keeps its exit code and prints nothing."""
        with self.start_script(collection, script, **environment) as process:
            self.assert_clean_exit(process)
