"""Selection of a CSV's answer columns, shared by the readers of true and of noisy answers."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet

from client_sdk import Collection
from client_sdk.privacy.attribute_types import Attribute

from ..attribute_types import parse_bit
from ..attribute_types.names import REVISION
from ..errors import InputError
from .column_names import (
    find_columns,
    find_required_columns,
    get_descriptions,
    normalize_name,
    require_columns,
)
from .columns import MISSING_MARKERS, Column
from .csv_reader import Chunk, CsvReader
from .privacy_parameters import Odds

# Parses yes/no cells. Its p is irrelevant: the real one may depend on the number of columns.
[_YES_NO] = Odds("p", 0.5).build_collection([""]).attributes.values()
_MAX_LISTED_COLUMNS = 20

logger = logging.getLogger("twocoins")


class ColumnSelection:
    """A collection's attributes, or the requested columns, or else every yes/no column.

    In the last case the selection is final only once `read_chunks` is exhausted.
    """

    def __init__(
        self,
        reader: CsvReader,
        collection: Collection | None,
        requested_names: Sequence[str] = (),
        extra_indexes: AbstractSet[int] = frozenset(),
    ) -> None:
        """`extra_indexes` are other columns to read, such as segments."""
        self._reader, self._extra_indexes = reader, extra_indexes
        self.attributes: dict[int, Attribute]  # By column index.
        self._is_inferred = not (collection or requested_names)
        header = reader.header
        if collection:
            names = list(collection.attributes)
            requested = find_required_columns(requested_names, names).values()
            required = [names[index] for index in requested] or names
            available = ["" if i in extra_indexes else name for i, name in enumerate(header)]
            indexes = find_columns(names, available, get_descriptions(collection))
            require_columns(required, indexes, header)
            self._names = {indexes[name]: name for name in required}
            self.attributes = {i: collection.attributes[name] for i, name in self._names.items()}
        else:
            requested = find_required_columns(requested_names, header).values()
            self._names = {
                index: header[index]
                for index in requested or range(len(header))
                if normalize_name(header[index]) not in ("", REVISION)
                and index not in extra_indexes
            }
            self.attributes = dict.fromkeys(self._names, _YES_NO)
        self._answered_indexes: set[int] = set()
        self._excluded_indexes: list[int] = []

    def read_chunks(self) -> Iterator[Chunk]:
        """Yield chunks that hold the current `attributes` and the extra columns."""
        indexes = {*self.attributes, *self._extra_indexes}
        for chunk in self._reader.read_chunks(indexes):
            if self._is_inferred:
                rejected = [i for i in self.attributes if not self._may_be_yes_no(i, chunk[i])]
                # If no column would remain, the first invalid cell gives the better error.
                if len(rejected) < len(self.attributes):
                    self._exclude_columns(rejected)
                    indexes.difference_update(rejected)
            yield chunk

    def finalize_names(self, *, keep_blank_columns: bool) -> dict[int, str]:
        """Return the selected attribute or column names by index, and log the excluded ones."""
        if self._is_inferred and not keep_blank_columns:
            self._exclude_columns([i for i in self.attributes if i not in self._answered_indexes])
        if not self.attributes:
            raise InputError("there is no column of yes/no answers")
        if self._excluded_indexes:
            names = [repr(self._names[index][:40]) for index in sorted(self._excluded_indexes)]
            if len(names) > _MAX_LISTED_COLUMNS:
                names[_MAX_LISTED_COLUMNS:] = [f"and {len(names) - _MAX_LISTED_COLUMNS:,} more"]
            logger.warning(
                "Columns left out, as they are not yes/no answers: %s.", ", ".join(names)
            )
        return {index: self._names[index] for index in self.attributes}

    def _may_be_yes_no(self, index: int, column: Column) -> bool:
        """Reject a column with other integers, or one that begins with other text.

        Other text after a valid answer keeps the column, and is reported as an invalid cell.
        """
        cells = {cell.strip().lower() for cell in column.cells} - MISSING_MARKERS - {""}
        invalid_cells = [cell for cell in cells if parse_bit(cell) is None]
        if len(invalid_cells) < len(cells):
            self._answered_indexes.add(index)
        if any(re.fullmatch(r"[-+]?\d+(\.0*)?", cell) for cell in invalid_cells):
            return False
        return not invalid_cells or index in self._answered_indexes or self._reader.row_count <= 2

    def _exclude_columns(self, indexes: Sequence[int]) -> None:
        self._excluded_indexes += indexes
        for index in indexes:
            del self.attributes[index]


def get_expected_columns(
    collection: Collection | None, requested_names: Sequence[str]
) -> Mapping[str, Attribute]:
    """Return the columns that distinguish the header from a title, and labels from answers."""
    return collection.attributes if collection else dict.fromkeys(requested_names, _YES_NO)
