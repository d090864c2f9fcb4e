"""The leader's sections of docs/helper.md match the product."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import fields

import pytest
from support.common import PROJECT_ROOT, read_code_blocks
from support.dap import HELPER_KEY, HELPER_TOKEN
from support.leader import run_local_helper

from aggregator.estimation import batching
from aggregator.ingest.metrics import ServerMetrics
from aggregator.leader.batch_group import MAX_VALIDATION_DELAY
from aggregator.leader.metrics import LeaderMetrics
from aggregator.leader.partitioning import compute_min_valid_count
from aggregator.storage.batches import AggregationProgress
from aggregator.web.leader_routes import Collected

PAGE = "docs/helper.md"
TEXT = (PROJECT_ROOT / PAGE).read_text("utf-8")


@pytest.mark.slow
def test_setup_commands_reach_helper(tmp_path):
    # Wait for `serve`, and use the URL that it prints.
    wait_command = "until grep -qs http: serve.log; do kill -0 $!; sleep 0.1; done"
    script = read_code_blocks(PAGE, "sh")[0].rstrip() + " > check.log"
    script = script.replace(" &\n", f" > serve.log &\n{wait_command}\n")
    script = script.replace("http://127.0.0.1:8470", "$(grep -om1 'http://[0-9.:]*' serve.log)")
    with run_local_helper(tmp_path / "helper.db") as helper:
        environment = os.environ | {
            "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}",
            "HELPER_URL": helper.url,
            "HELPER_KEY": HELPER_KEY.public,
            "TWOCOINS_HELPER_TOKEN": HELPER_TOKEN,
            "TWOCOINS_PORT": "0",
        }
        with subprocess.Popen(
            ["bash", "-ec", script], cwd=tmp_path, env=environment, start_new_session=True
        ) as shell:
            try:
                assert shell.wait(120) == 0
            finally:
                os.killpg(shell.pid, signal.SIGKILL)
    assert "the helper accepts" in (tmp_path / "check.log").read_text()


def test_batching_figures_match_constants():
    for unit, early_days in batching.EARLY_DAYS.items():
        assert f"| `{unit}` | {early_days} | {batching.SETTLING_DAYS[unit]} |" in TEXT
    assert f"at least {batching.MIN_EARLY_SIZE:,}" in TEXT
    assert f"after {MAX_VALIDATION_DELAY.days} days if none" in TEXT
    assert "about 240 reports" in TEXT
    assert compute_min_valid_count(225, 99, 99) < 200 <= compute_min_valid_count(240, 99, 99)


def test_every_collect_field_is_listed():
    names = tuple(re.findall(r"`(\w+)`", TEXT.partition("It returns")[2].partition("\n\n")[0]))
    assert names == Collected.__struct_fields__
    assert ("period", *names[:-1]) == tuple(field.name for field in fields(AggregationProgress))


def test_every_leader_metric_is_listed():
    registry = ServerMetrics().registry
    other_names = {metric.name for metric in registry.collect()}
    LeaderMetrics(registry)
    table = TEXT.partition("| Leader metric |")[2].partition("\n\n")[0]
    listed = {name.removesuffix("_total") for name in re.findall(r"`(twocoins_\w+)`", table)}
    assert listed == {metric.name for metric in registry.collect()} - other_names
