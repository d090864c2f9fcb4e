"""The twocoins SDK. It runs inside an app, and randomizes answers on the device."""

# From Python 3.15, a program that needs only `Collection` does not load the device's code.
__lazy_modules__ = [
    f"{__name__}.{module}" for module in ("client", "collection.collection", "device.status")
]

from .client import Client
from .collection.collection import Collection
from .device.status import Status
from .errors import CollectionError

__all__ = ["Client", "Collection", "CollectionError", "Status"]
