"""The README's examples run, and its margins are the planner's."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.common import PROJECT_ROOT, read_code_blocks, run_serve_command

from client_sdk import Collection
from twocoins.cli import cli

pytestmark = pytest.mark.slow

TOOL_OPTIONS = ["--collection", str(PROJECT_ROOT / "examples/backup-tool.toml"), "--helper"]
QUESTION_OPTIONS = ["--attributes", "16", "--months", "24", "--budget", "8"]
# The options of `plan` for each column of the margin table.
COLUMN_OPTIONS = [
    TOOL_OPTIONS,
    [*TOOL_OPTIONS, "--period", "quarter"],
    [*QUESTION_OPTIONS, "--helper"],
    [*QUESTION_OPTIONS, "--epsilon", "2"],
]


def run_command(*arguments):
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_init_app_writes_the_served_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    Path("pyproject.toml").write_text('[project]\nname = "notes"\nversion = "1.0"\n')
    Path("notes").mkdir()
    Path("notes/__init__.py").touch()
    Path("notes/cli.py").write_text(
        "import click\ncli = click.Group(commands=[click.Command('add')])\n"
    )
    lines = read_code_blocks("README.md", "sh")[1].splitlines()
    _, init_command, serve_command = (shlex.split(line, comments=True) for line in lines)
    run_command(*init_command[1:])
    attributes = Collection.load(serve_command[2]).to_dict()["attributes"]
    assert attributes["commands"]["any_of"] == ["add"]


def test_client_example_delivers_one_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_command("init")
    with run_serve_command(tmp_path, Collection.load("telemetry.toml")) as server:
        [example] = read_code_blocks("README.md", "python")
        example = example.replace("http://127.0.0.1:8470", server.url)
        (tmp_path / "app.py").write_text(f"user_agreed = True\n{example}telemetry.flush(30)")
        subprocess.run([sys.executable, "-W", "error", tmp_path / "app.py"], cwd="/", check=True)
        assert server.get_report_count() == 1


def test_margin_table_matches_plan():
    text = (PROJECT_ROOT / "README.md").read_text("utf-8")
    rows = re.findall(r"^\| ([\d,]+) \|" + r" ±(\S+) \|" * 4 + "$", text, re.MULTILINE)
    assert len(rows) == 4
    for user_count, *margins in rows:
        for options, margin in zip(COLUMN_OPTIONS, margins, strict=True):
            output = run_command("plan", "--users", user_count, "--format", "json", *options)
            assert 100 * json.loads(output)["margin"] == pytest.approx(float(margin), rel=0.01)
