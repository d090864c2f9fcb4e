"""The `show` command: prints estimates or device counts from a database."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

import click

from aggregator.formatting import format_count
from client_sdk.privacy.attribute_types.clipped import TRUNCATED
lazy from aggregator.attribute_types import AttributeDecoder, get_decoder
lazy from aggregator.attribute_types.sketch import UNEXPLAINED
lazy from aggregator.estimation.notes import EVENT_MEANING
lazy from aggregator.estimation.rows import (
    DeviceCountRow,
    EstimateRow,
    flatten_row,
    get_column_names,
)
lazy from aggregator.query.engine import QueryEngine
lazy from aggregator.query.parameters import Query
lazy from aggregator.storage.catalog import Catalog
lazy from aggregator.storage.store import Store

from ..options import candidate_option, confidence_option, db_option, format_option
from ..output import (
    format_number,
    format_row_label,
    print_data,
    print_estimates,
    print_table,
    print_wrapped,
)

_DETECTED_LABELS = frozendict({None: "-", True: "yes", False: "no"})


@click.command()
@click.argument("name")
@db_option
@click.option(
    "--by", multiple=True, metavar="COLUMNS", help="Split by period, revision or a segment."
)
@click.option("--from", "start", metavar="PERIOD", help="The first period, such as 2027-01.")
@click.option("--to", "end", metavar="PERIOD", help="The last period.")
@click.option("--where", multiple=True, metavar="SEGMENT=VALUE", help="A filter. Repeatable.")
@click.option(
    "--attributes", multiple=True, metavar="NAMES", help="Only these attributes and segments."
)
@click.option(
    "--sort-by",
    type=click.Choice(["upper_bound"]),
    help="List each list's least used labels first, with a bound on their use.",
)
@click.option("--devices", is_flag=True, help="Print each period's device counts instead.")
@confidence_option
@candidate_option
@format_option
def show(
    name: str,
    db: str,
    by: tuple[str, ...],
    start: str | None,
    end: str | None,
    where: tuple[str, ...],
    attributes: tuple[str, ...],
    sort_by: str | None,
    devices: bool,
    confidence: float,
    candidates: tuple[str, ...],
    format_: str,
) -> None:
    """Print a collection's estimates from the database."""
    filters: dict[str, list[str]] = {}
    for column, separator, value in (text.partition("=") for text in where):
        if not separator:
            raise click.ClickException("--where takes SEGMENT=VALUE, such as os=linux")
        filters.setdefault(column, []).append(value)
    query = replace(
        Query.parse({"by": by, "attributes": attributes, "confidence": [str(confidence)]}),
        periods=(start, end),
        where=filters,
        candidates=candidates or None,
        sort_by=sort_by,
    )
    engine = QueryEngine(Store(db, create=False), Catalog(), name, datetime.now(UTC).date())
    if devices:
        _show_devices(engine, query, format_)
    elif sort_by and format_ == "table":
        _show_upper_bounds(engine, query)
    else:
        _show_estimates(engine, query, format_)


def _show_estimates(engine: QueryEngine, query: Query, format_: str) -> None:
    rows, by = engine.estimate_rows(query), engine.get_group_columns(query)
    if format_ != "table":
        print_estimates(list(map(flatten_row, rows)), format_, query.confidence, by)
        return
    names = filter(engine.attributes.__contains__, dict.fromkeys(row.attribute for row in rows))
    decoders = {name: get_decoder(engine.attributes[name]) for name in names}
    # A sketch may have 100,000 candidates, and nearly all of their estimates are noise.
    abridged = {n for n, d in decoders.items() if d.lists_detected_first and not query.candidates}
    listed = [
        r for r in rows if r.attribute not in abridged or r.detected or r.value == UNEXPLAINED
    ]
    if engine.current.max_events:
        _print_event_table(listed, by, query.confidence)
    else:
        _print_estimate_table(listed, by, query.confidence)
        _print_meanings(decoders)
    if len(listed) < len(rows):
        print_wrapped("Only detected candidates are listed. --format csv has them all.")
    # With --candidate, a text that is unexplained may well be in the file's list.
    _print_row_notes(engine, [r for r in listed if not query.candidates or r.value != UNEXPLAINED])
    if engine.schedule.repeats:
        _print_segment_coverage(engine, query, decoders)
    _print_device_summary(engine, query)


def _show_upper_bounds(engine: QueryEngine, query: Query) -> None:
    rows, by = engine.estimate_rows(query), engine.get_group_columns(query)
    lines = [
        [
            *row.by.values(),
            f"{row.attribute}: {row.value}",
            *map(format_number, (row.estimate, row.upper_bound)),
            f"{row.reports:,}",
        ]
        for row in rows
        if row.upper_bound is not None or row.value == TRUNCATED
    ]
    print_table([*by, "attribute", "estimate", "upper bound", "reports"], lines, len(by) + 1)
    print_wrapped(
        f"With at least {query.confidence * 100:g}% confidence, a label's use is below its upper "
        f"bound, on average over the periods. The bound allows for {TRUNCATED}."
    )
    _print_row_notes(engine, rows)


def _print_estimate_table(
    rows: Sequence[EstimateRow], by: Sequence[str], confidence: float
) -> None:
    """Print `rows`, with a `detected` column before the attribute if any of them is a text."""
    flat_rows = list(map(flatten_row, rows))
    if "detected" not in by and any(row.detected is not None for row in rows):
        by = [*by, "detected"]
        flat_rows = [row | {"detected": _DETECTED_LABELS[row["detected"]]} for row in flat_rows]
    print_estimates(flat_rows, "table", confidence, by)


def _print_event_table(rows: Sequence[EstimateRow], by: Sequence[str], confidence: float) -> None:
    lines = [
        [
            *row.by.values(),
            format_row_label(flatten_row(row)) + " !" * row.suspect,
            _DETECTED_LABELS[row.detected],
            "-" if row.estimate is None else f"{row.estimate:,.0f}",
            f"{row.low or 0:,.0f} to {row.high or 0:,.0f}" if row.reports else "no reports",
            f"{row.reports:,}",
        ]
        for row in rows
    ]
    header = [*by, "attribute", "detected", "devices", f"{confidence * 100:g}% interval", "reports"]
    print_table(header, lines, len(by) + 2)
    if any(row.suspect for row in rows):
        print_wrapped("! Honest devices could not have produced these counts.")
    print_wrapped(f"devices: the {EVENT_MEANING}.")


def _print_meanings(decoders: dict[str, AttributeDecoder]) -> None:
    meanings = {
        name: decoder.meaning
        for name, decoder in decoders.items()
        if not decoder.is_device_proportion or decoder.attribute.max_labels
    }
    for meaning, subject in _join_names_by_text(meanings).items():
        print_wrapped(f"{subject}: {meaning}.")


def _print_row_notes(engine: QueryEngine, rows: Sequence[EstimateRow]) -> None:
    """Print each attribute's note once, from the group with the highest lower bound."""
    summaries = (row for row in rows if row.value in (TRUNCATED, UNEXPLAINED))
    for row in {r.attribute: r for r in sorted(summaries, key=lambda r: r.low or 0)}.values():
        if note := engine.get_row_note(row):
            print_wrapped(note)


def _print_device_summary(engine: QueryEngine, query: Query) -> None:
    periods = engine.count_devices(replace(query, by=()))
    if periods and periods[-1].active is not None:
        latest = periods[-1]
        label = latest.period + (" so far" if engine.is_open(latest.period) else "")
        count = f"over {latest.active:,}" if latest.undercounted else _format_active(latest)
        print_wrapped(f"Active devices in {label}: {count}. --devices lists every period.")
    if waiting_count := sum(row.waiting or 0 for row in periods):
        print_wrapped(
            f"Waiting to be counted with the helper: {format_count(waiting_count, 'report')}."
        )
    if late_count := sum(row.late or 0 for row in periods):
        print_wrapped(f"Too late or too few to be counted: {format_count(late_count, 'report')}.")


def _print_segment_coverage(
    engine: QueryEngine, query: Query, decoders: dict[str, AttributeDecoder]
) -> None:
    """Say which runs or devices an estimate covers within a segment value."""
    for segment in (name for name in engine.segments if name in (*query.by, *query.where)):
        value = " or ".join(query.where.get(segment, ())) or None
        coverage = {name: d.describe_segment(segment, value) for name, d in decoders.items()}
        subjects = _join_names_by_text(coverage)
        for text, subject in subjects.items():
            print_wrapped(f"{subject if len(subjects) > 1 else 'Estimates'}: among {text}.")


def _join_names_by_text(texts: dict[str, str]) -> dict[str, str]:
    """Invert `texts`, joining with commas the names that have the same text."""
    return {
        text: ", ".join(name for name in texts if texts[name] == text)
        for text in dict.fromkeys(texts.values())
    }


def _show_devices(engine: QueryEngine, query: Query, format_: str) -> None:
    rows, by = engine.count_devices(query), [name for name in query.by if name != "period"]
    if format_ != "table":
        flat_rows = list(map(flatten_row, rows))
        print_data(format_, flat_rows, {"devices": flat_rows}, get_column_names(DeviceCountRow, by))
        return
    columns: dict[str, Sequence[str]] = {
        "reports": [f"{row.reports:,}" for row in rows],
        "returning devices": [_format_count(row.devices, row.low, row.high) for row in rows],
    }
    if engine.current.headcount:
        columns["active devices"] = list(map(_format_active, rows))
        columns["heard"] = ["-" if row.heard is None else f"{row.heard:.0%}" for row in rows]
    if any(row.waiting is not None for row in rows):
        columns["waiting"] = [f"{row.waiting or 0:,}" for row in rows]
        columns["late"] = [f"{row.late or 0:,}" for row in rows]
    lines = [
        [*row.by.values(), _format_period(row), *cells]
        for row, *cells in zip(rows, *columns.values(), strict=True)
    ]
    print_table([*by, "period", *columns], lines, len(by) + 1)
    if any(row.undercounted for row in rows):
        print_wrapped(
            "An undercounted period has more reports than headcounts, so more devices were active."
        )
    if engine.schedule.repeats:
        print_wrapped("A returning device ran again after the period, and so could report on it.")


def _format_period(row: DeviceCountRow) -> str:
    flags = [flag for flag in ("provisional", "partial", "undercounted") if getattr(row, flag)]
    return f"{row.period} ({', '.join(flags)})" if flags else row.period


def _format_active(row: DeviceCountRow) -> str:
    return _format_count(row.active or 0, row.active_low or 0, row.active_high or 0)


def _format_count(estimate: int, low: float, high: float) -> str:
    return f"{estimate:,}" if low == high else f"{estimate:,} ({low:,.0f} to {high:,.0f})"
