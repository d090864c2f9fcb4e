"""A tool's year, from its users' runs to its estimates."""

from collections import Counter

import pytest
from support.common import FALSE_FAILURE_RATE, make_collection, write_toml
from support.tool_year import compare_estimates

ATTRIBUTES = {
    "commands": {"any_of": ["add", "find", "sync"]},
    "seconds": {"buckets": [0.1, 0.3, 1, 3, 10, 60], "keep": "random"},
    "failed": {"keep": "random"},
}
YEAR = {"period": "month", "starts": "2027-01-01", "ends": "2027-12-31"}
# Little noise, so that a few hundred devices give narrow intervals.
TOOL = make_collection(ATTRIBUTES, epsilon=60, budget=360, headcount=True, **YEAR)


@pytest.mark.slow
def test_estimates_over_tool_year_cover_true_values(tmp_path, make_app):
    file = write_toml(tmp_path / "tool.toml", TOOL)
    comparisons = compare_estimates(file, 300, make_app, confidence=1 - FALSE_FAILURE_RATE / 500)
    assert [item for item in comparisons if not item[1] <= item[2] <= item[3]] == []
    counts = Counter(attribute for (_, attribute, _), *_ in comparisons)
    assert len(comparisons) < 500 and (counts["devices"], counts["seconds"]) == (12, 26)
    # The intervals are narrow enough for the test to have power.
    widths = {key[1:]: high - low for key, low, _, high in comparisons if key[0] is None}
    assert max(widths["failed", True], widths["commands", "add"], widths["version", "1.0"]) < 0.35
