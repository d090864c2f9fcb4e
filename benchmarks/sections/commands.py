"""Benchmarks the commands as complete processes."""

import gzip
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from ..context import TWOCOINS_COMMAND, BenchmarkContext
from ..table import ResultRow
from ..workloads import DEFAULT_COLLECTION

_P_OPTION, _EPSILON_OPTION = ("--p", 0.75), ("--epsilon", 2)
_POPULATION_OPTIONS = ("--devices", 100_000, "--margin", 0.01, "--attributes", 16)
_PANDAS_BOOLEAN_OPTIONS = "true_values=['yes'], false_values=['no']"
# pandas skips the revision column, which twocoins validates in every row.
_PANDAS_COLUMN_OPTIONS = "usecols=range(16)"


def write_answers(
    path: Path,
    row_count: int,
    no: str,
    yes: str,
    line_terminator: str = "\n",
    repeat_count: int = 1,
) -> Path:
    """Write 16 columns of random answers, repeating the rows `repeat_count` times."""
    half_rows = [",".join(cells) for cells in product((no, yes), repeat=8)]
    pairs = np.random.default_rng(0).integers(256, size=(row_count, 2)).tolist()
    body = "".join(
        [f"{half_rows[left]},{half_rows[right]}{line_terminator}" for left, right in pairs]
    ).encode()
    with gzip.open(path, "wb", 6) if path.suffix == ".gz" else path.open("wb") as file:
        file.write((",".join(DEFAULT_COLLECTION.attributes) + line_terminator).encode())
        for _ in range(repeat_count):
            file.write(body)
    return path


def benchmark_csv(context: BenchmarkContext) -> Iterator[ResultRow]:
    row_count, directory = context.select_size(1_000_000, 50_000), context.make_directory()
    digits_path = write_answers(directory / "digits.csv", row_count, "0", "1")

    def write_randomized(privacy: tuple[str, float]) -> Path:
        path = directory / f"randomized{privacy[0]}.csv"
        context.measure_process([*TWOCOINS_COMMAND, "randomize", digits_path, *privacy], path)
        return path

    def write_variant(name: str, no: str, yes: str, line_terminator: str = "\n") -> Path:
        return write_answers(directory / name, row_count, no, yes, line_terminator)

    memory = {}
    for shape, path, privacy, options in (
        ("0/1", digits_path, _P_OPTION, ""),
        ("0/1, gzipped", write_variant("digits.csv.gz", "0", "1"), _P_OPTION, ""),
        (
            "TRUE/FALSE with CRLF",
            write_variant("sheet.csv", "FALSE", "TRUE", "\r\n"),
            _P_OPTION,
            "",
        ),
        (
            "quoted yes/no",
            write_variant("quoted.csv", '"no"', '"yes"'),
            _P_OPTION,
            _PANDAS_BOOLEAN_OPTIONS,
        ),
        (
            "from `randomize --epsilon`",
            write_randomized(_EPSILON_OPTION),
            _EPSILON_OPTION,
            _PANDAS_COLUMN_OPTIONS,
        ),
    ):
        script = f"import sys, pandas; print(pandas.read_csv(sys.argv[1], {options}).mean())"
        pandas = [context.get_interpreter("pandas"), "-c", script, path]
        ours, peer = context.measure_interleaved(
            [*TWOCOINS_COMMAND, "estimate", path, *privacy], pandas, repeats=3
        )
        memory[shape] = ours.peak_memory_bytes
        yield ResultRow(
            f"`estimate`, {row_count:,} rows by 16, {shape}",
            ours.seconds,
            "s",
            peer.seconds,
            "pandas",
            1,
        )

    for shape, cells in (("0/1", ("0", "1")), ("quoted yes/no", ('"no"', '"yes"'))):
        large_path = write_answers(directory / "longer.csv", row_count, *cells, repeat_count=10)
        peak_memory = context.measure_process(
            [*TWOCOINS_COMMAND, "estimate", large_path, *_P_OPTION]
        ).peak_memory_bytes
        label = f"`estimate`'s peak memory, {10 * row_count:,} rows, {shape}"
        yield ResultRow(label, peak_memory, "B", memory[shape], f"ours with {row_count:,}", 1 / 1.5)


def benchmark_commands(context: BenchmarkContext) -> Iterator[ResultRow]:
    for name, command, repeats in (
        ("Python itself, doing nothing", [sys.executable, "-c", ""], 11),
        ("`twocoins --help`", [*TWOCOINS_COMMAND, "--help"], 11),
        (
            "`twocoins plan`, for the devices needed",
            [*TWOCOINS_COMMAND, "plan", *_P_OPTION, "--margin", 0.01],
            5,
        ),
        (
            "`twocoins plan`, for the privacy possible",
            [*TWOCOINS_COMMAND, "plan", *_POPULATION_OPTIONS],
            5,
        ),
        ("`twocoins simulate`, with its defaults", [*TWOCOINS_COMMAND, "simulate"], 3),
    ):
        [cost] = context.measure_interleaved(command, repeats=repeats)
        yield ResultRow(name, cost.seconds, "s")
