"""One stored collection: its revisions, and the attributes and segments that they define."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property

from client_sdk.privacy.attribute_types import Attribute

from ..attribute_types import count_rows
from ..storage.catalog import Catalog
from ..storage.store import Store
from .cell_table import get_column_value
from .count_sources import create_count_source
from .ordering import sort_segment_values


class CollectionData:
    """The schema of the current revision and of every revision that has messages."""

    def __init__(self, store: Store, catalog: Catalog, name: str) -> None:
        with store.begin_transaction() as tx:
            self.revisions = catalog.get_revisions(tx, name)
            self.source = create_count_source(store, self.revisions)
            self.source.load_totals(tx)
        self.current, self.schedule = self.source.current, self.source.current.schedule
        self.parse_period: Callable[[str], int] = cache(self.schedule.parse_period)

        used_revisions = {self.current.revision} | {
            cell.revision
            for headcounts in (False, True)
            for cell in self.source.get_cell_table(headcounts=headcounts).combinations
        }
        # Retired attributes and segments follow the current ones.
        self.attributes: dict[str, Attribute] = {}
        self.segments: dict[str, list[str]] = {}
        for collection in reversed(self.revisions.values()):
            if collection.revision in used_revisions:
                for key, attribute in collection.attributes.items():
                    # A list may have grown while a replica still serves the shorter one.
                    newer = self.attributes.get(key, attribute)
                    self.attributes[key] = max(newer, attribute, key=count_rows)
                for key, values in collection.segments.items():
                    self.segments.setdefault(key, []).extend(values)
        for key, listed in self.segments.items():
            self.segments[key] = sort_segment_values(listed + self._find_unlisted_values(key))

    @cached_property
    def splittable_segments(self) -> dict[str, Sequence[str]]:
        """The segments by which answers can be split, and the values that a result can have."""
        return {
            name: [*values, *self.source.mixed_values]
            for name, values in self.segments.items()
            if self.source.can_split(name)
        }

    def is_segment(self, name: str) -> bool:
        """Return whether `name` is a segment now. It may once have been an attribute."""
        return name in self.current.segments or name not in self.attributes

    def find_revisions(self, name: str) -> frozenset[str]:
        """Return the revisions whose reports hold `name`. A missing segment counts as `other`."""
        is_segment = self.is_segment(name)
        return frozenset(r for r, c in self.revisions.items() if is_segment or name in c.attributes)

    def _find_unlisted_values(self, segment: str) -> list[str]:
        """Return the reported values, if a revision without reports lists any further ones."""
        known = {value for c in self.revisions.values() for value in c.segments.get(segment, ())}
        if known.issubset(self.segments[segment]):
            return []
        cells = self.source.get_cell_table([segment]).combinations
        return sorted({get_column_value(cell, segment) for cell in cells})
