"""The leader's state for each collection and task: its clock, helper status and verify keys."""

from .batches import HelperStatus
from .databases import Database
from .scheduler_clock import SchedulerClock


class LeaderStateTable:
    """Statements on the `leaders` and `tasks` tables."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def lock_collection(self, name: str, now: float) -> None:
        """Exclude other replicas from the collection's batches until the commit.

        The first call for a collection counts as a poll at `now`.
        """
        self._db.execute(
            "INSERT INTO leaders (collection, looked, trouble) VALUES (?, ?, '') "
            "ON CONFLICT (collection) DO UPDATE SET looked = leaders.looked",
            [name, int(now)],
        )

    def get_clock(self, name: str) -> SchedulerClock:
        """Return the state at the last poll. Before `lock_collection` it is that of time 0."""
        rows = self._db.execute(
            "SELECT looked, coalesce(trusted_time, looked), unconfirmed_seconds FROM leaders "
            "WHERE collection = ?",
            [name],
        )
        return SchedulerClock(*rows[0]) if rows else SchedulerClock(0, 0)

    def set_clock(self, name: str, clock: SchedulerClock) -> None:
        self._db.execute(
            "UPDATE leaders SET looked = ?, trusted_time = ?, unconfirmed_seconds = ? "
            "WHERE collection = ?",
            [*clock, name],
        )

    def set_helper_status(self, name: str, status: HelperStatus, now: float) -> None:
        response_time, error = status
        # A time that is after `now` was set under a wrong clock, and would suppress the alert.
        blocked_time = min(self.get_blocked_time(name) or int(now), int(now)) if error else None
        self._db.execute(
            "UPDATE leaders SET answered = coalesce(?, answered), trouble = ?, blocked_since = ? "
            "WHERE collection = ?",
            [response_time and int(response_time), error, blocked_time, name],
        )

    def get_blocked_time(self, name: str) -> int | None:
        """Return the Unix time since which every round of aggregation has failed."""
        rows = self._db.execute("SELECT blocked_since FROM leaders WHERE collection = ?", [name])
        return rows[0][0] if rows else None

    def request_erasure(self, name: str) -> None:
        """Record that deleted reports may remain in the database's files."""
        self._db.execute("UPDATE leaders SET erasures = erasures + 1 WHERE collection = ?", [name])

    def count_erasure_requests(self, name: str) -> int:
        rows = self._db.execute("SELECT erasures FROM leaders WHERE collection = ?", [name])
        return int(rows[0][0]) if rows else 0

    def clear_erasure_requests(self, name: str, request_count: int) -> None:
        """Clear the requests, unless another replica has added one since they were counted."""
        self._db.execute(
            "UPDATE leaders SET erasures = 0 WHERE collection = ? AND erasures = ?",
            [name, request_count],
        )

    def get_verify_key(self, task_id: bytes) -> bytes | None:
        rows = self._db.execute("SELECT verify_key FROM tasks WHERE id = ?", [task_id])
        return bytes(rows[0][0]) if rows else None

    def pin_verify_key(self, task_id: bytes, verify_key: bytes) -> bytes:
        """Return the task's first pinned key. Like the helper's copy, it outlasts `forget`."""
        [(pinned_key,)] = self._db.execute(
            "INSERT INTO tasks VALUES (?, ?) "
            "ON CONFLICT (id) DO UPDATE SET verify_key = tasks.verify_key RETURNING verify_key",
            [task_id, verify_key],
        )
        return bytes(pinned_key)
