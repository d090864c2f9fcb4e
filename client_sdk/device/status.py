"""What a device reports to its user. None of it depends on a true answer."""

import json
from binascii import b2a_base64
from collections.abc import Mapping, Sequence
from datetime import date

from ..collection.collection import Collection
from ..collection.schedule import Schedule, get_utc_date
from ..delivery import outbox
from ..privacy.mechanisms import to_exact_fraction
from ..privacy.secure_random import sample_uniform_int
from ..protocol import JSON_MEDIA_TYPE, UploadRequest, encode_report
from ..typing_shim import Any, NamedTuple
from .document import StateDocument


class Status(NamedTuple):
    """The result of `Client.status`.

    Attributes:
        on: Whether the device is collecting.
        reason: Why it is off, or None.
        spent: The privacy loss ε so far, or None if the state can't be read.
        left: The remaining budget, or None if the state can't be read.
        waiting: The exact messages that are queued.
        last_error: The error of the last upload, or None.
    """

    on: bool
    reason: str | None
    spent: float | None
    left: float | None
    waiting: list[dict[str, Any]]
    last_error: str | None


class DeviceStatus(NamedTuple):
    """The part of a `Status` that one collection contributes."""

    reason: str | None
    spent_window_count: int | None  # None if the state can't be read.
    waiting: list[dict[str, Any]]
    last_error: str | None


def build_status(
    document: StateDocument, spent_window_count: int, reason: str | None
) -> DeviceStatus:
    waiting = [format_message(outbox.get_message(entry)) for entry in document["outbox"]]
    return DeviceStatus(reason, spent_window_count, waiting, document["error"])


def merge_statuses(collections: Sequence[Collection], statuses: Sequence[DeviceStatus]) -> Status:
    """A client is on if any of its collections is."""
    from ..collection.composition import compute_joint_epsilon  # Deferred: start-up.

    reason = statuses[0].reason if all(status.reason for status in statuses) else None
    counts = [item.spent_window_count for item in statuses if item.spent_window_count is not None]
    spent = left = None
    if len(counts) == len(statuses):
        spent = compute_joint_epsilon(collections, counts)
        budget = compute_joint_epsilon(collections)
        left = float(to_exact_fraction(budget) - to_exact_fraction(spent))
    waiting = [message for status in statuses for message in status.waiting]
    last_error = next((status.last_error for status in statuses if status.last_error), None)
    return Status(not reason, reason, spent, left, waiting, last_error)


def build_preview(collection: Collection, segments: Mapping[str, str] | None) -> dict[str, Any]:
    """Return a report of synthetic answers."""
    answers = {}
    for name, attribute in collection.attributes.items():
        examples = attribute.get_example_values()
        answers[name] = examples[sample_uniform_int(len(examples))]
    noisy = collection.randomize(answers)
    report = json.loads(encode_report(collection, noisy, 0, segments))
    del report["answers"]
    return dict(sorted((report | collection.trust_model.format_preview(noisy)).items()))


def format_message(message: UploadRequest) -> dict[str, Any]:
    """Return `message` in readable form. A DAP report stays encrypted."""
    if message.content_type == JSON_MEDIA_TYPE:
        return dict(json.loads(message.body))
    return {"path": message.path, "encrypted": b2a_base64(message.body, newline=False).decode()}


def get_next_due_date(schedule: Schedule, document: StateDocument, now: float) -> date | None:
    """Return the first date on which a report may be sent, or None if none ever will be."""
    today = get_utc_date(now)
    due_dates = [
        get_utc_date(entry["tried"] + entry["wait"])
        for entry in document["outbox"]
        if _is_report(entry)
    ]
    if schedule.repeats:
        periods = [
            *map(int, document["open"]),
            *_find_next_sampled_period(schedule, document, today),
        ]
        due_dates += [schedule.get_start_date(period + 1) for period in periods]
    elif not document["drawn"]:
        due_dates.append(today)
    return max(today, min(due_dates)) if due_dates else None


def get_idle_reason(collection: Collection, document: StateDocument, path: str) -> str | None:
    """Explain why a start-up sent nothing, without revealing which period was sampled."""
    schedule, report_count = collection.schedule, document["sealed"]
    if document["outbox"]:
        return f"a message is queued for retry (last error: {document['error'] or 'none'})"
    if schedule.repeats:
        return (
            f"nothing is due: a {schedule.unit} is reported after it ends, if this device sampled "
            f"it; it has made {report_count} of at most {schedule.window_count} reports"
        )
    if report_count:
        return f"this device has already made its one report; to try again, delete {path}"
    return None


def _is_report(entry: outbox.OutboxEntry) -> bool:
    return "headcount" not in format_message(outbox.get_message(entry))


def _find_next_sampled_period(
    schedule: Schedule, document: StateDocument, today: date
) -> list[int]:
    future_periods = (
        range(max(0, schedule.get_period_index(today)), schedule.period_count)
        if today <= schedule.ends
        else ()
    )
    for period in future_periods:
        if document["drawn"].get(str(schedule.get_window_index(period)), period) == period:
            return [period]
    return []
