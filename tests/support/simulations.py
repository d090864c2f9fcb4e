"""Attribute tables and command-line helpers for statistical tests."""

import json
from statistics import NormalDist

from click.testing import CliRunner

from support.common import FALSE_FAILURE_RATE, MONTHLY
from twocoins.cli import cli

THEME = {"choices": ["light", "dark", "auto"]}
COUNTRY = {"choices": [f"c{number}" for number in range(20)]}
RATING = {"range": [-10, 10], "default": 0}
HOME = {"text": True, "candidates": ["a.org", "b.org"]}
SURVEY_ATTRIBUTES = {
    "a": "A",
    "b": "B",
    "theme": THEME,
    "country": COUNTRY,
    "rating": RATING,
    "home": HOME,
}
LABELS = {"any_of": [f"label{number}" for number in range(6)]}
CLIPPED_LABELS = {"any_of": [f"label{number}" for number in range(12)], "max_labels": 2}
SECONDS = {"buckets": [0.1, 0.3, 1, 3, 10], "keep": "random"}
STARS = {"range": [0, 10]}
TOOL_ATTRIBUTES = {"a": {"keep": "random"}, "labels": LABELS, "seconds": SECONDS, "stars": STARS}


def make_paced_settings(epsilon, report_count):
    return {"epsilon": epsilon, "budget": epsilon * report_count, **MONTHLY}


def compute_z_threshold(check_count):
    """Return the z-score that keeps `check_count` two-sided checks within FALSE_FAILURE_RATE."""
    return -NormalDist().inv_cdf(FALSE_FAILURE_RATE / check_count / 2)


def run_command(*arguments, status=0):
    """Run a command in-process and return its output. Without --format, whitespace is collapsed."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout if "--format" in arguments else " ".join(result.output.split())


def run_json_command(*arguments):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(run_command(*arguments, "--format", "json"), parse_constant=reject_constant)
