"""The Health page's data: upload outcomes by day and reason, and the state of aggregation."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date, timedelta

from client_sdk import Collection
from client_sdk.collection.schedule import get_utc_date

from ...ingest.rate_limit import PROXY_WARNINGS
from ...storage.batches import BatchTable
from ...storage.databases import Record
from ...storage.leader_state import LeaderStateTable
from ...storage.store import Transaction

# Any other code is a rejection. A `retry` repeats a report that was already counted as rejected.
_OUTCOME_BY_CODE = frozendict(
    accepted="accepted", headcount="headcount", duplicate="duplicate", retry="duplicate"
)
REJECTION_DESCRIPTIONS = frozendict(
    malformed="The report was not well-formed.",
    unknown_collection="Its collection is not served here. Devices retry.",
    unknown_revision="A release has a collection file that was never served here. Devices retry. "
    "See Revisions.",
    unknown_key="It is encrypted to a key that this server was not given. Add its `--key`, and "
    "devices deliver on their next retry.",
    bad_period="Its period is not one of the collection's.",
    period_not_over="Its period had not ended, as when a clock runs ahead. Devices retry.",
    bad_segments="Its segments are not those of its revision.",
    bad_answers="No honest device could have sent these answers.",
    failed_aggregation="It was queued, and later failed decryption or validation. It is listed "
    "under the day of that failure.",
)
# For whole requests, whose reports were never parsed.
REFUSAL_DESCRIPTIONS = frozendict(
    refused_408="The request timed out. Devices retry.",
    refused_413="The request was too large.",
    refused_429="Its address exceeded `--rate-limit`. Devices retry.",
    refused_503="The server or its database was overloaded or unavailable. Devices retry.",
)
_REFUSAL_PREFIX = "refused_"
_PROXY_WARNING_TTL = timedelta(days=2)  # An older warning is assumed to be resolved.


class OutcomeCounts:
    """Sums of stored upload outcomes."""

    def __init__(self, records: Iterable[Record]) -> None:
        """Sum `records` of (day, code, count)."""
        self.by_day: dict[str, Counter[str]] = defaultdict(Counter)  # Newest first.
        self.totals: Counter[str] = Counter()
        self.rejections: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        self.last_seen: dict[str, str] = {}  # The latest day, by code.
        for day, code, count in sorted(records, reverse=True):
            self.last_seen.setdefault(code, day)
            if code.startswith(_REFUSAL_PREFIX):
                self.refusals[code] += count
            elif code not in PROXY_WARNINGS:
                outcome = _OUTCOME_BY_CODE.get(code, "rejected")
                self.by_day[day][outcome] += count
                self.totals[outcome] += count
                if outcome == "rejected":
                    self.rejections[code] += count


class UploadHealth:
    """One collection's upload outcomes, and those that belong to no collection."""

    def __init__(self, tx: Transaction, collection: Collection, today: date) -> None:
        own, unattributed = tx.get_upload_outcomes(collection.name), tx.get_upload_outcomes("")
        self.collection, self.unattributed = OutcomeCounts(own), OutcomeCounts(unattributed)
        self.combined = OutcomeCounts([*own, *unattributed])
        self.outcomes = ["accepted", *["headcount"] * collection.headcount, "duplicate", "rejected"]
        self.unknown_collections = tx.list_unknown_collections()
        self.unknown_revisions = tx.list_unknown_revisions(collection.name)
        self.unknown_tasks = tx.list_unknown_revisions("")  # They name no collection.
        cutoff, last_seen = str(today - _PROXY_WARNING_TTL), self.unattributed.last_seen
        self.proxy_warnings = {
            message: last_seen[code]
            for code, message in PROXY_WARNINGS.items()
            if last_seen.get(code, "") >= cutoff
        }

    def get_recent_counts(self, today: date, day_count: int = 60) -> dict[str, list[int]]:
        """Return the count of each of `outcomes` on each day up to `today`, oldest first."""
        days = (str(today - timedelta(days=age)) for age in reversed(range(day_count)))
        by_day = self.combined.by_day
        return {day: [by_day.get(day, Counter())[key] for key in self.outcomes] for day in days}


class AggregationHealth:
    """The helper's status and the state of aggregation. In local mode it is empty."""

    def __init__(self, tx: Transaction, name: str) -> None:
        batches = BatchTable(tx.db)
        self.periods = batches.get_progress(name)
        response_time, self.error = batches.get_helper_status(name)
        self.last_response_date = None if response_time is None else get_utc_date(response_time)
        clock = LeaderStateTable(tx.db).get_clock(name)
        self.lag_day_count = (clock.poll_date - clock.today).days
        self.aggregated_count = sum(period.counted for period in self.periods)
        self.waiting_count = sum(period.waiting for period in self.periods)
        self.rejected_count = sum(period.rejected for period in self.periods)
        self.late_count = sum(period.late for period in self.periods)
        self.batch_count = sum(period.batches for period in self.periods)
