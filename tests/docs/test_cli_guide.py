"""The CLI guide's commands and code, run on a new tool against a real aggregator."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.common import PROJECT_ROOT, FakeClock, read_code_blocks, run_serve_command
from support.tool_process import ToolProcess

from client_sdk import Collection
from twocoins.cli import cli

pytestmark = pytest.mark.slow

EXAMPLE_URL = "https://t.example.com"
INIT, SERVE, SHOW, VENDOR, SYNC = read_code_blocks("docs/cli-guide.md", "sh")
EMBEDDING, ARGPARSE_MAIN, TYPED_CALL = read_code_blocks("docs/cli-guide.md", "python")
TOOL_SOURCE = """\
import click

@click.group()
def cli(): ...

@cli.command()
@click.option("-t", "--tag")
def add(tag): click.echo("Noted")

@cli.group()
def keys(): ...

@keys.command("list")
def list_keys(): ...
"""


@pytest.fixture(autouse=True)
def _create_project(tmp_path, monkeypatch):
    """The checkout of `notes`, with the metadata of an editable install."""
    files = {
        "notes/__init__.py": "",
        "notes/cli.py": TOOL_SOURCE,
        "notes-1.1.dist-info/METADATA": "Name: notes\nVersion: 1.1.0\n",
        "notes-1.1.dist-info/entry_points.txt": "[console_scripts]\nnotes = notes.cli:cli\n",
        "run.py": "from notes.cli import cli\ncli()",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)


def run_commands(script):
    results = [CliRunner().invoke(cli, shlex.split(line)[1:]) for line in script.splitlines()]
    assert [result.output for result in results if result.exit_code] == []
    return "".join(result.stdout for result in results)


def move_collection_to_2020():
    """Shift the dates, so that a server on the real clock accepts a finished period."""
    path = Path("notes/telemetry.toml")
    text = re.sub("starts = .*", "starts = 2020-01-01", path.read_text())
    path.write_text(re.sub("ends = .*", "ends = 2021-12-31", text))
    return Collection.load(path)


def test_guide_reaches_estimates_and_next_release(tmp_path):
    printed_lines = re.findall(r"^ {7}.*", run_commands(INIT), re.MULTILINE)
    expected_lines = [line for line in EMBEDDING.splitlines() if line]
    assert [line[7:] for line in printed_lines[: len(expected_lines)]] == expected_lines
    collection, clock = move_collection_to_2020(), FakeClock("2020-01-15")
    show_script, notes = SHOW.replace("NAME", collection.name), ToolProcess("run.py", clock)
    with run_serve_command(tmp_path, collection) as server:
        Path("notes/cli.py").write_text(TOOL_SOURCE + EMBEDDING.replace(EXAMPLE_URL, server.url))
        run_commands(SERVE.splitlines()[1].replace(EXAMPLE_URL, server.url))
        [prompt] = read_code_blocks("docs/cli-guide.md", "text")
        output = notes.run_on_terminal(b"y\n", "add", "-tx").replace("2021-", "2028-")
        assert f"{prompt.strip()} y\nNoted" in output
        assert "Telemetry is on" in notes.run_piped("telemetry", "status")
        assert re.search(r"version: 1\.1 +1\.000", run_commands(show_script))
        clock.set("2020-02-01")
        notes.run_piped("keys", "list")
        assert server.get_report_count() == 1
    assert "commands: keys list" in run_commands(show_script)

    Path("pyproject.toml").write_text('[project]\nversion = "1.4.2"\n')
    assert "added version '1.4'" in run_commands(SYNC)
    run_commands(f"{SYNC.strip()} --check")
    Path("run.py").write_text(f"from notes.cli import telemetry\n{TYPED_CALL}")
    notes.run_piped()


def test_argparse_example_records_parsed_command(twocoins, tmp_path, monkeypatch):
    run_commands(INIT.splitlines()[0])
    monkeypatch.setattr(sys, "argv", ["notes", "a", "-tx"])
    namespace = {"__file__": str(tmp_path / "notes/cli.py"), "__version__": "1.1"}
    source = """
import argparse
def build_parser():
    parser = argparse.ArgumentParser()
    parser.add_subparsers().add_parser("add", aliases=["a"]).add_argument("-t", "--tag")
    return parser
"""
    exec(EMBEDDING.rpartition("cli =")[0] + source + ARGPARSE_MAIN, namespace)
    namespace["telemetry"].manage("on")
    namespace["main"]()
    assert (twocoins.recorded["commands"], twocoins.recorded["flags"]) == ({"add"}, {"--tag"})


@pytest.mark.registry
def test_vendored_sdk_reports_without_installed_one(tmp_path):
    run_commands(INIT.splitlines()[0])
    command = shlex.split(VENDOR.replace("../twocoins", str(PROJECT_ROOT)))
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
    assert list(Path("notes/_vendor").rglob("LICENSE"))
    path = Path("notes/telemetry.toml")
    path.write_text(path.read_text().replace("budget = 8.0", "budget = 48.0"))  # Every month.
    script = "import sys; sys.modules['client_sdk'] = None; from notes.cli import cli; cli()"
    with run_serve_command(tmp_path, collection := Collection.load(path)) as server:
        embedding = EMBEDDING.replace("client_sdk", "notes._vendor.client_sdk")
        source = embedding.replace(EXAMPLE_URL, server.url)
        source += "import atexit; atexit.register(telemetry.flush, 30)"
        Path("notes/cli.py").write_text(TOOL_SOURCE + source)
        for arguments in (["telemetry", "on"], ["add"]):
            subprocess.run([sys.executable, "-W", "error", "-c", script, *arguments], check=True)
    output = run_commands(SHOW.replace("NAME", collection.name))
    assert re.search(r"version: 1\.1 \* +1\.000", output)
