"""Reads the true answers of a population of devices from a table or a CSV."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from client_sdk import Collection
from client_sdk.privacy.attribute_types import OTHER, Attribute

from ..attribute_types import check_names, get_decoder
from ..errors import InputError
from ..noise.vectorized import Array, Mask
from .column_names import find_columns, get_descriptions
from .columns import MISSING_MARKERS, Column, read_table_columns
from .csv_reader import ProgressCallback, open_csv
from .privacy_parameters import Odds, Privacy
from .selection import ColumnSelection, get_expected_columns

# "no" treats a blank as a device that recorded nothing. "skip" leaves it unanswered.
type BlankPolicy = Literal["no", "skip"]

logger = logging.getLogger("twocoins")


@dataclass(frozen=True)
class Population:
    """The true answers and segment values of a set of devices. Arrays have one entry per device."""

    collection: Collection
    codes: dict[str, Array]  # Encoded answers, by attribute.
    values: dict[str, dict[int, object]]  # By attribute, a true value for each code in use.
    segments: dict[str, Array] = field(default_factory=dict)
    blanks: dict[str, Mask] = field(default_factory=dict)  # Only for attributes with blanks.

    def __len__(self) -> int:
        return len(next(iter(self.codes.values())))

    def get_answers(self, device: int) -> dict[str, object]:
        """Return the values that the device at index `device` records."""
        values = {name: self.values[name][int(codes[device])] for name, codes in self.codes.items()}
        return {name: value for name, value in values.items() if value is not None}

    def get_segments(self, device: int) -> dict[str, str]:
        """Return the segment values of the device at index `device`."""
        return {name: values[device] for name, values in self.segments.items()}


def from_table(collection: Collection, table: Any) -> Population:
    """Read true answers from a table. A blank counts as nothing recorded.

    Args:
        collection: Gives the attributes and segments to read.
        table: A dict of arrays or a pandas DataFrame, with one row per device.

    Returns:
        The population, for `simulate`.

    Raises:
        InputError: An attribute has no column, or a cell is invalid.
    """
    check_names(collection)
    descriptions = get_descriptions(collection)
    columns = read_table_columns(table, collection.attributes, collection.segments, descriptions)
    answers = {name: _AnswerReader(attribute) for name, attribute in collection.attributes.items()}
    segments = {n: _SegmentReader(collection, n) for n in collection.segments if n in columns}
    for name, reader in (answers | segments).items():
        reader.add_chunk(columns[name])
    return _build_population(collection, answers, segments)


def from_csv(
    path: str | os.PathLike[str],
    privacy: Privacy,
    columns: Sequence[str] = (),
    progress: ProgressCallback | None = None,
    *,
    blank: BlankPolicy | None = "no",
) -> Population:
    """Read true answers from a CSV with one row per device.

    Args:
        path: A plain or gzipped UTF-8 file, or "-" for standard input.
        privacy: A collection, or `Odds` for a file of yes/no answers.
        columns: With `Odds`, the columns to read. The default is every yes/no column.
        progress: Called with the completed fraction.
        blank: The meaning of a blank answer, or None to reject a file that has one.

    Returns:
        The population, for `simulate`.

    Raises:
        InputError: The file is malformed, an attribute has no column, or a cell is invalid.
    """
    collection = None if isinstance(privacy, Odds) else privacy
    if collection and columns:
        raise InputError("a collection file already names its columns; drop --column")
    if collection:
        check_names(collection)
    with open_csv(path, get_expected_columns(collection, columns), progress) as reader:
        segments = _find_segment_columns(collection, reader.header) if collection else {}
        selection = ColumnSelection(reader, collection, columns, segments.keys())
        answers = {i: _AnswerReader(attribute) for i, attribute in selection.attributes.items()}
        for chunk in selection.read_chunks():
            for index in selection.attributes:
                answers[index].add_chunk(chunk[index])
            for index, segment in segments.items():
                segment.add_chunk(chunk[index])
        # If a blank is a no, dropping a blank column would reveal that nobody answered yes.
        indexes = selection.finalize_names(keep_blank_columns=blank == "no")
        blank_locations = filter(None, (answers[index].first_blank for index in indexes))
        if not blank and (location := next(blank_locations, "")):
            raise InputError(
                f"{location} is blank; say what a blank means. With --blank no it is a no (for "
                "other types, the default), and is randomized like any answer. With --blank skip "
                "it is no answer and stays blank, which shows who left a blank"
            )
        collection = (
            privacy.build_collection(indexes.values()) if isinstance(privacy, Odds) else privacy
        )
    named_answers = {n: answers[i] for n, i in zip(collection.attributes, indexes, strict=True)}
    return _build_population(collection, named_answers, {s.name: s for s in segments.values()})


class _AnswerReader:
    """Accumulates one attribute's encoded true answers, chunk by chunk."""

    def __init__(self, attribute: Attribute) -> None:
        self._attribute, self._decoder = attribute, get_decoder(attribute)
        self.chunks: list[Array] = []
        self.blank_chunks: list[Mask] = []
        self.values: dict[int, object] = {}
        self.first_blank = ""
        self.has_unlisted_value = False

    def add_chunk(self, column: Column) -> None:
        default, default_code = self._attribute.default, self._attribute.default_code
        codes, is_blank = list(range(len(column.cells))), np.zeros(len(column.cells), bool)
        for index, parsed in column.parse_cells(self._parse_cell):
            codes[index], value = parsed or (default_code, default)
            self.values[codes[index]] = value
            # For an attribute without a default, a blank unambiguously means "no value".
            is_blank[index] = parsed is None and default is not None
            if parsed and not self._decoder.is_listed(value):
                self.has_unlisted_value = True
        if is_blank.any():
            self.first_blank = self.first_blank or column.locate_cell(int(is_blank.argmax()))
            self.blank_chunks.append(is_blank.take(column.indexes))
        else:
            self.blank_chunks.append(np.zeros(len(column.indexes), bool))
        if codes == list(range(len(codes))):
            self.chunks.append(column.indexes.astype(np.min_scalar_type(len(codes)), copy=False))
        else:
            self.chunks.append(np.array(codes, np.min_scalar_type(max(codes))).take(column.indexes))

    def _parse_cell(self, cell: str) -> tuple[int, object]:
        value = self._decoder.parse_value(cell)
        if cell.lower() in MISSING_MARKERS and not self._decoder.is_listed(value):
            raise ValueError("is blank")  # An unlisted "NA" is a blank, not "other".
        return self._attribute.encode_value(value), value


class _SegmentReader:
    """Accumulates one segment's values, matched as the SDK matches them."""

    def __init__(self, collection: Collection, name: str) -> None:
        self._collection, self.name = collection, name
        self.chunks: list[Array] = []
        self.has_unlisted_value = False

    def add_chunk(self, column: Column) -> None:
        values = np.full(len(column.cells), OTHER, object)
        for index, cell in column.parse_cells(str):
            values[index] = self._collection.match_segment_value(self.name, cell)
            if cell and values[index] == OTHER and cell.casefold() != OTHER:
                self.has_unlisted_value = True
        self.chunks.append(values.take(column.indexes))


def _find_segment_columns(
    collection: Collection, header: Sequence[str]
) -> dict[int, _SegmentReader]:
    # Segments are copied without randomization, so attributes take precedence in matching.
    names = [*collection.attributes, *collection.segments]
    indexes = find_columns(names, header, get_descriptions(collection))
    return {indexes[n]: _SegmentReader(collection, n) for n in collection.segments if n in indexes}


def _build_population(
    collection: Collection, answers: dict[str, _AnswerReader], segments: dict[str, _SegmentReader]
) -> Population:
    for name, reader in (answers | segments).items():
        if reader.has_unlisted_value:  # Omit the count: it would be a statistic of true answers.
            logger.warning('Unlisted values in %r are taken as "%s".', name, OTHER)
    return Population(
        collection,
        {name: _concatenate_chunks(reader.chunks) for name, reader in answers.items()},
        {name: reader.values for name, reader in answers.items()},
        {name: _concatenate_chunks(reader.chunks) for name, reader in segments.items()},
        {n: _concatenate_chunks(r.blank_chunks) for n, r in answers.items() if r.first_blank},
    )


def _concatenate_chunks(chunks: list[Array]) -> Array:
    return np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
