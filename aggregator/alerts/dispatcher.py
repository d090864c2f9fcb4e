"""The thread that finds alerts and delivers them. Replicas can run it concurrently."""

import logging
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Gauge

from client_sdk.collection.schedule import get_utc_date

from ..errors import InputError
from ..query.engine import QueryEngine
from ..storage.alert_outbox import AlertOutbox
from ..storage.batches import BatchTable
from ..storage.catalog import Catalog
from ..storage.periodic_worker import PeriodicWorker
from ..storage.store import Store
from .messages import Alert
from .sources import iter_blocked_alerts, iter_release_alerts
from .webhook import Webhook, WebhookError

SEARCH_INTERVAL_SECONDS = 3600

log = logging.getLogger("twocoins")


class AlertDispatcher(PeriodicWorker):
    """Delivers each alert at least once. It holds no transaction during a request or a search."""

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        webhook: Webhook,
        registry: CollectorRegistry,
        clock: Callable[[], float],
    ) -> None:
        super().__init__("alerts", store)
        self._catalog, self._webhook, self._clock = catalog, webhook, clock
        # For each collection, the hour and the batch count at its last search.
        self._search_states = {served.name: (-1, 0) for served in catalog.served_collections}
        self._pending_gauge = Gauge(
            "twocoins_pending_alerts",
            "Alerts that the webhook has not acknowledged yet.",
            registry=registry,
        )

    def run_round(self) -> bool:
        try:
            for name, previous_state in self._search_states.items():
                with self._store.begin_transaction() as tx:
                    batch_count = BatchTable(tx.db).count_collected(name)
                state = int(self._clock() // SEARCH_INTERVAL_SECONDS), batch_count
                if state != previous_state:
                    self._search_states[name] = state
                    self._search_collection(name)
        finally:  # A collection whose search fails must not delay the stored alerts.
            self._deliver_alerts()
        return True

    def _search_collection(self, name: str) -> None:
        now = self._clock()
        with self._store.begin_transaction() as tx:
            blocked_alerts = list(iter_blocked_alerts(tx, name, now))
        self._store_alerts(blocked_alerts)
        try:
            engine = QueryEngine(self._store, self._catalog, name, get_utc_date(now))
            self._store_alerts(iter_release_alerts(engine))
        except InputError as error:
            log.warning("%s: cannot search for alerts: %s", name, error)

    def _store_alerts(self, alerts: Iterable[Alert]) -> None:
        if rows := [(alert.id, alert.collection, alert.encode()) for alert in alerts]:
            with self._store.begin_transaction("write") as tx:
                AlertOutbox(tx.db).add_alerts(rows, self._clock())

    def _deliver_alerts(self) -> None:
        """Post the alerts that are due, until one fails."""
        while self._count_pending_alerts():
            with self._store.begin_transaction("write") as tx:
                if not (claimed := AlertOutbox(tx.db).claim_alert(self._clock())):
                    return
            alert_id, document = claimed
            try:
                self._webhook.post_json(document)
            except WebhookError as error:
                return log.warning("the webhook failed (%s); alert %s is kept", error, alert_id)
            with self._store.begin_transaction("write") as tx:
                AlertOutbox(tx.db).mark_delivered(alert_id)

    def _count_pending_alerts(self) -> int:
        with self._store.begin_transaction() as tx:
            pending_count = AlertOutbox(tx.db).count_pending()
        self._pending_gauge.set(pending_count)
        return pending_count
