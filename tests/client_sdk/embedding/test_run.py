"""What `Telemetry` records for each way in which a run can end."""

import asyncio
import dataclasses
import functools
import inspect
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import date

import pytest
from support.common import make_collection
from support.sdk import NOISELESS_EPSILON, TWO_YEARS

from client_sdk.embedding import Telemetry

ATTRIBUTES = {
    "commands": {"any_of": ["add", "drop"]},
    "failed": {"keep": "random"},
    "error": {"choices": ["none", "OSError"], "keep": "random"},
}
TOOL = make_collection(
    ATTRIBUTES,
    name="tool",
    epsilon=3 * NOISELESS_EPSILON,
    budget=72 * NOISELESS_EPSILON,
    **TWO_YEARS,
)
TIMED_TOOL = make_collection(
    {"seconds": {"buckets": [1], "keep": "random"}},
    name="tool",
    epsilon=1,
    budget=24,
    headcount=True,
    **TWO_YEARS,
)
TOOL_PRELUDE = """
import signal
from client_sdk.embedding import Telemetry
options = dict(command="tool telemetry", state_dir=STATE, clock=lambda: JANUARY)
telemetry = Telemetry(FILE, URL, **options)
sys.argv = ["tool", "add"]
telemetry.set_consent(True)
"""
SHORT_TIMEOUT_PRELUDE = """
from client_sdk.runtime import deadline
upload_worker.FIRST_TIMEOUT_SECONDS, deadline._EXIT_GRACE_SECONDS = 2, 30
"""
SLOW_OUTCOME_PRELUDE = """
from client_sdk.delivery import outbox
apply_outcome = outbox.apply_outcome
outbox.apply_outcome = lambda *arguments: time.sleep(0.4) or apply_outcome(*arguments)
"""


@pytest.fixture
def telemetry(twocoins, app, monkeypatch):
    twocoins.move_to(date(2020, 1, 1))
    monkeypatch.setattr(sys, "argv", ["tool", "add"])
    telemetry = Telemetry(TOOL, app.url, command="tool telemetry")
    telemetry.set_consent(True)
    return telemetry


@pytest.mark.parametrize("result", ["text", [1], True, object()])
def test_wrap_non_integer_result_is_success(telemetry, twocoins, result):
    assert telemetry.wrap(lambda: result)() is result
    assert twocoins.recorded["failed"] is False


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize("is_partial", [False, True])
def test_wrap_records_coroutine_result(telemetry, twocoins, status, is_partial):
    async def main():
        await asyncio.sleep(0)
        assert "failed" not in twocoins.recorded
        return status

    wrapper = telemetry.wrap(functools.partial(main) if is_partial else main)
    assert is_partial or inspect.iscoroutinefunction(wrapper)
    assert asyncio.run(wrapper()) == status
    assert twocoins.recorded["failed"] is bool(status)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), BrokenPipeError(32, "Broken pipe")])
@pytest.mark.parametrize("uses_click", [False, True])
def test_interruption_is_not_failure(telemetry, twocoins, monkeypatch, error, uses_click):
    def main():
        raise error

    click = pytest.importorskip("click") if uses_click else None
    cli = click and click.Group(commands=[click.command("add")(main)])
    for stream in ("stdout", "stderr"):  # click replaces them after a broken pipe.
        monkeypatch.setattr(sys, stream, getattr(sys, stream))
    with pytest.raises(SystemExit if uses_click else type(error)):
        telemetry.wrap(lambda: cli() if uses_click else main())()
    assert twocoins.recorded["failed"] is False


LAZY_MAINS = {
    "click": """
    import click
    option = click.option("-v", "--verbose", is_flag=True)
    click.Group(commands=[click.command("drop")(option(drop))])()
""",
    "typer": """
    import typer
    app = typer.Typer()
    app.command("add")(lambda: None)
    app.command()(drop)
    app()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("lazy_imports", ["normal", "all"])
@pytest.mark.parametrize("library", LAZY_MAINS)
def test_parser_imported_inside_run_is_observed(app, library, lazy_imports):
    pytest.importorskip(library)
    script = f"""{TOOL_PRELUDE}
import contextlib, io
def drop(verbose: bool = False):
    raise KeyboardInterrupt
def main():{LAZY_MAINS[library]}
sys.argv, finders = ["tool", "drop", "--verbose"], list(sys.meta_path)
with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SystemExit):
    with telemetry.run() as run:
        vars(run).update(command=None, flags=[])  # Discards the guess.
        main()
assert (run.command, run.flags, run.status) == ("drop", ["--verbose"], 130), vars(run)
core = sys.modules.get("click.core") or sys.modules["typer._click.core"]
assert core.Command.make_context.__name__ == "make_context" and sys.meta_path == finders
assert core.__loader__ is core.__spec__.loader and core.__loader__.get_source(core.__name__)
"""
    app.run_script(TOOL, script, PYTHON_LAZY_IMPORTS=lazy_imports)


def test_unlisted_exception_differs_from_none(telemetry, twocoins):
    telemetry.wrap(lambda: None)()
    assert twocoins.recorded["error"] == "none"
    with pytest.raises(ZeroDivisionError):
        telemetry.wrap(lambda: 1 / 0)()
    assert twocoins.recorded["error"] == "other"


@pytest.mark.parametrize(
    ("keep", "errors", "expected_label"),
    [
        ("last", [None], "none"),
        ("last", [KeyError(), None], "other"),
        ("last", [FileNotFoundError(), None], "OSError"),
        ("random", [], "none"),  # As after a run that a signal ends.
    ],
)
def test_report_has_other_only_after_unlisted_exception(
    twocoins, app, keep, errors, expected_label
):
    attributes = {"error": {"choices": ["OSError", "none"], "keep": keep}}
    settings = {"epsilon": NOISELESS_EPSILON, "budget": 24 * NOISELESS_EPSILON, **TWO_YEARS}
    twocoins.move_to(date(2020, 1, 1))
    telemetry = Telemetry(
        make_collection(attributes, **settings), app.url, command="tool telemetry"
    )
    telemetry.set_consent(True)
    for error in errors:
        with suppress(KeyError, OSError), telemetry.run([]):
            if error:
                raise error
    twocoins.advance(days=31)
    assert [report["answers"] for report in twocoins.reports] == [{"error": expected_label}]


@pytest.mark.parametrize(
    ("line", "handle_command", "is_deferred"),
    [
        ("add t off", False, False),
        ("add telemetry off", False, False),
        ("-v t off", False, True),
        ("-v t off", True, False),
        ("t off", True, False),
        ("--db telemetry add", True, False),
    ],
)
def test_only_possible_subcommand_defers_upload(
    telemetry, twocoins, app, line, handle_command, is_deferred
):
    telemetry.close()
    twocoins.advance(days=31)
    telemetry = Telemetry(TOOL, app.url, command="tool telemetry", handle_command=handle_command)
    with telemetry.run(line.split()):
        assert len(twocoins.reports) == (0 if is_deferred else 1)


@pytest.mark.parametrize("line", ["add t off", "-v add tele on", "add telemetry off"])
def test_arguments_that_resemble_subcommand_are_recorded(telemetry, twocoins, line):
    with telemetry.run(line.split()):
        pass
    assert twocoins.recorded["commands"] == {"add"}


def test_ambiguous_subcommand_and_status_send_nothing(app, network, clock):
    options = {"command": "tool telemetry", "state_dir": app.state_dir, "clock": clock}
    for arguments in (["telemetry", "on"], ["telemetry", "status"], ["--db", "add", "tele", "off"]):
        telemetry = Telemetry(TOOL, app.url, **options)
        with telemetry.run(arguments):
            telemetry.manage(arguments[-1])
        telemetry._device.upload_worker.wait_for_uploads(time.monotonic() + 30)
        assert telemetry.status().spent == 0 and not network.received
        if arguments[-1] == "on":
            telemetry.close()
            clock.set("2020-02-15")


@pytest.mark.parametrize("consent", [True, False])
def test_wrap_propagates_frozen_exception(telemetry, consent):
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    def main():
        raise FrozenError(7)

    telemetry.set_consent(consent)
    with pytest.raises(FrozenError):
        telemetry.wrap(main)()


@pytest.mark.parametrize(
    ("body", "command"),
    [
        ("os.kill(os.getpid(), signal.SIGTERM)", "add"),
        (
            "run.command = 'drop'; os.execv(sys.executable, [sys.executable, '-S', '-c', ''])",
            "drop",
        ),
        ("run.command = 'drop'", "drop"),
    ],
    ids=["SIGTERM", "exec", "exit"],
)
def test_command_is_recorded_however_process_ends(app, launch_client, clock, body, command):
    with app.start_script(TOOL, f"{TOOL_PRELUDE}with telemetry.run() as run: {body}") as process:
        assert process.communicate(timeout=60) == ("", "")
    clock.set("2020-02-15")
    [report] = launch_client(TOOL).status().waiting
    assert report["answers"]["commands"] == TOOL.randomize({"commands": command})["commands"]


@pytest.mark.slow
@pytest.mark.parametrize("run_body", ["pass", "sys.stdin.read()"], ids=["short run", "long run"])
def test_connection_lifetime_is_independent_of_run_length(app, run_body):
    """The connection outlasts a short run, and closes during a long one.

    The server sends a byte every 50 ms, which defeats a per-read timeout.
    """
    script = f"""{SHORT_TIMEOUT_PRELUDE}
import client_sdk.delivery.http_transport
print(time.time(), flush=True)
{TOOL_PRELUDE}
with telemetry.run(): {run_body}
"""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        app.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.settimeout(60)
        with app.start_script(TIMED_TOOL, script) as process, listener.accept()[0] as connection:
            start_time = float(process.stdout.readline())
            with pytest.raises(ConnectionError):
                connection.sendall(b"HTTP/1.1 200 OK\r\nX-Padding: ")
                for _ in range(600):
                    time.sleep(0.05)
                    connection.sendall(b"x")
            assert time.time() - start_time >= 2
            app.assert_clean_exit(process)


@pytest.mark.slow
@pytest.mark.parametrize("run_seconds", [0, 3])
def test_retry_is_independent_of_run_length(app, launch_client, run_seconds):
    """The response has no Content-Length, so it is complete only at the upload's deadline."""

    def acknowledge_without_closing(listener):
        with listener.accept()[0] as connection:
            connection.recv(4096)
            body = b'{"accepted": 1, "duplicates": 0, "rejected": []}'
            connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + body)
            while connection.recv(4096):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        app.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=acknowledge_without_closing, args=[listener], daemon=True).start()
        script = SLOW_OUTCOME_PRELUDE + SHORT_TIMEOUT_PRELUDE + TOOL_PRELUDE
        app.run_script(TIMED_TOOL, f"{script}with telemetry.run(): time.sleep({run_seconds})")
    assert launch_client(TIMED_TOOL, consent=None).status().waiting == []


def test_timer_starts_no_upload_when_seconds_is_collected(twocoins, app):
    twocoins.move_to(date(2020, 1, 1))
    Telemetry(TIMED_TOOL, app.url, command="tool telemetry").set_consent(True)
    twocoins.advance(days=31)
    assert twocoins.reports == []
    with Telemetry(TIMED_TOOL, app.url, command="tool telemetry").run([]):
        assert len(twocoins.reports) == 1


def test_checkpoint_does_not_change_report_segments(app, clock, launch_client):
    collection = make_collection(
        ATTRIBUTES, name="tool", epsilon=1, budget=24, segments={"version": ["1", "2"]}, **TWO_YEARS
    )
    options = {"state_dir": app.state_dir, "clock": clock, "segments": {"version": "1"}}
    telemetry = Telemetry(collection, app.url, command="tool telemetry", **options)
    telemetry.set_consent(True)
    with telemetry.run([]) as run:
        launch_client(collection, segments={"version": "2"}).close()  # The period's last launch.
        run.command = "add"
        clock.set("2020-02-15")
        [report] = launch_client(collection, segments={"version": "2"}).status().waiting
    telemetry.close()
    assert report["segments"] == {"version": "2"}


def test_state_files_are_independent_of_command(app, create_telemetry):
    create_telemetry(TOOL).set_consent(True)
    sizes = []
    for arguments in [], ["add"]:
        with create_telemetry(TOOL).run(arguments):
            sizes.append(sorted(path.stat().st_size for path in app.state_dir.iterdir()))
    assert sizes[0] == sizes[1]
