"""The persistent queue of messages, with their destinations and retry schedule.

Every attempt sends the same bytes, including the report id, so a server that never acknowledges
could track a device across networks. Attempts that reach a server are therefore limited.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable

from ..collection.schedule import MAX_REPORT_AGE_DAYS, MAX_UPLOAD_ATTEMPTS, SECONDS_PER_DAY
from ..privacy.secure_random import sample_uniform_int
from ..protocol import UploadOutcome, UploadRequest
from ..typing_shim import TypedDict

# These attempts are unrestricted. The rest are spread out until _LAST_ATTEMPT_AGE_SECONDS.
EARLY_ATTEMPT_COUNT = 10
_LAST_ATTEMPT_AGE_SECONDS = (MAX_REPORT_AGE_DAYS - 5) * SECONDS_PER_DAY
_INITIAL_BACKOFF_SECONDS = 60
_MAX_RETRY_AFTER_SECONDS = 30 * SECONDS_PER_DAY


class Destination(TypedDict):
    """Where a message goes, and which app may redirect it."""

    url: str | None  # None until a Client of the same app runs.
    attributes: list[str]  # They distinguish apps that use the same collection name.


class OutboxEntry(Destination):
    """One queued request. The keys are part of the state format."""

    method: str
    path: str
    content_type: str
    body: str  # In base64.
    sealed: float  # The creation time.
    tries: int  # The number of attempts.
    reached: int  # The number of attempts that reached a server.
    tried: float  # The time of the last attempt.
    wait: float  # The backoff after it, in seconds.


class Outbox(TypedDict):
    """The part of the state document that delivery uses."""

    outbox: list[OutboxEntry]
    error: str | None  # Of the last attempt.


def create_entry(message: UploadRequest, destination: Destination, now: float) -> OutboxEntry:
    return OutboxEntry(
        url=destination["url"],
        attributes=destination["attributes"],
        method=message.method,
        path=message.path,
        content_type=message.content_type,
        body=b2a_base64(message.body, newline=False).decode(),
        sealed=now,
        tries=0,
        reached=0,
        tried=now,
        wait=0,
    )


def get_message(entry: OutboxEntry) -> UploadRequest:
    return UploadRequest(
        entry["method"], entry["path"], entry["content_type"], a2b_base64(entry["body"])
    )


def is_url_change(destination: Destination, url: str, attributes: Iterable[str]) -> bool:
    """Return whether `url` and `attributes` identify the same app at a new URL."""
    return destination["url"] != url and not set(destination["attributes"]).isdisjoint(attributes)


def update_urls(queue: Outbox, url: str, attributes: Iterable[str]) -> None:
    for entry in queue["outbox"]:
        if is_url_change(entry, url, attributes):
            entry.update({"url": url, "wait": 0})


def drop_expired_entries(queue: Outbox, now: float) -> None:
    for entry in queue["outbox"]:
        entry["sealed"] = min(entry["sealed"], now)  # The clock was ahead.
    queue["outbox"] = [
        entry
        for entry in queue["outbox"]
        if now - entry["sealed"] < MAX_REPORT_AGE_DAYS * SECONDS_PER_DAY
        and entry["reached"] < MAX_UPLOAD_ATTEMPTS
    ]


def claim_due_entries(queue: Outbox, now: float, *, ignore_backoff: bool) -> list[OutboxEntry]:
    """Return the entries to upload now. `ignore_backoff` does not bypass the attempt limit.

    The next attempt is scheduled before this one is made, so that concurrent processes send a
    message once, and an interrupted attempt still backs off.
    """
    due_entries = [
        entry
        for entry in queue["outbox"]
        if entry["url"]
        and (
            not entry["tried"] <= now < entry["tried"] + entry["wait"]
            or (ignore_backoff and now >= _get_earliest_attempt_time(entry))
        )
    ]
    for entry in due_entries:
        min_backoff = min(_INITIAL_BACKOFF_SECONDS << min(entry["tries"], 16), SECONDS_PER_DAY // 2)
        entry["tries"] += 1
        entry.update({"tried": now, "wait": min_backoff + sample_uniform_int(min_backoff)})
    return due_entries


def count_attempt(queue: Outbox, claimed: OutboxEntry, now: float) -> bool:
    """Count an attempt that has connected. Return False if it must be aborted."""
    entry = _find_entry(queue, claimed)
    if not entry or entry["reached"] >= MAX_UPLOAD_ATTEMPTS:
        return False
    if entry["reached"] > claimed["reached"] and now < _get_earliest_attempt_time(entry):
        return False  # Another process used the available attempt.
    entry["reached"] += 1
    entry["wait"] = max(entry["wait"], _get_earliest_attempt_time(entry) - entry["tried"])
    return True


def apply_outcome(queue: Outbox, claimed: OutboxEntry, outcome: UploadOutcome, now: float) -> None:
    if not (sent_entry := _find_entry(queue, claimed)):
        return
    queue["error"] = outcome.error
    if outcome.is_final:
        queue["outbox"].remove(sent_entry)
    delay = min(outcome.retry_after, _MAX_RETRY_AFTER_SECONDS)
    for entry in queue["outbox"] if delay else ():
        if entry["url"] == claimed["url"] and entry["tried"] + entry["wait"] < now + delay:
            entry.update({"tried": now, "wait": delay})


def get_next_attempt_time(queue: Outbox) -> float | None:
    return min(
        (entry["tried"] + entry["wait"] for entry in queue["outbox"] if entry["url"]), default=None
    )


def _get_earliest_attempt_time(entry: OutboxEntry) -> float:
    """Return when the attempt limit next allows one. The gaps grow after the early attempts."""
    progress = max(0, entry["reached"] + 1 - EARLY_ATTEMPT_COUNT) / (
        MAX_UPLOAD_ATTEMPTS - EARLY_ATTEMPT_COUNT
    )
    return entry["sealed"] + _LAST_ATTEMPT_AGE_SECONDS * progress**2


def _find_entry(queue: Outbox, claimed: OutboxEntry) -> OutboxEntry | None:
    return next((entry for entry in queue["outbox"] if entry["body"] == claimed["body"]), None)
