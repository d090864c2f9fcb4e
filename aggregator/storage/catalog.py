"""The registered revisions of each collection, and the compatibility check between them.

Until a name has a report, incompatible revisions may all be registered under it, because an
abandoned draft is indistinguishable from a replica that is still running. The first stored report
decides which of them remain.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from client_sdk import Collection
from client_sdk.collection import compatibility

from ..attribute_types import check_names
from ..errors import CollectionNotFoundError, InputError
from .store import Store, Transaction

# By collection name, then by revision. The most recently served revision is last.
type RevisionsByName = dict[str, dict[str, Collection]]

logger = logging.getLogger("twocoins")


class _CatalogSnapshot(NamedTuple):
    """The stored catalog at one version, resolved against this process's served collections."""

    version: int
    revisions_by_name: RevisionsByName
    conflicting_revisions: dict[str, list[str]]  # By name; excluded from `revisions_by_name`.
    forgotten: list[Collection]  # Served here, removed by `forget`, and still compatible.


class Catalog:
    """A cache of the stored revisions, which other replicas and `forget` may change at any time."""

    def __init__(self, served_collections: Sequence[Collection] = ()) -> None:
        self.served_collections = served_collections
        self._served_by_name: RevisionsByName = defaultdict(dict)
        for collection in served_collections:
            self._served_by_name[collection.name][collection.revision] = collection
        self._parse_cache = {_serialize_definition(c): c for c in served_collections}
        self._snapshot = _CatalogSnapshot(-1, {}, {}, [])

    def register_collections(self, store: Store) -> None:
        """Store the served revisions as the latest ones.

        Raises:
            InputError: A revision is incompatible with another served one, or with stored reports.
            CollectionError: An attribute or segment has a name that is reserved in results.
        """
        for collection in self.served_collections:
            check_names(collection)
        for name, served in self._served_by_name.items():
            if conflict := _describe_conflict(served.values()):
                raise InputError(f"two files named {name} differ in {conflict}; rename one")
        with store.begin_transaction() as tx:  # Parsing is slow, so do it before taking the lock.
            self._load_revisions(tx)
        with store.begin_transaction("exclusive") as tx:
            stored = self._load_revisions(tx)
            for name, served in self._served_by_name.items():
                combined = stored[name] | served
                conflict = _describe_conflict(combined.values())
                if conflict and tx.has_reports(name):
                    remedy = _describe_remedy(name, stored[name].values(), served.values())
                    raise InputError(
                        f"the database holds reports for {name}, and this file changes its "
                        f"{conflict}; {remedy}"
                    )
                # Revisions that are served together keep their stored order.
                latest = [served[revision] for revision in combined if revision in served]
                if [*stored[name].values()][-len(latest) :] != latest:
                    _register_revisions(tx, latest)

    def get_registered_revisions(self, tx: Transaction) -> RevisionsByName:
        """Return the stored revisions. The result is the same object until they change."""
        return self._get_snapshot(tx).revisions_by_name

    def get_visible_revisions(self, tx: Transaction) -> RevisionsByName:
        """Return the stored revisions, plus any served collection that `forget` has removed."""
        return {**self._served_by_name, **self.get_registered_revisions(tx)}

    def get_revisions(self, tx: Transaction, name: str) -> dict[str, Collection]:
        """Return the visible revisions of one collection, or raise CollectionNotFoundError."""
        visible = self.get_visible_revisions(tx)
        if name not in visible:
            hint = f"there is {', '.join(sorted(visible))}" if visible else "there are none"
            raise CollectionNotFoundError(f"no collection is named {name[:80]!r}; {hint}")
        return visible[name]

    @contextmanager
    def guard_write(self, tx: Transaction) -> Iterator[RevisionsByName | None]:
        """Yield the revisions to validate uploads against, then unregister conflicting ones.

        Yields None if the caller must first call `restore_forgotten_revisions`.
        """
        snapshot = self._get_snapshot(tx)
        if snapshot.conflicting_revisions:  # Or two replicas could each store the first report.
            tx.lock_catalog()
            snapshot = self._get_snapshot(tx)
        yield None if snapshot.forgotten else snapshot.revisions_by_name
        for name, revisions in snapshot.conflicting_revisions.items():
            if tx.has_reports(name):
                for revision in revisions:
                    tx.unregister_revision(revision)

    def restore_forgotten_revisions(self, store: Store) -> None:
        """Register again the served revisions that `forget` has removed."""
        with store.begin_transaction("exclusive") as tx:
            _register_revisions(tx, self._get_snapshot(tx).forgotten)

    def _get_snapshot(self, tx: Transaction) -> _CatalogSnapshot:
        snapshot = self._snapshot
        if (version := tx.get_catalog_version()) != snapshot.version:
            snapshot = self._snapshot = self._build_snapshot(self._load_revisions(tx), version)
        return snapshot

    def _build_snapshot(self, stored: RevisionsByName, version: int) -> _CatalogSnapshot:
        snapshot = _CatalogSnapshot(version, {}, {}, [])
        for name, revisions in stored.items():
            compatible = _select_compatible(revisions, self._served_by_name.get(name, {}))
            snapshot.revisions_by_name[name] = compatible
            if conflicting := [revision for revision in revisions if revision not in compatible]:
                snapshot.conflicting_revisions[name] = conflicting
        for collection in self.served_collections:
            registered = snapshot.revisions_by_name.get(collection.name, {})
            if collection.revision in registered:
                continue
            if conflict := _describe_conflict([*registered.values(), collection]):
                logger.warning(
                    "%s is now registered with a different %s; restart with its new file",
                    collection.name,
                    conflict,
                )
            else:
                snapshot.forgotten.append(collection)
        return snapshot

    def _load_revisions(self, tx: Transaction) -> RevisionsByName:
        stored: RevisionsByName = defaultdict(dict)
        for revision, definition in tx.get_definitions().items():
            if definition not in self._parse_cache:
                self._parse_cache[definition] = Collection.from_dict(json.loads(definition))
            collection = self._parse_cache[definition]
            if collection.revision != revision:
                raise InputError(f"stored revision {revision} has been altered")
            stored[collection.name][revision] = collection
        return stored


def _serialize_definition(collection: Collection) -> str:
    return json.dumps(collection.to_dict())


def _register_revisions(tx: Transaction, collections: Iterable[Collection]) -> None:
    for collection in collections:
        definition = _serialize_definition(collection)
        tx.register_revision(collection.name, collection.revision, definition)


def _select_compatible(
    revisions: dict[str, Collection], served: dict[str, Collection]
) -> dict[str, Collection]:
    """Return a compatible subset of `revisions`, preferring `served` and then the latest."""
    if not _describe_conflict(revisions.values()):
        return revisions
    selected = [collection for revision, collection in revisions.items() if revision in served]
    for collection in reversed(revisions.values()):
        if not _describe_conflict([*selected, collection]):
            selected.append(collection)
    return {revision: c for revision, c in revisions.items() if c in selected}


def _describe_remedy(name: str, stored: Iterable[Collection], served: Iterable[Collection]) -> str:
    """Tell the operator how to make the `served` files compatible with the `stored` revisions."""
    stored_spec = reduce(compatibility.merge_specs, (c.compatibility_spec for c in stored))
    remedies = (compatibility.describe_remedy(stored_spec, c.compatibility_spec) for c in served)
    return next(filter(None, remedies), "") or (
        f"use a new name or, if you are still experimenting, run `twocoins forget {name}` and "
        f"delete {name}.sqlite from your device's state directory"
    )


def _describe_conflict(collections: Iterable[Collection]) -> str:
    """Name the settings that prevent pooling `collections`, or return "" if there are none."""
    specs = [collection.compatibility_spec for collection in collections]
    merged_spec = reduce(compatibility.merge_specs, specs)
    conflicts = (compatibility.find_conflicts(merged_spec, spec) for spec in specs)
    return ", ".join(next(filter(None, conflicts), []))
