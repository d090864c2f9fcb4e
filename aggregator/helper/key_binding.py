"""Binds each helper key to exactly one database, which holds the key's replay protection.

A key that served with one database and then started with an empty one would aggregate the same
reports again, under independent noise. A database therefore accepts a key only if it already lists
the key, or if the key file still has the unused marker that `twocoins keygen` wrote.
"""

import json
import os
from collections.abc import Sequence

from client_sdk.dap.hpke import HpkePrivateKey

from ..dap import keys
from ..errors import DatabaseUnavailableError, InputError
from .store import HelperStore, HelperTransaction

_REMEDY = (
    "A key that has served, or a copy of a key, starts only with the database that it first "
    "served with, or reports could be aggregated twice. Pass that database as --db. If it is "
    "lost, create a new key with `twocoins keygen`. If no helper has ever aggregated a report "
    "with this key, run `twocoins keygen --mark-unused` on it"
)


def open_bound_store(
    location: str | os.PathLike[str], key_sources: Sequence[keys.KeySource]
) -> HelperStore:
    """Open the database at `location` and bind the unused keys of `key_sources` to it.

    A key that is passed as an object has no file to check, and counts as unused.

    Raises:
        InputError: A key may have served with another database, or its file is read-only.
        DatabaseUnavailableError: The database cannot be opened.
    """
    may_create = all(map(_is_unused, key_sources))
    try:
        store = HelperStore(location, create=may_create)
    except DatabaseUnavailableError as error:
        if may_create:
            raise
        raise DatabaseUnavailableError(f"{error}. {_REMEDY}") from error
    public_keys = [key.public for key in keys.load_keys(key_sources)]
    with store.begin_transaction("exclusive") as tx:
        bound_keys = tx.get_public_keys() or _get_version_1_keys(tx, set(public_keys))
        for source, public_key in zip(key_sources, public_keys, strict=True):
            if public_key not in bound_keys and not _is_unused(source):
                raise InputError(f"the database does not belong to the key {source}. {_REMEDY}")
        for public_key in {*public_keys, *bound_keys}:
            tx.add_public_key(public_key)
        # Before the commit: a crash in between costs an unused key, never a second binding.
        for source in key_sources:
            if not isinstance(source, HpkePrivateKey):
                keys.mark_used(source)
    return store


def _is_unused(source: keys.KeySource) -> bool:
    return isinstance(source, HpkePrivateKey) or keys.has_unused_marker(source)


def _get_version_1_keys(tx: HelperTransaction, public_keys: set[str]) -> set[str]:
    """Infer the keys of a database from schema version 1, which did not list them.

    If a stored task names one of `public_keys`, this is the helper's database, and the other keys
    are its rotated keys, which may have no task yet.
    """
    task_keys = {json.loads(text)["helper_key"] for text in tx.get_task_descriptions()}
    return task_keys | public_keys if task_keys & public_keys else set()
