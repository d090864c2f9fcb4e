"""Schedules one collection's batches: opens those that are due, and expires old reports."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from client_sdk import Collection
from client_sdk.collection.schedule import MAX_REPORT_AGE_DAYS, get_utc_date
from client_sdk.collection.task import Task

from ..storage import queues
from ..storage.catalog import Catalog
from ..storage.cells import Cell
from ..storage.leader_state import LeaderStateTable
from ..storage.queues import PendingBatch
from ..storage.scheduler_clock import MAX_STEP_SECONDS, SchedulerClock
from ..storage.store import Store
from .batch_group import BatchGroup, GroupState, LeaderTransaction

POLL_INTERVAL_SECONDS = 3600

log = logging.getLogger("twocoins")


class BatchScheduler:
    """Schedules one collection during one round of work, on its own database connection."""

    def __init__(
        self, store: Store, catalog: Catalog, collection: Collection, clock: Callable[[], float]
    ) -> None:
        helper = collection.get_helper()
        self._store, self._catalog, self._clock = store, catalog, clock
        self.name = collection.name
        self.helper_url, self._split = helper.url, helper.split
        self._tasks_by_revision: dict[str, Task] = {}
        self._db = store.connect()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def begin_read(self) -> Iterator[LeaderTransaction]:
        with self._store.begin_transaction_on(self._db, "read") as tx:
            yield LeaderTransaction.from_transaction(tx)

    @contextmanager
    def begin_write(self) -> Iterator[LeaderTransaction]:
        """Begin a transaction that excludes other replicas from the collection's batches."""
        with self._store.begin_transaction_on(self._db, "write") as tx:
            LeaderStateTable(tx.db).lock_collection(self.name, self._clock())
            revisions = self._catalog.get_registered_revisions(tx).get(self.name, {})
            for revision, collection in revisions.items():
                self._tasks_by_revision[revision] = collection.get_task()
            yield LeaderTransaction.from_transaction(tx)

    def open_due_batches(self, *, force: bool) -> bool:
        """Open due batches and abandon expired ones. Return whether this call polled.

        It polls once per POLL_INTERVAL_SECONDS, across replicas. With `force` it polls now, and
        opens a batch for every group that has enough reports.
        """
        with self.begin_write() as tx:
            if not self._advance_clock(tx, force=force):
                return False
            groups = self._list_groups(tx, tx.queues.count_waiting(self.name))
        for group in groups:  # One transaction each, so that uploads are not blocked for long.
            with self.begin_write() as tx:
                state = self.load_group(tx, group)
                if force:
                    state.force_batches()
                if not state.open_batches and (assignment := state.plan_assignment()):
                    state.apply_assignment(assignment)
                elif state.policy.is_settled and not state.has_work():
                    for batch in self._list_expired_batches(tx, state):
                        tx.queues.abandon_batch(batch)
                if force and not state.has_work():
                    state.close_batches()  # Too few reports: the policy applies again.
        return True

    def list_active_groups(self) -> list[BatchGroup]:
        """Return the groups with a pending batch that can progress."""
        with self.begin_write() as tx:
            groups = self._list_groups(tx, ())
            return [group for group in groups if self.load_group(tx, group).has_work()]

    def get_current_group(self, task: Task) -> BatchGroup:
        """Return the task's group for the period that devices are now reporting on."""
        schedule = task.schedule
        previous_period = schedule.get_period_index(get_utc_date(self._clock())) - 1
        period = min(max(previous_period, 0), schedule.period_count - 1)
        return BatchGroup.from_period(task, period)

    def load_group(self, tx: LeaderTransaction, group: BatchGroup) -> GroupState:
        revisions = {r for r, task in self._tasks_by_revision.items() if task.id == group.task.id}
        return GroupState(tx, group, revisions, self._split)

    def is_idle(self, group: BatchGroup) -> bool:
        """Return whether none of the group's pending batches is due."""
        with self.begin_write() as tx:
            return all(batch.is_idle for batch in self.load_group(tx, group).batches)

    def has_retired_key(self, task: Task) -> bool:
        """Return whether no served revision still has the task's pair of public keys."""
        served_tasks = [
            c.get_task() for c in self._catalog.served_collections if c.name == self.name
        ]
        served_keys = {(served.leader_key, served.helper_key) for served in served_tasks}
        return (task.leader_key, task.helper_key) not in served_keys

    def abandon_group(self, group: BatchGroup) -> None:
        """Abandon the group's batches that are past the retention period, and its reports."""
        with self.begin_write() as tx:
            state = self.load_group(tx, group)
            if expired := self._list_expired_batches(tx, state):
                tx.state.request_erasure(self.name)
                deleted_count = tx.queues.expire_reports(state.waiting)
                if deleted_count < queues.MAX_EXPIRED_PER_STATEMENT:
                    for batch in expired:
                        tx.queues.abandon_batch(batch)

    def abandon_if_expired(self, batch: PendingBatch) -> None:
        with self.begin_write() as tx:
            current = tx.queues.get_pending_batch(batch.id)
            if current and current.day < self._get_cutoff_day(tx):
                tx.queues.abandon_batch(current)

    def erase_deleted_reports(self) -> None:
        """Remove deleted reports from the database's files. If it is busy, a later round does."""
        with self.begin_read() as tx:
            request_count = tx.state.count_erasure_requests(self.name)
        if request_count and self._store.erase_deleted_reports():
            with self.begin_write() as tx:
                tx.state.clear_erasure_requests(self.name, request_count)

    def _advance_clock(self, tx: LeaderTransaction, *, force: bool) -> bool:
        """Record a poll, or return False if none is due."""
        now, previous = int(self._clock()), tx.state.get_clock(self.name)
        if abs(now - previous.poll_time) < POLL_INTERVAL_SECONDS and not force:
            return False
        # The first start may have had a wrong clock, and without reports a jump can strand none.
        has_reports = tx.store.has_reports(self.name)
        clock = previous.advance_to(now) if has_reports else SchedulerClock(now, now)
        if clock.trusted_time != now:
            message = "%s: the clock has jumped, or the server was down; batching as of %s"
            log.warning(message, self.name, clock.today)
        elif previous.trusted_time - now > MAX_STEP_SECONDS:
            setback_date = get_utc_date(now - previous.unconfirmed_seconds)
            tx.queues.reset_future_batches(self.name, setback_date)
        tx.state.set_clock(self.name, clock)
        return True

    def _list_groups(self, tx: LeaderTransaction, cells: Iterable[Cell]) -> list[BatchGroup]:
        """Return the groups of the pending batches and of `cells`, oldest first."""
        tasks = {task.id: task for task in self._tasks_by_revision.values()}
        keys = {(b.task_id, b.period) for b in tx.queues.list_pending_batches(self.name)}
        for cell in cells:
            # A revision is missing if it was registered after this transaction read the catalog.
            if task := self._tasks_by_revision.get(cell.revision):
                keys.add((task.id, cell.period))
        groups = {}
        for task_id, label in keys:
            task = tasks[task_id]
            group = BatchGroup.from_period(task, task.schedule.parse_period(label))
            groups[group.period, task_id] = group
        return [groups[key] for key in sorted(groups)]

    def _list_expired_batches(self, tx: LeaderTransaction, state: GroupState) -> list[PendingBatch]:
        cutoff_day = self._get_cutoff_day(tx)
        return [batch for batch in state.batches if batch.day < cutoff_day]

    def _get_cutoff_day(self, tx: LeaderTransaction) -> str:
        return str(tx.state.get_clock(self.name).today - timedelta(MAX_REPORT_AGE_DAYS))
