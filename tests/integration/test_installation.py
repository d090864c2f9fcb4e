"""Both distributions, installed by pip into new environments. It needs a package registry."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir

import pytest
from hatchling.build import build_wheel
from support.common import PROJECT_ROOT, make_collection, run_serve_command

pytestmark = [pytest.mark.slow, pytest.mark.registry]

GIT_URL = f"git+{PROJECT_ROOT.as_uri()}"  # It installs the last commit.
SUBMIT_SCRIPT = """
import sys
from client_sdk import Client
client = Client("served-0.toml", sys.argv[1], consent=True, state_dir=sys.argv[2])
client.submit(x=True)
assert client.flush(30)
"""


def run_command(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel_file(source_directory, output_directory):
    with chdir(source_directory):
        return output_directory / build_wheel(str(output_directory))


def test_twocoins_installs_as_in_dockerfile_from_wheel_and_from_git(tmp_path):
    context, prefix = tmp_path / "context", tmp_path / "venv"
    context.mkdir()
    for name in re.findall(r"^!(.+)", (PROJECT_ROOT / ".dockerignore").read_text(), re.MULTILINE):
        source = PROJECT_ROOT / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, context / name)
    dockerfile = (PROJECT_ROOT / "Dockerfile").read_text().replace("\\\n", "")
    script = re.search(r"^RUN python3(.*)", dockerfile, re.MULTILINE)[1]
    run_command(
        "sh", "-c", sys.executable + script.replace("/opt/twocoins", str(prefix)), cwd=context
    )
    shutil.rmtree(context)

    for requirement in (None, build_wheel_file(PROJECT_ROOT, tmp_path), GIT_URL):
        if requirement:
            run_command(prefix / "bin/pip", "uninstall", "--yes", "twocoins", cwd=tmp_path)
            run_command(prefix / "bin/pip", "install", requirement, cwd=tmp_path)
        output = run_command(prefix / "bin/twocoins", "demo", "--devices=100", cwd=tmp_path)
        assert "devices reported" in output


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_sdk_installs_on_oldest_python_with_only_requests(tmp_path, program, source):
    requirement = f"{GIT_URL}#subdirectory=client_sdk"
    if source == "wheel":
        requirement = build_wheel_file(PROJECT_ROOT / "client_sdk", tmp_path)
    run_command(program("python3.11"), "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv/bin/python"
    run_command(python, "-m", "pip", "install", requirement, cwd=tmp_path)
    listing = run_command(python, "-m", "pip", "list", "--format=json", cwd=tmp_path)
    names = {item["name"].replace("_", "-") for item in json.loads(listing)} - {"pip", "setuptools"}
    assert names == {"twocoins-sdk", "requests", "certifi", "charset-normalizer", "idna", "urllib3"}
    with run_serve_command(tmp_path, make_collection(["x"])) as server:
        run_command(python, "-c", SUBMIT_SCRIPT, server.url, "state", cwd=tmp_path)
        assert server.get_report_count() == 1
