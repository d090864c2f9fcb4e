"""`python -m benchmarks [SECTION...]` prints the results to stdout and progress to stderr."""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from .context import BenchmarkContext
from .environments import PROJECT_ROOT, WORK_DIRECTORY
from .errors import SectionSkippedError
from .machine import describe_machine
from .sections import (
    accounting,
    accuracy,
    apps,
    attribute_types,
    commands,
    groups,
    helper,
    leader,
    limits,
    maintenance,
    publishing,
    releases,
    sampling,
    sdk,
    service,
    small_apps,
)
from .table import ResultRow, format_markdown

type Section = Callable[[BenchmarkContext], Iterator[ResultRow]]

TIMING_SECTIONS: dict[str, Section] = {
    "http": service.benchmark_uploads,
    "scale": service.benchmark_large_database,
    "postgres": service.benchmark_postgres,
    "dashboard": service.benchmark_dashboard,
    "limits": limits.benchmark_limits,
    "years": limits.benchmark_long_history,
    "upkeep": maintenance.benchmark_maintenance,
    "arrays": sampling.benchmark_arrays,
    "randomize": sampling.benchmark_single_report,
    "csv": commands.benchmark_csv,
    "sdk": sdk.benchmark_sdk,
    "decoding": accuracy.benchmark_text_decoding,
    "kinds": attribute_types.benchmark_basic_types,
    "more-kinds": attribute_types.benchmark_optional_types,
    "wide-choice": sampling.benchmark_wide_choice,
    "publish": publishing.benchmark_publish,
    "commands": commands.benchmark_commands,
    "sealing": helper.benchmark_report_building,
    "noise": helper.benchmark_noise,
    "helper": helper.benchmark_helper,
    "counted": leader.benchmark_end_to_end,
    "waiting": leader.benchmark_waiting_disk,
    "releases": releases.benchmark_releases,
    "apps": apps.benchmark_app_commands,
}
ACCURACY_SECTIONS: dict[str, Section] = {
    "choices": accuracy.benchmark_choice_error,
    "numbers": accuracy.benchmark_number_error,
    "tables": publishing.benchmark_curator_tables,
    "text": accuracy.benchmark_text_error,
    "peer-privacy": accuracy.benchmark_peer_privacy,
    "accounting": accounting.benchmark_accounting,
    "groups": groups.benchmark_group_count,
    "small-apps": small_apps.benchmark_small_apps,
    "max-labels": small_apps.benchmark_max_labels,
}
SECTIONS = TIMING_SECTIONS | ACCURACY_SECTIONS
_SECTIONS_BY_ARGUMENT = {"timing": TIMING_SECTIONS, "accuracy": ACCURACY_SECTIONS} | {
    name: {name: section} for name, section in SECTIONS.items()
}


def run_sections(
    sections: Mapping[str, Section], context: BenchmarkContext
) -> tuple[list[ResultRow], bool]:
    """Return the rows and whether every section succeeded. A failure does not stop the run."""
    rows, succeeded = [], True
    for name, section in sections.items():
        start_time = time.monotonic()
        try:
            with tempfile.TemporaryDirectory(dir=context.scratch_directory) as directory:
                for row in section(replace(context, scratch_directory=Path(directory))):
                    print(row.format_line(), file=sys.stderr)
                    rows.append(row)
        except SectionSkippedError as reason:
            rows.append(ResultRow(name, note=f"skipped: {reason}"))
        except Exception as error:
            traceback.print_exc()
            rows.append(ResultRow(name, note=f"**failed**: {error}"))
            succeeded = False
        print(f"{name} took {time.monotonic() - start_time:.0f} s", file=sys.stderr)
    return rows, succeeded


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    section_names = ", ".join(_SECTIONS_BY_ARGUMENT)
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Benchmark twocoins against its peers."
    )
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"{section_names} (default: all)"
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, to test the harness")
    parser.add_argument(
        "--data",
        type=Path,
        default=PROJECT_ROOT.parent / "shared" / "data",
        help="the directory of the public data sets",
    )
    options = parser.parse_args(arguments)
    sections: dict[str, Section] = {}
    for name in options.sections:
        if name not in _SECTIONS_BY_ARGUMENT:
            parser.error(f"unknown section {name!r}; the sections are {section_names}")
        sections |= _SECTIONS_BY_ARGUMENT[name]
    options.sections = sections or SECTIONS
    return options


def main() -> int:
    options = parse_arguments(sys.argv[1:])
    WORK_DIRECTORY.mkdir(exist_ok=True)
    context = BenchmarkContext(WORK_DIRECTORY, options.data, options.quick)
    rows, succeeded = run_sections(options.sections, context)
    print(format_markdown(rows), describe_machine(context), sep="\n\n")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
