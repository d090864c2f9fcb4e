"""Real servers on loopback, with malformed, slow or numerous clients."""

import http.client
import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
import requests
from support.common import (
    AUTH_HEADERS,
    JSON_LINES_HEADERS,
    TOKEN,
    encode_batch,
    make_collection,
    make_report,
)
from support.servers import TIMEOUT_SECONDS, dump_tables, run_aggregator, wait_until

from client_sdk.protocol import MAX_REQUEST_BYTES, REPORTS_PATH

APP = make_collection()
POST = f"POST {REPORTS_PATH} HTTP/1.1\r\nHost: t\r\nContent-Type: application/x-ndjson\r\n".encode()
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
MEGABYTE = b" " * (1 << 20)
MALFORMED_REQUESTS = [
    b"\x16\x03\x01\x02\x00\x01\r\n\r\n",
    b"GET /\xff HTTP/1.1\r\nHost t\r\n\r\n",
    POST + b"Content-Length: -1\r\n\r\n",
    POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx",
    CHUNKED + b"zz\r\n",
]
PARTIAL_REQUESTS = [
    b"",
    b"POST /v1/rep",
    POST,
    POST + b"Content-Length: 99\r\n\r\n{",
    CHUNKED + b"9\r\n{",
]


def build_request(body, length=None):
    return POST + b"Content-Length: %d\r\n\r\n" % (length or len(body)) + body


def make_body(count=1):
    return encode_batch(make_report(APP) for _ in range(count)).encode()


def read_to_end(connection):
    received = b""
    with suppress(ConnectionError):
        while chunk := connection.recv(65536):
            received += chunk
    return received


@pytest.fixture(scope="module", params=["serve", "gunicorn"])
def any_server(request, tmp_path_factory):
    with run_aggregator(
        tmp_path_factory.mktemp("http"), APP, wsgi=request.param == "gunicorn"
    ) as server:
        yield server


@pytest.mark.parametrize(
    "wsgi", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["serve", "gunicorn"]
)
def test_server_handles_uploads_and_reads_on_each_database(tmp_path, db, wsgi):
    with run_aggregator(tmp_path, APP, db=db, wsgi=wsgi) as server:
        first = make_report(APP)
        single = requests.post(server.url + REPORTS_PATH, json=first)
        assert single.json() == {"accepted": 1, "duplicates": 0, "rejected": []}
        assert single.headers["Content-Type"] == "application/json"
        body = encode_batch([first, "junk", *(make_report(APP) for _ in range(500))]).encode()
        chunks = (body[n : n + 7] for n in range(0, len(body), 7))
        response = requests.post(
            server.url + REPORTS_PATH, chunks, headers=JSON_LINES_HEADERS
        ).json()
        assert (response["accepted"], response["duplicates"], response["rejected"][0]["line"]) == (
            500,
            1,
            2,
        )
        assert server.post_reports(["junk"]).status_code == 422
        forwarded = JSON_LINES_HEADERS | {"X-Forwarded-For": "192.0.2.1"}
        assert (
            requests.post(server.url + REPORTS_PATH, make_body(1001), headers=forwarded).status_code
            == 413
        )
        assert server.get("/v1/collections/app/estimates").json()["estimates"][0]["reports"] == 501
        assert requests.get(server.url + "/v1/collections").status_code == 401


def test_response_is_independent_of_tcp_segmentation(any_server):
    def send_in_segments(*segments):
        with any_server.connect() as connection:
            for segment in segments:
                time.sleep(0.02)
                connection.sendall(segment)
            head, _, body = read_to_end(connection).partition(b"\r\n\r\n")
        return sorted(re.sub(rb"(?<=date: ).*", b"", head.lower()).splitlines()), body

    complete, split = (
        build_request(make_body()).replace(b"Host: t", b"Host: t\r\nConnection: close")
        for _ in "ab"
    )
    assert send_in_segments(complete) == send_in_segments(split[:-9], split[-9:])
    # Pipelined requests get their responses in order.
    last = complete.replace(b'"id": "', b'"id": "x')[:-1]
    assert re.findall(
        rb"HTTP/1.1 (\d+)", send_in_segments(build_request(make_body()) + last)[1]
    ) == [b"422"]


def test_body_size_limit_is_exact(any_server):
    before = any_server.get_report_count()
    for extra, status in ((1, 413), (0, 200)):
        body = (make_body() + b"\n").ljust(MAX_REQUEST_BYTES + extra)
        chunked = requests.post(
            any_server.url + REPORTS_PATH, iter([body]), headers=JSON_LINES_HEADERS
        )
        assert chunked.status_code == status
    assert any_server.send_raw_request(build_request(b"", 1 << 50)).startswith(b"HTTP/1.1 413")
    assert any_server.get_report_count() == before + 1


def test_truncated_body_is_not_counted_or_permanently_rejected(any_server):
    before, body = any_server.get_report_count(), make_body(2)
    for request in (
        build_request(body[:-9], len(body)),
        CHUNKED + b"%x\r\n%b\r\n" % (len(body), body),
    ):
        with any_server.connect(request) as connection:
            connection.shutdown(socket.SHUT_WR)
            assert read_to_end(connection)[:12] in (b"", b"HTTP/1.1 400")
    assert any_server.get_report_count() == before


def test_malformed_http_never_returns_500(any_server):
    request_suffix = f"HTTP/1.1\r\nHost: t\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode()
    for request in (
        *MALFORMED_REQUESTS,
        b"GET /v1/collections/app/estimates?by=\xff " + request_suffix,
    ):
        assert any_server.send_raw_request(request)[:12] in (b"", b"HTTP/1.1 400"), request
    assert any_server.post_reports([make_report(APP)]).ok


@pytest.mark.parametrize("any_server", ["serve"], indirect=True)
def test_header_limits_apply_to_single_read(any_server):
    before = any_server.get_report_count()
    for headers in (b"a: " + b"b" * 70_000, b"\r\n".join([b"a: b"] * 101)):
        assert any_server.send_raw_request(
            build_request(make_body()).replace(b"Host: t", b"Host: t\r\n" + headers)
        )[9:12] in (b"", b"400")
    padded = build_request(make_body()).replace(b"Length: ", b"Length: " + b"0" * 5000)
    assert (
        any_server.send_raw_request(padded.replace(b"Host: t", b"Host: t\r\nOrigin: null"))[9:12]
        == b"200"
    )
    assert any_server.get_report_count() == before + 1


def test_upgrade_request_does_not_lose_report(any_server):
    upgrade = b"Host: t\r\nConnection: Upgrade\r\nUpgrade: h2c"
    response = any_server.send_raw_request(build_request(make_body()).replace(b"Host: t", upgrade))
    assert response[:12] in (b"HTTP/1.1 200", b"HTTP/1.1 400")


@pytest.mark.parametrize("any_server", ["serve"], indirect=True)
@pytest.mark.parametrize("delay_seconds", [0, 0.05], ids=["one segment", "two segments"])
@pytest.mark.parametrize("protocol", [b"h2c", b"websocket"])
def test_upgrade_request_body_is_not_parsed_as_second_request(any_server, protocol, delay_seconds):
    initial_count, inner_request = any_server.get_report_count(), build_request(make_body())
    headers = b"Host: t\r\nConnection: Upgrade\r\nUpgrade: " + protocol
    head = build_request(b"", len(inner_request)).replace(b"Host: t", headers)
    with any_server.connect(head if delay_seconds else head + inner_request) as connection:
        if delay_seconds:
            time.sleep(delay_seconds)
            with suppress(ConnectionError):
                connection.sendall(inner_request)
        response = read_to_end(connection)
    assert re.findall(rb"HTTP/1.1 (\d+)", response) == [b"400"]
    assert any_server.get_report_count() == initial_count


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
def test_oversized_body_returns_413_with_bounded_memory(tmp_path, connection):
    with run_aggregator(tmp_path, APP) as server:
        before = server.get_peak_megabytes()
        for length in ({"Content-Length": str(200 << 20)}, {}):
            # This client reads nothing until it has sent everything.
            with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
                client.request(
                    "POST", REPORTS_PATH, [MEGABYTE] * 200, length | {"Connection": connection}
                )
                response = client.getresponse()
                assert response.status == 413 and "split" in json.load(response)["error"]
        for nested in (b"[" * MAX_REQUEST_BYTES, b'{"answers":{"a":' + b"[" * 900_000):
            assert requests.post(server.url + REPORTS_PATH, nested).status_code == 422
        assert server.get_peak_megabytes() - before < 100


def test_unbounded_headers_and_pipelines_close_connection(tmp_path):
    with run_aggregator(tmp_path, APP) as server:
        before = server.get_peak_megabytes()
        floods = [
            (b"GET /", b"a"),
            (POST + b"Long: ", b"a"),
            (POST, b"a: b\r\n"),
            (CHUNKED + b"0\r\n", b"a: b\r\n"),
            (b"", b"GET /healthz HTTP/1.1\r\nHost: t\r\n\r\n"),
            (b"", build_request(b"{}")),
        ]
        for prefix, unit in floods:
            with server.connect(prefix) as connection, pytest.raises(ConnectionError):
                for _ in range(1000):
                    connection.sendall(unit * (100_000 // len(unit)))
        assert server.post_reports([make_report(APP)]).ok
        assert server.get_peak_megabytes() - before < 100
        assert "Traceback" not in server.log.read_text()


def test_stalled_uploads_do_not_block_reports_or_sigterm(tmp_path):
    # With these timeouts the test fails if the server waits for any of them.
    patch = {
        "web.http_protocol.SHUTDOWN_TIMEOUT_SECONDS": 999,
        "web.http_protocol.STALL_TIMEOUT_SECONDS": 999,
        "web.asgi_app.BODY_TIMEOUT_SECONDS": 999,
    }
    with run_aggregator(tmp_path, APP, patch=patch) as server, ExitStack() as connections:
        for n in range(500):
            connections.enter_context(server.connect(PARTIAL_REQUESTS[n % len(PARTIAL_REQUESTS)]))
        assert (
            server.post_reports([make_report(APP)]).json()["accepted"]
            == server.get_report_count()
            == 1
        )
        assert server.stop() == 0
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_large_stalled_uploads_use_bounded_memory(tmp_path):
    with run_aggregator(tmp_path, APP) as server, ExitStack() as connections:
        before = server.get_peak_megabytes()
        for _ in range(40):
            last = connections.enter_context(
                server.connect(build_request(MEGABYTE * 15, MAX_REQUEST_BYTES))
            )
        assert last.recv(12) == b"HTTP/1.1 503"
        assert server.post_reports([make_report(APP)]).ok
        assert server.get_peak_megabytes() - before < 300


@pytest.mark.slow
def test_connection_limit_evicts_oldest_stalled_client(tmp_path):
    patch = {
        "web.http_protocol.STALL_TIMEOUT_SECONDS": 999,
        "web.asgi_app.BODY_TIMEOUT_SECONDS": 999,
    }
    with (
        run_aggregator(tmp_path, APP, files=200, patch=patch) as server,
        ExitStack() as connections,
    ):
        first = connections.enter_context(server.connect(POST))
        for _ in range(30):
            for partial_request in PARTIAL_REQUESTS * 2:
                connections.enter_context(server.connect(partial_request))
            assert server.post_reports([make_report(APP)]).ok
        assert read_to_end(first) == b"" and server.get_report_count() == 30


@pytest.mark.slow
def test_stalled_and_slow_clients_time_out(tmp_path):
    patch = {"web.http_protocol.STALL_TIMEOUT_SECONDS": 1, "web.asgi_app.BODY_TIMEOUT_SECONDS": 0.3}
    with run_aggregator(tmp_path, APP, patch=patch) as server, ExitStack() as stack:
        connections = [
            stack.enter_context(server.connect(partial_request))
            for partial_request in PARTIAL_REQUESTS
        ]
        with server.connect(POST) as slow_client, pytest.raises(ConnectionError):
            wait_until(lambda: slow_client.send(b"a") == 0)
        assert [read_to_end(connection)[9:12] for connection in connections] == [
            b"",
            b"",
            b"",
            b"408",
            b"408",
        ]


def test_read_queue_overflow_returns_503(tmp_path):
    with (
        run_aggregator(tmp_path, APP, patch={"web.asgi_app._MAX_POOL_REQUESTS": 2}) as server,
        ExitStack() as connections,
    ):
        request = b"GET /v1/collections HTTP/1.1\r\nHost: t\r\nAuthorization: Bearer %b\r\n\r\n"
        request %= TOKEN.encode()

        def is_any_refused():
            burst = [connections.enter_context(server.connect()) for _ in range(20)]
            for connection in burst:
                connection.sendall(request)
            return {connection.recv(12) for connection in burst} == {
                b"HTTP/1.1 200",
                b"HTTP/1.1 503",
            }

        wait_until(is_any_refused)


@pytest.mark.slow
def test_reads_and_healthz_succeed_during_heavy_writes(tmp_path, db):
    done, template = threading.Event(), make_report(APP)

    def write_reports(writer):
        sent = 0
        while not done.is_set():
            reports = [template | {"id": f"{sent + n:030x}{writer:02}"} for n in range(1000)]
            sent += server.post_reports(reports).json()["accepted"]
        return sent

    with run_aggregator(tmp_path, APP, db=db) as server, ThreadPoolExecutor() as pool:
        writers = [pool.submit(write_reports, n) for n in range(3)]
        try:
            report_counts = [wait_until(server.get_report_count)]
            for _ in range(8):
                assert server.get("/healthz").ok
                first, second = server.get("/v1/collections/app/estimates").json()["estimates"]
                # No read sees part of a commit.
                assert first["reports"] == second["reports"] and first["reports"] % 1000 == 0
                report_counts.append(first["reports"])
        finally:
            done.set()
        assert sum(item.result(TIMEOUT_SECONDS) for item in writers) == server.get_report_count()
        assert report_counts == sorted(report_counts)


def test_trailer_cannot_spoof_forwarded_for(tmp_path):
    head = CHUNKED.replace(b"Host: t", b"Host: t\r\nX-Forwarded-For: 192.0.2.1")
    request = head + b"2\r\n{}\r\n0\r\nX-Forwarded-For: 203.0.113.%d\r\n\r\n"
    with run_aggregator(tmp_path, APP, options={"rate-limit": 1, "trusted-proxies": 1}) as server:
        assert [server.send_raw_request(request % n)[9:12] for n in (1, 2)] == [b"422", b"429"]


@pytest.mark.slow
def test_client_address_is_not_logged_or_stored(tmp_path, db):
    source, forwarded_address = "127.45.67.89", "203.0.113.77"
    options, patch = {"rate-limit": 1}, {"web.asgi_app.BODY_TIMEOUT_SECONDS": 0.2}
    with run_aggregator(tmp_path, APP, db=db, options=options, patch=patch) as server:
        sent = [
            build_request(make_body()),
            build_request(make_body()),
            build_request(b"junk"),
            build_request(b"", 1 << 40),
        ]
        sent += [
            b"GET /missing HTTP/1.1\r\nHost: t\r\n\r\n",
            PARTIAL_REQUESTS[3],
            *MALFORMED_REQUESTS,
        ]
        header = f"Host: t\r\nX-Forwarded-For: {forwarded_address}".encode()
        responses = [
            server.send_raw_request(item.replace(b"Host: t", header), source) for item in sent
        ]
        assert {response[9:12] for response in responses} >= {
            b"200",
            b"429",
            b"413",
            b"404",
            b"408",
            b"400",
        }
        server.send_raw_request(build_request(b"junk"), source)
        recorded = requests.get(server.url + "/metrics", headers=AUTH_HEADERS).content
        assert server.stop() == 0
    recorded += repr(dump_tables(db)).encode() + b"".join(
        f.read_bytes() for f in tmp_path.iterdir()
    )
    assert b"--trusted-proxies" in recorded  # Shows that the log is included.
    for address in (source, forwarded_address):
        assert address.encode() not in recorded and socket.inet_aton(address) not in recorded
