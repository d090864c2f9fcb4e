"""Runs every example in docs/planning.md."""

import re
import shlex

import numpy as np
import pytest
from support.common import PROJECT_ROOT, read_code_blocks
from support.simulations import run_command

from simulations.privacy_audit import auditor

PAGE = "docs/planning.md"
# numpy may change its seeded streams between versions. The page's output is from this one.
HAS_SAME_STREAMS = np.__version__.startswith("2.6.")

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _write_example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(auditor, "_DEFAULT_SAMPLE_COUNT", 100)
    [text] = read_code_blocks(PAGE, "toml")
    (tmp_path / "telemetry.toml").write_text(text)
    (tmp_path / "examples").symlink_to(PROJECT_ROOT / "examples")


@pytest.mark.parametrize(
    "block", read_code_blocks(PAGE, "console"), ids=lambda block: block.split("\n")[0]
)
def test_console_example_prints_documented_output(block, tmp_path):
    command, _, expected = block.partition("\n")
    arguments = shlex.split(command.removeprefix("$ twocoins "))
    # An audit uses the secure random source, so its numbers are never reproducible.
    numbers_vary = arguments[0] == "audit" or ("--seed" in arguments and not HAS_SAME_STREAMS)

    def normalize_output(text):
        text = " ".join(text.split())
        return re.sub(r"[-+]?\d[\d,.]*", "#", text) if numbers_vary else text

    output = normalize_output(run_command(*arguments))
    assert expected.strip()
    for fragment in expected.split("…"):
        assert normalize_output(fragment) in output
    for filename in re.findall(r"\S+\.(?:png|html)", command):
        assert (tmp_path / filename).stat().st_size > 10_000


def test_python_examples_run(tmp_path):
    for block in read_code_blocks(PAGE, "python"):
        exec(block, {})
    assert len(list(tmp_path.glob("*.png"))) == 3
