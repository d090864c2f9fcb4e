"""Runs the commands of docs/release-health.md, and checks its thresholds."""

import os
import shlex
import sys

import pytest
from support.common import PROJECT_ROOT, UNREACHABLE_URL, read_code_blocks
from support.dap import HELPER_KEY, LEADER_KEY
from support.simulations import run_command
from support.sketches import make_event_collection

from aggregator.dap.keys import write_key
from simulations import plan

PAGE = "docs/release-health.md"


@pytest.mark.slow
def test_commands_create_plan_and_extend_a_crash_collection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"HELPER_URL": UNREACHABLE_URL, "HELPER_KEY": HELPER_KEY.public}
    for name, value in (variables | {"VIRTUAL_ENV": sys.prefix}).items():
        monkeypatch.setenv(name, value)
    write_key(tmp_path / "aggregator.key", LEADER_KEY)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/cli.py").write_text("import click\n\n@click.command()\ndef cli(): ...\n")

    def run_script(script, version):
        (tmp_path / "notes/__init__.py").write_text(f"__version__ = {version!r}\n")
        lines = os.path.expandvars(script).replace("\\\n", "").splitlines()
        return " ".join(run_command(*shlex.split(line)[1:]) for line in lines)

    setup_script, release_script = read_code_blocks(PAGE, "sh")
    assert "is named 9 times in 10" in run_script(setup_script, "1.2")
    run_script(release_script, "1.13")
    assert "1.13 notes.cli:cli\n" in (tmp_path / "notes/crash-sites.txt").read_text()


@pytest.mark.parametrize("noise", ["gaussian", "laplace"])
def test_page_states_the_detectable_count(noise):
    count = plan(make_event_collection(noise=noise), devices=1000).detectable_count
    assert f"about {count} devices" in (PROJECT_ROOT / PAGE).read_text("utf-8")
