"""Validation of a report's segments and period, shared by the JSON and DAP upload routes."""

from collections.abc import Iterable, Mapping
from datetime import date

from client_sdk import Collection


class ReportRejectedError(Exception):
    """A report is invalid. `code` is one of the protocol's rejection codes."""

    def __init__(self, code: str, message: str, collection_name: str = "") -> None:
        self.code, self.message = code, message
        self.collection_name = collection_name  # Empty unless the collection is registered.


def validate_segments(
    collection: Collection, segments: Mapping[str, str], revisions: Iterable[Collection] = ()
) -> None:
    """Require the segment names of `collection`, with values from it or from `revisions`.

    A report carries the values of the device's last launch in the period, which may have run a
    later release than the one that opened the period.
    """
    revisions = (collection, *revisions)
    if unknown_names := sorted(segments.keys() - collection.segments.keys()):
        message = f"{unknown_names[0][:80]!r} is not a segment of this revision"
        raise ReportRejectedError("bad_segments", message, collection.name)
    for name, listed_values in collection.segments.items():
        value = segments.get(name)
        if any(value in revision.segments.get(name, ()) for revision in revisions):
            continue
        if value is not None and collection.schedule.repeats:
            # Retryable: the revision that lists the value may not be registered yet.
            message = f"no revision served here lists {value[:80]!r} for segment {name!r}"
            raise ReportRejectedError("unknown_revision", message, collection.name)
        message = f"segment {name!r} must be one of {', '.join(listed_values)}"
        raise ReportRejectedError("bad_segments", message, collection.name)


def validate_period(
    collection: Collection, label: str, today: date, *, require_ended: bool = True
) -> None:
    """Require a scheduled period that has ended or, without `require_ended`, has started."""
    name, schedule = collection.name, collection.schedule
    try:
        period = schedule.parse_period(label)
    except ValueError as error:
        raise ReportRejectedError("bad_period", str(error), name) from None
    if not 0 <= period < schedule.period_count:
        message = f"period {label} is outside {schedule.starts} to {schedule.ends}"
        raise ReportRejectedError("bad_period", message, name)
    if require_ended and not schedule.has_ended(period, today):
        raise ReportRejectedError("period_not_over", f"period {label} is not over yet", name)
    if schedule.repeats and today < schedule.get_start_date(period):
        raise ReportRejectedError("period_not_over", f"period {label} has not begun yet", name)
