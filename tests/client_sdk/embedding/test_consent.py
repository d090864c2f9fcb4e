"""One prompt and one stored choice for several collections, across a tool's releases."""

import json

import pytest
from support.common import DAP_SETTINGS, make_collection
from support.sdk import CRASH_COLLECTION, ONCE_COLLECTION, TWO_YEARS, simulate_input

from client_sdk import Collection
from client_sdk.device.state_machine import Device
from client_sdk.runtime.host_process import HostProcess

USAGE = make_collection({"used": "Used it"}, name="usage", epsilon=1, budget=24, **TWO_YEARS)
NEXT_YEAR = Collection.from_dict(
    USAGE.to_dict() | {"name": "usage-2022", "starts": "2022-01-01", "ends": "2022-12-31"}
)
EXTENDED = Collection.from_dict(
    USAGE.to_dict() | {"attributes": {"used": "Used it", "synced": "Synced notes"}}
)


@pytest.fixture
def run_tool(create_telemetry, monkeypatch, capsys):
    """Return a function that runs a release, and returns its stderr and each device's consent."""

    def run_tool(collections, typed="y\n", **options):
        simulate_input(monkeypatch, typed or "")
        monkeypatch.setattr(HostProcess, "is_interactive", lambda _: typed is not None)
        with (telemetry := create_telemetry(collections, **options)).run([]):
            return capsys.readouterr().err, [device.consent for device in telemetry._devices]

    return run_tool


def test_usage_and_crashes_take_one_prompt(run_tool):
    output, consents = run_tool([USAGE, CRASH_COLLECTION])
    assert (output.count("[y/N]"), consents) == (1, [True, True])
    assert "ε = 32" in output
    assert run_tool([USAGE, CRASH_COLLECTION]) == ("", [True, True])


@pytest.mark.parametrize(("typed", "consent"), [("y\n", True), ("n\n", False)])
def test_new_collection_takes_one_more_prompt(run_tool, typed, consent):
    run_tool([USAGE])
    assert run_tool([USAGE, NEXT_YEAR], None) == ("", [True, None])
    output, consents = run_tool([USAGE, NEXT_YEAR], typed)
    assert (output.count("[y/N]"), consents) == (1, [True, consent])
    assert "With those you agreed to, ε = 36" in output
    assert run_tool([USAGE, NEXT_YEAR]) == ("", [True, consent])


def test_refusal_covers_later_collections(run_tool):
    run_tool([USAGE], "n\n")
    assert run_tool([NEXT_YEAR]) == ("", [False])


@pytest.mark.parametrize(("typed", "consent"), [("y\n", True), ("n\n", False)])
def test_reworded_command_keeps_choice(run_tool, create_telemetry, typed, consent):
    run_tool([USAGE], typed)
    assert run_tool([USAGE], command="tool --analytics") == ("", [consent])
    create_telemetry(USAGE, command="tool --analytics").manage("off")
    assert run_tool([USAGE]) == ("", [False])


def test_refusal_outlasts_new_commands_and_collections(run_tool):
    run_tool([USAGE], "n\n")
    assert run_tool([USAGE], command="tool stats") == ("", [False])
    assert run_tool([NEXT_YEAR], command="tool stats") == ("", [False])
    assert run_tool([NEXT_YEAR], command="tool metrics") == ("", [False])


def test_starting_run_keeps_concurrent_refusal(run_tool, app, monkeypatch):
    run_tool([USAGE])
    path, set_consent = app.state_dir / "@tool-telemetry.choice", Device.set_consent
    refusal = json.dumps(json.loads(path.read_text()) | {"questions": {}, "refused": True})
    monkeypatch.setattr(
        Device,
        "set_consent",
        lambda *arguments: (path.write_text(refusal), set_consent(*arguments)),
    )
    run_tool([USAGE])
    assert path.read_text() == refusal


def test_unrelated_tool_has_own_choice(run_tool):
    run_tool([USAGE], "n\n")
    assert run_tool([NEXT_YEAR], None, command="another telemetry") == ("", [None])


def test_off_covers_collections_of_other_releases(run_tool, create_telemetry):
    run_tool([USAGE])
    create_telemetry(NEXT_YEAR).manage("off")
    assert run_tool([USAGE]) == ("", [False])


def test_new_question_gets_one_notice_on_terminal(run_tool):
    run_tool([USAGE])
    assert run_tool([EXTENDED], None) == ("", [True])
    output, _ = run_tool([EXTENDED])
    assert "now also ask: Synced notes." in output and "[y/N]" not in output
    assert run_tool([USAGE]) == run_tool([EXTENDED]) == ("", [True])


@pytest.mark.parametrize(("text", "consent"), [("on\n", True), ("off\n", False)])
def test_choice_of_release_0_2_0_carries_over(run_tool, app, text, consent):
    app.state_dir.mkdir()
    (app.state_dir / "usage.choice").write_text(text)
    assert run_tool([USAGE]) == ("", [consent])
    output, consents = run_tool([NEXT_YEAR])
    assert ("[y/N]" in output, consents) == (consent, [consent])


def test_choice_file_of_release_0_2_0_follows_changes(run_tool, create_telemetry, app):
    app.state_dir.mkdir()
    (path := app.state_dir / "usage.choice").write_text("off\n")
    for action in ("on", "off"):
        create_telemetry(USAGE).manage(action)
        assert (path.read_text(), run_tool([USAGE])) == (f"{action}\n", ("", [action == "on"]))


@pytest.mark.parametrize("text", ["", "[]", '{"questions": {"usage": 1}}', "\udcff"])
def test_corrupt_choice_is_no_choice(run_tool, app, text):
    run_tool([USAGE])
    (app.state_dir / "@tool-telemetry.choice").write_text(text, errors="surrogateescape")
    assert run_tool([USAGE], None) == ("", [None])


def test_explanation_fits_80_columns(create_telemetry):
    labels = {"any_of": [f"command-{number}" for number in range(50)]}
    usage = make_collection({"commands": labels}, **DAP_SETTINGS, **TWO_YEARS)
    text = create_telemetry([usage, CRASH_COLLECTION]).manage("explain")
    assert "command-49=" in text and 60 < max(map(len, text.splitlines())) < 80


def test_status_says_how_to_opt_in_until_asked(create_telemetry):
    assert "Turn it on with `tool telemetry on`." in create_telemetry(USAGE).manage("status")
    assert "Turn it on" not in create_telemetry(USAGE).manage("off")


def test_status_summarizes_encrypted_report(create_telemetry, clock):
    create_telemetry([USAGE, CRASH_COLLECTION]).manage("on")
    clock.set("2020-02-15")
    with create_telemetry([USAGE, CRASH_COLLECTION]).run([]):
        pass
    text = create_telemetry([USAGE, CRASH_COLLECTION]).manage("status")
    assert "an encrypted report of" in text and " of 32." in text and len(text) < 1000


@pytest.mark.parametrize(
    ("collections", "message"),
    [([], "empty"), ([USAGE, EXTENDED], "twice"), ([USAGE, ONCE_COLLECTION], "of its own")],
)
def test_constructor_rejects_invalid_list(create_telemetry, collections, message):
    with pytest.raises(ValueError, match=message):
        create_telemetry(collections)
