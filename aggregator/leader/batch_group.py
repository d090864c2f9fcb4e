"""A batch group, and the decisions about its batches within one transaction."""

import os
from collections.abc import Container, Sequence
from datetime import timedelta
from typing import NamedTuple, Self

from client_sdk.collection.task import MIN_BATCH_SIZE, Task

from ..storage.cells import Cell
from ..storage.leader_state import LeaderStateTable
from ..storage.queues import PendingBatch, ReportQueues
from ..storage.store import Transaction
from ..storage.waiting import ALL_REPORTS, ReportFilter
from .batch_policy import create_batch_policy
from .partitioning import Assignment, count_partitions, plan_assignment

# A report that has waited this long is aggregated into an open batch, though none is due. That
# validates it, so that an invalid one stops counting as a device, and deletes its ciphertexts.
MAX_VALIDATION_DELAY = timedelta(days=32)


class BatchGroup(NamedTuple):
    """The reports that may share a batch: those of one task, and one period or event window."""

    task: Task
    periods: range

    @classmethod
    def from_period(cls, task: Task, period: int) -> Self:
        return cls(task, task.windows.get_window_periods(task.windows.get_window_index(period)))

    @property
    def period(self) -> str:
        """The label under which the group's batches are stored."""
        return self.task.schedule.format_period(self.periods[0])

    @property
    def wire_task(self) -> Task:
        """The task that the helper knows. It differs from `task` with `task_per_period`."""
        return self.task.get_period_task(self.periods[0])


class LeaderTransaction(NamedTuple):
    """The leader's tables, within one database transaction."""

    queues: ReportQueues
    state: LeaderStateTable
    store: Transaction

    @classmethod
    def from_transaction(cls, tx: Transaction) -> Self:
        return cls(ReportQueues(tx.db), LeaderStateTable(tx.db), tx)


class GroupState:
    """One batch group's state, valid within one write transaction."""

    def __init__(
        self,
        tx: LeaderTransaction,
        group: BatchGroup,
        revisions: Container[str],
        split: Sequence[str],
    ) -> None:
        """Read the state. `revisions` are those that have the group's task."""
        task, periods = group
        self._queues, self._group, self._split = tx.queues, group, split
        self._clock = tx.state.get_clock(task.name)
        self.policy = create_batch_policy(task, periods, self._clock)
        waiting = tx.queues.count_waiting(task.name, [*map(task.schedule.format_period, periods)])
        self.waiting = {cell: n for cell, n in waiting.items() if cell.revision in revisions}
        pending = tx.queues.list_pending_batches(task.name, group.period)
        self.batches = [batch for batch in pending if batch.task_id == task.id]
        self.open_batches = [batch for batch in self.batches if not batch.is_closed]
        self.is_forced = any(batch.is_forced for batch in self.open_batches)
        self._valid_count = sum(batch.report_count for batch in self.open_batches)

    @property
    def report_filter(self) -> ReportFilter:
        return ALL_REPORTS if self.is_forced else self.policy.report_filter

    def plan_assignment(self, drained_cells: Container[Cell] = ()) -> Assignment | None:
        """Return the next reports to aggregate, if a batch or their validation is due.

        `drained_cells` are ignored, so that a steady stream of uploads cannot keep a batch open.
        """
        waiting = {cell: n for cell, n in self.waiting.items() if cell not in drained_cells}
        is_overdue = self._queues.has_reports_since(
            waiting, str(self._clock.today - MAX_VALIDATION_DELAY)
        )
        if not (is_overdue or self._is_due(waiting)):  # First, because the next line scans.
            return None
        eligible = self._queues.count_eligible(waiting, self.report_filter)
        if not (is_overdue or self._is_due(eligible)):
            return None
        return plan_assignment(self.open_batches, eligible, self._split)

    def apply_assignment(self, assignment: Assignment) -> PendingBatch:
        """Store the assignment's batch with its new partitions, and return it."""
        task = self._group.task
        if not (batch := assignment.batch):
            day = str(self._clock.trusted_date)
            batch = PendingBatch(os.urandom(32), task.id, self._group.period, [], day)
            batch.is_forced = self.is_forced
            self._queues.add_batch(task.name, batch)
        batch.partitions += assignment.new_partitions
        batch.is_idle = not self._is_due(self.waiting)
        self._queues.update_batch(batch)
        return batch

    def force_batches(self) -> None:
        """Exempt the group from the batching policy until its open batches close."""
        self.is_forced = True
        for batch in self.open_batches:
            batch.is_forced = True
            self._queues.update_batch(batch)

    def close_batches(self) -> None:
        """Close the open batches if their valid reports alone are due. No job may be pending."""
        is_due = self._is_due({})
        arrival_period = self.policy.get_arrival_period(is_forced=self.is_forced)
        for batch in self.open_batches:
            if is_due and not batch.missing_count:
                is_final = self.policy.is_final_batch
                self._queues.close_batch(
                    batch,
                    self._clock.trusted_date,
                    is_final=is_final,
                    arrival_period=arrival_period,
                )
            else:
                batch.is_forced, batch.is_idle = False, True
                self._queues.update_batch(batch)

    def has_work(self) -> bool:
        """Return whether a pending batch can progress without further uploads."""
        if any(batch.is_closed or self._queues.has_jobs(batch) for batch in self.batches):
            return True
        can_close = self._is_due({}) and not all(b.missing_count for b in self.open_batches)
        return bool(self.batches) and (can_close or self.plan_assignment() is not None)

    def _is_due(self, waiting: dict[Cell, int]) -> bool:
        report_count = self._valid_count + sum(waiting.values())
        if self.is_forced:
            return report_count >= MIN_BATCH_SIZE
        partition_count = max(count_partitions(waiting, self._split), len(self.open_batches))
        history = self._queues.get_history(self._group.task.id, self._group.period)
        return self.policy.is_due(report_count, partition_count, history)
