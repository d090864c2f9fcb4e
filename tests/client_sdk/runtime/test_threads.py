"""The SDK inside a host process: forks, threads, signals, imports and exit."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from support.common import PROJECT_ROOT, write_toml
from support.sdk import (
    CRASH_COLLECTION,
    MIXED_COLLECTION,
    MONTHLY_COLLECTION,
    ONCE_COLLECTION,
    WIDE_COLLECTION,
    wait_until,
)

TRUE_ANSWERS = {"a": 1, "b": 0, "c": 1}
FAST_TIMER = "from client_sdk.runtime import threads; threads.TICK_SECONDS = 0.01\n"
LONG_LOCK_TIMEOUT = "from client_sdk.device import state_store as s; s._LOCK_TIMEOUT_SECONDS = 30\n"
LAZY_IMPORT_MODES = ["normal", "all"] if sys.version_info >= (3, 15) else ["normal"]
WAIT_FOR_CHILD = "def has_exited_cleanly(child): return os.waitpid(child, 0)[1] == 0\n"


def get_accepted_answers(network):
    assert len(network.get_bodies()) == len(network.accepted)
    return [report["answers"] for report in network.accepted]


@pytest.mark.parametrize(
    ("consent", "environment"),
    [(False, {}), (None, {}), (True, {"DO_NOT_TRACK": "1"}), (True, {"CI": "true"})],
)
@pytest.mark.parametrize(
    "collection", [ONCE_COLLECTION, MONTHLY_COLLECTION], ids=["once", "monthly"]
)
def test_disabled_client_creates_no_file_thread_or_socket(
    app, network, collection, consent, environment
):
    script = f"""
        def audit(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
            if writes or event.startswith(("socket.", "sqlite3.", "os.mkdir", "_thread.")):
                print(event, arguments)
        sys.dont_write_bytecode = True
        sys.addaudithook(audit)
        client = create_client(consent={consent})
        client.{"record" if collection is MONTHLY_COLLECTION else "submit"}(a=True, b=True, c=True)
        assert client.flush() and not client.status().on and client.preview()
        client.close()
    """
    app.run_script(collection, script, **environment)
    assert not app.state_dir.exists()
    assert not network.received


@pytest.mark.parametrize("collection", [MONTHLY_COLLECTION, CRASH_COLLECTION], ids=["local", "dap"])
def test_idle_run_imports_no_heavy_module(app, collection):
    heavy_modules = {
        "requests",
        "hashlib",
        "dataclasses",
        "secrets",
        "socket",
        "asyncio",
        "inspect",
        "logging",
    } | ({"typing", "annotationlib"} if sys.version_info >= (3, 15) else set())
    script = f"""
        from client_sdk.embedding import Telemetry
        tool = Telemetry(FILE, URL, command="tool t", state_dir=STATE, clock=lambda: JANUARY)
        tool.set_consent(True)
        tool.wrap(lambda: None)()
        assert not (loaded := {heavy_modules} & set(sys.modules)), loaded
    """
    app.run_script(collection, script)


@pytest.mark.slow
def test_concurrent_processes_send_one_report(app, launch_client, network, clock):
    """Each records one attribute in January. In February all try to build the report."""
    collection = WIDE_COLLECTION
    script = """
        print(flush=True); input()
        began, client = time.monotonic(), create_client({})
        while not client.status().on:
            assert time.monotonic() - began > 1  # The lock timed out on a loaded machine.
            client.flush(0)
        client.record(a{:03}=True)
    """
    for month in ("JANUARY", "FEBRUARY"):
        app.run_concurrently(collection, [script.format(month, number) for number in range(24)])
    clock.set("2020-02-16")
    assert launch_client(collection).flush(30)
    assert get_accepted_answers(network) == [dict.fromkeys(collection.attributes, 1)]


def test_fork_during_recording_and_upload(app, network):
    script = """
import threading
client = create_client()
client.record(a=True)
if not (child := os.fork()):
    client.record(c=True)
    sys.exit()
assert has_exited_cleanly(child)

client, stop = create_client(FEBRUARY), threading.Event()
def record_in_loop():
    while not stop.wait(0.001):
        client.record(b=True)
        client.status()
thread = threading.Thread(target=record_in_loop)
thread.start()
for _ in range(10):
    if not (child := os.fork()):
        os._exit(0 if client.flush(30) and client.status().on else 1)
    assert has_exited_cleanly(child)
stop.set()
"""
    app.run_script(MONTHLY_COLLECTION, FAST_TIMER + LONG_LOCK_TIMEOUT + WAIT_FOR_CHILD + script)
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


@pytest.mark.parametrize("imports", ["import logging", ""], ids=["logging", "no logging"])
@pytest.mark.parametrize("lazy_imports", LAZY_IMPORT_MODES)
def test_fork_during_requests_import(app, network, imports, lazy_imports):
    """Importing `requests` takes the lock of `logging`, whose fork hook runs before the SDK's."""
    script = f"""
{imports}
import threading
now, ticked, sealing = JANUARY, threading.Event(), threading.Event()
def clock():
    if threading.get_ident() != threading.main_thread().ident:
        (ticked if now == JANUARY else sealing).set()
    return now
client = create_client(clock)
client.record(a=True, c=True)
ticked.wait()
now = FEBRUARY
sealing.wait()
if not (child := os.fork()):
    import requests
    os._exit(0)
assert has_exited_cleanly(child) and client.flush(30)
"""
    script = FAST_TIMER + WAIT_FOR_CHILD + script
    app.run_script(MONTHLY_COLLECTION, script, PYTHON_LAZY_IMPORTS=lazy_imports)
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


@pytest.mark.parametrize("forks", [False, True])
def test_daemon_reports_at_period_end(app, network, forks):
    script = f"""
now = JANUARY
create_client(lambda: now).record(a=True, c=True)  # The app keeps no reference.
if {forks} and (child := os.fork()):
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
now = FEBRUARY
sys.stdin.read()
"""
    with app.start_script(MONTHLY_COLLECTION, FAST_TIMER + script) as process:
        wait_until(lambda: network.accepted)
        app.assert_clean_exit(process)
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


def test_daemon_retries_and_then_stops_timer(app, network):
    network.fault = (500, {}, b"")
    script = """
import _thread
now = JANUARY
create_client(lambda: now).submit(a=True, b=False, c=True)
input()
now += 120
while _thread._count():
    time.sleep(0.01)
"""
    with app.start_script(ONCE_COLLECTION, FAST_TIMER + script) as process:
        wait_until(lambda: network.received)
        network.recover()
        print(file=process.stdin, flush=True)
        app.assert_clean_exit(process)
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_children_record(app, network, method):
    script = f"""
        import multiprocessing
        code = {LONG_LOCK_TIMEOUT!r}
        code += f"import client_sdk; client_sdk.Client(*{{FILE, URL}}, consent=True, "
        code += f"state_dir={{STATE!r}}, clock=lambda: {{JANUARY}}).record(%s=True)"
        create_client()
        context = multiprocessing.get_context({method!r})
        children = [context.Process(target=exec, args=[code % name, {{}}]) for name in "ac"]
        for child in children:
            child.start()
        for child in children:
            child.join()
            assert child.exitcode == 0
        assert create_client(FEBRUARY).flush(30)
    """
    app.run_script(MONTHLY_COLLECTION, script)
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


def test_upload_thread_imports_nothing(app, network):
    script = """
        import threading
        def audit(event, arguments):
            if event == "import" and threading.get_ident() != threading.main_thread().ident:
                print("imported in the background:", arguments[0])
        sys.addaudithook(audit)
        client = create_client()
        client.submit(a=True, b=False, c=True)
        import requests.adapters
        assert client.flush(30)
    """
    app.run_script(ONCE_COLLECTION, script)
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


@pytest.mark.parametrize(
    "script",
    [
        "import atexit; atexit.register(lambda: create_client().submit(a=True, b=False, c=True))",
        "import _thread\n"
        "def refuse(*_): raise RuntimeError('no more threads')\n"
        "_thread.start_new_thread = refuse; create_client().submit(a=True, b=False, c=True)",
        "sys.modules['requests'] = None; client = create_client()\n"
        "client.submit(a=True, b=False, c=True)\n"
        "assert client.status().on and 'requests' in client.status().last_error",
    ],
    ids=["at exit", "no threads", "no requests"],
)
def test_unsent_report_is_sent_at_next_launch(app, network, script):
    app.run_script(ONCE_COLLECTION, script)
    app.run_script(ONCE_COLLECTION, "assert create_client(FEBRUARY).flush(30)")
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


def test_finalizer_calls_do_not_hang(app):
    script = """
        class Editor:
            def __del__(self):
                self.client.submit(a=True, b=False, c=True)
                self.client.flush(), self.client.status(), self.client.close()
        import hashlib, sqlite3, client_sdk.delivery.http_transport
        editor = Editor()
        editor.client = create_client()
    """
    app.run_script(ONCE_COLLECTION, script)


def test_signal_handler_records_during_save(app, network):
    script = """
        import signal
        client = create_client()
        def handler(*_):
            client.record(c=True), client.status()
        signal.signal(signal.SIGUSR1, handler)
        def trace(frame, event, argument):
            if frame.f_code.co_name == "_compute_checksum":
                sys.settrace(None)
                signal.raise_signal(signal.SIGUSR1)
        sys.settrace(trace)
        client.record(a=True)
    """
    app.run_script(MONTHLY_COLLECTION, script)
    app.run_script(MONTHLY_COLLECTION, "assert create_client(FEBRUARY).flush(30)")
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


def test_thread_is_running_when_start_returns(app):
    """Python 3.11.2 crashes if a thread first runs while the interpreter finalizes."""
    script = """
        import _thread, threading
        from client_sdk.runtime.threads import start_daemon_thread
        sys.setswitchinterval(60)  # The thread runs only if this one blocks.
        start_daemon_thread(threading.Event().wait)
        assert _thread._count() == 1
    """
    app.run_script(MONTHLY_COLLECTION, script)


def test_timer_does_not_tick_during_exit(app, network):
    """It would start an upload thread that nothing waits for."""
    script = """
import _thread, atexit
now = JANUARY
create_client(lambda: now)
threads._handle_exit()
atexit.unregister(threads._handle_exit)
now = FEBRUARY
end_time = time.monotonic() + 30
while _thread._count():
    assert time.monotonic() < end_time
    time.sleep(0.01)
"""
    app.run_script(MONTHLY_COLLECTION, FAST_TIMER + script)
    assert not network.received


def test_upload_thread_starts_no_thread_after_exit_handler(app, network):
    script = """
        import _thread, threading
        from client_sdk.runtime import threads
        threads._handle_exit()
        start_new_thread = _thread.start_new_thread
        def start_from_main_thread(*arguments):
            if _thread.get_ident() != threading.main_thread().ident:
                print("started in the background")
            return start_new_thread(*arguments)
        _thread.start_new_thread = start_from_main_thread
        client = create_client()
        client.submit(a=True, b=False, c=True)
        assert client.flush(30)
    """
    app.run_script(ONCE_COLLECTION, script)
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


def test_timer_thread_blocks_signals(app):
    script = """
        import signal
        create_client()
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM
    """
    app.run_script(MONTHLY_COLLECTION, script)


def test_exit_saves_last_value(app, network):
    script = "client = create_client()\n"
    script += "for n in range(1001): client.record(theme=['dark', 'light'][n % 2])"
    app.run_script(MIXED_COLLECTION, script + "\nclient.record(theme='dark', a=True)")
    app.run_script(MIXED_COLLECTION, "assert create_client(FEBRUARY).flush(30)")
    [noisy] = get_accepted_answers(network)
    assert (noisy["theme"], noisy["a"]) == ("dark", 1)


def test_vendored_copy_loads_collection_from_zip(app, network, tmp_path):
    package = tmp_path / "collection" / "myapp"
    ignore_cache = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PROJECT_ROOT / "client_sdk", package / "telemetry", ignore=ignore_cache)
    (package / "__init__.py").touch()
    write_toml(package / "telemetry.toml", ONCE_COLLECTION)
    archive = shutil.make_archive(tmp_path / "myapp", "zip", package.parent)
    script = f"""
        from importlib.resources import files
        for name in [name for name in sys.modules if name.startswith("client_sdk")]:
            sys.modules[name] = None
        sys.path.insert(0, {archive!r})
        import myapp.telemetry.embedding, myapp.telemetry.testing
        from myapp.telemetry import Client
        client = Client(files("myapp") / "telemetry.toml", URL, consent=True, state_dir=STATE)
        client.submit(a=True, b=False, c=True)
        assert client.flush(30) and client.collection.explain()
    """
    app.run_script(ONCE_COLLECTION, script)
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


def test_idle_timer_imports_nothing(app):
    script = """
ticks = []
create_client(lambda: ticks.append(1) or JANUARY)
modules = set(sys.modules)
while len(ticks) < 10:
    time.sleep(0.01)
assert set(sys.modules) == modules
"""
    app.run_script(MONTHLY_COLLECTION, FAST_TIMER + script)


@pytest.mark.parametrize("patched", ["before", "after"])
def test_gevent_fork_repeats_no_greenlet(app, network, patched):
    """A child that is about to `exec` has a copy of every runnable greenlet."""
    script = """
import gevent, signal, subprocess
client, log = create_client(), os.open(STATE + "/jobs", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
def run_job():
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
    os.write(log, b".")
def run_jobs():
    for _ in range(500):
        run_job(), gevent.sleep(0)
jobs = gevent.spawn(run_jobs)
client.record(a=True, c=True)
for _ in range(5):
    gevent.spawn(run_job)
    subprocess.run(["true"])
gevent.spawn(run_job)
assert create_client(FEBRUARY).flush(30)
jobs.join()
"""
    pytest.importorskip("gevent")
    patch = "from gevent import monkey; monkey.patch_all()\n"
    if patched == "before":
        app.PRELUDE = patch + app.PRELUDE
    app.run_script(MONTHLY_COLLECTION, script if patched == "before" else patch + script)
    assert len((app.state_dir / "jobs").read_text()) == 506
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


def test_warning_filters_are_unchanged(app):
    script = """
import warnings
before = list(warnings.filters)
create_client()
if not (child := os.fork()):
    os._exit(0)
assert has_exited_cleanly(child) and warnings.filters == before
"""
    app.run_script(MONTHLY_COLLECTION, WAIT_FOR_CHILD + script)


def test_rate_limit_does_not_delay_other_attributes(app, network):
    script = """
        import signal
        client = create_client()
        for number in range(50):
            client.record(rating=number / 5)
        client.record(a=True)
        for number in range(50):
            client.record(rating=number / 5)
        client.record(theme="dark")
        os.kill(os.getpid(), signal.SIGTERM)
    """
    with app.start_script(MIXED_COLLECTION, script) as process:
        assert process.wait(60) == -signal.SIGTERM
    app.run_script(MIXED_COLLECTION, "assert create_client(FEBRUARY).flush(30)")
    [noisy] = get_accepted_answers(network)
    assert (noisy["a"], noisy["theme"]) == (1, "dark")


def test_ledger_is_opened_only_by_sqlite_with_fullfsync(app, network):
    """Closing any other descriptor would release the locks of a second copy of the SDK."""
    script = """
        import sqlite3
        def audit(event, arguments):
            if event == "open" and str(arguments[0]).endswith(".sqlite"):
                print(arguments)
        sys.addaudithook(audit)
        class SyncCheckingConnection(sqlite3.Connection):
            def close(self):
                assert self.execute("PRAGMA fullfsync").fetchone() == (1,)
                super().close()
        connect = sqlite3.connect
        sqlite3.connect = lambda *a, **k: connect(*a, **k, factory=SyncCheckingConnection)
        create_client().record(a=True, c=True)
        assert create_client(FEBRUARY).flush(30)
    """
    app.run_script(MONTHLY_COLLECTION, script)
    assert get_accepted_answers(network) == [TRUE_ANSWERS]


@pytest.mark.parametrize("locked_from", ["the start", "later"])
def test_exit_lock_timeout_is_short(app, launch_client, locked_from):
    """The script's clock is the sum of the busy timeouts that SQLite would have waited."""
    script = """
        import atexit, sqlite3
        from client_sdk.runtime import threads
        waited, connect = [0.0], sqlite3.connect
        class TimedConnection(sqlite3.Connection):
            def executescript(self, script):
                try:
                    super().executescript(script)
                except sqlite3.OperationalError:
                    waited[0] += self.lock_timeout
                    raise
        def connect_with_timer(path, timeout, **options):
            db = connect(path, timeout=0, factory=TimedConnection, **options)
            db.lock_timeout = timeout
            return db
        sqlite3.connect, time.monotonic = connect_with_timer, lambda: waited[0]
        client = create_client()
        for number in range(20):
            client.record(rating=number / 5)
        print(flush=True); input()
        before = waited[0]
        atexit.register(lambda: print(waited[0] - before))
        atexit.register(threads._handle_exit)  # So that it runs before the line above.
    """
    launch_client(MIXED_COLLECTION).close()
    with closing(sqlite3.connect(app.state_dir / "mixed.sqlite")) as other:
        if locked_from == "the start":
            other.execute("BEGIN EXCLUSIVE")
        with app.start_script(MIXED_COLLECTION, script) as process:
            process.stdout.readline()
            if locked_from == "later":
                other.execute("BEGIN EXCLUSIVE")
            assert 0 < float(process.communicate("\n", timeout=60)[0]) < 0.4


@pytest.mark.slow
def test_plugin_allows_project_with_own_client_sdk(tmp_path):
    (tmp_path / "client_sdk").mkdir()
    (tmp_path / "client_sdk" / "__init__.py").write_text("THEIRS = True")
    (tmp_path / "test_it.py").write_text("from client_sdk import THEIRS\ndef test_it(): pass")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "1 passed" in result.stdout, result.stderr
