"""`twocoins init --app`."""

import ast
import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
from support.common import DAP_INIT_OPTIONS

from client_sdk import Collection

BUILD_PARSER = """
import argparse

def build_parser():
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers(required=True)
    commands.add_parser("add", aliases=["a"]).add_argument("-t", "--tag")
    commands.add_parser("telemetry")
    keys = commands.add_parser("keys").add_subparsers(required=True)
    keys.add_parser("list")
    return parser
"""
ARGPARSE_MAIN = f"""{BUILD_PARSER}
def app():
    argparse.ArgumentParser(add_help=False).parse_known_args()
    build_parser().parse_args()
    open("side-effect", "w")
"""
LAZY_CLICK = """
import click

print("Output at import time.")

class LazyGroup(click.Group):
    def list_commands(self, ctx):
        return ["add", "keys"]

    def get_command(self, ctx, name):
        if name == "add":
            return click.Command("add", params=[click.Option(["-t", "--tag"])])
        return click.Group("keys", [click.Command("list")])

app = LazyGroup()
"""
TYPER = """
import typer

app, keys = typer.Typer(add_completion=False), typer.Typer()
app.add_typer(keys, name="keys")

@app.command()
def add(tag: str = ""): ...

@keys.command("list")
def list_keys(): ...
"""
APPS = {
    "parser": f"{BUILD_PARSER}\napp = build_parser()",
    "factory": f"{BUILD_PARSER}\napp = build_parser",
    "argparse_main": ARGPARSE_MAIN,
    "async_main": ARGPARSE_MAIN.replace("def app", "async def app"),
    "lazy_click": LAZY_CLICK,
    "click_main": f"{LAZY_CLICK}\ngroup = app\ndef app(): group(obj=1)",
    "typer": TYPER,
}
INIT_APP = ("init", "--app", "notes.cli:app")


def assert_lists_notes_app(collection):
    assert collection.attributes["commands"].labels == ("add", "keys list", "other")
    assert collection.attributes["flags"].labels == ("--help", "--tag", "other")
    assert collection.segments["version"] == ("1.3", "other")


@pytest.mark.slow
@pytest.mark.parametrize("kind", APPS)
def test_init_lists_commands_flags_and_version(invoke_cli, write_app, kind):
    write_app(APPS[kind])
    result = invoke_cli(*INIT_APP)
    assert result.exit_code == 0, result.output
    collection = Collection.load("notes/telemetry.toml")
    assert_lists_notes_app(collection)
    assert collection.schedule.unit == "month" and not os.path.exists("side-effect")
    assert ("set_arguments" in result.stdout) == ("argparse" in APPS[kind])
    assert ("app = telemetry.wrap(app)" in result.stdout) == (kind in ("lazy_click", "typer"))


@pytest.mark.slow
def test_init_uses_project_environment_without_twocoins(invoke_cli, write_app, program):
    subprocess.run([program("python3.11"), "-m", "venv", "--without-pip", ".venv"], check=True)
    write_app(f"import sys\nassert sys.version_info[:2] == (3, 11)\n{ARGPARSE_MAIN}")
    assert invoke_cli(*INIT_APP).exit_code == 0
    assert_lists_notes_app(Collection.load("notes/telemetry.toml"))


@pytest.mark.parametrize("janus", [False, True])
def test_init_with_helper_writes_crash_collection(invoke_cli, write_app, janus):
    write_app(ARGPARSE_MAIN)
    result = invoke_cli(*INIT_APP, *DAP_INIT_OPTIONS, *["--janus"] * janus)
    assert "joint ε is 11.8" in result.stdout and "twocoins-sdk[helper]" in result.stdout
    usage, crashes = (Collection.load(f"notes/{name}.toml") for name in ("telemetry", "crashes"))
    assert (usage.budget, crashes.budget, crashes.max_events) == (8, 8, 4)
    assert {usage.helper.noise, crashes.helper.noise} == {"laplace" if janus else "gaussian"}
    assert usage.attributes["commands"].max_labels == 3
    assert usage.app_name == crashes.app_name == "notes"
    assert "1.3 notes.cli:build_parser\n" in Path("notes/crash-sites.txt").read_text()


def test_init_writes_nothing_if_crash_file_exists(invoke_cli, write_app):
    (write_app(ARGPARSE_MAIN) / "crashes-2029.toml").touch()
    result = invoke_cli(*INIT_APP, "notes/telemetry-2029.toml", "--helper")
    assert "crashes-2029.toml already exists" in result.stderr
    assert not os.path.exists("notes/telemetry-2029.toml")


def test_init_prefers_version_in_pyproject(invoke_cli, write_app):
    write_app(ARGPARSE_MAIN)
    Path("pyproject.toml").write_text('[project]\nversion = "2.10.1rc1"\n')
    invoke_cli(*INIT_APP, "t.toml")
    assert tomllib.loads(Path("t.toml").read_text())["segments"] == {"version": ["2.10"]}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("", ["--app", "notes/cli.py"], "must be MODULE:NAME"),
        ("", ["--python", "./absent"], "not an executable file"),
        ("", ["--period", "once"], "other than once"),
        ("", [], "notes.cli has no attribute app"),
        ("import absent_library", [], "No module named 'absent_library'; pass --python"),
        ("def app(): pass", [], "is not a click or typer command"),
        ("import os; os._exit(3)", [], "exited with status 3"),
    ],
)
def test_init_reports_unusable_app(invoke_cli, write_app, source, options, message):
    package = write_app(source)
    result = invoke_cli(*INIT_APP, *options)
    assert result.exit_code != 0 and message in result.stderr
    assert not list(package.glob("*.toml"))


@pytest.mark.parametrize("host", ["t.org", "t.example.com", f"{'long.' * 10}example.com"])
def test_init_prints_at_most_6_lines_of_python(invoke_cli, write_app, host):
    write_app(ARGPARSE_MAIN)
    Path("pyproject.toml").write_text('[project]\nname = "notes-tool"\n')
    output = invoke_cli(*INIT_APP, *DAP_INIT_OPTIONS, "--url", f"https://{host}").stdout
    lines = re.findall(r"^ {7}.*", output.partition("\n2. ")[0], re.MULTILINE)
    assert len(lines) <= 6 and max(map(len, lines)) <= 100
    [_, assignment] = ast.parse("\n".join(line[7:] for line in lines[:-2])).body
    assert ast.unparse(assignment.value) == (
        f"Telemetry.for_tool('notes', 'https://{host}', 'telemetry.toml', 'crashes.toml', "
        "distribution='notes-tool')"
    )


def test_init_prints_steps_within_80_columns(invoke_cli, write_app):
    write_app(ARGPARSE_MAIN)
    invoke_cli("keygen", "my aggregator.key")
    output = invoke_cli(*INIT_APP, *DAP_INIT_OPTIONS, "--key", "my aggregator.key").stdout
    steps = output[output.index("\n1. ") :]
    assert max(map(len, steps.splitlines())) <= 80
    [serve_command] = re.findall("twocoins serve .*", steps.replace("\\\n", ""))
    expected_arguments = [
        "notes/telemetry.toml",
        "notes/crashes.toml",
        "--key",
        "my aggregator.key",
    ]
    assert shlex.split(serve_command)[2:] == expected_arguments


def test_init_hints_are_valid_when_uncommented(invoke_cli, write_app):
    path = write_app(ARGPARSE_MAIN) / "telemetry.toml"
    invoke_cli(*INIT_APP, *DAP_INIT_OPTIONS)
    path.write_text(re.sub("# (split|seconds|error) =", r"\1 =", path.read_text()))
    assert Collection.load(path).attributes["error"].default == "none"
    assert Collection.load(path).to_dict()["helper"]["split"] == ["version"]
