"""`twocoins sync`."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.common import DAP_INIT_OPTIONS, MONTHLY, make_collection, write_toml

from client_sdk import Collection

APP = ("--app", "notes.cli:parser")
FILES = ("notes/telemetry.toml", "notes/crashes.toml")
HAND_WRITTEN_FILE = """\
# Keep this comment.
name = "notes"
epsilon = 2
period = "month"
starts = 2027-01-01
ends = 2027-12-31
budget = 8
segments = { version = ["1.2.0"] }  # And this one.

[attributes]
command = { description = "A run's command", choices = ["retired", 'add'], keep = "random" }

[attributes.commands]
any_of = [
  "retired",  # Removed in 1.1.
  "add"
  # A comment after an item with no comma.
]
"""
NESTED_SCOPES = """
def fail():
    raise ValueError

class Index:
    def add(self):
        def check(item):
            return [(lambda: 1 / item)() for _ in "a"]
        return list(check(item) for item in [0])
"""


def make_app_source(*commands):
    lines = ["import argparse", "parser = argparse.ArgumentParser()"]
    lines += ["commands = parser.add_subparsers()"]
    return "\n".join(lines + [f"commands.add_parser({name!r})" for name in commands])


def read_files():
    return {path: path.read_bytes() for path in Path("notes").iterdir() if path.is_file()}


@pytest.mark.slow
def test_new_command_fails_check_and_keeps_task_while_list_has_padding(invoke_cli, write_app):
    write_app(make_app_source("add"))
    invoke_cli("init", *APP, *DAP_INIT_OPTIONS)
    assert invoke_cli("sync", *FILES, *APP, "--check").exit_code == 0
    released = Collection.load(FILES[0])

    write_app(make_app_source("find", "add"), version="1.4.0")
    contents = read_files()
    result = invoke_cli("sync", *FILES, *APP, "--check")
    assert result.exit_code == 1 and "lacks commands 'find'" in result.stdout
    assert read_files() == contents
    assert "new DAP task" not in invoke_cli("sync", *FILES, *APP).stdout
    assert invoke_cli("sync", *FILES, *APP, "--check").exit_code == 0
    updated = Collection.load(FILES[0])
    assert updated.attributes["commands"].labels == ("add", "find", "other")
    assert updated.task.id == released.task.id and updated.revision != released.revision
    sites = Path("notes/crash-sites.txt").read_text().splitlines()
    versions = ("1.3", "other", "1.4")  # A release that ships without `sync` reports `other`.
    assert sites == [f"{v} {m}:<module>" for v in versions for m in ("notes", "notes.cli")]

    write_app(make_app_source(*"abcdefghijklmn"), version="1.4.0")
    assert "new DAP task" in " ".join(invoke_cli("sync", *FILES, *APP).stdout.split())


@pytest.mark.parametrize(("prefix", "line_ending"), [("", "\n"), ("\ufeff", "\r\n")])
def test_sync_only_appends(invoke_cli, write_app, prefix, line_ending):
    def encode_text(text):
        return (prefix + text.replace("\n", line_ending)).encode()

    write_app(make_app_source("find", "add"))
    Path("t.toml").write_bytes(encode_text(HAND_WRITTEN_FILE))
    assert invoke_cli("sync", "t.toml", *APP).exit_code == 0
    expected = HAND_WRITTEN_FILE.replace('"1.2.0"', '"1.2.0", "1.3.2"')
    expected = expected.replace("'add'", "'add', \"find\"").replace('"add"\n', '"add",\n')
    expected = expected.replace("no comma.\n", 'no comma.\n  "find",\n')
    assert Path("t.toml").read_bytes() == encode_text(expected)


def test_sync_writes_nothing_if_a_label_is_invalid(invoke_cli, write_app):
    write_app(make_app_source("a|b"))
    Path("t.toml").write_text(HAND_WRITTEN_FILE)
    assert "t.toml: with the app's new labels" in invoke_cli("sync", "t.toml", *APP).stderr
    assert Path("t.toml").read_text() == HAND_WRITTEN_FILE


@pytest.mark.slow
@pytest.mark.parametrize("python", ["python3.11", sys.executable], ids=["oldest", "current"])
def test_candidates_contain_run_time_sites(invoke_cli, write_app, program, python, monkeypatch):
    package = write_app(make_app_source("add"))
    invoke_cli("init", *APP, *DAP_INIT_OPTIONS)
    (package / "store").mkdir()
    (package / "store" / "__init__.py").write_text(NESTED_SCOPES)
    (package / "template.py").write_text("{{ not python }")
    Path("plugin.py").write_text("def load(): 1 / 0")
    Path("notes/crash-sites.txt").write_text("1.2 notes:old")  # No final newline.
    assert invoke_cli("sync", *FILES, *APP, "--package", "plugin").exit_code == 0
    script = (
        "from client_sdk.crash_sites import find_crash_site\n"
        "import notes.store, plugin\n"
        "for function in (notes.store.fail, notes.store.Index().add, plugin.load):\n"
        "    try: function()\n"
        "    except Exception as error: print(find_crash_site('1.3', error, ['notes', 'plugin']))"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    sites = subprocess.check_output([program(python), "-c", script], text=True).splitlines()
    assert sites == ["1.3 notes.store:fail", "1.3 notes.store:Index.add.check", "1.3 plugin:load"]
    assert {"1.2 notes:old", *sites} < set(Path("notes/crash-sites.txt").read_text().splitlines())


@pytest.mark.slow
def test_sync_warns_if_only_crash_file_is_passed(invoke_cli, write_app):
    write_app(make_app_source("add"))
    invoke_cli("init", *APP, *DAP_INIT_OPTIONS)
    assert "pass it too" in " ".join(invoke_cli("sync", FILES[1], *APP).stderr.split())


@pytest.fixture
def typed_files(tmp_path):
    attributes = {
        "exported": "Exported",
        "commands": {"any_of": ["add", "keys list"]},
        "theme": {"choices": ["light", "dark"]},
        "seconds": {"buckets": [1]},
        "home": {"text": True},
    }
    monthly = make_collection(attributes, epsilon=2, budget=8, **MONTHLY)
    survey = make_collection(["happy", "new"], name="survey")
    return write_toml(tmp_path / "a.toml", monthly), write_toml(tmp_path / "b.toml", survey)


@pytest.mark.slow
def test_mypy_rejects_wrong_names_labels_and_types(invoke_cli, typed_files):
    invoke_cli("sync", *typed_files, "--types", "typed.py")
    valid_calls = [
        'record(client, exported=True, commands="add", theme="other", seconds=None, home="x")',
        'record(client, commands=["add", "keys list"], seconds=2)',
        "submit(client, happy=True, new=False)",
    ]
    invalid_calls = [
        'record(client, comands="add")',
        'record(client, commands="ad")',
        'record(client, commands=["ad"])',
        'record(client, exported="yes")',
        'record(client, seconds="1")',
        "submit(client, happy=True)",
    ]
    header = ["from client_sdk import Client", "from typed import record, submit", "client: Client"]
    lines = [*header, *valid_calls, *invalid_calls]
    Path("app.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--strict", "--python-version=3.11", "app.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    locations = [line.split(":")[:2] for line in output.splitlines() if ": error:" in line]
    assert {name for name, _ in locations} == {"app.py"}, output
    assert {lines[int(number) - 1] for _, number in locations} == set(invalid_calls)


def test_types_check_ignores_formatting_and_detects_changes(invoke_cli, typed_files):
    check_arguments = ("sync", typed_files[0], "--types", "typed.py", "--check")
    assert invoke_cli(*check_arguments).exit_code == 1
    invoke_cli(*check_arguments[:-1])
    source = Path("typed.py").read_text()
    Path("typed.py").write_text("# A licence.\n" + source.replace('"add", ', "\n'add',\n"))
    assert invoke_cli(*check_arguments).exit_code == 0
    Path("typed.py").write_text(source.replace('"add", ', ""))
    assert invoke_cli(*check_arguments).exit_code == 1


def test_types_never_replaces_other_file(invoke_cli, typed_files):
    Path("cli.py").write_text("print()")
    assert "was not generated" in invoke_cli("sync", *typed_files, "--types", "cli.py").stderr
    assert Path("cli.py").read_text() == "print()"


@pytest.mark.slow
def test_check_passes_after_first_typed_module_is_written_in_package(invoke_cli, write_app):
    write_app(make_app_source("add"))
    invoke_cli("init", *APP, *DAP_INIT_OPTIONS)
    command = ("sync", *FILES, *APP, "--types", "notes/telemetry_types.py")
    assert invoke_cli(*command).exit_code == 0
    assert invoke_cli(*command, "--check").stdout == "The files are up to date.\n"


@pytest.mark.slow
def test_sync_separates_no_exception_from_unlisted_one(invoke_cli, write_app):
    path = write_app(make_app_source()) / "telemetry.toml"
    write_toml(
        path, make_collection({"error": {"choices": ["OSError"]}}, epsilon=1, budget=4, **MONTHLY)
    )
    assert "lacks error 'none'" in invoke_cli("sync", path, *APP, "--check").stdout
    invoke_cli("sync", path, *APP)
    assert invoke_cli("sync", path, *APP, "--check").exit_code == 0
    assert Collection.load(path).attributes["error"].default == "none"
