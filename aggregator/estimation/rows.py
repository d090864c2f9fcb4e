"""The result rows. The OpenAPI document's schemas are generated from these types."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import inf
from operator import attrgetter, itemgetter
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, defstruct
from msgspec.structs import astuple

from ..inference.intervals import Booleans, Floats, Integers

# Plain assignments, not `type` statements: msgspec would give each alias a schema of its own.
Count = Annotated[int, Meta(ge=0)]
Value = Annotated[
    bool | str,
    Meta(description="true, a label, a bucket, a candidate, or a summary such as mean or p50."),
]
Provisional = Annotated[bool, Meta(description="Many of a period's reports have yet to arrive.")]
Suspect = Annotated[bool, Meta(description="Honest devices could not have produced the counts.")]
Partial = Annotated[bool, Meta(description="`starts` or `ends` falls inside a period.")]
PartlyPooled = Annotated[
    bool, Meta(description="With a helper: some of this segment's reports are under `pooled`.")
]
Incomplete = Annotated[
    bool, Meta(description="With a helper: over 5% of a period's reports were never aggregated.")
]
Verdict = Literal[
    "higher",
    "lower",
    "no clear change",
    "too few reports",
    "no reports",
    "not comparable",
    "partial period",
]


class AttributeEstimates(NamedTuple):
    """The estimates of one attribute or segment, as arrays by [group, value]."""

    attribute: str
    values: Sequence[object]
    reports: Integers
    devices: Floats
    estimate: Floats
    unbiased: Floats
    stderr: Floats
    low: Floats
    high: Floats
    suspect: Booleans
    misfit: Booleans
    noise: Floats
    upper_bound: Floats
    detected: Booleans | None = None  # Only a text has it.


class GroupMetadata(NamedTuple):
    """What is common to all of an attribute's rows in one group."""

    provisional: bool = False
    partial: bool = False
    partly_pooled: bool = False
    incomplete: bool = False
    periods: range = range(0)
    revisions: frozenset[str] = frozenset()


class EstimateColumns(Struct):
    """An estimate, plus a string for each `by` column. Without reports its values are null."""

    attribute: str
    value: Value
    reports: Count
    devices: Annotated[Count, Meta(description="The returning devices that the reports represent.")]
    estimate: Annotated[
        float | None,
        Meta(description="Clipped to the possible range. With `max_events`, in devices."),
    ]
    unbiased: Annotated[float | None, Meta(description="Not clipped. Null for a quantile.")]
    stderr: float | None
    low: Annotated[float | None, Meta(description="For a quantile, null is an open end.")]
    high: float | None
    provisional: Provisional
    suspect: Suspect
    partial: Partial
    partly_pooled: PartlyPooled
    incomplete: Incomplete
    detected: Annotated[
        bool | None, Meta(description="For a text: it is significant among all the candidates.")
    ]
    upper_bound: Annotated[
        float | None, Meta(description="For a label: `high`, plus an allowance for `(truncated)`.")
    ]


class EstimateRow(EstimateColumns, gc=False):
    """An estimate with the fields that the API omits."""

    by: Mapping[str, str]
    periods: range  # The numbers of the first to the last period that it pools.
    revisions: frozenset[str]  # Those that have reports in its group and ask its attribute.
    noise: float  # The standard error at the worst-case rate, as a fraction of the row's span.
    misfit: bool  # The whole interval was outside the span.


class ComparisonColumns(Struct):
    """The difference between two estimates, plus a string for each `by` column."""

    attribute: str
    value: Value
    reports: Count
    estimate: float | None
    versus_reports: Count
    versus_estimate: float | None
    difference: float | None
    low: float | None
    high: float | None
    verdict: Verdict
    provisional: Provisional
    suspect: Suspect
    partial: Partial
    partly_pooled: PartlyPooled
    incomplete: Incomplete
    p_value: Annotated[float | None, Meta(description="Two-sided, for this row alone.")]


class ComparisonRow(ComparisonColumns):
    """A comparison with the fields that the API omits."""

    by: Mapping[str, str]
    periods: range  # The numbers of the first to the last period of either side.
    noise: float  # The larger of the two sides'.


class DevicesColumns(Struct):
    """One period's device counts, plus a string for each `by` column."""

    period: str
    reports: Count
    devices: Annotated[Count, Meta(description="Devices that ran again after it, and reported.")]
    low: float
    high: float
    active: Annotated[Count | None, Meta(description="With `headcount`: all active devices.")]
    active_low: float | None
    active_high: float | None
    heard: Annotated[float | None, Meta(description="The proportion that estimates represent.")]
    waiting: Annotated[Count | None, Meta(description="With a helper: reports not yet aggregated.")]
    late: Annotated[Count | None, Meta(description="With a helper: reports that came too late.")]
    provisional: Provisional
    partial: Partial
    counted: Annotated[Count, Meta(description="The reports that this row's estimates use.")]
    pooled: Annotated[Count, Meta(description="With a helper: reports counted under `pooled`.")]
    undercounted: Annotated[bool, Meta(description="The period has more reports than headcounts.")]


class DeviceCountRow(DevicesColumns):
    """Device counts with their group."""

    by: Mapping[str, str]


class Joint(Struct):
    """The proportion of the crosstab's `unit` for which the two attributes are `a` and `b`."""

    a: bool
    b: bool
    estimate: float | None = None
    unbiased: float | None = None
    stderr: float | None = None
    low: float | None = None
    high: float | None = None


class Conditional(Struct):
    """The rate of `attribute` where `given` is `given_value`."""

    attribute: str
    given: str
    given_value: bool
    estimate: float | None = None
    low: float | None = None
    high: float | None = None


class Crosstab(Struct):
    """The joint and conditional rates of the yes/no attributes `a` and `b`."""

    a: str
    b: str
    reports: Count
    devices: Count
    joint: list[Joint]
    conditional: list[Conditional]
    provisional: Provisional = False
    suspect: Suspect = False
    partial: Partial = False
    unit: Literal["devices", "runs", "pairs of runs"] = "devices"
    meaning: Annotated[str, Meta(description="What a joint rate is a proportion of.")] = ""


ESTIMATE_COLUMNS = EstimateColumns.__struct_fields__
_COLUMNS_BY_TYPE: dict[type, tuple[str, ...]] = {
    EstimateRow: ESTIMATE_COLUMNS,
    ComparisonRow: ComparisonColumns.__struct_fields__,
    DeviceCountRow: DevicesColumns.__struct_fields__,
}


def build_estimate_rows(
    estimates: Sequence[AttributeEstimates],
    labels: Sequence[Mapping[str, str]] = ({},),
    metadata: Sequence[Sequence[GroupMetadata]] = (),
) -> list[EstimateRow]:
    """Convert arrays to rows, in order of group.

    Args:
        estimates: The estimates of each attribute.
        labels: The `by` columns of each group.
        metadata: By [attribute][group]. By default no flag is set.
    """
    if not estimates:
        return []
    attributes = [estimate.attribute for estimate in estimates for _ in estimate.values]
    values = [value for estimate in estimates for value in estimate.values]
    # Convert whole columns, since there may be a million rows.
    estimates = [
        e._replace(detected=np.full(e.estimate.shape, None)) if e.detected is None else e
        for e in estimates
    ]
    arrays = {
        field: np.hstack([getattr(estimate, field) for estimate in estimates]).ravel()
        for field in AttributeEstimates._fields[2:]
    }
    for field in ("estimate", "unbiased", "stderr", "low", "high", "upper_bound"):
        is_defined = (arrays["reports"] > 0) & ~np.isnan(arrays[field])
        arrays[field] = np.where(is_defined, arrays[field], np.array(None))
    arrays["devices"] = np.rint(arrays["devices"]).astype(np.int64)
    arrays["noise"] = np.where(np.isnan(arrays["noise"]), np.inf, arrays["noise"])
    metadata = metadata or [[GroupMetadata()] * len(labels)] * len(estimates)
    flat_metadata = [item for group in zip(*metadata, strict=True) for item in group]
    row_counts = [len(estimate.values) for estimate in estimates] * len(labels)
    for index, field in enumerate(GroupMetadata._fields):
        array = np.fromiter(map(itemgetter(index), flat_metadata), object, len(flat_metadata))
        arrays[field] = array.repeat(row_counts)
    columns = {field: array.tolist() for field, array in arrays.items()}
    columns |= {"attribute": attributes * len(labels), "value": values * len(labels)}
    columns["by"] = [label for label in labels for _ in values]
    return list(
        map(EstimateRow, *map(columns.__getitem__, EstimateRow.__struct_fields__), strict=True)
    )


def flatten_row(row: EstimateRow | ComparisonRow | DeviceCountRow) -> dict[str, Any]:
    """Return a row in the format of the API and CSV files: its `by` columns, then the others."""
    names = _get_cached_column_names(type(row), *row.by)
    columns = dict(zip(names, (*row.by.values(), *astuple(row)), strict=False))
    if row.low == -inf or row.high == inf:  # The open end of a quantile's interval.
        return {name: None if value in (-inf, inf) else value for name, value in columns.items()}
    return columns


def transpose_rows(
    rows: Sequence[EstimateRow | ComparisonRow | DeviceCountRow], row_type: type, by: Sequence[str]
) -> dict[str, list[Any]]:
    """Return the columns of the rows that `flatten_row` gives, without a dict for each."""
    labels = list(map(attrgetter("by"), rows))
    columns = [list(map(itemgetter(name), labels)) for name in by]
    for field in _COLUMNS_BY_TYPE[row_type]:
        values = list(map(attrgetter(field), rows))
        if field in ("low", "high"):
            values = [None if value in (-inf, inf) else value for value in values]
        columns.append(values)
    return dict(zip(get_column_names(row_type, by), columns, strict=True))


def build_json_rows(columns: Mapping[str, Sequence[object]]) -> list[Struct]:
    """Return a table's rows as objects that msgspec encodes like dicts, but twice as fast."""
    return list(map(_define_struct(*columns), *columns.values(), strict=True))


@lru_cache(maxsize=64)
def _define_struct(*keys: str) -> type[Struct]:
    key_by_field = {f"field{index}": key for index, key in enumerate(keys)}
    return defstruct("Row", list(key_by_field), rename=key_by_field, gc=False)


def get_column_names(row_type: type, by: Sequence[str] = ()) -> list[str]:
    """Return the flat header. A column that has a `by` segment's name becomes `row.NAME`."""
    return [*by, *(f"row.{name}" if name in by else name for name in _COLUMNS_BY_TYPE[row_type])]


@lru_cache(maxsize=64)
def _get_cached_column_names(row_type: type, *by: str) -> list[str]:
    return get_column_names(row_type, by)
