"""The operator's section of docs/helper.md matches the helper."""

import os
import re
import signal
import subprocess
import sys

import pytest
import requests
from support.common import PROJECT_ROOT, read_code_blocks
from support.dap import HELPER_KEY, HELPER_TOKEN

from aggregator.helper.web import create_helper
from client_sdk.dap.codec import decode_base64url
from twocoins.cli import cli

SECTION = (PROJECT_ROOT / "docs/helper.md").read_text("utf-8").partition("## Operate a helper")[2]


@pytest.mark.slow
def test_commands_start_helper_with_printed_key(tmp_path):
    search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    blocks = read_code_blocks("docs/helper.md", "sh")
    [script] = [block for block in blocks if "twocoins helper --key" in block]
    with subprocess.Popen(
        ["sh", "-ec", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": search_path, "TWOCOINS_HELPER_PORT": "0"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            url = shell.stdout.readline().split()[-1]
            config_list = requests.get(f"{url}/hpke_config", timeout=30).content
        finally:
            os.killpg(shell.pid, signal.SIGTERM)
    assert config_list[2:] == decode_base64url((tmp_path / "helper.pub").read_text().strip())


def test_section_lists_every_option_and_metric(tmp_path):
    for option in cli.commands["helper"].params:
        assert f"| `{option.opts[0]}` | `{option.envvar}` |" in SECTION
    client = create_helper(HELPER_KEY, tmp_path / "helper.db", HELPER_TOKEN).test_client()
    text = client.get("/metrics", headers={"Authorization": f"Bearer {HELPER_TOKEN}"}).text
    metric_names = re.findall(r"^# TYPE (twocoins_\w+) (?:counter|histogram)", text, re.MULTILINE)
    assert {*metric_names} == {*re.findall(r"^\| `(twocoins_\w+)`", SECTION, re.MULTILINE)}
