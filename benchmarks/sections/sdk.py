"""The SDK's overhead in its host, against sentry-sdk and posthog. Every server is on loopback."""

import socket
import statistics
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from client_sdk import Collection

from ..context import BenchmarkContext, CommandLine, run_command
from ..servers import get_socket_url
from ..table import ResultRow
from ..workloads import (
    DEFAULT_COLLECTION,
    make_range_attributes,
    make_weekly_collection,
    make_yes_no_attributes,
)

# By environment: how an app starts the SDK, with its default settings.
_INIT_CODE = {
    "sdk": "from client_sdk import Client\n"
    "client = Client(file, url, consent=True, state_dir=state)",
    "sentry": "import sentry_sdk\nsentry_sdk.init(url.replace('//', '//key@') + '/1')",
    "posthog": "from posthog import Posthog\nclient = Posthog('key', host=url, app_host=url)",
}
_PEER_NAMES = {"sentry": "sentry-sdk", "posthog": "posthog"}
_EVENT_CODE = {
    "sdk": "client.record(a000=True)",
    "sentry": "sentry_sdk.capture_message('a000')",
    "posthog": "client.capture('a000', distinct_id='device')",
}
_LABELS = [f"label{number}" for number in range(1024)]
# By attribute type: its definition, and the expression that is recorded.
_RECORD_CASES = {
    "a yes/no": ({}, "True"),
    "one of 1,024 choices": ({"choices": _LABELS}, "'label999'"),
    "two of 1,024 labels": ({"any_of": _LABELS}, "('label1', 'label999')"),
    "two of 1,024 labels with `max_labels`": (
        {"any_of": _LABELS, "max_labels": 8},
        "('label1', 'label999')",
    ),
    "a number": ({"range": [0, 100]}, "n % 100"),
    "a number in buckets": ({"buckets": [1, 3, 10, 30]}, "n % 100"),
    "a text": ({"text": True}, "'example.org'"),
}
_PRELUDE = "import os, sys, time\nurl, file, state = sys.argv[1:]\n"
# Skips the exit handlers, which are measured separately.
_TIMING_TEMPLATE = """{setup}
start_time = time.{clock}()
{timed}
print(time.{clock}() - start_time, flush=True)
{check}
os._exit(0)
"""
_ASSERT_ENABLED = "assert client.status().on, client.status().reason"


class _AcceptAllHandler(BaseHTTPRequestHandler):
    """Discards each upload and responds with 200."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def _run_sink_server() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _AcceptAllHandler) as server:
        server.handle_error = lambda *_: None  # The apps disconnect abruptly at exit.
        threading.Thread(target=server.serve_forever).start()
        try:
            yield get_socket_url(server.socket)
        finally:
            server.shutdown()


def _build_app_command(
    context: BenchmarkContext, name: str, url: str, collection: Collection, code: str
) -> CommandLine:
    """Return a command with its own state directory, which persists across its runs."""
    return [
        context.get_interpreter(name),
        "-I",
        "-c",
        _PRELUDE + code,
        url,
        context.write_collection(collection),
        context.make_directory(),
    ]


def _make_comparison_rows(
    label: str, durations: dict[str, float], target: float
) -> Iterator[ResultRow]:
    for name, peer_name in _PEER_NAMES.items():
        yield ResultRow(label, durations["sdk"], "s", durations[name], peer_name, target)


def benchmark_sdk(context: BenchmarkContext) -> Iterator[ResultRow]:
    collection = make_weekly_collection(make_yes_no_attributes(16), 1, epsilon=2)
    with _run_sink_server() as url:
        yield from _benchmark_startup(context, url, collection)
        yield from _benchmark_record(context, url, collection)
    yield from _benchmark_exit(context)


def _build_timing_script(name: str, setup: str, timed: str, clock: str) -> str:
    return _TIMING_TEMPLATE.format(
        setup=setup, timed=timed, clock=clock, check=_ASSERT_ENABLED * (name == "sdk")
    )


def _benchmark_startup(
    context: BenchmarkContext, url: str, collection: Collection
) -> Iterator[ResultRow]:
    apps = {
        name: _build_app_command(
            context, name, url, collection, _build_timing_script(name, "", start, "perf_counter")
        )
        for name, start in _INIT_CODE.items()
    }
    # The first round creates the state file and warms the caches, and is discarded.
    _, *rounds = (
        {name: float(run_command(app)) for name, app in apps.items()}
        for _ in range(context.select_size(22, 4))
    )
    medians = {name: statistics.median(timings[name] for timings in rounds) for name in apps}
    yield from _make_comparison_rows("SDK import and construction, nothing due", medians, 5)


def _benchmark_record(
    context: BenchmarkContext, url: str, collection: Collection
) -> Iterator[ResultRow]:
    call_count = 2000  # In quick mode too: with fewer, the initial saves would dominate.

    def measure_call(
        name: str, event: str, collection: Collection = collection, clock: str = "thread_time"
    ) -> float:
        setup = f"{_INIT_CODE[name]}\nn = 0\n{event}"
        code = _build_timing_script(name, setup, f"for n in range({call_count}): {event}", clock)
        return (
            statistics.median(
                float(run_command(_build_app_command(context, name, url, collection, code)))
                for _ in range(3)
            )
            / call_count
        )

    costs = {name: measure_call(name, event) for name, event in _EVENT_CODE.items()}
    label = "A repeated `record`"
    yield from _make_comparison_rows(label, costs, 5)
    counter = measure_call("sentry", "sentry_sdk.metrics.count('a000', 1)")
    yield ResultRow(label, costs["sdk"], "s", counter, "sentry-sdk's `metrics.count`")
    changing_case = (
        "client.record(number0=n % 100)",
        make_weekly_collection(make_range_attributes(1), 1, epsilon=2),
        "perf_counter",
    )
    yield ResultRow(
        "A `record` of a number that changes every time", measure_call("sdk", *changing_case), "s"
    )
    for description, (table, value) in _RECORD_CASES.items():
        attribute = make_weekly_collection({"x": table}, 1, epsilon=2).attributes["x"]
        costs_by_reducer = {
            reducer: measure_call(
                "sdk",
                f"client.record(x={value})",
                make_weekly_collection({"x": table | {"keep": reducer}}, 1, epsilon=2),
            )
            for reducer in attribute.supported_reducers
        }
        label = f"A repeated `record` of {description}, under its slowest `keep`"
        yield ResultRow(label, max(costs_by_reducer.values()), "s", costs["posthog"], "posthog", 5)


def _benchmark_exit(context: BenchmarkContext) -> Iterator[ResultRow]:
    run_count = context.select_size(20, 3)
    submit = (
        f"client.submit(**dict.fromkeys(client.collection.attributes, True))\n{_ASSERT_ENABLED}"
    )
    events = _EVENT_CODE | {"sdk": submit}
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as silent_listener:

        def measure_total(name: str, code: str) -> float:
            app = _build_app_command(
                context, name, get_socket_url(silent_listener), DEFAULT_COLLECTION, code
            )
            return sum(context.measure_process(app).seconds for _ in range(run_count))

        def measure_with_sdk(name: str) -> float:
            return measure_total(name, f"{_INIT_CODE[name]}\n{events[name]}")

        totals = {"sdk": measure_with_sdk("sdk")}
        with ThreadPoolExecutor() as pool:  # Concurrent, since the peers mostly wait.
            totals |= zip(_PEER_NAMES, pool.map(measure_with_sdk, _PEER_NAMES), strict=True)
        added = {name: seconds - measure_total(name, "") for name, seconds in totals.items()}
    yield from _make_comparison_rows(
        f"Time that the SDK adds to {run_count} runs, server silent", added, 10
    )
