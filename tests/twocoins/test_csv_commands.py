"""`randomize` and `estimate`, end to end."""

import csv
import io
import json
import re

import pytest
from click.testing import CliRunner
from support.common import make_collection, write_toml
from support.dap import make_dap_collection

from twocoins.cli import cli

NEAR_ONE_P = 1 - 1e-12


@pytest.fixture
def run_on_csv(tmp_path, monkeypatch):
    """Run a command with a CSV on standard input."""
    monkeypatch.chdir(tmp_path)
    return lambda name, text, *options: CliRunner().invoke(
        cli, [name, "-", *map(str, options)], text
    )


def get_estimates(run_on_csv, text, *options):
    return json.loads(run_on_csv("estimate", text, "--format", "json", *options).stdout)[
        "estimates"
    ]


@pytest.mark.parametrize("text", ["a\nyes\n\nno\n", "a,b\n1,0\n1,NA\n", "a,b\n1,0\n,\n"])
def test_randomize_requires_blank_policy(run_on_csv, text):
    result = run_on_csv("randomize", text, "--p", 0.75)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(
        r"line 3: \w is blank.*--blank no.*--blank skip.*shows who left", result.stderr
    )


@pytest.mark.parametrize("options", [(), ("--column", "a")])
@pytest.mark.parametrize("extra_column", ["", ",x"])
def test_randomize_output_shape_is_independent_of_answers(run_on_csv, options, extra_column):
    outputs = set()
    for first in ("yes", "no", "", "NA"):
        text = (
            f"a{extra_column}\n{first}{extra_column and ',1'}\n" + f"{extra_column and ',1'}\n" * 19
        )
        result = run_on_csv("randomize", text, "--p", 0.75, "--blank", "no", *options)
        assert len(result.stdout.splitlines()) == 21
        outputs.add((re.sub(r"\b[01]\b", "bit", result.stdout), result.stderr))
    assert len(outputs) == 1


def test_randomize_blank_skip_differs_from_no(run_on_csv):
    text = "smokes,cycles\n" + "yes,no\nno,no\nNA,no\n,no\n" * 5
    for blank, reports, rate in (("skip", 10, 0.5), ("no", 20, 0.25)):
        noisy = run_on_csv("randomize", text, "--p", NEAR_ONE_P, "--blank", blank)
        assert re.findall(r"\d+", noisy.stderr.partition("ε")[0]) == ["20", "2"]
        smokes, cycles = get_estimates(run_on_csv, noisy.stdout, "--p", NEAR_ONE_P)
        assert (smokes["reports"], cycles["reports"]) == (reports, 20)
        assert smokes["estimate"] == pytest.approx(rate)


def test_survey_export_has_one_answer_column(run_on_csv, caplog):
    text = "id,page,Q1,notes\n,,Response,Open-Ended Response\n" + "r,1,No,\ns,2,Yes,\n" * 20
    [row] = get_estimates(run_on_csv, text, "--p", 0.75)
    assert (row["attribute"], row["reports"], row["estimate"]) == ("Q1", 40, 0.5)
    assert caplog.messages == [
        "The rows start below line 2, which holds labels.",
        "Columns left out, as they are not yes/no answers: 'id', 'page', 'notes'.",
    ]
    result = run_on_csv("randomize", text, "--p", 0.75)
    assert result.stdout.startswith("Q1,revision\n") and "ε = 1.9459" in result.stderr


def test_estimate_warns_of_poor_fit_and_keeps_interval(run_on_csv, caplog):
    text = "q\n" + "1\n" * 100 + "0\n" * 900
    assert re.search(r"0\.000 to 0\.0[1-9]", run_on_csv("estimate", text, "--p", 0.75).stdout)
    assert "The answers to q fit these parameters badly" in caplog.text
    caplog.clear()
    assert get_estimates(run_on_csv, "q\nno\nno\nno\nno\n", "--p", 0.75)[0]["stderr"] > 0.1
    assert not caplog.messages


def test_estimate_prints_narrow_interval_with_more_digits(run_on_csv):
    assert (
        "0.0000 to 0.0002"
        in run_on_csv("estimate", "q\n" + "0\n" * 20_000, "--p", NEAR_ONE_P).stdout
    )


@pytest.mark.parametrize(
    ("design", "rate"),
    [
        ("--yes-if-yes 0.7 --yes-if-no 0.3", 0.45),
        ("--yes-if-yes 0.3 --yes-if-no 0.7", 0.55),
        ("--yes-if-yes 1 --yes-if-no 1/2", 0),
        ("--yes-if-yes 11/12 --yes-if-no 1/6", (0.48 - 1 / 6) / 0.75),
        ("--p 2/5", 0.45),
    ],
)
def test_estimate_supports_any_survey_design(run_on_csv, design, rate):
    [row] = get_estimates(run_on_csv, "q\n" + "1\n" * 60 + "0\n" * 65, *design.split())
    assert row["low"] <= row["estimate"] == pytest.approx(rate)


def test_p_option_help_defines_p():
    for command in cli.commands.values():
        for option in (item for item in command.params if "--p" in item.opts):
            assert "(1+p)/2" in option.help, command.name


def test_estimate_by_groups_rows(run_on_csv):
    text = "q,female,town\n" + "1,1,a\n0,0,a\n0,0,b\n1,,b\n" * 3
    actual = get_estimates(run_on_csv, text, "--p", 0.5, "--by", "Female")
    assert [
        (row["Female"], row["attribute"], row["reports"], row["estimate"]) for row in actual
    ] == [
        ("", "q", 3, 1),
        ("0", "q", 6, 0),
        ("1", "q", 3, 1),
    ]
    table = run_on_csv("estimate", text, "--p", 0.5, "--by", "town", "--by", "female").stdout
    assert [line.split()[:2] for line in table.splitlines()[2:]] == [
        ["a", "0"],
        ["a", "1"],
        ["b", "(blank)"],
        ["b", "0"],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--yes-if-yes 0.7", "together"),
        ("--yes-if-yes 0.7 --yes-if-no 0.3 --p 0.5", "with no --p"),
        ("--yes-if-yes 1/2 --yes-if-no 0.5", "must differ"),
        ("--yes-if-yes 70 --yes-if-no 30", "from 0 to 1"),
        ("--p 2/0", "is not a number"),
        ("--p 0.5 --by town", "there is no column 'town'"),
        ("--p 0.5 --by value", "is reserved"),
        ("--p 0.5 --by q --column q", "no column of yes/no answers"),
    ],
)
def test_estimate_rejects_invalid_design(run_on_csv, options, message):
    result = run_on_csv("estimate", "q,value\n1,x\n", *options.split())
    assert result.exit_code and message in result.stderr


def test_csv_output_quotes_carriage_return(run_on_csv, tmp_path):
    collection = write_toml(tmp_path / "t.toml", make_collection({"t": {"text": True}}, epsilon=1))
    options = "--collection", collection, "--candidate", "a\r=1+1", "--format", "csv"
    output = run_on_csv("estimate", "t\n0\n", *options).stdout_bytes.decode()
    assert [row[1] for row in csv.reader(io.StringIO(output, newline=""))] == ["value", "a\r=1+1"]


def test_randomize_with_helper_file_states_local_epsilon(run_on_csv, tmp_path):
    """Each interval has a false-failure rate of 1e-9."""
    collection = make_dap_collection({"c": {"choices": ["a", "b"]}, "l": {"any_of": ["x", "y"]}})
    path = write_toml(tmp_path / "t.toml", collection)
    result = run_on_csv("randomize", "c,l\n" + "a,x\nb,x|y\n" * 1000, "--collection", path)
    assert (
        f"ε = {collection.epsilon:.5g}" in result.stderr
        and "randomized response alone" in result.stderr
    )
    truth = {"a": 0.5, "b": 0.5, "x": 1, "y": 0.5, "other": 0}
    for row in get_estimates(
        run_on_csv, result.stdout, "--collection", path, "--confidence", 1 - 1e-9
    ):
        assert row["low"] <= truth[row["value"]] <= row["high"] < row["low"] + 0.2


def test_randomize_rejects_reserved_segment_name(run_on_csv, tmp_path):
    path = write_toml(tmp_path / "t.toml", make_collection(["a"], segments={"value": ["x"]}))
    assert (
        "t.toml: `segments.value` clashes"
        in run_on_csv("randomize", "a\n1\n", "--collection", path).stderr
    )
