"""Terminal output."""

from twocoins.output import print_estimates


def test_table_marks_only_detected_candidates(capsys):
    row = {"attribute": "home", "estimate": 0.2, "low": 0, "high": 0.3, "reports": 9, "devices": 9}
    rows = [row | {"value": value, "detected": value == "a.org"} for value in ("a.org", "b.org")]
    print_estimates(rows, "table", 0.95)
    *_, detected_line, undetected_line, footnote = capsys.readouterr().out.splitlines()
    assert "home: a.org #" in detected_line and "#" not in undetected_line
    assert footnote.startswith("# Detected")
