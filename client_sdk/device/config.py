"""Validates the arguments of a `Client`, and turns them into the settings of its devices."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from ..collection.collection import VERSION_SEGMENT, Collection
from ..collection.validation import parse_url_host
from ..crash_sites import CRASH_SITE_ATTRIBUTE
from ..protocol import REPORTS_PATH
from ..runtime.environment import get_state_directory
from ..typing_shim import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ..collection.collection import CollectionSource

    CollectionArgument = Collection | CollectionSource | Sequence[Collection | CollectionSource]


class DeviceConfig(NamedTuple):
    """The immutable settings of one collection's device."""

    collection: Collection
    url: str
    segments: Mapping[str, str]
    path: str  # Of the ledger.
    clock: Callable[[], float] | None
    requires_persistent_state: bool  # Whether to stay off if the state directory is ephemeral.
    allows_timer_uploads: bool
    url_is_loopback: bool


def load_collections(argument: CollectionArgument) -> tuple[Collection, ...]:
    """Load one collection or a list, and check that one `Client` can serve them all."""
    sources = argument if isinstance(argument, list | tuple) else [argument]
    collections = tuple(map(_load_collection, sources))
    if not collections:
        raise ValueError("collection must not be an empty list")
    names = [collection.name.lower() for collection in collections]  # They name files.
    for collection in collections:
        collection.trust_model.check_dependencies()
        if names.count(collection.name.lower()) > 1:
            raise ValueError(f"{collection.name} is in the list twice; pass only its latest file")
        if len(collections) > 1 and not collection.schedule.repeats:
            raise ValueError(f"{collection.name} is asked once, so it needs a Client of its own")
    return collections


def build_device_configs(
    collections: Sequence[Collection],
    url: str,
    segments: Mapping[str, object],
    state_dir: str | os.PathLike[str] | None,
    clock: Callable[[], float] | None,
    allows_timer_uploads: bool,
) -> list[DeviceConfig]:
    if not (host := parse_url_host(url)):
        raise ValueError(
            "url must be like https://t.example.com, with no credentials or query, and any "
            "port from 1 to 65535"
        )
    if not (clock is None or callable(clock)):
        raise TypeError("clock must be a function that returns the time, as time.time does")
    _check_segment_names(collections, segments)
    return [
        DeviceConfig(
            collection,
            url.rstrip("/").removesuffix(REPORTS_PATH),
            collection.match_segments(segments),
            os.path.join(
                get_state_directory(state_dir, collection.name), f"{collection.name}.sqlite"
            ),
            clock,
            requires_persistent_state=state_dir is None and not _is_loopback(host),
            allows_timer_uploads=allows_timer_uploads,
            url_is_loopback=_is_loopback(host),
        )
        for collection in collections
    ]


def list_segment_names(collections: Sequence[Collection]) -> set[str]:
    """Return the names that `segments` may have."""
    names = {name for collection in collections for name in collection.segments}
    if any(CRASH_SITE_ATTRIBUTE in collection.attributes for collection in collections):
        names.add(VERSION_SEGMENT)  # A crash site includes the version.
    return names


def _load_collection(source: Any) -> Collection:
    if isinstance(source, Collection):
        return source
    if not isinstance(source, str | os.PathLike) and not hasattr(source, "open"):
        raise TypeError("collection must be a path, a package resource or a Collection")
    return Collection.load(source)


def _check_segment_names(collections: Sequence[Collection], segments: object) -> None:
    if not isinstance(segments, Mapping):
        raise TypeError('segments must be a dict, such as {"os": sys.platform}')
    known_names = list_segment_names(collections)
    for name in segments:
        if name not in known_names:
            raise ValueError(
                f"{name!r} is not under [segments] in {collections[0].name}; add it there"
            )


def _is_loopback(host: str) -> bool:
    if host.replace(".", "").isdecimal():
        return host.startswith("127.") or host == "0.0.0.0"
    return host in ("localhost", "[::1]") or host.endswith(".localhost")
