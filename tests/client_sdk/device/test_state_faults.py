"""Under disk faults and kills the host is unaffected, and nothing is randomized twice."""

import json
import os
import shutil
import signal
import sqlite3
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest
from support.sdk import FEBRUARY, MONTHLY_COLLECTION, ONCE_COLLECTION, HostApp

TRUE_ANSWERS = {"a": 1, "b": 0, "c": 0}
USE_EVERYTHING = """
client = create_client(FEBRUARY)
client.record(b=True)
assert not client.flush(30)
assert not client.status().on and "unusable" in client.status().reason
client.preview()
client.close()
"""
FULL_DISK = """
import resource
sys.dont_write_bytecode = True  # Python would cache a truncated file.
resource.setrlimit(resource.RLIMIT_FSIZE, ({}, resource.RLIM_INFINITY))
"""
# Root ignores permissions. Import first, because the other user may be unable to.
NOT_ROOT = """
import encodings.utf_8_sig, hashlib, sqlite3, tomllib._re, client_sdk.delivery.http_transport
if os.getuid() == 0:
    os.setuid(65534)
"""


def record_january(launch_client, **options):
    client = launch_client(MONTHLY_COLLECTION, **options)
    client.record(a=True)
    client.close()


def assert_january_arrives(app, network):
    assert not network.received
    app.run_script(MONTHLY_COLLECTION, "assert create_client(FEBRUARY).flush(30)")
    assert [report["answers"] for report in network.accepted] == [TRUE_ANSWERS]


@pytest.mark.parametrize("modes", [(0o555, 0o666), (0o777, 0o444), (0o777, 0), (0, 0o666)])
@pytest.mark.slow
def test_unwritable_state_delays_report(launch_client, network, modes):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        app = HostApp(Path(directory), network.url)
        record_january(launch_client, state_dir=app.state_dir)
        for item in app.state_dir.iterdir():
            item.chmod(modes[1])
        app.state_dir.chmod(modes[0])
        app.run_script(MONTHLY_COLLECTION, NOT_ROOT + USE_EVERYTHING)
        app.state_dir.chmod(0o700)
        for item in app.state_dir.iterdir():
            item.chmod(0o600)
        assert_january_arrives(app, network)


@pytest.mark.parametrize("max_file_size", [0, 5000])
def test_full_disk_delays_report(app, launch_client, network, max_file_size):
    record_january(launch_client)
    app.run_script(MONTHLY_COLLECTION, FULL_DISK.format(max_file_size) + USE_EVERYTHING)
    assert_january_arrives(app, network)


def test_running_client_recovers_from_full_disk(app, network):
    script = FULL_DISK.format(0)
    script += "client = create_client(); client.submit(a=True, b=False, c=False)\n"
    script += "assert not client.flush(30)\n"
    app.run_script(
        ONCE_COLLECTION,
        script + FULL_DISK.format("resource.RLIM_INFINITY") + "assert client.flush(30)",
    )
    assert [json.loads(body)["answers"] for body in network.get_bodies()] == [TRUE_ANSWERS]


CORRUPTIONS = {
    "junk": lambda original: b"not a database" * 500,
    "cut short": lambda original: original[:5000],
    "one byte left": lambda original: original[:1],
    "zeros": lambda original: bytes(len(original)),
    "ledger edited": lambda original: original.replace(b'"sealed": 0', b'"sealed": 9'),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_ledger_is_not_replaced(app, launch_client, network, corruption):
    record_january(launch_client)
    file = app.state_dir / "monthly.sqlite"
    original = file.read_bytes()
    file.write_bytes(CORRUPTIONS[corruption](original))
    app.run_script(MONTHLY_COLLECTION, USE_EVERYTHING)
    assert file.read_bytes() == CORRUPTIONS[corruption](original)
    file.write_bytes(original)
    assert_january_arrives(app, network)


@pytest.mark.parametrize("corruption", [None, *CORRUPTIONS])
def test_refusal_erases_answers_without_usable_ledger(app, launch_client, corruption):
    record_january(launch_client)
    file = app.state_dir / "monthly.sqlite"
    expected_files = [CORRUPTIONS[corruption](file.read_bytes())] if corruption else []
    file.write_bytes(*expected_files) if corruption else file.unlink()
    launch_client(MONTHLY_COLLECTION, consent=False)
    assert [item.read_bytes() for item in app.state_dir.iterdir()] == expected_files


def test_later_format_is_rejected(app, launch_client):
    record_january(launch_client)
    with closing(sqlite3.connect(app.state_dir / "monthly.sqlite")) as db:
        db.executescript("ALTER TABLE state ADD COLUMN more; UPDATE state SET format = 4")
    assert "later release" in launch_client(MONTHLY_COLLECTION).status().reason


def test_file_in_place_of_state_directory(app, network):
    app.state_dir.write_text("mine")
    app.run_script(MONTHLY_COLLECTION, USE_EVERYTHING)
    assert not network.received


def test_missing_home_creates_no_relative_state(launch_client, monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.chdir(tmp_path)
    assert "no home directory" in launch_client(MONTHLY_COLLECTION, state_dir=None).status().reason
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("now", [float("nan"), float("inf"), 1e30, -1e30, "noon", None])
def test_invalid_clock_sends_nothing(launch_client, network, now):
    record_january(launch_client)
    client = launch_client(MONTHLY_COLLECTION, clock=lambda: now)
    client.record(b=True)
    assert not client.flush()
    assert not network.received


def assert_each_reports_once(network, devices):
    bodies = defaultdict(set)
    for target, _, body in network.received:
        bodies[target].add(body)
    assert [len(item) for item in bodies.values()] == [1] * devices
    assert [report["answers"] for report in network.accepted] == [TRUE_ANSWERS] * devices


KILLED_AT_EACH_LINE = """
import _thread, hashlib, itertools, shutil, signal, sqlite3, threading
import client_sdk.delivery.http_transport
TRACED_FUNCTIONS = {
    "_execute_step", "advance_periods", "open_transaction", "_commit_document", "_save_answers",
    "build_due_reports", "build_report", "send_message", "_count_attempt", "_apply_outcome",
}
new_thread = _thread.start_new_thread

def run_traced(trace, job):
    sys.settrace(trace)
    job()

def launch_client(n, dies):
    reached = set()
    def trace(frame, event, argument):
        if frame.f_code.co_name in TRACED_FUNCTIONS and "client_sdk" in frame.f_code.co_filename:
            reached.add((threading.get_ident(), frame.f_code, frame.f_lineno))
            if len(reached) == n:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
    if not (child := os.fork()):
        if dies:
            sys.settrace(trace)
            _thread.start_new_thread = lambda job, _: new_thread(run_traced, (trace, job))
        client = create_client(FEBRUARY, url=f"{URL}/{n}", state=f"{STATE}{n}")
        os._exit(0 if client.flush(30) else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

for n in itertools.count(1):
    shutil.copytree(STATE, f"{STATE}{n}")
    ending = launch_client(n, dies=True)
    assert launch_client(n, dies=False) == 0, n
    if ending != -signal.SIGKILL:
        break
"""


@pytest.mark.slow
def test_kill_at_each_line_sends_one_report(app, launch_client, network):
    record_january(launch_client)
    app.run_script(MONTHLY_COLLECTION, KILLED_AT_EACH_LINE)
    devices = len(list(app.directory.glob("state?*")))
    assert devices > 70
    assert_each_reports_once(network, devices)


@pytest.mark.parametrize("call", ["fdatasync,fsync", "unlink,unlinkat"])
@pytest.mark.slow
def test_kill_during_commit_sends_one_report(app, launch_client, network, clock, call):
    record_january(launch_client)
    clock.now, original, base = FEBRUARY, app.state_dir, network.url
    for n in range(1, 20):
        app.state_dir, app.url = shutil.copytree(original, app.directory / str(n)), f"{base}/{n}"
        strace = [
            shutil.which("strace") or pytest.skip("strace is not installed"),
            "-o",
            os.devnull,
            f"--inject={call}:signal=KILL:when={n}",
        ]
        with app.start_script(
            MONTHLY_COLLECTION, "create_client(FEBRUARY)", wrapper=strace
        ) as process:
            process.communicate(timeout=60)
        assert launch_client(MONTHLY_COLLECTION, url=app.url, state_dir=app.state_dir).flush(30)
        if process.returncode != -signal.SIGKILL:
            break
    assert n > 1
    assert_each_reports_once(network, n)
