"""Randomizes a table of true answers, always with the operating system's secure random source."""

import csv
import os
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from client_sdk import Collection
from client_sdk.privacy.attribute_types import OTHER
from client_sdk.protocol import encode_report

from ..attribute_types.names import REVISION
from ..errors import InputError
from ..noise.vectorized import Array, get_answer_size, randomize_codes
from ..query.csv_export import escape_formula
from .columns import Column
from .csv_reader import ProgressCallback
from .population import BlankPolicy, Population, from_table

type NoisyTable = dict[str, np.ma.MaskedArray[Any, Any]]

_CELLS_PER_CHUNK = 1 << 20


def randomize_table(collection: Collection, table: Any, *, blank: BlankPolicy = "no") -> NoisyTable:
    """Randomize true answers. There is no budget ledger: each call spends ε again.

    Args:
        collection: Gives the attributes and their mechanisms.
        table: A dict of arrays or a pandas DataFrame, with one row per device.
        blank: "no" randomizes a blank as nothing recorded. "skip" masks it, which reveals who
            left it blank.

    Returns:
        A masked array for each attribute and segment, in the input's row order. An answer is
        masked where its attribute was not sampled. All other columns are dropped.

    Raises:
        InputError: An attribute has no column, or a cell or `blank` is invalid.
    """
    if blank not in ("no", "skip"):
        raise InputError(f'blank must be "no" or "skip", not {blank!r}')
    return _randomize_rows(from_table(collection, table), blank=blank)


def write_randomized_csv(
    population: Population,
    output: TextIO,
    progress: ProgressCallback | None = None,
    blank: BlankPolicy = "no",
) -> None:
    """Write randomized rows, shuffled because their order could identify respondents."""
    collection = population.collection
    order = np.argsort(np.frombuffer(os.urandom(8 * len(population)), np.uint64))
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow([*population.codes, *population.segments, REVISION])
    chunk_size = _CELLS_PER_CHUNK // sum(map(get_answer_size, collection.attributes.values())) + 1
    for start in range(0, len(order), chunk_size):
        rows = order[start : start + chunk_size]
        columns = map(_format_csv_cells, _randomize_rows(population, rows, blank).values())
        # The cells are already escaped, and `str.join` is several times faster than `csv.writer`.
        lines = map(",".join, zip(*columns, strict=True))
        line_ending = f",{collection.revision}\n"
        output.write(line_ending.join(lines) + line_ending)
        if progress:
            progress((start + len(rows)) / len(order))


def generate_reports(
    population: Population, rows: Array | slice = slice(None), period: int = 0
) -> Iterator[str]:
    """Yield a randomized JSON report for each device in `rows`."""
    collection, table = population.collection, _randomize_rows(population, rows)
    for row in zip(*(column.tolist() for column in table.values()), strict=True):
        answers = {name: cell for name, cell in zip(table, row, strict=True) if cell is not None}
        segments = {name: answers.pop(name, OTHER) for name in collection.segments}
        yield encode_report(collection, answers, period, segments)


def _randomize_rows(
    population: Population, rows: Array | slice = slice(None), blank: BlankPolicy = "no"
) -> NoisyTable:
    collection = population.collection
    noisy = randomize_codes(
        collection, {name: codes[rows] for name, codes in population.codes.items()}
    )
    if blank == "skip":
        noisy |= {
            name: noisy[name].drop_devices(mask[rows]) for name, mask in population.blanks.items()
        }
    answers = {
        n: noisy[n].encode_answers(attribute) for n, attribute in collection.attributes.items()
    }
    return answers | {n: np.ma.MaskedArray(v[rows]) for n, v in population.segments.items()}


def _format_csv_cells(values: np.ma.MaskedArray[Any, Any]) -> list[str]:
    def escape_cell(text: str) -> str:
        cell = str(escape_formula(text))
        return '"{}"'.format(cell.replace('"', '""')) if "," in cell or '"' in cell else cell

    column = Column.from_array("", values)
    cells: list[str] = np.array([*map(escape_cell, column.cells)], object)[column.indexes].tolist()
    return cells
