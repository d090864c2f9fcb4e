"""Terminal output: wrapped text, tables, CSV, JSON and a progress bar."""

import json
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

from aggregator.formatting import get_configured_and_derived_p
from aggregator.query.csv_export import format_csv
from client_sdk import Collection
lazy from aggregator.estimation.rows import EstimateRow, get_column_names
lazy from aggregator.tabular.privacy_parameters import Odds

type OutputRow = Mapping[str, Any]

_PROGRESS_DELAY_SECONDS = 0.5
# The marker and footnote of each boolean column of an estimate row.
_FLAG_FOOTNOTES = frozendict(
    provisional=("*", "Provisional: many of a period's reports have yet to arrive."),
    suspect=("!", "Honest devices could not have produced these counts under this mechanism."),
    incomplete=("?", "Incomplete: over 5% of a period's reports were never aggregated."),
    partial=("~", "Partial: `starts` or `ends` truncates a period, so it covers less activity."),
    detected=("#", "Detected: significant among all the candidates."),
    partly_pooled=(
        "+",
        "Some of this segment's reports were too few to aggregate separately, and are `pooled`.",
    ),
)


def print_wrapped(text: str, *, err: bool = False) -> None:
    """Print `text` wrapped to the terminal width, on stderr if `err` is true."""
    width = min(shutil.get_terminal_size().columns, 100)
    for line in text.split("\n"):
        indent = " " * (len(line) - len(line.lstrip(" -")))
        wrapped = textwrap.fill(
            line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
        click.echo(wrapped, err=err)


def print_derived_p(collection: Collection) -> None:
    """If the collection's p is derived from ε, warn against using it as the `p` setting."""
    if derived_p := get_configured_and_derived_p(collection)[1]:
        print_wrapped(
            f"\nFor developers: p is {format_probability(derived_p)}, for "
            f"k = {collection.groups[0].answer_count} answers that are randomized jointly. It "
            "follows from ε and is not a setting: as `p`, it would randomize each answer "
            "separately, and their privacy losses would add up."
        )


def print_table(
    header: Sequence[str], lines: Sequence[Sequence[str]], text_column_count: int = 1
) -> None:
    """Print a table whose first `text_column_count` columns are left-aligned."""
    header, *body = (
        [cell if cell.isprintable() else ascii(cell) for cell in line] for line in (header, *lines)
    )
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    template = "  ".join(
        f"{{:{'<' if index < text_column_count else '>'}{width}}}"
        for index, width in enumerate(widths)
    )
    rows = header, ["-" * width for width in widths], *body
    click.echo("\n".join(template.format(*row).rstrip() for row in rows))  # It flushes each call.


def print_data(
    format_: str, rows: Sequence[OutputRow], document: object, columns: Sequence[str] = ()
) -> None:
    """Print `rows` if `format_` is "csv", and otherwise `document` as JSON."""
    if format_ == "csv":
        click.echo(format_csv(rows, columns), nl=False)
    else:
        click.echo(json.dumps(document, indent=2))


def print_estimates(
    rows: Sequence[OutputRow], format_: str, confidence: float, by: Sequence[str] = ()
) -> None:
    """Print estimate rows that are grouped by the columns in `by`."""
    if format_ != "table":
        print_data(format_, rows, {"estimates": rows}, get_column_names(EstimateRow, by))
        return
    flags = {flag: footnote for flag, footnote in _FLAG_FOOTNOTES.items() if flag not in by}
    lines = []
    for row in rows:
        markers = [marker for flag, (marker, _) in flags.items() if row.get(flag)]
        lines.append(
            [
                *(row[name] or "(blank)" for name in by),
                " ".join([format_row_label(row), *markers]),
                format_number(row["estimate"]),
                format_interval(row),
                f"{row['reports']:,}",
                f"{row['devices']:,}",
            ]
        )
    header = [*by, "attribute", "estimate", f"{confidence * 100:g}% interval", "reports", "devices"]
    print_table(header, lines, len(by) + 1)
    for flag, (marker, text) in flags.items():
        if any(row.get(flag) for row in rows):
            print_wrapped(f"{marker} {text}")


def format_probability(probability: float) -> str:
    return "over 0.9999" if probability > 0.9999 else f"{probability:.4f}"


def format_privacy_setting(row: OutputRow) -> str:
    """Format the privacy parameter that `row` names in its `key` and `value` columns."""
    return str(Odds(row["key"], row["value"]))


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.3f}"


def format_row_label(row: OutputRow) -> str:
    return str(row["attribute"] if row["value"] is True else f"{row['attribute']}: {row['value']}")


def format_interval(row: OutputRow) -> str:
    low, high = row["low"], row["high"]
    if not row["reports"]:
        return "no reports"
    if row["estimate"] is None:
        return "no values"
    if low is None or high is None:  # A quantile may lie in an unbounded bucket.
        if low is not None:
            return f"over {format_number(low)}"
        return "anywhere" if high is None else f"up to {format_number(high)}"
    # Use more than three decimals if the bounds would otherwise round to the same number.
    decimals = next((n for n in range(3, 10) if round(low, n) != round(high, n)), 3)
    return f"{low:,.{decimals}f} to {high:,.{decimals}f}"


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback for the completed fraction. The bar shows only on a terminal, if slow."""
    start_time, current_line = time.monotonic(), ""

    def update_progress(fraction: float) -> None:
        nonlocal current_line
        line = f"{description} [{'#' * round(fraction * 30):<30}] {fraction:4.0%}"
        is_slow = time.monotonic() - start_time > _PROGRESS_DELAY_SECONDS
        if line != current_line and is_slow and sys.stderr.isatty():
            click.echo(f"\r{line}", nl=False, err=True)
            current_line = line

    try:
        yield update_progress
    finally:
        if current_line:
            click.echo(f"\r{' ' * len(current_line)}\r", nl=False, err=True)
