"""The order in which a segment's values, and an attribute's rows, are listed."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from operator import attrgetter

from client_sdk.privacy.attribute_types import OTHER

from ..attribute_types.names import POOLED
from ..attribute_types.sketch import UNEXPLAINED
from ..estimation.rows import EstimateRow

type RowKey = Callable[[EstimateRow], float]

_VERSION = re.compile(r"v?(\d+(?:\.\d+)*)(.*)", re.IGNORECASE | re.ASCII)
_PRERELEASE = re.compile(r"[-._]?(dev|a|alpha|b|beta|c|rc|pre|preview)(?![a-z])", re.IGNORECASE)
_RESERVED_VALUES = OTHER, POOLED


def is_version_list(values: Iterable[str]) -> bool:
    """Return whether most of a segment's values are version numbers."""
    matches = [bool(_VERSION.fullmatch(v)) for v in values if v not in _RESERVED_VALUES]
    return 2 * sum(matches) > len(matches)


def sort_segment_values(values: Iterable[str]) -> list[str]:
    """Sort versions oldest first and keep any other list in order. `other` and `pooled` go last."""
    distinct = dict.fromkeys(values)
    listed = [value for value in distinct if value not in _RESERVED_VALUES]
    if is_version_list(listed):
        listed.sort(key=_get_version_key)
    return [*listed, *(value for value in _RESERVED_VALUES if value in distinct)]


def sort_rows(rows: list[EstimateRow], keys: Mapping[str, RowKey]) -> list[EstimateRow]:
    """Within each group, stably sort the rows of each attribute that has a function in `keys`."""
    if not keys:
        return rows
    result: list[EstimateRow] = []
    for (_, name), members in groupby(rows, attrgetter("by", "attribute")):
        result += sorted(members, key=keys.get(name, lambda _: 0))
    return result


def get_detection_key(row: EstimateRow) -> float:
    """Order the detected texts first, with the most frequent first, and keep the others' order."""
    if row.value == UNEXPLAINED:
        return math.inf
    return -(row.estimate or 0) if row.detected else 1


def get_upper_bound_key(row: EstimateRow) -> float:
    """Order the least used labels first, and rows that have no bound last."""
    return math.inf if row.upper_bound is None else row.upper_bound


def _get_version_key(value: str) -> tuple[object, ...]:
    """Order as PEP 440 and SemVer do: 1.9 < 1.11.dev1 < 1.11rc2 < 1.11 < 1.11.post1 < nightly."""
    match = _VERSION.fullmatch(value)
    if not match:
        return (True,)
    release, suffix = list(map(int, match[1].split("."))), match[2].casefold()
    while release and not release[-1]:
        release.pop()
    prerelease = _PRERELEASE.match(suffix)
    phase = 2 if not prerelease else 0 if prerelease[1] == "dev" else 1
    parts = re.split(r"([0-9]+)", suffix.lstrip("-._"))
    return False, release, phase, [int(p) if index % 2 else p for index, p in enumerate(parts)]
