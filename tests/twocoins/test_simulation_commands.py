import csv
import io
import subprocess
import sys
import tomllib

import pytest
from support.common import make_collection, write_toml
from support.simulations import (
    SURVEY_ATTRIBUTES,
    TOOL_ATTRIBUTES,
    make_paced_settings,
    run_command,
    run_json_command,
)

from client_sdk import Collection
from simulations import with_helper

FAST_OPTIONS = ("--trials", 4, "--seed", 1)


@pytest.fixture
def mixed_file(tmp_path):
    return write_toml(
        tmp_path / "mixed.toml", make_collection(SURVEY_ATTRIBUTES, **make_paced_settings(1.0, 2))
    )


def test_slow_libraries_load_lazily():
    code = """
import sys, twocoins.cli
assert "numpy" not in sys.modules
import simulations
simulations.plan(devices=10_000, margin=0.02, attributes=4)
assert not {"matplotlib", "scipy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("command", "column"),
    [
        (["plan", "--devices", "1e4", "--p", 0.75], "margin"),
        (["simulate", *FAST_OPTIONS], "coverage"),
        (["simulate", "--devices", 1, "--attributes", 20, *FAST_OPTIONS], "coverage"),
        (["simulate", "--compare", "--epsilon", 4, *FAST_OPTIONS], "gain"),
        (["audit", "--p", 0.5, "--samples", 100], "at_least"),
        (["attack", "poisoning"], "shift"),
        (["plan", "--helper", "--devices", 5000], "margin"),
        (["simulate", "--helper", "--devices", 50, *FAST_OPTIONS], "coverage"),
    ],
)
def test_commands_support_csv_and_json(command, column):
    assert column in next(csv.DictReader(io.StringIO(run_command(*command, "--format", "csv"))))
    assert column in str(run_json_command(*command))


def test_plan_json_directions_are_inverses():
    actual = run_json_command("plan", "--devices", 10_000, "--margin", 0.01307)
    assert actual["p"] == pytest.approx(0.75, abs=0.002)
    assert actual["epsilon"] == pytest.approx(1.946, abs=0.005)
    assert run_json_command("plan", "--p", 0.75, "--margin", 0.0130665)["devices"] == 10_000


def test_plan_lines_produce_file_that_meets_plan(mixed_file):
    actual = run_json_command(
        "plan", "--collection", mixed_file, "--devices", 10**6, "--margin", 0.02
    )
    changed = Collection.load(mixed_file).to_dict() | tomllib.loads(actual["lines"])
    write_toml(mixed_file, Collection.from_dict(changed))
    replanned = run_json_command("plan", "--collection", mixed_file, "--devices", 10**6)
    assert replanned["margin"] == actual["margin"]


def test_plan_describes_each_type_and_weak_settings(mixed_file):
    text = run_command("plan", "--collection", mixed_file, "--devices", 10**6)
    assert all(part in text for part in ("each yes/no ±", "theme ±", "home ±", "its range"))
    assert "it is not a setting" in text and "probability p =" not in text
    text = run_command("plan", "--p", 0.75, "--attributes", 16, "--devices", 9000)
    assert "weak protection" in text
    assert "only rough" in run_command("plan", "--p", 0.75, "--devices", 1)


def test_help_and_plan_define_p():
    text = run_command("plan", "--p", 0.7, "--devices", 9000)
    assert "the truth, and otherwise uniformly random, so 85% of yes/no answers" in text
    for command in ("plan", "simulate", "audit", "attack", "demo"):
        assert "(1+p)/2" in run_command(command, "--help")


def test_file_with_helper_needs_no_flag(tmp_path):
    collection = make_collection(TOOL_ATTRIBUTES, **make_paced_settings(2.0, 4))
    local_file = write_toml(tmp_path / "local.toml", collection)
    dap_file = write_toml(tmp_path / "dap.toml", with_helper(collection))
    for command in (
        ["plan", "--devices", 5000],
        ["plan", "--devices", 5000, "--epsilon", 3, "--p", 0.8],
        ["simulate", "--epsilon", 3, "--p", 0.8, *FAST_OPTIONS],
        ["attack", "poisoning", "--seed", 1],
    ):
        actual = run_json_command(*command, "--collection", dap_file)
        assert actual == run_json_command(*command, "--collection", local_file, "--helper")
        assert "budget" in str(actual)


def test_simulate_states_error_baseline(tmp_path):
    path = tmp_path / "true.csv"
    path.write_text("a,b\n" + "yes,no\nno,no\n" * 50)
    assert "100 devices report in every trial" in run_command("simulate", path, *FAST_OPTIONS)
    assert run_json_command("simulate", path, *FAST_OPTIONS)["against"] == "own"
    resampled = run_json_command("simulate", path, "--devices", 500, *FAST_OPTIONS)
    assert resampled["against"] == "population"
    assert "No setting met" in run_command("simulate", path, "--margin", 0.001, *FAST_OPTIONS)


@pytest.mark.slow
def test_html_report_is_self_contained_and_escaped(tmp_path):
    collection = make_collection({"a": "A", "x": {"choices": ["<b>漢", "$\\oops$"]}}, epsilon=1)
    path, page = write_toml(tmp_path / "t.toml", collection), tmp_path / "report.html"
    assert "at epsilon = 1" in run_command(
        "simulate", "--collection", path, "--report", page, *FAST_OPTIONS
    )
    html = page.read_text("utf-8")
    assert html.count('src="data:image/png;base64,') == html.count("src=") == 3
    assert "<b>" not in html and "http:" not in html


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["plan"], "give two"),
        (["plan", "--devices", 5, "--p", 0.5, "--epsilon", 1], "exactly one"),
        (["plan", "--devices", 5, "--p", "nan"], "`p` must"),
        (["simulate", "--epsilon", 0], "`epsilon` must"),
        (["simulate", "--column", "a"], "picks from a CSV"),
        (["simulate", "--compare", "--p", 0.5, *FAST_OPTIONS], "give --epsilon"),
        (["simulate", "--helper", "--p", 0.5, "--p", 0.9], "give one p"),
        (["simulate", "--helper", "--compare", *FAST_OPTIONS], "no helper"),
        (["plan", "--helper", "--devices", 99], "nothing until 100"),
        (["plan", "--devices", 5, "--budget", 8], "give --months"),
        (["plan", "--devices", 5, "--months", 0], "months must"),
        (["plan", "--devices", 5, "--months", 3, "--p", 0.5], "use epsilon"),
        (["demo", "--helper", "--devices", 99], "nothing until 100"),
        (["audit"], "name one collection file"),
        (["audit", "--p", 0.5, "--samples", 0], "samples must"),
        (["attack", "averaging", "--share", 0.1], "poisoning"),
        (["attack", "averaging", "--plot", "x.doc"], "must end in"),
    ],
)
def test_commands_reject_invalid_options(command, message):
    assert message in run_command(*command, status=1)
