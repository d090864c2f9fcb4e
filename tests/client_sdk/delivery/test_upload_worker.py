"""Under network faults the host is unaffected, and exactly one report is built and delivered."""

import gzip
import json
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from email.utils import formatdate

import pytest
from support.common import make_collection
from support.sdk import (
    DAY,
    HOUR,
    JANUARY,
    MONTHLY_COLLECTION,
    ONCE_COLLECTION,
    TWO_YEARS,
    FaultProxy,
    read_document,
)

from client_sdk import protocol
from client_sdk.delivery.outbox import get_message

SUBMIT = "client = create_client(); client.submit(a=True, b=False, c=True)"
SUBMIT_AND_FLUSH = SUBMIT + "; assert client.flush(30), client.status()"
TRUE_ANSWERS = {"a": 1, "b": 0, "c": 1}
ACKNOWLEDGED = json.dumps(protocol.build_response(1, 0, [])[1]).encode()
FAULTS = {
    "silent": "silent",
    "dripping": "dripping",
    "reply lost": "reply lost",
    "429": (429, {"Retry-After": "120"}, b"{}"),
    "500": (500, {}, b"oops"),
    "redirect": (307, {"Location": "/elsewhere"}, b""),
    "captive portal": (200, {"Content-Type": "text/html"}, b"<h1>Please sign in</h1>"),
}


def submit_and_flush(client):
    client.submit(a=True, b=False, c=True)
    return client.flush(30)


@pytest.mark.parametrize("fault", ["down", *FAULTS])
@pytest.mark.slow
def test_report_is_counted_once_after_fault(app, offline_network, sdk_aggregator, fault):
    network, before = offline_network, sdk_aggregator.get_report_count()
    if fault != "down":
        network.start().fault = FAULTS[fault]
    timeout = 1 if fault in ("silent", "dripping") else 30  # Exit waits for it.
    names = "upload_worker.FIRST_TIMEOUT_SECONDS = upload_worker.RETRY_TIMEOUT_SECONDS"
    prelude = f"{names} = {timeout}\n"
    app.run_script(ONCE_COLLECTION, prelude + SUBMIT + "; assert not client.flush(0.1)")
    [waiting] = read_document(app.state_dir, ONCE_COLLECTION)["outbox"]

    network.recover()
    later = "client = create_client(JANUARY + 86400); client.submit(a=False, b=True, c=False)"
    app.run_script(ONCE_COLLECTION, later + "; assert client.flush(30)")
    assert network.get_bodies() == {get_message(waiting).body.decode()}
    assert {item.target for item in network.received} == {protocol.REPORTS_PATH}
    assert [report["answers"] for report in network.accepted] == [TRUE_ANSWERS]
    assert sdk_aggregator.get_report_count() == before + 1


def test_once_report_is_sent_once_over_100_launches(launch_client, network, clock):
    for _ in range(100):
        assert submit_and_flush(launch_client(ONCE_COLLECTION))
        clock.now += DAY
    assert len(network.received) == len(network.accepted) == 1


def test_short_script_delivers_without_flush(app, network):
    app.run_script(ONCE_COLLECTION, SUBMIT)
    assert [report["answers"] for report in network.accepted] == [TRUE_ANSWERS]


@pytest.mark.slow
def test_exit_waits_until_upload_deadline(app, network):
    script = """
        import atexit, threading
        import importlib; importlib.reload(upload_worker)  # Restores the default timeouts.
        waits, time.monotonic = [], lambda: 0
        from client_sdk.runtime import threads
        threads.start_daemon_thread = lambda job: None
        threading.Event.wait = lambda event, timeout: not waits.append(timeout)
        atexit.register(lambda: print(waits))
        atexit.register(threads._handle_exit)  # So that it runs before the line above.
        create_client(JANUARY + {}).submit(a=True, b=False, c=True)
    """
    waits = []
    for seconds in (0, 30, *range(DAY, 6 * DAY, DAY)):
        with app.start_script(ONCE_COLLECTION, script.format(seconds)) as process:
            waits.append(json.loads(process.communicate(timeout=60)[0]))
    assert waits == [[1.5], [], [2.5], [1.5], [1.5], [1.5], [2.5]]  # With the grace period.


def test_request_has_only_fixed_headers(app, network, tmp_path):
    (tmp_path / ".netrc").write_text("default login alice password secret\n")
    (tmp_path / ".netrc").chmod(0o600)
    network.fault = (503, {"Set-Cookie": "who=you"}, b"")
    script = SUBMIT + "; client.flush(30); client.flush(30)"
    app.run_script(ONCE_COLLECTION, script, HOME=str(tmp_path), NETRC=str(tmp_path / ".netrc"))
    assert len(network.received) == 3
    for _, headers, body in network.received:
        assert headers == {
            "Host": network.url.removeprefix("http://"),
            "Accept-Encoding": "identity",
            "Content-Length": str(len(body)),
            "Content-Type": "application/json",
            "User-Agent": "twocoins",
        }
        assert list(json.loads(body)) == ["answers", "collection", "id", "period", "revision"]


SENTRY = """
import sentry_sdk
sentry_sdk.init(dsn=None, release="app@1.2.3", auto_enabling_integrations=False)
"""
# Patches each layer, as other tracing libraries do.
TRACING_PATCHES = """
import http.client, requests
def wrap(owner, name, before):
    real = getattr(owner, name)
    setattr(owner, name, lambda *a, **k: (before(*a), real(*a, **k))[1])
traced = {"traceparent": "secret", "User-Agent": "secret"}
wrap(requests.adapters.HTTPAdapter, "send", lambda _, request: request.headers.update(traced))
putheader = http.client.HTTPConnection.putheader
wrap(http.client.HTTPConnection, "endheaders", lambda self, *_: putheader(self, "X-Id", "secret"))
"""
# A vendored SDK uses the host's `requests`, which lacked this hook before 2.32.2.
OLD_REQUESTS_HOOK = """
from client_sdk.delivery.http_transport import HTTPAdapter, _StrictAdapter
_StrictAdapter.get_connection_with_tls_context = HTTPAdapter.get_connection_with_tls_context
"""


@pytest.mark.parametrize(
    "tracing", [SENTRY, TRACING_PATCHES + OLD_REQUESTS_HOOK], ids=["sentry", "patches"]
)
def test_tracing_libraries_add_no_headers(app, network, tracing):
    network.fault = (503, {}, b"")
    if tracing is SENTRY:
        pytest.importorskip("sentry_sdk")
    own_request = "import requests; requests.post(URL + '/own')\n"
    app.run_script(ONCE_COLLECTION, tracing + own_request + SUBMIT + "; client.flush(30)")
    host_request, *sdk_requests = network.received
    assert "1.2.3" in str(host_request.headers) or "secret" in str(host_request.headers)
    names = {"Host", "Accept-Encoding", "Content-Length", "Content-Type", "User-Agent"}
    assert sdk_requests and all(set(item.headers) == names for item in sdk_requests)
    assert all(item.headers["User-Agent"] == "twocoins" for item in sdk_requests)


def test_proxy_and_no_proxy_variables_apply(app, network, sdk_aggregator):
    with FaultProxy(sdk_aggregator.url) as proxy:
        app.run_script(
            ONCE_COLLECTION, SUBMIT + "; assert not client.flush(30)", http_proxy=proxy.url
        )
        app.run_script(ONCE_COLLECTION, SUBMIT_AND_FLUSH, http_proxy=proxy.start().url)
        assert [item.target for item in proxy.received] == [network.url + protocol.REPORTS_PATH]
        assert not network.received
        app.state_dir = app.directory / "another"
        app.run_script(
            ONCE_COLLECTION, SUBMIT_AND_FLUSH, http_proxy=proxy.url, no_proxy="127.0.0.1"
        )
        assert len(proxy.accepted) == len(network.accepted) == 1


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tls")
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(
        [shutil.which("openssl") or pytest.skip("openssl is not installed"), *command.split()],
        cwd=directory,
        check=True,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "cert.pem", directory / "key.pem")
    return str(directory / "cert.pem"), context


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_https_trusts_only_configured_ca(
    launch_client, sdk_aggregator, certificate, monkeypatch, variable
):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    with FaultProxy(sdk_aggregator.url, tls=certificate[1]) as network:
        client = launch_client(ONCE_COLLECTION, url=network.start().url)
        assert not submit_and_flush(client)
        assert "CERTIFICATE_VERIFY_FAILED" in client.status().last_error
        monkeypatch.setenv(variable, certificate[0] + ".missing")
        assert not client.flush(30)
        assert not network.received
        monkeypatch.setenv(variable, certificate[0])
        assert client.flush(30)
        assert len(network.accepted) == 1


@pytest.mark.slow
def test_slow_tls_link_delivers_at_second_attempt(app, certificate):
    """A round trip takes 1.6 s, so a handshake and a request together exceed the retry's 3 s."""

    def forward_with_delay(source, destination):
        with suppress(OSError):
            while select.select([source], [], [])[0] and source.recv(1, socket.MSG_PEEK):
                time.sleep(0.8)
                destination.sendall(source.recv(65_536))

    class DelayingHandler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(network.server_address) as upstream:
                peers = upstream, self.request
                threading.Thread(target=forward_with_delay, args=peers, daemon=True).start()
                forward_with_delay(self.request, upstream)

    with (
        FaultProxy(None, tls=certificate[1]) as network,
        socketserver.TCPServer(("127.0.0.1", 0), DelayingHandler) as link,
    ):
        network.start()
        app.url = f"https://127.0.0.1:{link.server_address[1]}"
        script = """
            from client_sdk.runtime import deadline
            upload_worker.FIRST_TIMEOUT_SECONDS, upload_worker.RETRY_TIMEOUT_SECONDS = 1, 3
            deadline._MAX_TOTAL_SECONDS = deadline._EXIT_GRACE_SECONDS = 30
            create_client(JANUARY + {} * 86400).submit(a=True, b=False, c=True)
        """
        queue_lengths = []
        for day in range(2):
            (server := threading.Thread(target=link.handle_request, daemon=True)).start()
            app.run_script(ONCE_COLLECTION, script.format(day), REQUESTS_CA_BUNDLE=certificate[0])
            server.join(30)
            queue_lengths.append(len(read_document(app.state_dir, ONCE_COLLECTION)["outbox"]))
        assert (queue_lengths, len(network.accepted)) == ([1, 0], 1)


def test_https_uses_proxy_tunnel(launch_client, network, certificate, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate[0])
    monkeypatch.setenv("https_proxy", network.url.replace("//", "//me:secret@"))
    with FaultProxy(network.aggregator_url, tls=certificate[1]) as remote:
        assert submit_and_flush(launch_client(ONCE_COLLECTION, url=remote.start().url))
    [tunnel], [request] = network.received, remote.received
    assert "Proxy-Authorization" in tunnel.headers
    assert "Proxy-Authorization" not in request.headers and len(remote.accepted) == 1


@pytest.mark.parametrize(
    "reply",
    [
        (200, {}, b"{}"),
        (200, {}, b'{"accepted": 0, "duplicates": 0, "rejected": []}'),
        (200, {}, b"[" * 15_000),
        (200, {}, b"\xff\xfe\x00"),
        (200, {"Content-Encoding": "gzip"}, gzip.compress(ACKNOWLEDGED)),
        (200, {}, b" " * 100_000 + ACKNOWLEDGED),
        (500, {}, ACKNOWLEDGED),
        (404, {}, b'{"error": "not found"}'),
        (422, {}, b'{"rejected": "yes"}'),
        (429, {"Retry-After": "soon"}, b""),
        (429, {"Retry-After": "9" * 5000}, b""),
    ],
    ids=range(11),
)
def test_invalid_acknowledgement_keeps_report(launch_client, network, reply):
    network.fault = reply
    client = launch_client(ONCE_COLLECTION)
    assert not submit_and_flush(client)
    assert client.status().last_error == f"HTTP {reply[0]} without an acknowledgement"
    network.recover()
    assert client.flush(30)
    assert client.status().last_error is None


@pytest.mark.usefixtures("sdk_aggregator")
def test_rejection_is_final_unless_retryable(launch_client, network):
    unknown = launch_client(make_collection("abc", name="not-served-yet"))
    assert not submit_and_flush(unknown)
    assert "not served" in unknown.status().last_error

    status, reply = protocol.build_response(
        0, 0, [protocol.build_rejection(1, "bad_answers", "impossible")]
    )
    network.fault = (status, {}, json.dumps(reply).encode())
    assert unknown.flush(30)
    assert unknown.status().last_error == "rejected: impossible"


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_applies_across_launches(launch_client, network, clock, as_date):
    value = formatdate(time.time() + 3 * DAY, usegmt=True) if as_date else str(3 * DAY)
    network.fault = (429, {"Retry-After": value}, b"")
    launch_client(ONCE_COLLECTION).submit(a=True, b=False, c=True)
    launch_client(ONCE_COLLECTION)
    network.recover()
    clock.now += 3 * DAY - HOUR
    launch_client(ONCE_COLLECTION)
    assert len(network.received) == 1
    clock.now += HOUR
    launch_client(ONCE_COLLECTION)
    assert len(network.accepted) == 1


def test_backoff_grows_from_minute_to_day(launch_client, app, clock):
    launch_client(ONCE_COLLECTION).submit(a=True, b=False, c=True)
    waits = []
    for attempt_count in range(1, 16):
        launch_client(ONCE_COLLECTION).close()
        [entry] = read_document(app.state_dir, ONCE_COLLECTION)["outbox"]
        assert entry["tries"] == attempt_count
        waits.append(entry["wait"])
        clock.now += entry["wait"]
        launch_client(ONCE_COLLECTION).close()
    assert 60 <= waits[0] < 120 <= waits[1] < 240
    assert all(DAY / 2 <= wait <= DAY for wait in waits[-5:])
    assert len(set(waits[-5:])) > 1  # Jittered.


def test_report_expires_after_90_days(launch_client, offline_network, clock):
    assert not submit_and_flush(launch_client(ONCE_COLLECTION))
    clock.now += 90 * DAY - 1
    assert len(launch_client(ONCE_COLLECTION).status().waiting) == 1
    clock.now += 1
    offline_network.recover()
    assert submit_and_flush(launch_client(ONCE_COLLECTION))
    assert not offline_network.received


def test_clock_correction_does_not_delay_report(launch_client, offline_network, clock):
    clock.set("2099-01-01")
    assert not submit_and_flush(launch_client(ONCE_COLLECTION))
    offline_network.recover()
    clock.now = JANUARY
    launch_client(ONCE_COLLECTION)
    assert len(offline_network.accepted) == 1


@pytest.mark.parametrize("should_flush", [False, True])
@pytest.mark.slow
def test_attempts_are_limited_to_25(launch_client, network, clock, should_flush):
    network.fault, days = (500, {}, b""), []
    launch_client(ONCE_COLLECTION).submit(a=True, b=False, c=True)
    for quarter in range(4 * 91):
        clock.now = JANUARY + quarter * 6 * HOUR
        client = launch_client(ONCE_COLLECTION)
        for _ in range(should_flush * (30 if quarter == 0 else 1)):
            client.flush(30)
        client.close()
        days += [quarter / 4] * (len(network.received) - len(days))
    assert len(days) == 25 and len(network.get_bodies()) == 1
    assert days[-2] >= 70 and days[-1] >= 85


def test_unconnected_attempts_are_not_counted(launch_client, offline_network):
    client = launch_client(ONCE_COLLECTION)
    assert not submit_and_flush(client)
    for _ in range(40):
        assert not client.flush(30)
    offline_network.recover()
    assert client.flush(30)
    assert len(offline_network.accepted) == 1


def test_corrected_url_receives_queued_reports(launch_client, network, sdk_aggregator, clock):
    network.fault = (404, {"Retry-After": str(30 * DAY)}, b"")
    launch_client(MONTHLY_COLLECTION)
    clock.set("2020-02-15")
    misconfigured = launch_client(MONTHLY_COLLECTION)
    for _ in range(30):
        misconfigured.flush(30)
    request_count = len(network.received)
    with FaultProxy(sdk_aggregator.url) as corrected:
        launch_client(MONTHLY_COLLECTION, url=corrected.start().url)
        assert [report["period"] for report in corrected.accepted] == ["2020-01"]
    assert len(network.received) == request_count


def test_unrelated_app_receives_no_report(launch_client, network, sdk_aggregator, clock):
    unrelated = make_collection(
        **MONTHLY_COLLECTION.to_dict() | {"attributes": {"theirs": "Theirs"}}
    )
    launch_client(MONTHLY_COLLECTION).record(a=True, c=True)
    with FaultProxy(sdk_aggregator.url) as unrelated_network:
        launch_client(unrelated, url=unrelated_network.start().url)
        clock.set("2020-02-15")
        assert launch_client(unrelated, url=unrelated_network.url).flush(30)
    assert not unrelated_network.received
    assert [report["answers"] for report in network.accepted] == [TRUE_ANSWERS]


@pytest.mark.slow
def test_state_stays_small_offline(launch_client, app, clock, monkeypatch):
    monkeypatch.setattr(
        "client_sdk.device.state_machine.UploadWorker.start_upload", lambda *_: None
    )
    collection = make_collection(16, epsilon=1, budget=2000, **TWO_YEARS | {"period": "day"})
    client = launch_client(collection)
    for _ in range(700):
        clock.now += DAY
        client.flush(0)
    assert (client.status().spent, len(client.status().waiting)) == (700, 90)
    assert sum(file.stat().st_size for file in app.state_dir.iterdir()) < 100_000
