"""`Telemetry` in the test process. tests/docs/test_sdk_pages.py runs complete tools."""

import os
import time
from datetime import date
from pathlib import Path

import pytest
from support.common import DAP_SETTINGS, UNREACHABLE_URL, make_collection
from support.sdk import ONCE_COLLECTION, TWO_YEARS, simulate_input

from client_sdk.embedding import Telemetry, prompt

RUN_ATTRIBUTES = {
    "commands": {"any_of": ["add", "drop", "keys get"]},
    "command": {"choices": ["add", "drop", "keys get"], "keep": "random"},
    "flags": {"any_of": ["--db", "-v"]},
    "seconds": {"buckets": [1, 10], "keep": "random"},
    "failed": {"keep": "random"},
    "error": {"choices": ["OSError", "KeyError"]},
}
TOOL = make_collection(RUN_ATTRIBUTES, name="tool", epsilon=4, budget=96, **TWO_YEARS)


class ClickStyleExit(RuntimeError):
    exit_code = 0


@pytest.fixture
def telemetry_with_consent(twocoins):
    twocoins.move_to(date(2020, 1, 1))
    telemetry = Telemetry(TOOL, UNREACHABLE_URL, command="tool telemetry")
    telemetry.set_consent(True)
    return telemetry


@pytest.mark.parametrize(
    ("line", "command", "flags"),
    [
        ("add drop", "add", ""),
        ("--db notes.db -v drop --db=x -5 - -- --secret", "drop", "--db -v"),
        ("add telemetry", "add", ""),
        ("add tea off", "add", ""),
        ("typo --typo=secret", "other", "--typo"),
        ("-v", None, "-v"),
        ("keys get add", "keys get", ""),
        ("keys typo add", "other", ""),
    ],
)
def test_run_parses_command_and_flags(telemetry_with_consent, twocoins, line, command, flags):
    with telemetry_with_consent.run(line.split()):
        pass
    recorded = twocoins.recorded
    assert (recorded.get("command"), recorded["flags"]) == (command, set(flags.split()))
    assert recorded.get("commands") == (command and {command})


def test_run_accepts_corrections_and_measures_duration(
    telemetry_with_consent, twocoins, monkeypatch
):
    with telemetry_with_consent.run(["a"]) as run:
        run.command, run.flags = "add", ["-v"]
        later = time.monotonic() + 5
        monkeypatch.setattr("time.monotonic", lambda: later)
    assert 5 <= twocoins.recorded["seconds"] < 10
    assert (twocoins.recorded["command"], twocoins.recorded["flags"]) == ("add", {"-v"})


@pytest.mark.parametrize(
    ("exception", "failed", "error"),
    [
        (SystemExit(), False, None),
        (SystemExit(0), False, None),
        (ClickStyleExit(), False, None),
        (SystemExit(2), True, None),
        (SystemExit("no such note"), True, None),
        (KeyboardInterrupt(), False, None),
        (FileNotFoundError("secret"), True, "OSError"),
        (ZeroDivisionError(), True, "other"),
        (type("JobError", (OSError,), {"exit_code": None})(), True, "OSError"),
    ],
    ids=repr,
)
def test_run_records_and_propagates_exception(
    telemetry_with_consent, twocoins, exception, failed, error
):
    with pytest.raises(type(exception)) as raised, telemetry_with_consent.run(["add"]):
        raise exception
    assert raised.value is exception
    assert (twocoins.recorded["failed"], twocoins.recorded.get("error")) == (failed, error)


@pytest.mark.parametrize(("status", "failed"), [(None, False), (0, False), (1, True)])
def test_wrap_uses_integer_result_as_status(telemetry_with_consent, twocoins, status, failed):
    assert telemetry_with_consent.wrap(lambda value: value)(status) == status
    assert twocoins.recorded["failed"] is failed


@pytest.mark.parametrize("variable", ["_TOOL_COMPLETE", "_ARGCOMPLETE"])
def test_wrap_skips_shell_completion(telemetry_with_consent, twocoins, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    telemetry_with_consent.wrap(lambda: None)()
    assert twocoins.recorded == {}


@pytest.mark.parametrize(
    ("typed", "choice"),
    [("y\n", True), (" YES\n", True), ("\n", False), ("yes!\n", None), ("on\n", True), ("", None)],
)
def test_prompt_repeats_until_answered(create_telemetry, monkeypatch, capsys, typed, choice):
    for should_prompt in (True, choice is None):
        simulate_input(monkeypatch, typed)
        with (telemetry := create_telemetry(TOOL)).run(["add"]):
            assert telemetry.consent is choice
        output = capsys.readouterr()
        assert (output.out, "[y/N]" in output.err) == ("", should_prompt)


def test_prompt_interrupt_exits_with_130(create_telemetry, monkeypatch):
    def interrupt(timeout):
        raise KeyboardInterrupt

    simulate_input(monkeypatch, "")
    monkeypatch.setattr(prompt, "_read_line", interrupt)
    with pytest.raises(SystemExit, match="130"), create_telemetry(TOOL).run(["drop"]):
        pytest.fail("the command ran")


@pytest.mark.parametrize("variable", ["CI", "DO_NOT_TRACK"])
def test_prompt_is_skipped_when_disabled(create_telemetry, app, monkeypatch, capsys, variable):
    simulate_input(monkeypatch, "y\n")
    monkeypatch.setenv(variable, "1")
    with create_telemetry(TOOL).run(["add"]):
        pass
    assert capsys.readouterr().err == "" and not app.state_dir.exists()


VERBOSE_ATTRIBUTES = {f"a{number}": "A long description, " * 20 for number in range(200)}


@pytest.mark.parametrize(
    "collection",
    [
        make_collection(VERBOSE_ATTRIBUTES, epsilon=1, budget=6, **TWO_YEARS),
        make_collection(VERBOSE_ATTRIBUTES, **DAP_SETTINGS, **TWO_YEARS),
    ],
)
def test_prompt_fits_12_lines(create_telemetry, monkeypatch, capsys, collection):
    if "helper" in collection.to_dict():
        pytest.importorskip("pyhpke")
    simulate_input(monkeypatch, "n\n")
    with create_telemetry(collection).run([]):
        lines = capsys.readouterr().err.splitlines()
    assert len(lines) <= 12 and max(map(len, lines)) <= 80
    assert any("tool telemetry explain" in line for line in lines)
    words = collection.explain().split()
    assert create_telemetry(collection).manage("explain").split()[: len(words)] == words


def test_manage_off_sends_nothing(create_telemetry, app, network, clock):
    assert "Telemetry is on.\nThe next report is due on 2020-02-01" in create_telemetry(
        TOOL
    ).manage("on")
    clock.set("2020-02-15")
    with (telemetry := create_telemetry(TOOL)).run(["--db", "x", "telemetry", "off"]):
        assert "consent was refused" in telemetry.manage("off")
    with create_telemetry(TOOL).run(["add"]):
        pass
    assert "consent was refused" in create_telemetry(TOOL).manage("status")
    assert not network.received and sorted(os.listdir(app.state_dir)) == [
        "@tool-telemetry.choice",
        "tool.sqlite",
    ]


@pytest.mark.parametrize("line", ["--tele off", "--tele=off", "tele off"])
def test_run_skips_abbreviated_subcommand(twocoins, line):
    """argparse accepts any prefix of an option name."""
    command = "tool --telemetry" if line.startswith("--t") else "tool telemetry"
    telemetry = Telemetry(TOOL, UNREACHABLE_URL, command=command)
    twocoins.move_to(date(2020, 1, 1))
    telemetry.set_consent(True)
    with telemetry.run(line.split()):
        pass
    assert twocoins.recorded == {}


def test_manage_on_extends_consent_to_new_segment(create_telemetry):
    create_telemetry(TOOL).manage("on")
    later = make_collection(**TOOL.to_dict() | {"segments": {"os": ["linux"]}})
    with (telemetry := create_telemetry(later, segments={"os": "linux"})).run([]):
        assert telemetry.preview()["segments"] == {"os": "other"}
    assert "; os;" in (telemetry := create_telemetry(later, segments={"os": "linux"})).manage("on")
    assert telemetry.preview()["segments"] == {"os": "linux"}


def test_manage_reports_storage_error(create_telemetry, app):
    app.state_dir.write_text("in the way")
    assert "could not be stored" in create_telemetry(TOOL).manage("off")
    assert "on|off|status|explain" in create_telemetry(TOOL).manage("maybe")


def test_constructor_rejects_once_collection():
    with pytest.raises(ValueError, match="needs a `period`"):
        Telemetry(ONCE_COLLECTION, UNREACHABLE_URL, command="tool telemetry")


def test_prompt_is_skipped_after_end_date(create_telemetry, clock, monkeypatch, capsys):
    simulate_input(monkeypatch, "y\n")
    clock.set("2022-01-01")
    with create_telemetry(TOOL).run(["add"]):
        assert capsys.readouterr().err == ""


def test_run_accepts_unusual_arguments_and_status(telemetry_with_consent, twocoins):
    with telemetry_with_consent.run(["add", Path("notes.db")]) as run:
        run.status = pytest.importorskip("numpy").zeros(2)
    assert twocoins.recorded["commands"] == {"add"}
