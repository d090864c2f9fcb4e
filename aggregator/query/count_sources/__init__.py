"""Count sources: the server side of each trust model, for queries and `publish`."""

from collections.abc import Mapping

from client_sdk import Collection

from ...storage.store import Store, Transaction
from .base import AnswerCounts, CountSource
from .dap import DapCountSource
from .local import LocalCountSource

__all__ = [
    "AnswerCounts",
    "CountSource",
    "DapCountSource",
    "LocalCountSource",
    "create_count_source",
]

_SOURCE_TYPES: Mapping[str, type[CountSource]] = frozendict(
    local=LocalCountSource, dap=DapCountSource
)


def create_count_source(
    database: Store | Transaction, revisions: Mapping[str, Collection]
) -> CountSource:
    """Create the count source for a collection's trust model.

    Args:
        database: A store, to read in short transactions, or one transaction, to read a snapshot.
        revisions: The collection's revisions by id, with the current one last.
    """
    current = [*revisions.values()][-1]
    return _SOURCE_TYPES[current.trust_model.name](database, revisions)
