"""Provisions the tasks that leaders send, and loads them. The helper has no collection files."""

import json
import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from client_sdk import CollectionError
from client_sdk.collection.task import Task
from client_sdk.dap.codec import encode_base64url
from client_sdk.dap.hpke import HpkePrivateKey, HpkePublicKey
from client_sdk.dap.messages import HpkeBinding

from ..dap import auth_token
from ..dap.problems import DapProblemError
from .authentication import LeaderCredentials
from .store import HelperStore

MAX_DESCRIPTION_BYTES = 256 * 1024

logger = logging.getLogger("twocoins.helper")


class TaskContext(NamedTuple):
    """A provisioned task, with the keys that its requests need."""

    task: Task
    task_number: int
    verify_key: bytes
    task_key: HpkePrivateKey  # The key that the task names.
    # A third-party client may have fetched any key. Later ones win if config ids collide.
    private_keys: list[HpkePrivateKey]


class TaskRegistry:
    """The helper's provisioned tasks. `private_keys` is ordered newest first."""

    def __init__(self, store: HelperStore, private_keys: Sequence[HpkePrivateKey]) -> None:
        self._store, self._private_keys = store, private_keys
        self._get_cached_context = lru_cache(maxsize=64)(self._load_context)  # Tasks are immutable.

    def provision_task(
        self, leader: LeaderCredentials, task_id: bytes, description: bytes, key_check: str | None
    ) -> bool:
        """Store a task and return whether it is new. Idempotent, under any token."""
        task = _parse_task(description)
        if task.id != task_id:
            raise DapProblemError(
                "invalidMessage", "the task id is not the hash of its description"
            )
        if not self._find_private_key(task):
            raise DapProblemError("invalidMessage", "`helper.key` is not a key of this helper")
        _check_authorization(leader, task)
        verify_key = auth_token.derive_verify_key(leader.token, task_id)
        with self._store.begin_transaction("exclusive") as tx:
            record = tx.get_task(task_id)
            _check_verify_key(record.verify_key if record else verify_key, key_check)
            if record:
                return False
            tx.add_task(task_id, json.dumps(task.description), verify_key)
        logger.info(
            "provisioned task %s for %.80a: %d entries",
            encode_base64url(task_id),
            task.name,
            task.length,
        )
        return True

    def get_context(
        self, leader: LeaderCredentials, task_id: bytes, key_check: str | None
    ) -> TaskContext:
        """Return a provisioned task that `leader` is authorized for."""
        context = self._get_cached_context(task_id)
        _check_authorization(leader, context.task)
        _check_verify_key(context.verify_key, key_check)
        return context

    def get_hpke_key(self, task_id: bytes | None) -> HpkePrivateKey:
        """Return the key of a provisioned task, or the newest key if `task_id` is None."""
        if task_id is None:
            return self._private_keys[0]
        return self._get_cached_context(task_id).task_key

    def _load_context(self, task_id: bytes) -> TaskContext:
        with self._store.begin_transaction() as tx:
            record = tx.get_task(task_id)
        if not record:
            raise DapProblemError("unrecognizedTask", "the task is not provisioned on this helper")
        task = Task(json.loads(record.description))
        if not (task_key := self._find_private_key(task)):
            raise DapProblemError("unrecognizedTask", "this helper no longer has the task's key")
        private_keys = [*reversed(self._private_keys), task_key]
        return TaskContext(task, record.number, record.verify_key, task_key, private_keys)

    def _find_private_key(self, task: Task) -> HpkePrivateKey | None:
        return next((key for key in self._private_keys if key.public == task.helper_key), None)


def _parse_task(description: bytes) -> Task:
    try:
        if len(description) > MAX_DESCRIPTION_BYTES:
            raise ValueError(f"it exceeds {MAX_DESCRIPTION_BYTES:,} bytes")
        task = Task(json.loads(description))
        if task.is_template:
            raise ValueError("it is a template; provision the task of each period")
        # Reject an unusable leader key now, before a batch that cannot be collected consumes ids.
        HpkePublicKey(task.leader_key).encrypt(b"", HpkeBinding(b"", task.id))
        return task
    except (CollectionError, ValueError, RecursionError) as error:
        raise DapProblemError(
            "invalidMessage", f"invalid task description: {error!s:.300}"
        ) from None


def _check_authorization(leader: LeaderCredentials, task: Task) -> None:
    if not leader.is_authorized_for(task.leader_key):
        detail = "the authentication token is not valid for this task's `key`"
        raise DapProblemError("unauthorizedRequest", detail, status=403)


def _check_verify_key(verify_key: bytes, key_check: str | None) -> None:
    if key_check not in (None, auth_token.compute_key_check(verify_key)):
        detail = "the task was provisioned under another token; configure it on both servers again"
        raise DapProblemError("unauthorizedRequest", detail, status=409)
