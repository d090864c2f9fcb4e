"""Generates the task configuration with which Janus 0.7 acts as a collection's helper."""

import hashlib
from collections.abc import Sequence

from client_sdk.collection.task import MIN_BATCH_SIZE, Task
from client_sdk.dap.codec import encode_base64url
from client_sdk.dap.hpke import HpkePrivateKey, HpkePublicKey
from client_sdk.dap.messages import HpkeConfig
from client_sdk.privacy.aggregate_noise import DiscreteLaplaceNoise

from ..dap import auth_token
from ..errors import InputError

_HEADER = """\
# This file contains the helper's private key. Provision it once: provisioning a task again
# erases its replay protection.
"""
_TASK_TEMPLATE = """\
- task_id: "{task_id}"
  role: Helper
  peer_aggregator_endpoint: "https://aggregator.invalid/"  # A helper never calls it.
  query_type: !FixedSize
    max_batch_size: null
    batch_time_window_size: null
  vdaf: !Prio3SumVec
    bits: 1
    length: {length}
    chunk_length: {chunk_length}
    dp_strategy:
      dp_strategy: PureDpDiscreteLaplace
      # Not the collection's budget. Janus draws noise of scale length/epsilon, here {scale:g}.
      budget:
        epsilon: [{numerator}, {denominator}]
  vdaf_verify_key: "{verify_key}"
  min_batch_size: {min_batch_size}
  max_batch_query_count: 1
  task_expiration: null
  report_expiry_age: null  # Otherwise a report could be replayed after its id expires.
  time_precision: 86400
  tolerable_clock_skew: 86400
  collector_hpke_config: {collector_config}
  aggregator_auth_token_hash: {{type: Bearer, hash: "{token_hash}"}}
  hpke_keys:
  - config: {helper_config}
    private_key: "{private_key}"
"""


def format_tasks_yaml(task: Task, keys: Sequence[HpkePrivateKey], token: str) -> str:
    """Return the input of `janus_cli provision-tasks` for every task of a collection.

    Raises:
        InputError: Janus cannot meet the budget of `task`, or `keys` lacks its helper key.
    """
    if not isinstance(task.noise, DiscreteLaplaceNoise):
        raise InputError(
            f"Janus adds only Laplace noise, and {task.name} needs {task.noise.describe()}; "
            "remove `noise` from [helper] and ship that file, or run `twocoins helper`"
        )
    if task.spans_windows:
        raise InputError(
            f"Janus does not keep the periods of {task.name} in separate batches, so the budget "
            "would not hold; set `task_per_period = true` under [helper] and ship that file"
        )
    key = next((key for key in keys if key.public == task.helper_key), None)
    if not key:
        raise InputError(f"--key is not the private key for `helper.key` of {task.name}")
    period_tasks = task.list_period_tasks()
    return _HEADER + "".join(_format_task(period_task, key, token) for period_task in period_tasks)


def _format_task(task: Task, key: HpkePrivateKey, token: str) -> str:
    numerator, denominator = (task.length / task.noise.scale).as_integer_ratio()
    return _TASK_TEMPLATE.format(
        task_id=encode_base64url(task.id),
        length=task.length,
        chunk_length=task.chunk_length,
        scale=float(task.noise.scale),
        numerator=_encode_big_integer(numerator),
        denominator=_encode_big_integer(denominator),
        verify_key=encode_base64url(auth_token.derive_verify_key(token, task.id)),
        min_batch_size=MIN_BATCH_SIZE,
        collector_config=_format_hpke_config(HpkePublicKey(task.leader_key).config),
        token_hash=encode_base64url(hashlib.sha256(token.encode()).digest()),
        helper_config=_format_hpke_config(key.config),
        private_key=encode_base64url(key.secret),
    )


def _encode_big_integer(number: int) -> list[int]:
    """Return the base-2^32 digits of `number`, least significant first, as Janus expects."""
    return [number >> shift & 0xFFFFFFFF for shift in range(0, number.bit_length(), 32)]


def _format_hpke_config(config: HpkeConfig) -> str:
    suite = "kem_id: X25519HkdfSha256, kdf_id: HkdfSha256, aead_id: Aes128Gcm"
    return f'{{id: {config.id}, {suite}, public_key: "{encode_base64url(config.public_key)}"}}'
