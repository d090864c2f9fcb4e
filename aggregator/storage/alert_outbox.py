"""The outbox of alerts. A delivered alert keeps its id there, so that it is not added again."""

from collections.abc import Iterable

from .databases import Database

# The first delay exceeds a request's timeout, so it is also the lease of the claiming replica.
INITIAL_RETRY_SECONDS, MAX_RETRY_SECONDS = 60, 3600


class AlertOutbox:
    """Statements on the `alerts` table."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def add_alerts(self, alerts: Iterable[tuple[str, str, str]], now: float) -> None:
        """Store the alerts that are new, each given as its id, collection and JSON document."""
        self._db.execute_with_rows(
            "INSERT INTO alerts {rows} ON CONFLICT (id) DO NOTHING",
            sorted((*alert, int(now), INITIAL_RETRY_SECONDS) for alert in alerts),
        )

    def claim_alert(self, now: float) -> tuple[str, str] | None:
        """Return the id and document of an alert that is due, and schedule its next attempt."""
        # A time that is too far ahead was set under a wrong clock.
        rows = self._db.execute(
            "SELECT id, document, retry_seconds FROM alerts WHERE document IS NOT NULL "
            "AND (due_time <= ? OR due_time > ?) ORDER BY due_time, id LIMIT 1 {locked}",
            [int(now), int(now) + 2 * MAX_RETRY_SECONDS],
        )
        if not rows:
            return None
        [(alert_id, document, retry_seconds)] = rows
        self._db.execute(
            "UPDATE alerts SET due_time = ?, retry_seconds = ? WHERE id = ?",
            [int(now) + retry_seconds, min(2 * retry_seconds, MAX_RETRY_SECONDS), alert_id],
        )
        return alert_id, document

    def mark_delivered(self, alert_id: str) -> None:
        self._db.execute("UPDATE alerts SET document = NULL WHERE id = ?", [alert_id])

    def count_pending(self) -> int:
        return int(self._db.execute("SELECT count(document) FROM alerts")[0][0])
