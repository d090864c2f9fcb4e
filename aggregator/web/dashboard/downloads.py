"""CSV downloads, with file names that describe their query."""

import re
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO

from flask import Response, send_file

from ...query.csv_export import format_csv
from ...query.parameters import PeriodRange, Query

_MAX_FILENAME_BYTES = 150
_UNSAFE_CHARACTERS = re.compile(r"[^-.\w\xa0-\U0010ffff]+")


def build_csv_response(
    name_parts: Iterable[str],
    query: Query,
    rows: Sequence[Mapping[str, object]],
    columns: Sequence[str] = (),
) -> Response:
    """Return `rows` as an attachment, named after `name_parts` and then `query`."""
    parts = [*name_parts, *(f"by-{name}" for name in query.by)]
    parts += ["-".join([name, *values]) for name, values in query.where.items()]
    parts.append(_format_range(query.periods))
    if any(query.versus):
        parts.append(f"against-{_format_range(query.versus)}")
    parts += ["-".join(["against", *values]) for values in query.versus_where.values()]
    filename = _UNSAFE_CHARACTERS.sub("_", "-".join(filter(None, parts)))
    filename = filename.encode()[:_MAX_FILENAME_BYTES].decode(errors="ignore")
    content = BytesIO(format_csv(rows, columns).encode())
    response = send_file(content, "text/csv", as_attachment=True, download_name=f"{filename}.csv")
    response.headers["Cache-Control"] = "no-store"
    return response


def _format_range(period_range: PeriodRange) -> str:
    first, last = period_range
    if first == last:
        return first or ""
    return "-".join(f"{key}-{period}" for key, period in (("from", first), ("to", last)) if period)
