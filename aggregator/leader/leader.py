"""The DAP leader, which is also the collector: a thread that aggregates and collects batches."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from client_sdk import Collection
from client_sdk.collection.task import Task
from client_sdk.collection.trust_model import dap_report
from client_sdk.dap.hpke import HpkePrivateKey

from ..dap import auth_token
from ..dap.keys import KeySource, load_keys
from ..errors import DatabaseUnavailableError, InputError
from ..http_session import DeadlineSession
from ..ingest.metrics import ServerMetrics
from ..storage.batches import HelperStatus
from ..storage.catalog import Catalog
from ..storage.leader_state import LeaderStateTable
from ..storage.periodic_worker import PeriodicWorker
from ..storage.store import Store
from .aggregation_driver import AggregationDriver
from .batch_group import BatchGroup
from .batch_scheduler import BatchScheduler
from .helper_client import HelperClient, HelperEndpoint, HelperRefusedError, HelperUnavailableError
from .metrics import LeaderMetrics
from .uploads import create_upload_route
from .vdaf import LeaderVdaf

log = logging.getLogger("twocoins")


class LeaderSecrets(NamedTuple):
    """The leader's private keys, by public key, and its token for the helper."""

    private_keys: dict[str, HpkePrivateKey]
    token: str

    @classmethod
    def load(
        cls,
        collections: Iterable[Collection],
        keys: KeySource | Iterable[KeySource],
        token: str | None,
    ) -> LeaderSecrets:
        """Load `keys` and `token` for DAP `collections`. Raise InputError if one is missing."""
        private_keys = {key.public: key for key in load_keys(keys)}
        for collection in collections:
            if collection.key not in private_keys:
                raise InputError(
                    f"{collection.name} names a helper, so it needs the private key for its `key`; "
                    f"pass --key with the file for which keygen printed {collection.key}"
                )
            if _is_insecure_url(collection.get_helper().url):
                log.warning("%s: the helper token is sent unencrypted; use https", collection.name)
        token = token or os.environ.get(auth_token.TOKEN_VARIABLE)
        return cls(private_keys, auth_token.validate_token(token))


class Leader(PeriodicWorker):
    """Aggregates the served collections that have a helper. Replicas can run concurrently."""

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        secrets: LeaderSecrets,
        metrics: ServerMetrics,
        clock: Callable[[], float],
    ) -> None:
        super().__init__("leader", store)
        self._catalog, self._clock = catalog, clock
        self._private_keys, self._token = secrets
        self._metrics = LeaderMetrics(metrics.registry)
        self.upload_route = create_upload_route(self._private_keys)
        self._collections = {
            served.name: served for served in catalog.served_collections if served.helper
        }
        self._round_locks = {name: threading.Lock() for name in self._collections}
        self._collect_locks = {name: threading.Lock() for name in self._collections}
        self._provisioned_task_ids: set[bytes] = set()
        # The first poll is an hour after the first start.
        with store.begin_transaction("write") as tx:
            for name in sorted(self._collections):
                LeaderStateTable(tx.db).lock_collection(name, clock())

    def run_round(self) -> bool:
        """Run one round for every collection. Return False if any of them is blocked."""
        errors = [self._run_collection(name, force=False) for name in self._collections]
        return not any(errors)

    def has_collection(self, name: str) -> bool:
        return name in self._collections

    def collect_batches(self, name: str) -> str:
        """Close and collect every batch that is large enough. Return the error message, if any."""
        # Callers do not queue: each would hold a server thread for as long as the helper stalls.
        if not self._collect_locks[name].acquire(blocking=False):
            return f"Another `collect` request for {name} is in progress."
        try:
            return self._run_collection(name, force=True)
        finally:
            self._collect_locks[name].release()

    def has_private_key(self, task: Task) -> bool:
        return task.leader_key in self._private_keys

    def check_helper(self, task: Task) -> str:
        """Provision a task's current period, and close no batch. Return the error, if any."""
        with self._connect(task.name) as (scheduler, endpoint):
            try:
                self._provision_task(scheduler, endpoint, scheduler.get_current_group(task))
            except (HelperUnavailableError, HelperRefusedError) as error:
                return str(error)
        return ""

    @contextmanager
    def _connect(self, name: str) -> Iterator[tuple[BatchScheduler, HelperEndpoint]]:
        scheduler = BatchScheduler(self._store, self._catalog, self._collections[name], self._clock)
        with closing(scheduler), DeadlineSession() as session:
            yield scheduler, HelperEndpoint(session, scheduler.helper_url, self._token)

    def _run_collection(self, name: str, *, force: bool) -> str:
        """Run one round for a collection. Return the error that blocks it, if any."""
        with self._round_locks[name], self._connect(name) as (scheduler, endpoint):
            with scheduler.begin_read() as tx:
                _, previous_error = tx.queues.get_helper_status(name)
            try:
                if scheduler.open_due_batches(force=force) or previous_error:
                    self._provisioned_task_ids.clear()
                status = self._aggregate_groups(scheduler, endpoint)
                if status == HelperStatus():  # No group needed the helper.
                    status = self._ping_helper(scheduler, endpoint)
            except DatabaseUnavailableError:
                raise
            except Exception as cause:  # It must reach the gauge and the alert like any outage.
                log.exception("%s: a round of aggregation failed", name)
                message = f"Aggregation failed with {type(cause).__name__}; see the server's log."
                status = HelperStatus(None, message)
            with scheduler.begin_write() as tx:
                tx.state.set_helper_status(name, status, self._clock())
            scheduler.erase_deleted_reports()
        _, error = status
        if error != previous_error:
            log.warning("%s: %s", name, error or "Aggregation has resumed.")
        self._metrics.set_blocked(name, bool(error))
        return error

    def _ping_helper(self, scheduler: BatchScheduler, endpoint: HelperEndpoint) -> HelperStatus:
        """Provision the current task or, if that was done since the last poll, ping the helper."""
        group = scheduler.get_current_group(self._collections[scheduler.name].get_task())
        task = group.wire_task
        try:
            if task.id in self._provisioned_task_ids:
                verify_key = self._get_verify_key(scheduler, task.id)
                HelperClient(endpoint, task, verify_key).is_key_listed()
            else:
                self._provision_task(scheduler, endpoint, group)
        except (HelperUnavailableError, HelperRefusedError) as error:
            return HelperStatus(None, str(error))
        return HelperStatus(self._clock(), "")

    def _aggregate_groups(
        self, scheduler: BatchScheduler, endpoint: HelperEndpoint
    ) -> HelperStatus:
        response_time, error_message = None, ""
        for group in scheduler.list_active_groups():
            try:
                vdaf, client = self._provision_task(scheduler, endpoint, group)
                response_time = self._clock()
                driver = AggregationDriver(scheduler, group, vdaf, client, self._metrics)
                driver.aggregate_reports()
                driver.collect_batches()
            except HelperUnavailableError as error:
                return HelperStatus(response_time, str(error))
            except HelperRefusedError as error:
                is_retired = scheduler.has_retired_key(group.task)
                if not (is_retired and scheduler.is_idle(group)):  # Else no result is delayed.
                    error_message = str(error)
                if is_retired:  # The key may be lost permanently.
                    scheduler.abandon_group(group)
        return HelperStatus(response_time, error_message)

    def _provision_task(
        self, scheduler: BatchScheduler, endpoint: HelperEndpoint, group: BatchGroup
    ) -> tuple[LeaderVdaf, HelperClient]:
        """Verify the helper's task, key and token before any report is spent on it."""
        task = group.wire_task
        if not (private_key := self._private_keys.get(task.leader_key)):
            raise HelperRefusedError(
                f"Waiting reports need the private key of {task.leader_key}; add its --key."
            )
        verify_key = self._get_verify_key(scheduler, task.id)
        client = HelperClient(endpoint, task, verify_key)
        if not client.provision_task():
            timestamp = task.schedule.get_timestamp(group.periods[0])
            report = dap_report.shard_and_encrypt(task, [0] * task.length, timestamp).encode()
            [prepared] = LeaderVdaf(task, private_key, verify_key).prepare_reports([(0, report)])
            client.verify_helper_key(prepared.prepare_init)
        # Pin only now, or a mistyped token would fix a wrong key. But pin before any job: a report
        # that is prepared under two verify keys reveals its measurement to the helper.
        with scheduler.begin_write() as tx:
            verify_key = tx.state.pin_verify_key(task.id, verify_key)
        self._provisioned_task_ids.add(task.id)
        return LeaderVdaf(task, private_key, verify_key), HelperClient(endpoint, task, verify_key)

    def _get_verify_key(self, scheduler: BatchScheduler, task_id: bytes) -> bytes:
        with scheduler.begin_read() as tx:
            pinned_key = tx.state.get_verify_key(task_id)
        return pinned_key or auth_token.derive_verify_key(self._token, task_id)


def _is_insecure_url(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme != "https" and parts.hostname not in ("127.0.0.1", "::1", "localhost")
