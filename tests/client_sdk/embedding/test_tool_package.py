"""`Telemetry.for_tool` finds the files and the version, however the tool is installed."""

import os
import shutil
import subprocess
import sys

import pytest
from support.common import DAP_SETTINGS, UNREACHABLE_URL, make_collection, write_toml
from support.sdk import CRASH_COLLECTION, MONTHLY_COLLECTION, TWO_YEARS

USAGE = make_collection(
    {"failed": "A run failed"}, segments={"version": ["1.2", "1.3"]}, **DAP_SETTINGS, **TWO_YEARS
)
TOOL_SOURCE = """
import sys
from client_sdk.embedding import Telemetry
{header}
telemetry = Telemetry.for_tool("notes", {url!r}, "telemetry.toml", "crashes.toml", {options})
print(telemetry._device.get_segments().get("version"), "importlib.metadata" in sys.modules)
telemetry.wrap(print)()
"""


@pytest.fixture
def site_directory(tmp_path):
    (package := tmp_path / "site" / "my_notes" / "commands").mkdir(parents=True)
    for directory in (package, package.parent):
        (directory / "__init__.py").touch()
    write_toml(package.parent / "telemetry.toml", USAGE)
    write_toml(package.parent / "crashes.toml", CRASH_COLLECTION)
    return tmp_path / "site"


def write_tool(site_directory, header="", options=""):
    path = site_directory / "my_notes/commands/cli.py"
    path.write_text(TOOL_SOURCE.format(header=header, url=UNREACHABLE_URL, options=options))
    return path


def write_metadata(directory, name, version):
    (path := directory / f"{name}-{version}.dist-info").mkdir(parents=True)
    (path / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def run_tool(*search_paths, arguments=("-m", "my_notes.commands.cli")):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_paths))}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("header", "options", "expected_version"),
    [
        ("", "", "1.3"),
        ("__version__ = '1.2'", "", "1.3"),
        ("", "distribution='My.Notes-Plugin'", "1.2"),
        ("", "segments={'version': '1.2'}", "1.2"),
        ("__version__ = '1.2'", "distribution='absent'", "1.2"),
    ],
)
def test_wheel_needs_no_importlib_metadata(site_directory, header, options, expected_version):
    write_tool(site_directory, header, options)
    write_metadata(site_directory, "my_notes", "1.3.1+local")
    write_metadata(site_directory, "my_notes_plugin", "1.2")
    result = run_tool(site_directory)
    assert (result.stdout.split(), result.stderr) == ([expected_version, "False"], "")


def test_editable_install_has_version(site_directory, tmp_path):
    write_tool(site_directory)
    write_metadata(tmp_path / "environment", "my_notes", "1.3")
    assert run_tool(site_directory, tmp_path / "environment").stdout.split() == ["1.3", "True"]


def test_zipped_tool_has_files_and_version(site_directory, tmp_path):
    write_tool(site_directory)
    write_metadata(site_directory, "my_notes", "1.3")
    archive = shutil.make_archive(tmp_path / "tool", "zip", site_directory)
    assert run_tool(archive).stdout.split() == ["1.3", "True"]


def test_script_reads_files_beside_it_and_answers_subcommand(site_directory):
    path = write_tool(site_directory, "__version__ = '1.2'").rename(
        site_directory / "my_notes/a.py"
    )
    output = run_tool(arguments=[path, "telemetry"]).stdout
    assert output.startswith("1.2 False\n") and "`notes telemetry on`" in output


def test_missing_version_warns_only_if_it_is_collected(site_directory):
    path = write_tool(site_directory)
    result = run_tool(site_directory)
    assert result.returncode == 0 and result.stdout.startswith("other")
    assert "distribution 'my_notes' is not installed" in result.stderr
    write_toml(site_directory / "my_notes/telemetry.toml", MONTHLY_COLLECTION)
    path.write_text(path.read_text().replace(', "crashes.toml"', ""))
    result = run_tool(site_directory)
    assert (result.stdout.split(), result.stderr) == (["None", "False"], "")


def test_missing_file_error_says_how_to_package_it(site_directory):
    write_tool(site_directory)
    (site_directory / "my_notes/crashes.toml").unlink()
    assert "package-data" in run_tool(site_directory).stderr
