"""A streaming CSV reader for plain or gzipped files. Memory does not grow with the file."""

import csv
import gzip
import io
import logging
import os
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from client_sdk.privacy.attribute_types import Attribute

from ..errors import InputError
from ..formatting import format_count
from .columns import Column, encode_low_cardinality, load_uint64_words
from .csv_header import MAX_COLUMN_COUNT, find_header, find_last_label_line

type Chunk = dict[int, Column]  # By index in the header.
type ProgressCallback = Callable[[float], object]  # Receives the completed fraction of a job.

_SAMPLE_LINE_COUNT = 100
_BLOCK_SIZE = 1 << 20
_COLUMNS_PER_BLOCK = 32
_MAX_KEY_BYTES = 32  # Cells up to this length are compared as integers.
_MAX_ROW_LENGTH = 1 << 22

logger = logging.getLogger("twocoins")


@contextmanager
def open_csv(
    path: str | os.PathLike[str],
    expected_columns: Mapping[str, Attribute],
    progress: ProgressCallback | None = None,
) -> Iterator[CsvReader]:
    """Open `path`, or standard input for "-". `expected_columns` identify the header row."""
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            raw = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
            size = os.path.getsize(path) if path != "-" and raw.seekable() else 0
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            text = io.TextIOWrapper(stream, "utf-8-sig")
            stack.callback(text.detach)
            yield CsvReader(
                text, expected_columns, lambda: progress and size and progress(raw.tell() / size)
            )
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text; save it as CSV in UTF-8") from None
    except EOFError, zlib.error, gzip.BadGzipFile:
        raise InputError(f"{path}: the gzip file is corrupt or truncated") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class CsvReader:
    """Detects the header on construction, then yields the rows as chunks of columns."""

    def __init__(
        self,
        text: TextIO,
        expected_columns: Mapping[str, Attribute],
        on_chunk: Callable[[], object],
    ) -> None:
        self._text, self._on_chunk = text, on_chunk
        sample, sample_length = [], 0
        for line in islice(self._read_lines(), _SAMPLE_LINE_COUNT):
            sample.append(line)
            if (sample_length := sample_length + len(line)) > _MAX_ROW_LENGTH:
                break
        if any("\0" in line for line in sample):
            raise InputError("this is not UTF-8 text; save it as CSV in UTF-8")
        header = find_header(sample, expected_columns)
        self._delimiter, self.header = header.delimiter, header.cells
        self._line_number = find_last_label_line(sample, header, expected_columns)
        if self._line_number > header.line_number:
            logger.warning("The rows start below line %d, which holds labels.", self._line_number)
        self._buffered = "".join(sample[self._line_number :])
        self.row_count = 0

    def read_chunks(self, column_indexes: Collection[int]) -> Iterator[Chunk]:
        """Yield the columns at `column_indexes`, from which the caller may remove between chunks.

        A row of blanks counts as a row, so that the row count is independent of the answers. In
        a one-column file, so does an empty line.
        """
        # Freeing one large allocation raises glibc's mmap threshold, so that each block reuses
        # the previous block's memory. Faulting in new pages would double the reading time.
        np.empty(16 * _BLOCK_SIZE, np.uint8)
        # Each column of a block has a fixed cost, so a wide file gets longer blocks.
        block_size = _BLOCK_SIZE * min(len(column_indexes) // _COLUMNS_PER_BLOCK + 1, 4)
        while block := self._buffered + self._text.read(block_size) + next(self._read_lines(), ""):
            self._buffered = ""
            chunk = self._parse_simple_block(block, column_indexes)
            yield self._parse_block(block, column_indexes) if chunk is None else chunk
            self._on_chunk()
        if not self.row_count:
            raise InputError("there are no rows below the header")

    def _read_lines(self) -> Iterator[str]:
        while line := self._text.readline(_MAX_ROW_LENGTH):
            if len(line) == _MAX_ROW_LENGTH:
                raise InputError(f"a line is over {_MAX_ROW_LENGTH >> 20} MB long")
            yield line

    def _read_continuation_lines(self) -> Iterator[str]:
        """Yield the lines after a block that a multi-line quoted cell extends into."""
        length = 0
        for line in self._read_lines():
            if (length := length + len(line)) > _MAX_ROW_LENGTH:
                limit = f"{_MAX_ROW_LENGTH >> 20} MB"
                raise InputError(f"the row at line {self._line_number + 1} is over {limit} long")
            yield line
        raise InputError(
            f"line {self._line_number + 1} opens a quote that is never closed; close it"
        )

    def _parse_block(self, block: str, column_indexes: Collection[int]) -> Chunk:
        """Parse any block with the csv module."""
        lines = io.StringIO(block).readlines()
        source = chain(lines, self._read_continuation_lines())
        reader = csv.reader(source, delimiter=self._delimiter, skipinitialspace=True)
        width, start = len(self.header), self._line_number
        named_width = max(index for index, name in enumerate(self.header) if name) + 1
        rows, line_numbers = [], []
        while reader.line_num < len(lines):
            try:
                row = next(reader) or [""]
            except csv.Error:
                raise InputError(
                    f"line {self._line_number + 1} has a cell of over {csv.field_size_limit():,} "
                    "characters, or opens a quote that is never closed"
                ) from None
            self._line_number = start + reader.line_num
            if named_width <= len(row) <= MAX_COLUMN_COUNT and not "".join(row[width:]).strip():
                rows.append(row)
                line_numbers.append(self._line_number)
            elif len(row) > MAX_COLUMN_COUNT or "".join(row).strip():
                cells = f"{format_count(len(row), 'cell')} where the header has {named_width}"
                raise InputError(f"line {self._line_number} has {cells}; correct or remove it")
        columns = {
            index: Column.from_strings(self.header[index], [row[index] for row in rows])
            for index in column_indexes
        }
        return self._attach_line_numbers(columns, line_numbers)

    def _parse_simple_block(self, block: str, column_indexes: Collection[int]) -> Chunk | None:
        """The vectorized fast path. Return None for ragged rows or cells that need unescaping."""
        buffer = block.encode() + (b"\n" * (block[-1] != "\n") + bytes(_MAX_KEY_BYTES + 8))
        data, width = np.frombuffer(buffer, np.uint8), len(self.header)
        is_newline = data == ord("\n")
        separators = np.flatnonzero(is_newline | (data == ord(self._delimiter)))
        row_count = int(np.count_nonzero(is_newline))
        row_ends = separators[width - 1 :: width]
        if len(separators) != row_count * width or not is_newline[row_ends].all():
            return None
        # `starts` and `ends` are indexed by column, then by row.
        ends = separators.reshape(row_count, width).T.astype(np.int32, order="C")
        starts = np.empty_like(ends)
        starts[0, 0], starts[0, 1:] = 0, ends[-1, :-1] + 1
        np.add(ends[:-1], 1, out=starts[1:])
        if b'"' in buffer:
            is_quote = data == ord('"')
            is_quoted = is_quote.take(starts) & is_quote.take(ends - 1) & (ends - starts > 1)
            if width == 1 or 2 * np.count_nonzero(is_quoted) != np.count_nonzero(is_quote):
                return None
            starts += is_quoted
            ends -= is_quoted
        line_numbers = np.arange(self._line_number + 1, self._line_number + 1 + row_count)
        self._line_number += row_count
        columns = {
            index: _extract_column(self.header[index], buffer, starts[index], ends[index])
            for index in column_indexes
        }
        return self._attach_line_numbers(columns, line_numbers)

    def _attach_line_numbers(
        self, columns: Chunk, line_numbers: Sequence[int] | NDArray[np.int64]
    ) -> Chunk:
        self.row_count += len(line_numbers)

        def describe_row(row: int) -> str:
            return f"line {line_numbers[row]}"

        return {i: column._replace(describe_row=describe_row) for i, column in columns.items()}


def _extract_column(
    name: str, buffer: bytes, starts: NDArray[np.int32], ends: NDArray[np.int32]
) -> Column:
    """Encode the cells between `starts` and `ends`. `buffer` is padded for whole-word reads."""
    lengths = ends - starts
    max_length = int(lengths.max(initial=0))
    keys: Sequence[NDArray[Any]]
    if max_length <= _MAX_KEY_BYTES:
        if max_length <= 1:  # An empty cell's key is its separator, which no cell contains.
            keys = [np.frombuffer(buffer, np.uint8).take(starts)]
        else:
            keys = list(load_uint64_words(buffer, starts, lengths, max_length).T)
        if encoded := encode_low_cardinality(keys):
            first_rows, indexes = encoded
            cells = [buffer[starts[row] : ends[row]].decode() for row in first_rows]
            return Column(name, cells, indexes)
    spans = zip(starts.tolist(), ends.tolist(), strict=True)
    return Column.from_strings(name, [buffer[start:end].decode() for start, end in spans])
