"""Estimates from the noisy answers in a table or a CSV, without a server."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from client_sdk import Collection

from ..attribute_types import check_names
from ..attribute_types.names import REVISION
from ..errors import InputError
from ..estimation.estimator import (
    AttributeEstimates,
    ReportCounts,
    Row,
    estimate_attributes,
    estimate_survey,
    to_api_rows,
)
from ..estimation.rows import ESTIMATE_COLUMNS
from ..inference.intervals import check_confidence
from ..storage.candidates import inline_candidates_files
from .column_names import (
    derive_attribute_names,
    find_required_columns,
    find_revision_column,
    get_descriptions,
)
from .columns import Column, read_table_columns
from .counting import AnswerCounter, RowGrouper
from .csv_reader import ProgressCallback, open_csv
from .privacy_parameters import Odds, Privacy, SurveyDesign
from .selection import ColumnSelection, get_expected_columns

logger = logging.getLogger("twocoins")


def estimate_table(
    collection: Collection,
    table: Any,
    *,
    confidence: float = 0.95,
    candidates: Sequence[str] | None = None,
    by: Sequence[str] = (),
) -> list[Row]:
    """Estimate true rates from a table of noisy answers.

    Args:
        collection: The collection under which the answers were randomized.
        table: A dict of arrays or a pandas DataFrame. A masked, None or NaN cell was not sampled.
        confidence: The coverage of the intervals.
        candidates: The texts to estimate, in place of the collection's candidates.
        by: Columns that were not randomized, to group the rows by.

    Returns:
        One dict per estimate, with the keys of the HTTP API's rows.

    Raises:
        InputError: A column is missing, a cell is invalid, or the answers were randomized under
            other parameters.
    """
    by = [by] if isinstance(by, str) else by
    check_names(collection)
    _validate_group_columns(by, collection)
    required = [*collection.attributes, *by]
    columns = read_table_columns(table, required, [REVISION], get_descriptions(collection))
    revisions = _RevisionTracker()
    revisions.add_chunk(columns.get(REVISION))
    revisions.require_match(collection)
    grouper = RowGrouper(by)
    groups = grouper.assign_groups([columns[name] for name in by])
    counters = {name: AnswerCounter(attribute) for name, attribute in collection.attributes.items()}
    for name, counter in counters.items():
        counter.add_chunk(columns[name], groups, len(grouper))
    _validate_answer_count(collection, counters, len(columns[name].indexes))
    estimates = _compute_estimates(collection, counters, confidence, candidates)
    return _build_rows(estimates, grouper, confidence)


def estimate_csv(
    path: str | os.PathLike[str],
    privacy: Privacy | SurveyDesign,
    columns: Sequence[str] = (),
    *,
    confidence: float = 0.95,
    candidates: Sequence[str] | None = None,
    by: Sequence[str] = (),
    progress: ProgressCallback | None = None,
) -> list[Row]:
    """Like `estimate_table`, for the given `columns` of a CSV, or all of its answer columns."""
    check_confidence(confidence)  # Fail before a long read.
    collection = privacy if isinstance(privacy, Collection) else None
    if collection:
        check_names(collection)
    _validate_group_columns(by, collection)
    with open_csv(path, get_expected_columns(collection, columns), progress) as reader:
        header = reader.header
        revision_index = find_revision_column(header)
        has_revision = revision_index is not None
        _validate_privacy(privacy, has_revision)
        by_indexes = find_required_columns(by, header)
        # A revision hashes all the columns that were randomized together, so all must be read.
        read_all = has_revision and not collection
        extra_indexes = {
            *by_indexes.values(),
            *([] if revision_index is None else [revision_index]),
        }
        selection = ColumnSelection(reader, collection, () if read_all else columns, extra_indexes)
        requested = find_required_columns(columns, header).values() if read_all else ()
        counters = {i: AnswerCounter(attribute) for i, attribute in selection.attributes.items()}
        grouper, revisions = RowGrouper(list(by_indexes)), _RevisionTracker()
        for chunk in selection.read_chunks():
            revisions.add_chunk(None if revision_index is None else chunk[revision_index])
            if collection:
                revisions.require_match(collection)
            groups = grouper.assign_groups([chunk[index] for index in by_indexes.values()])
            for index in selection.attributes:
                counters[index].add_chunk(chunk[index], groups, len(grouper))

        selected = selection.finalize_names(keep_blank_columns=has_revision)
        names = selected.values() if collection else derive_attribute_names(selected.values())
        indexes = dict(zip(names, selected, strict=True))
        if isinstance(privacy, Odds) and has_revision:
            collection = privacy.build_collection(selected.values())
            revisions.require_match(collection)
        if collection:
            all_counters = {name: counters[index] for name, index in indexes.items()}
            _validate_answer_count(collection, all_counters, reader.row_count)
        for index in requested:
            if index not in selected:
                raise InputError(f"{header[index]!r} is not a column of randomized answers")
    output = {n: counters[i] for n, i in indexes.items() if not requested or i in requested}
    if collection:
        estimates = _compute_estimates(collection, output, confidence, candidates)
    else:
        assert not isinstance(privacy, Collection)
        if isinstance(privacy, Odds):
            privacy = SurveyDesign((1 + privacy.value) / 2, (1 - privacy.value) / 2)
        estimates = [
            estimate_survey(name, c.counts, privacy, confidence) for name, c in output.items()
        ]
    return _build_rows(estimates, grouper, confidence)


class _RevisionTracker:
    """Records the values of the `revision` column, and the location where each first occurs."""

    def __init__(self) -> None:
        self._locations: dict[str, str] = {}

    def add_chunk(self, column: Column | None) -> None:
        for index, revision in column.parse_cells(str.lower) if column else ():
            # Two distinct revisions are enough to guarantee a mismatch.
            if column and revision and revision not in self._locations and len(self._locations) < 2:
                self._locations[revision] = column.locate_cell(index)

    def require_match(self, collection: Collection) -> None:
        for revision, location in self._locations.items():
            if revision != collection.revision:
                raise InputError(
                    f"{location} shows other privacy parameters or attributes than those given: "
                    f"it must be {collection.revision}, not {revision[:60]!r}"
                )


def _validate_privacy(privacy: Privacy | SurveyDesign, has_revision: bool) -> None:
    if isinstance(privacy, SurveyDesign) and has_revision:
        raise InputError(
            "the revision column shows that `twocoins randomize` wrote this; give the --p, "
            "--epsilon or --collection that it was given"
        )
    if isinstance(privacy, Odds) and privacy.key == "epsilon" and not has_revision:
        raise InputError(
            "under --epsilon the mechanism depends on the number of attributes, and there is no "
            "revision column to confirm that number; give --collection instead"
        )


def _validate_group_columns(by: Sequence[str], collection: Collection | None) -> None:
    for name in by:
        if name in ESTIMATE_COLUMNS:
            raise InputError(f"{name!r} is reserved for a column of the estimates; rename yours")
        if collection and name in collection.attributes:
            raise InputError(f"{name} is a randomized answer; grouping by it would bias estimates")


def _validate_answer_count(
    collection: Collection, counters: Mapping[str, AnswerCounter], row_count: int
) -> None:
    layout = collection.counter_layout
    if (
        sum(counter.answer_count for counter in counters.values())
        > layout.max_answer_count * row_count
    ):
        raise InputError(
            f"a randomized row holds {layout.describe_report_shape()}, and these hold "
            "more; they were not randomized with these parameters"
        )


def _compute_estimates(
    collection: Collection,
    counters: Mapping[str, AnswerCounter],
    confidence: float,
    candidates: Sequence[str] | None,
) -> list[AttributeEstimates]:
    layout, group_count = collection.counter_layout, len(next(iter(counters.values())).counts)
    counts = np.zeros((group_count, layout.counter_count), np.int64)
    for name, counter in counters.items():
        start = layout.offsets[name]
        counts[:, start : start + counter.counts.shape[1]] = counter.counts
    if candidates is None:
        collection = inline_candidates_files(collection)
    attributes = {name: collection.attributes[name] for name in counters}
    return estimate_attributes(
        attributes,
        [ReportCounts.from_table(collection, counts)],
        group_count,
        confidence,
        candidates,
    )


def _build_rows(
    estimates: Sequence[AttributeEstimates], grouper: RowGrouper, confidence: float
) -> list[Row]:
    labels = grouper.get_labels()
    for result in estimates:
        # Among many true rates of zero, a fraction 1 − confidence misfits by chance.
        if result.misfit.sum() > (1 - confidence) * result.misfit.size:
            logger.warning(
                "The answers to %s fit these parameters badly: no true rate explains them well. "
                "Check that these parameters were used, and that respondents followed them.",
                result.attribute,
            )
    return sorted(to_api_rows(estimates, labels), key=lambda row: [row[name] for name in labels[0]])
