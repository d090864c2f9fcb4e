"""Parses the DAP keys of a collection file: `key` and `[helper]`."""

import re
from binascii import a2b_base64
from collections.abc import Mapping, Sequence

from ..errors import CollectionError
from ..privacy.attribute_types.base import ConfigTable
from ..privacy.labels import MAX_LABEL_LENGTH, is_printable
from ..typing_shim import NamedTuple
from .validation import check_keys, parse_url_host

# The bytes after an HpkeConfig's id: X25519, HKDF-SHA256 and AES-128-GCM, the suite that DAP
# requires, then the length of the public key.
_HPKE_SUITE_PREFIX = bytes.fromhex("0020 0001 0001 0020")
_ENCODED_KEY_LENGTH = 55
DEFAULT_NOISE, GAUSSIAN_NOISE = NOISE_NAMES = ("laplace", "gaussian")


class HelperConfig(NamedTuple):
    """The validated `[helper]` table, and the leader's public key."""

    operator: str  # Shown to end users.
    url: str
    key: str
    leader_key: str  # The top-level `key`.
    split: tuple[str, ...]  # The segments whose values get separate batches.
    task_per_period: bool
    noise: str  # One of NOISE_NAMES.


def parse_helper_config(source: ConfigTable, segment_names: Sequence[str]) -> HelperConfig:
    table = source["helper"]
    if not isinstance(table, Mapping):
        raise CollectionError("`helper` must be a table, with `operator`, `url` and `key`")
    check_keys(table, ("operator", "url", "key", "split", "task_per_period", "noise"), "helper.")
    operator, url, split = table.get("operator"), table.get("url"), table.get("split", [])
    has_valid_length = isinstance(operator, str) and 0 < len(operator.strip()) <= MAX_LABEL_LENGTH
    if not (has_valid_length and is_printable(str(operator))):
        raise CollectionError(
            "`helper.operator` must name who runs the helper, "
            f"in 1 to {MAX_LABEL_LENGTH} characters"
        )
    if not parse_url_host(url):
        raise CollectionError(
            "`helper.url` must be like https://helper.example.org, with no credentials or query"
        )
    if not isinstance(split, list | tuple) or any(name not in segment_names for name in split):
        raise CollectionError('`helper.split` must list names from [segments], such as ["os"]')
    key = parse_public_key("helper.key", table.get("key"))
    leader_key = parse_public_key("key", source.get("key"))
    if leader_key[2:] == key[2:]:  # Ignores the config id.
        raise CollectionError("`key` and `helper.key` are the same; each server needs its own")
    if not isinstance(task_per_period := table.get("task_per_period", False), bool):
        raise CollectionError("`helper.task_per_period` must be true or false, without quotes")
    if (noise := table.get("noise", DEFAULT_NOISE)) not in NOISE_NAMES:
        raise CollectionError(f'`helper.noise` must be "gaussian" or "laplace", not {noise!r}')
    split = tuple(name for name in segment_names if name in split)
    return HelperConfig(
        str(operator), str(url).rstrip("/"), key, leader_key, split, task_per_period, noise
    )


def parse_public_key(key_path: str, text: object) -> str:
    """Validate a base64url HpkeConfig, as `twocoins keygen` prints it, and return it unpadded."""
    if isinstance(text, str) and re.fullmatch(rf"[\w-]{{{_ENCODED_KEY_LENGTH}}}=?", text, re.ASCII):
        key = text[:_ENCODED_KEY_LENGTH]
        config = a2b_base64(key.replace("-", "+").replace("_", "/") + "=")
        if config[1:].startswith(_HPKE_SUITE_PREFIX):
            return key
    raise CollectionError(f"`{key_path}` must be a public key, as `twocoins keygen` prints it last")
