"""Detection of a CSV's delimiter and header row, past any title or label rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from client_sdk.privacy.attribute_types import Attribute

from ..attribute_types import get_decoder, parse_bit
from ..errors import InputError
from .column_names import find_columns, normalize_derived_name, normalize_name
from .columns import MISSING_MARKERS

MAX_COLUMN_COUNT = 20_000
_DELIMITERS = ",;\t|"
_MAX_LABEL_ROWS = 2
_AMBIGUOUS_CELLS = MISSING_MARKERS | {"y", "n", ""}  # Either answers or column names.


class CsvRow(NamedTuple):
    """A non-empty row of the sample, as split at one candidate delimiter."""

    delimiter: str
    cells: list[str]
    line_number: int  # Of its last line, from 1.
    is_comment: bool  # It begins with "# ", as comments and numpy's headers do.


def find_header(lines: Sequence[str], expected_columns: Mapping[str, Attribute]) -> CsvRow:
    """Return the row that best matches `expected_columns`, or else the one above the answers."""
    parses = [rows for delimiter in _DELIMITERS if (rows := _parse_rows(lines, delimiter))]
    if not parses:
        is_short = sum(map(len, lines)) < csv.field_size_limit()
        raise InputError("the file is empty" if is_short else "a cell of the first row is too long")
    if expected_columns and (header := _match_header(parses, expected_columns)):
        return header
    # Choose the first delimiter that splits most rows, preferring one that exposes answers.
    rows = max(parses, key=lambda rows: (_get_modal_width(rows) > 1, _find_data(rows) is not None))
    data_index = _find_data(rows)
    preamble = rows[:data_index]
    if not preamble:
        raise InputError(
            f"line {rows[0].line_number} holds answers; add a header that names the columns"
        )
    best_score = max(map(_score_header_shape, preamble))
    candidates = [row for row in preamble if _score_header_shape(row) == best_score]
    if candidates[0].is_comment:
        return candidates[-1]
    # Among equal candidates, an empty line separates a title from the table.
    line_numbers = {row.line_number for row in rows}
    after_gap = [r for r in candidates if data_index and r.line_number - 1 not in line_numbers]
    return after_gap[-1] if after_gap else candidates[0]


def find_last_label_line(
    lines: Sequence[str], header: CsvRow, expected_columns: Mapping[str, Attribute]
) -> int:
    """Return the last line of the header, including the label rows that survey tools add."""
    rows = list(_split_lines(lines[header.line_number :], header.delimiter))
    data_rows = [cells for _, cells in rows[_MAX_LABEL_ROWS:]]
    descriptions = {name: attribute.description for name, attribute in expected_columns.items()}
    indexes = find_columns(expected_columns, header.cells, descriptions)
    attributes = {index: expected_columns[name] for name, index in indexes.items()}
    label_line_count = 0
    for line_number, cells in rows[:_MAX_LABEL_ROWS]:
        if any(parse_bit(cell) is not None or cell.isdigit() for cell in cells):
            break
        if _is_label_row(cells, data_rows, attributes):
            label_line_count = line_number
    return header.line_number + label_line_count


def _match_header(
    parses: Sequence[Sequence[CsvRow]], expected_columns: Mapping[str, Attribute]
) -> CsvRow | None:
    """Return the row that matches the most expected columns, if any matches one."""
    names = {normalize_name(name): name for name in expected_columns}
    descriptions = {normalize_name(a.description): name for name, a in expected_columns.items()}
    descriptions.pop("", None)

    def score_row(row: CsvRow) -> tuple[int, int, bool, int, int]:
        cells = list(map(normalize_name, row.cells))
        by_name = {names[cell] for cell in cells if cell in names}
        by_description = {descriptions[cell] for cell in cells if cell in descriptions}
        derived = map(normalize_derived_name, row.cells)
        matched = by_name | by_description | {names[cell] for cell in derived if cell in names}
        # A title may repeat a description, so names break ties. The width breaks the last: a
        # line that is split at the wrong delimiter may still normalize to one of the names.
        return len(matched), len(by_name), not row.is_comment, -row.line_number, len(row.cells)

    header = max((row for rows in parses for row in rows), key=score_row)
    return header if score_row(header)[0] else None


def _is_label_row(
    cells: Sequence[str], data_rows: Sequence[Sequence[str]], attributes: Mapping[int, Attribute]
) -> bool:
    """Detect the label rows of Qualtrics and SurveyMonkey, or questions above yes/no columns."""
    phrases = []
    for index, cell in enumerate(cells):
        column = {row[index] for row in data_rows if index < len(row)}
        if cell in column:
            continue
        if cell.startswith('{"ImportId"') or cell in ("Response", "Open-Ended Response"):
            return True
        # A respondent's valid answers must not decide whether their row is skipped.
        if attributes and (index not in attributes or _is_valid_answer(attributes[index], cell)):
            continue
        if re.search("[ ?]", cell) and any(parse_bit(other) is not None for other in column):
            phrases.append(cell)
    # A single phrase may be a respondent's "prefer not to say".
    return len(phrases) > 1 or any("?" in phrase for phrase in phrases)


def _is_valid_answer(attribute: Attribute, cell: str) -> bool:
    try:
        get_decoder(attribute).parse_value(cell)
    except ValueError:
        return False
    return True


def _split_lines(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's last line number and its cells."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):  # At the wrong delimiter, a long line exceeds the field size limit.
        for row in reader:
            if len(row) > MAX_COLUMN_COUNT:
                raise InputError(f"line {reader.line_num} has over {MAX_COLUMN_COUNT:,} cells")
            yield reader.line_num, [cell.strip() for cell in row] or [""]


def _parse_rows(lines: Sequence[str], delimiter: str) -> list[CsvRow]:
    return [
        CsvRow(delimiter, [first.removeprefix("# "), *rest], line_number, first.startswith("# "))
        for line_number, (first, *rest) in _split_lines(lines, delimiter)
        if (first or any(rest)) and not first.startswith("sep=")
    ]


def _get_modal_width(rows: Sequence[CsvRow]) -> int:
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _score_header_shape(row: CsvRow) -> tuple[int, bool]:
    return sum(map(bool, row.cells[1:])), not row.is_comment  # An index column is often unnamed.


def _find_data(rows: Sequence[CsvRow]) -> int | None:
    """Return the index of the first data row.

    An ambiguous row counts as data, because a header is printed without randomization.
    """
    width = _get_modal_width(rows)
    table = {
        index: [cell.lower() for cell in row.cells]
        for index, row in enumerate(rows)
        if len(row.cells) >= width and not row.is_comment
    }
    answer_columns = [
        column
        for column in range(width)
        if any(parse_bit(cells[column]) is not None for cells in table.values())
    ]
    # Spreadsheets pad a title with blanks, so it resembles a respondent who answered nothing.
    title_count = next((index for index, row in enumerate(rows) if any(row.cells[1:])), 0)
    for index, cells in table.items():
        has_answer = any(parse_bit(cell) is not None for cell in set(cells) - _AMBIGUOUS_CELLS)
        is_ambiguous = {cells[i] for i in answer_columns or range(width)} <= _AMBIGUOUS_CELLS
        if has_answer or (is_ambiguous and (index >= title_count or 0 in answer_columns)):
            return index
    return None
