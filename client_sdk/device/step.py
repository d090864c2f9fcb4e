"""The changes that one step makes to the state document, inside one transaction."""

import json
from collections.abc import Callable, Iterable, Mapping
from operator import methodcaller

from ..collection.schedule import get_utc_date
from ..delivery import outbox
from ..errors import StateError
from ..protocol import UploadRequest
from .budget_ledger import AddressedMessages, AttributeValues, BudgetLedger, deserialize_collection
from .config import DeviceConfig
from .document import StateDocument
from .event_ledger import open_ledger
from .spool import RunSpool

# Calls a method of the ledger by name, since a subclass may override it.
ConsentUpdate = Callable[[BudgetLedger], None]
GRANT_CONSENT, RESUME_CONSENT, REVOKE_CONSENT = map(
    methodcaller, ("grant_consent", "resume_consent", "revoke_consent")
)


class IncompatibleReleaseError(StateError):
    """The device knows this collection name with different immutable settings."""


class ConsentRevokedError(StateError):
    """The user refused in another process after this one started."""


class DeviceStep:
    """One step at time `now`. Call `apply_consent`, and then `advance_periods`."""

    def __init__(self, document: StateDocument, config: DeviceConfig, now: float) -> None:
        self._document, self._config, self._now = document, config, now
        self._ledger = open_ledger(document, config.collection, config.segments)
        self._was_refused = document["refused"]

    def apply_consent(self, updates: Iterable[ConsentUpdate]) -> None:
        """Raise unless this release is compatible and the user's latest choice is yes."""
        if conflicts := self._ledger.find_conflicts():
            raise IncompatibleReleaseError(", ".join(conflicts))
        for update in updates:
            update(self._ledger)
        if self._document["refused"]:
            raise ConsentRevokedError

    def advance_periods(
        self, spool: RunSpool, unsaved: Mapping[int, AttributeValues], launch_period: int | None
    ) -> list[UploadRequest]:
        """Replay `spool`, open the current period, and return the messages added to the outbox.

        `launch_period` is the last period in which this process registered its launch.
        """
        document, ledger, schedule = self._document, self._ledger, self._config.collection.schedule
        messages = self._replay_runs(spool)
        self._update_urls()
        outbox.drop_expired_entries(document, self._now)
        today = get_utc_date(self._now)
        period = schedule.get_active_period(today)
        # The only period of a `once` collection begins and ends with `submit`.
        if period is not None and (schedule.repeats or unsaved):
            messages += ledger.activate_period(period, self._config.url)
            if period != launch_period:
                ledger.register_launch(period)
        messages += ledger.build_due_reports(today, unsaved)
        for message, destination in messages:
            document["outbox"].append(outbox.create_entry(message, destination, self._now))
        return [message for message, _ in messages]

    def _replay_runs(self, spool: RunSpool) -> AddressedMessages:
        runs = spool.pop_runs()
        if self._was_refused:  # They were spooled by a process that had not seen the refusal.
            return []
        messages = []
        for run in runs:
            collection = deserialize_collection(json.dumps(run["collection"]))
            messages += open_ledger(self._document, collection, run["segments"]).replay_run(run)
        return messages

    def _update_urls(self) -> None:
        """A release may correct its URL. An unrelated app with the same name may not."""
        url, attributes = self._config.url, self._config.collection.attributes
        outbox.update_urls(self._document, url, attributes)
        for open_period in self._document["open"].values():
            if outbox.is_url_change(open_period, url, attributes):
                open_period["url"] = url
