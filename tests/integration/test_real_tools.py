"""Copies of published tools, integrated with only the lines that `init --app` prints."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support.common import DAP_INIT_OPTIONS, run_cli, run_serve_command

from client_sdk import Collection

SECRET = "s3cr3t-value"
PLACEHOLDER_URL = "https://t.example.com"
# Runs each command line in test mode, and prints what it recorded.
CAPTURE_SCRIPT = """
import contextlib, json, pkgutil, sys
from client_sdk.testing import capture
main, results = pkgutil.resolve_name(sys.argv[1]), []
for arguments in json.loads(sys.argv[2]):
    with capture() as captured:
        for sys.argv[1:] in (["telemetry", "on"], arguments):
            with contextlib.suppress(SystemExit):
                main()
    results.append([sorted(captured.recorded.get(name, [])) for name in ("commands", "flags")])
print(json.dumps(results), file=sys.__stderr__)
"""
RUN_SCRIPT = """
import pkgutil, sys
from client_sdk.delivery import upload_worker
upload_worker.FIRST_TIMEOUT_SECONDS = 30  # For a loaded machine.
sys.exit(pkgutil.resolve_name(sys.argv.pop(1))())
"""


class Tool(NamedTuple):
    reference: str
    expected_labels: dict[str, tuple[str, list[str]]]  # The command and flags, by command line.


TOOLS = {
    "sqlite_utils": Tool(
        "sqlite_utils.cli:cli",
        {
            f"memory 'select :a' -rp a {SECRET}": ("memory", ["--param", "--raw"]),
            f":memory: 'select \"{SECRET}\"' --nl": ("query", ["--nl"]),  # The default command.
            "create-database tables": ("create-database", []),
        },
    ),
    "pre_commit": Tool(
        "pre_commit.main:main",
        {
            "sample-config": ("sample-config", []),
            f"run -av --conf={SECRET} gc": ("run", ["--all-files", "--config", "--verbose"]),
            "": ("run", []),  # The default command.
        },
    ),
}


def embed_printed_lines(module_path, instructions):
    """Edit the module as the first printed step says, and return the lines that it adds."""
    lines = re.findall(r"^ {7}(.*)", instructions.partition("\n2. ")[0], re.MULTILINE)
    source, text = module_path.read_text(), "\n".join(lines) + "\n"
    if "@telemetry.wrap" in lines:
        setup, _, set_arguments = text.rstrip().rpartition("\n")
        source = source.replace("def main(", f"{setup}\ndef main(")
        source = source.replace("parse_args(argv)\n", f"parse_args(argv)\n    {set_arguments}\n")
    else:
        source += text
    module_path.write_text(source)
    return lines


def assert_tool_integrates(tool, package_directory, python, directory):
    """Copy a package to `directory`, integrate it, and check its labels and its first estimate."""
    shutil.copytree(package_directory, directory / package_directory.name)
    environment = os.environ | {
        name: str(directory / "home") for name in ("HOME", "XDG_STATE_HOME", "PRE_COMMIT_HOME")
    }
    options = {"cwd": directory, "env": environment}
    assert run_cli("keygen", "leader.key", **options).returncode == 0
    app_options = ("--app", tool.reference, "--python", python)
    result = run_cli("init", *app_options, *DAP_INIT_OPTIONS, "--key=leader.key", **options)
    assert result.returncode == 0, result.stderr
    files = [directory / package_directory.name / f"{n}.toml" for n in ("telemetry", "crashes")]
    usage, crashes = map(Collection.load, files)

    def run_script(script, *arguments):
        command = [python, "-c", script, tool.reference, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)

    key_arguments = ["--key", directory / "leader.key"]
    with run_serve_command(directory, usage, crashes, arguments=key_arguments) as server:
        module_path = directory / (tool.reference.partition(":")[0].replace(".", "/") + ".py")
        instructions = result.stdout.replace(PLACEHOLDER_URL, server.url)
        lines = embed_printed_lines(module_path, instructions)
        assert len(lines) <= 6 and max(map(len, lines)) <= 100
        command_lines = [shlex.split(line) for line in tool.expected_labels]
        output = run_script(CAPTURE_SCRIPT, json.dumps(command_lines)).stderr
        expected = [[[command], flags] for command, flags in tool.expected_labels.values()]
        assert output.splitlines()[-1] == json.dumps(expected), output

        for arguments in (["telemetry", "on"], *command_lines):
            assert "twocoins:" not in run_script(RUN_SCRIPT, *arguments).stderr
        estimates = server.get(f"/v1/collections/{usage.name}/estimates", attributes="version")
        [row] = [row for row in estimates.json()["estimates"] if row["estimate"]]
        assert (row["value"], row["devices"]) == (usage.segments["version"][0], 1)
    state_files = [path for path in (directory / "home/twocoins").rglob("*") if path.is_file()]
    assert state_files and not [
        path for path in state_files if SECRET.encode() in path.read_bytes()
    ]
    assert run_cli("sync", *files, *app_options, "--check", **options).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("package", TOOLS)
def test_real_tool_reaches_first_estimate(package, tmp_path, monkeypatch):
    monkeypatch.setenv("TWOCOINS_HELPER_TOKEN", "t" * 22)
    package_directory = Path(importlib.util.find_spec(package).origin).parent
    assert_tool_integrates(TOOLS[package], package_directory, sys.executable, tmp_path)
