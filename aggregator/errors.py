"""Exceptions of the aggregator. Their messages are shown to the user."""


class InputError(ValueError):
    """A query, an input table or a setting is invalid."""


class CollectionNotFoundError(InputError):
    """No collection has the requested name."""


class DatabaseUnavailableError(OSError):
    """The database is unreachable, locked or full. Nothing was stored, and a retry may succeed."""
