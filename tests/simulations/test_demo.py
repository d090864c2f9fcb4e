import json
import os

import pytest
from scipy.stats import binom
from support.common import FALSE_FAILURE_RATE, make_collection, run_cli, write_toml
from support.simulations import THEME, TOOL_ATTRIBUTES, make_paced_settings

from simulations import with_helper
from simulations.demo.strategy import get_demo_strategy
from twocoins.commands.demo import _print_comparison


def has_nominal_coverage(rows):
    """Count only the first row of each attribute, since its rows are correlated."""
    first_rows = list({row["attribute"]: row for row in reversed(rows)}.values())
    covered_count = sum(row["low"] <= row["true"] <= row["high"] for row in first_rows)
    return covered_count >= binom.ppf(FALSE_FAILURE_RATE / 2, len(first_rows), 0.95)


@pytest.mark.slow
def test_demo_with_helper_starts_both_servers_and_leaves_no_files(tmp_path, capsys):
    attributes = TOOL_ATTRIBUTES | {"theme": THEME} | {f"b{number}": "B" for number in range(12)}
    collection = make_collection(
        attributes, segments={"os": ["a", "b"]}, **make_paced_settings(100.0, 4)
    )
    path = write_toml(tmp_path / "t.toml", with_helper(collection))
    (scratch := tmp_path / "scratch").mkdir()
    directories = dict.fromkeys(("HOME", "TMPDIR", "XDG_STATE_HOME"), str(scratch))
    environment = os.environ | directories | {"CI": "1", "TWOCOINS_HELPER_TOKEN": "not used"}
    options = ["--collection", path, "--devices", 200, "--format", "json"]
    result = run_cli("demo", *options, cwd=scratch, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    rows = json.loads(result.stdout)["estimates"]
    assert {row["reports"] for row in rows} == {200} and has_nominal_coverage(rows)
    assert {"label0", "p95", "recorded", "mean"} <= {row["value"] for row in rows}
    assert list(scratch.iterdir()) == []
    _print_comparison(rows, "totals")
    output = capsys.readouterr().out
    assert all(f"\n{row} " in output for row in ("labels: label0", "seconds: p95", "stars: mean"))


def test_demo_applies_one_period_of_aggregate_noise():
    for attribute_count in (1, 16, 200):
        collection = with_helper(make_collection(attribute_count, **make_paced_settings(2.0, 4)))
        once = get_demo_strategy(collection).remove_schedule(collection)
        assert 0.97 < once.get_task().noise.variance / collection.get_task().noise.variance <= 1
