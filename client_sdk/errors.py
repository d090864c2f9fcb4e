"""The SDK's exceptions."""


class CollectionError(ValueError):
    """A collection file is invalid. The message names the key and the remedy."""


class StateError(Exception):
    """The device's stored state is corrupt or unusable. It never propagates to the host app."""
