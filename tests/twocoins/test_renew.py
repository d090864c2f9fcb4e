"""`twocoins renew`, and the warning of `sync` that precedes it."""

from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from client_sdk import Collection
from twocoins.scaffolding.renewal import render_successor

FILE_TEMPLATE = """\
name = "notes-p86yv5"
epsilon = 2
budget = 8
period = "{unit}"
starts = {starts}  # Keep this comment.
ends = {ends}

[attributes]
{attribute} = "A description"
"""


def write_collection(path, unit, starts, ends, attribute="failed"):
    text = FILE_TEMPLATE.format(unit=unit, starts=starts, ends=ends, attribute=attribute)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("unit", "starts", "ends", "today", "expected_starts", "expected_ends"),
    [
        ("month", "2027-01-01", "2028-12-31", "2028-08-09", "2029-01-01", "2030-12-31"),
        ("week", "2027-01-04", "2028-01-02", "2027-10-01", "2028-01-03", "2028-12-31"),
        ("month", "2027-01-01", "2027-12-15", "2027-10-01", "2027-12-16", "2028-11-30"),
        ("quarter", "2027-01-01", "2027-12-31", "2028-05-20", "2028-04-01", "2029-03-31"),
    ],
)
def test_successor_follows_without_overlap(
    tmp_path, unit, starts, ends, today, expected_starts, expected_ends
):
    write_collection(path := tmp_path / "telemetry-2027-01.toml", unit, starts, ends)
    previous = Collection.load(path)
    successor_path, text = render_successor(path, previous, date.fromisoformat(today))
    assert successor_path == tmp_path / f"telemetry-{expected_starts[:7]}.toml"
    successor_path.write_text(text)
    successor = Collection.load(successor_path)
    assert successor.name.rpartition("-")[0] == "notes" and successor.name != previous.name
    changes = {"name": successor.name, "starts": expected_starts, "ends": expected_ends}
    assert successor.to_dict() == previous.to_dict() | changes | {"app": previous.name}
    assert "# Keep this comment." in text


def test_sync_warns_until_expiring_file_is_renewed(invoke_cli):
    today = datetime.now(UTC).date()
    write_collection("usage.toml", "day", today, today + timedelta(days=400))
    write_collection("errors.toml", "day", today, today + timedelta(days=100), "timed_out")

    def run_sync():
        return invoke_cli("sync", *Path().glob("*.toml"), "--types", "answers.py")

    result = run_sync()
    assert result.exit_code == 0 and "usage.toml" not in result.stderr
    assert "`twocoins renew errors.toml`" in " ".join(result.stderr.split())
    assert invoke_cli("renew", "errors.toml").exit_code == 0
    assert run_sync().stderr == ""


def test_renew_keeps_existing_successor(invoke_cli):
    write_collection("telemetry.toml", "month", "2200-01-01", "2200-12-31")
    Path("telemetry-2201-01.toml").write_text("# Edited.")
    result = invoke_cli("renew", "telemetry.toml")
    assert result.exit_code == 1 and "File exists" in result.stderr
    assert Path("telemetry-2201-01.toml").read_text() == "# Edited."


def test_renew_rejects_once_collection(invoke_cli):
    invoke_cli("init")
    result = invoke_cli("renew", "telemetry.toml")
    assert result.exit_code == 1 and "does not end" in result.stderr
