"""The command group: errors, streams, start-up, and commands used together."""

import contextlib
import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from scipy.stats import binom
from support.common import FALSE_FAILURE_RATE, make_collection, run_cli, write_toml

from twocoins import commands, output
from twocoins.cli import cli


@pytest.mark.slow
def test_demo_runs_when_opted_out_and_leaves_no_files(tmp_path):
    directories = dict.fromkeys(("HOME", "TMPDIR", "XDG_STATE_HOME"), str(tmp_path))
    environment = os.environ | directories | {"CI": "true", "DO_NOT_TRACK": "1"}
    result = run_cli("demo", "--devices", 3000, cwd=tmp_path, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"dark_mode( +0\.\d{3}){4} to 0\.\d{3}", result.stdout)
    assert "25 through real" in result.stdout and "ε = 2" in result.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_demo_intervals_cover_real_data(data):
    """The false-failure rate is below 1e-6."""
    result = run_cli("demo", data / "msweb.csv.gz", "--p", 0.75, "--format", "json")
    rows = json.loads(result.stdout)["estimates"]
    assert len(rows) == 24 and {row["reports"] for row in rows} == {32_710}
    assert rows[0]["true"] == pytest.approx(0.3312, abs=5e-5)
    assert rows[0]["noisy"] == pytest.approx(0.125 + 0.75 * 0.3312, abs=0.015)
    covered_count = sum(row["low"] <= row["true"] <= row["high"] for row in rows)
    assert covered_count >= binom.ppf(FALSE_FAILURE_RATE / 2, 24, 0.95)


def test_estimate_reproduces_published_surveys(invoke_cli, data):
    contact = ["--column", "armed_group_contact", "--p", "2/3"]
    assert "0.262  0.234 to 0.291" in invoke_cli("estimate", data / "nigeria.csv", *contact).stdout
    result = invoke_cli(
        "estimate", data / "nigeria.csv", "--p", "2/3", "--by", "female", "--format", "csv"
    )
    rates = {row["female"]: row["estimate"] for row in csv.DictReader(io.StringIO(result.stdout))}
    assert [round(float(rates[item]), 2) for item in "01"] == [0.32, 0.2]
    warner = invoke_cli("estimate", data / "warner.csv", "--yes-if-yes", 0.7, "--yes-if-no", 0.3)
    assert "0.450  0.225 to 0.678" in warner.stdout


def test_explain_marks_derived_p(invoke_cli, tmp_path):
    path = write_toml(tmp_path / "t.toml", make_collection(16, epsilon=2))
    assert "is not a setting" in " ".join(invoke_cli("explain", path).stdout.split())
    summary = json.loads(invoke_cli("explain", path, "--format", "json").stdout)
    assert (summary["p"], round(summary["shared_coin_p"], 4), summary["k"]) == (None, 0.615, 2)


def test_randomize_output_pipes_into_estimate(invoke_cli):
    randomized = invoke_cli("randomize", "-", "--p", 0.75, input="a,b\n" + "1,0\n" * 100)
    result = invoke_cli("estimate", "-", "--p", 0.75, "--format", "json", input=randomized.stdout)
    assert [row["reports"] for row in json.loads(result.stdout)["estimates"]] == [100, 100]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("estimate a.csv", "exactly one of --p, --epsilon and --collection"),
        ("estimate a.csv --p 0.5 --epsilon 1", "exactly one of"),
        ("estimate a.csv --p 1", "`p` must be a number above 0 and below 1"),
        ("estimate a.csv --p nan", "`p` must be a number"),
        ("estimate a.csv --p 0.5 --confidence 95", "confidence must lie between 0 and 1"),
        ("randomize a.csv --p 0.5", "line 2: name must be 1/0"),
        ("demo --column a", "--column picks from a CSV"),
        ("demo a.csv --devices 5", "drop --devices"),
        ("demo --devices 20,000,000", "10,000,000 or less"),
        ("explain a.csv", "a.csv: this is not valid TOML"),
        ("init nowhere/t.toml", "nowhere/t.toml: No such file or directory"),
    ],
)
def test_error_is_one_line(invoke_cli, tmp_path, arguments, message):
    (tmp_path / "a.csv").write_text("a,name\n1,x\n")
    result = invoke_cli(*arguments.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.count("\n") == 1 and message in result.stderr


@pytest.mark.slow
def test_closed_pipe_prints_no_traceback(tmp_path):
    (tmp_path / "a.csv").write_text("a\n" + "1\n" * 50_000)
    command = [sys.executable, "-m", "twocoins", "randomize", tmp_path / "a.csv", "--p", "0.5"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"a,revision\n"
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_terminal(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(output, "_PROGRESS_DELAY_SECONDS", -1)
    with contextlib.redirect_stderr(stream), output.show_progress("Reading") as update:
        update(0.5)
    assert ("50%" in stream.getvalue()) == terminal


def test_help_imports_no_heavy_library():
    code = "import sys, twocoins.cli; print({'numpy', 'client_sdk', 'flask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_help_lists_every_command_module(invoke_cli):
    names = re.findall(r"(?m)^  (\w\S*)", invoke_cli("--help").stdout.partition("Commands:")[2])
    assert [cli.commands[name].name for name in names] == names
    modules = Path(commands.__file__).parent.glob("*.py")
    command_modules = {path.stem for path in modules if "@click.command" in path.read_text("utf-8")}
    assert command_modules <= {name.replace("-", "_") for name in names}
    assert "No such command" in invoke_cli("plan-text").stderr


def test_help_works_on_non_utf8_stream():
    result = run_cli("--help", env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert result.returncode == 0 and "ε" in result.stdout


def test_csv_argument_rejects_collection_file(invoke_cli):
    invoke_cli("init")
    assert "write --collection telemetry.toml" in invoke_cli("simulate", "telemetry.toml").stderr


@pytest.mark.parametrize("attributes", [1, 2])
def test_explain_and_plan_agree_on_derived_p(invoke_cli, tmp_path, attributes):
    path = write_toml(tmp_path / "t.toml", make_collection(attributes, epsilon=2))
    for arguments in (["explain", path], ["plan", "--collection", path, "--devices", "10,000"]):
        result = json.loads(invoke_cli(*arguments, "--format", "json").stdout)
        assert (bool(result["p"]), bool(result["shared_coin_p"])) == (
            attributes == 1,
            attributes == 2,
        )
