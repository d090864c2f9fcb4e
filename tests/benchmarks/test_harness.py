"""The harness reports results correctly. These tests install no peer and assert no speed."""

import math
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support.common import PROJECT_ROOT, read_code_blocks

from benchmarks import servers, workloads
from benchmarks.__main__ import SECTIONS, parse_arguments, run_sections
from benchmarks.context import BenchmarkContext, build_process_environment
from benchmarks.errors import BenchmarkError
from benchmarks.load import measure_upload_rate
from benchmarks.measure import SampleMean
from benchmarks.sections import accuracy, groups
from benchmarks.table import RATE_UNIT, ResultRow, format_markdown
from client_sdk.collection.collection import compute_groups_per_report


@pytest.fixture
def context(tmp_path):
    return BenchmarkContext(tmp_path, tmp_path / "no-data", is_quick=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory, program):
    program("wrk")
    directory = tmp_path_factory.mktemp("bench")
    with servers.run_aggregator(
        BenchmarkContext(directory, directory), workloads.DEFAULT_COLLECTION
    ) as aggregator:
        yield aggregator


@pytest.mark.parametrize(
    ("row", "result"),
    [
        (ResultRow("", 1, "s", 5, target=5), "met"),
        (ResultRow("", 1, "s", 4.99, target=5), "**missed**"),
        (ResultRow("", 5, RATE_UNIT, 1, target=5), "met"),
        (ResultRow("", 1, RATE_UNIT, 5, target=5), "**missed**"),
        (ResultRow("", SampleMean(1.02, 0.01), "", 1, target=1), "**missed**"),
        (ResultRow("", SampleMean(1.02, 0.01), "", 1, target=1, within_error=True), "met"),
        (ResultRow("", SampleMean(1.04, 0.01), "", 1, target=1, within_error=True), "**missed**"),
        (ResultRow("", 1, "s", 5), ""),
    ],
)
def test_row_verdict_compares_ratio_with_target(row, result):
    assert row.verdict == result


def test_format_markdown_rounds_and_escapes():
    rows = [
        ResultRow("Upload", 21_449, RATE_UNIT, 2000, "Flask", 5),
        ResultRow("Error", SampleMean(0.5, 0.015), "", SampleMean(1, 0.04)),
        ResultRow("a|b\nc", 0.0000123, "s"),
    ]
    assert format_markdown(rows).splitlines() == [
        "| Path | Ours | Peer | Ratio | Target | Result |",
        "|---|---|---|---|---|---|",
        "| Upload | 21,400 reports/s | 2,000 reports/s, Flask | 10.7× | 5× | met |",
        "| Error | 0.5 ± 3% | 1 ± 4% | 2× ± 5% |  |  |",
        "| a\\|b c | 12.3 µs |  |  |  |  |",
    ]


def test_sample_mean_has_standard_error():
    assert SampleMean.from_samples([1, 2, 3, 6]) == pytest.approx((3, math.sqrt(14 / 3 / 4)))


def test_run_sections_continues_after_failure(context):
    def failing_section(context):
        yield ResultRow("before", 1)
        context.measure_process([sys.executable, "-c", "raise SystemExit('expected failure')"])

    rows, succeeded = run_sections(
        {"broken": failing_section, "fine": lambda _: iter([ResultRow("after", 1)])}, context
    )
    assert not succeeded
    assert [row.label for row in rows] == ["before", "broken", "after"]
    assert rows[1].verdict.startswith("**failed**") and rows[1].verdict.endswith("expected failure")


def test_peak_memory_excludes_parent(context):
    parent_allocation = np.ones(200_000_000, np.uint8)
    small = context.measure_process([sys.executable, "-c", ""])
    large = context.measure_process([sys.executable, "-c", "b'x' * 100_000_000"])
    assert (
        small.peak_memory_bytes < 100_000_000 < large.peak_memory_bytes < parent_allocation.nbytes
    )


def test_process_environment_excludes_sdk_settings(monkeypatch):
    names = {"CI", "DO_NOT_TRACK", "PYTHONDONTWRITEBYTECODE", "SENTRY_SPOTLIGHT", "http_proxy"}
    for name in names:
        monkeypatch.setenv(name, "1")
    assert not names & build_process_environment().keys()


@pytest.mark.parametrize("batch_size", [1, 40])
@pytest.mark.slow
def test_load_sends_exactly_max_count(context, server, batch_size):
    initial_count = server.count_reports()
    measure_upload_rate(
        context,
        server,
        workloads.generate_reports(workloads.DEFAULT_COLLECTION, 3),
        batch_size=batch_size,
        max_count=250,
    )
    assert server.count_reports() - initial_count == 250


@pytest.mark.slow
def test_load_detects_lost_reports(context, server):
    lossy_server = server._replace(count_reports=lambda: 0)
    with pytest.raises(BenchmarkError, match="10 reports were acknowledged, and 0 stored"):
        measure_upload_rate(
            context,
            lossy_server,
            workloads.generate_reports(workloads.DEFAULT_COLLECTION, 3),
            max_count=10,
        )


@pytest.mark.slow
def test_load_detects_rejected_reports(context, server):
    [valid_report] = workloads.generate_reports(workloads.DEFAULT_COLLECTION, 1)
    with pytest.raises(BenchmarkError, match="10 reports were sent, and 5 accepted"):
        measure_upload_rate(
            context,
            server,
            [valid_report, valid_report.replace("once", "never")],
            batch_size=10,
            max_count=10,
        )
    with pytest.raises(BenchmarkError, match="HTTP 422"):
        measure_upload_rate(context, server, [valid_report.replace("once", "never")], max_count=1)


def test_two_point_grid_error_matches_formula():
    # With a grid of two points, each report stands for one of two values, equally far from 50.
    collection = workloads.make_collection(workloads.make_range_attributes(1), epsilon=0.5)
    errors = accuracy.estimate_per_report(collection, np.full(100, 50.0)) - 50
    assert np.abs(errors) == pytest.approx(50 / math.tanh(0.5 / 2))


def test_measure_error_varies_group_count():
    # At this ε, answering both groups is nearly exact; answering one leaves sampling error.
    attributes = workloads.make_choice_attributes(2, 3)
    one, both = (
        groups.measure_error(attributes, 40, group_count, 1000, 20) for group_count in (1, 2)
    )
    assert both < 0.01 < one  # About 0.17 is expected of one; by chance, under 1e-6 of runs fail.
    assert (
        sys.modules["client_sdk.collection.collection"].compute_groups_per_report
        is compute_groups_per_report
    )


def test_epsilon_lower_bound_is_conservative():
    assert accuracy.compute_epsilon_lower_bound(7311, 2689, 10_000) < 1  # Exactly ε = 1.
    assert accuracy.compute_epsilon_lower_bound(5000, 0, 10_000) > 5
    assert accuracy.compute_epsilon_lower_bound(3, 0, 10_000) == 0


def test_readme_describes_every_section():
    page = (PROJECT_ROOT / "benchmarks" / "README.md").read_text("utf-8")
    assert [name for name in SECTIONS if f"| `{name}` |" not in page] == []


def test_readme_commands_parse():
    [block] = read_code_blocks("benchmarks/README.md", "sh")
    for line in block.splitlines():
        make, target, *rest = shlex.split(line.replace(" -s", "").split(">")[0], comments=True)
        assert (make, target) == ("make", "bench")
        assert parse_arguments("".join(rest).removeprefix("ARGS=").split()).sections


@pytest.mark.slow
def test_missing_data_skips_section(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "numbers", "--data", tmp_path]
    result = subprocess.run(
        command, cwd=PROJECT_ROOT, capture_output=True, encoding="utf-8", check=True
    )
    assert "| skipped: adult.csv.gz was not found; pass its directory as --data |" in result.stdout
    assert "- Hardware: " in result.stdout
