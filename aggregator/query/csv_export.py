"""Formats rows as CSV that is safe to open in a spreadsheet."""

import re
from collections.abc import Mapping, Sequence
from types import NoneType

lazy import numpy as np
lazy from msgspec import json

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Booleans become lowercase."""
    if isinstance(value, bool):
        return "true" if value else "false"
    is_formula = isinstance(value, str) and value.lstrip("'").startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell[1:] if cell[:1] == "'" and escape_formula(cell[1:]) == cell else cell


def format_csv(rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> str:
    """Return `rows` as CSV with LF line endings. `columns` is the header if there are no rows."""
    names = rows[0] if rows else columns
    return format_csv_columns({name: [row[name] for row in rows] for name in names})


def format_csv_columns(columns: Mapping[str, Sequence[object]], *, header: bool = True) -> str:
    """Like `format_csv`, for a table that is given as its columns."""
    rows = zip(*map(_format_column, columns.values()), strict=True)
    lines = [",".join(map(_quote_cell, columns))] * header + list(map(",".join, rows))
    return "\n".join([*lines, ""])


def _format_column(values: Sequence[object]) -> list[str]:
    """Format a whole column, which is several times as fast as `csv.writer` on its cells."""
    types = set(map(type, values))
    if types <= {str, bool, NoneType}:
        return list(map({value: _format_cell(value) for value in set(values)}.__getitem__, values))
    if not types <= {int, float, NoneType}:
        return list(map(_format_cell, values))
    # JSON spells a number as `str` does, except for null and numbers that need an exponent.
    cells = json.encode(values).decode()[1:-1].split(",")
    magnitudes = np.abs(np.array(values, float))
    is_plain = (magnitudes == 0) | ((magnitudes >= 1e-4) & (magnitudes < 1e16))
    for index in np.flatnonzero(~is_plain).tolist():
        cells[index] = "" if values[index] is None else str(values[index])
    return cells


def _format_cell(value: object) -> str:
    return "" if value is None else _quote_cell(str(escape_formula(value)))


def _quote_cell(cell: str) -> str:
    return '"{}"'.format(cell.replace('"', '""')) if _NEEDS_QUOTES.search(cell) else cell
