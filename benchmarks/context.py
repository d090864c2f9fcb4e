"""The context that every section receives: sizes, scratch files, data sets, peers and processes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from client_sdk import Collection

from .environments import PROJECT_ROOT, prepare_environment
from .errors import BenchmarkError, SectionSkippedError

type CommandLine = Sequence[object]

TWOCOINS_COMMAND = (sys.executable, "-m", "twocoins")
# These variables would disable an SDK, redirect it, or disable the bytecode cache.
_EXCLUDED_VARIABLES = ("CI", "DO_NOT_TRACK", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH")
_EXCLUDED_PREFIXES = ("TWOCOINS_", "SENTRY_", "POSTHOG_", "OTEL_")


class ProcessCost(NamedTuple):
    """The resources that one process used."""

    seconds: float
    peak_memory_bytes: float


def build_process_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _EXCLUDED_VARIABLES
        and not name.startswith(_EXCLUDED_PREFIXES)
        and not name.lower().endswith("_proxy")
    }


def run_command(command: CommandLine, **options: Any) -> str:
    """Return the command's stdout. Raise BenchmarkError if it exits with a nonzero status."""
    arguments = list(map(str, command))
    result = subprocess.run(
        arguments, capture_output=True, text=True, env=build_process_environment(), **options
    )
    if result.returncode:
        print(result.stderr, file=sys.stderr)
        program, last_line = Path(arguments[0]).name, result.stderr.strip().rpartition("\n")[2]
        raise BenchmarkError(f"{program} exited with {result.returncode}: {last_line}")
    return result.stdout


@dataclass
class BenchmarkContext:
    """The settings and resources of one benchmark run."""

    scratch_directory: Path
    data_directory: Path
    is_quick: bool = False
    interpreters: dict[str, Path] = field(default_factory=dict)  # By prepared environment.

    def select_size[T](self, full_size: T, quick_size: T) -> T:
        return quick_size if self.is_quick else full_size

    def make_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch_directory))

    def write_collection(self, collection: Collection) -> Path:
        path = self.scratch_directory / f"{collection.revision}.toml"
        lines = (f"{key} = {_format_toml(value)}\n" for key, value in collection.to_dict().items())
        path.write_text("".join(lines), "utf-8")
        return path

    def load_dataset(self, file_name: str) -> pd.DataFrame:
        if not (path := self.data_directory / file_name).is_file():
            raise SectionSkippedError(f"{file_name} was not found; pass its directory as --data")
        return pd.read_csv(path, keep_default_na=False)

    def get_interpreter(self, environment: str) -> Path:
        if environment not in self.interpreters:
            self.interpreters[environment] = prepare_environment(environment)
        return self.interpreters[environment]

    def call_peer(self, environment: str, function: str, **arguments: object) -> Any:
        """Call `function`, a "module.function" of benchmarks/peers, in a peer environment."""
        interpreter = self.get_interpreter(environment)
        command = [interpreter, "-m", "benchmarks.peers", *function.split(".")]
        return json.loads(run_command(command, input=json.dumps(arguments), cwd=PROJECT_ROOT))

    def measure_process(self, command: CommandLine, output: Path | str = os.devnull) -> ProcessCost:
        launcher = [sys.executable, "-IS", Path(__file__).with_name("launch.py"), output]
        printed = run_command([*launcher, *command], cwd=self.scratch_directory)
        return ProcessCost(*map(float, printed.split()))

    def measure_interleaved(self, *commands: CommandLine, repeats: int = 5) -> list[ProcessCost]:
        """Return each command's median cost. Interleaving spreads background load evenly."""
        round_count = self.select_size(repeats, 1)
        rounds = [list(map(self.measure_process, commands)) for _ in range(round_count)]
        return [
            ProcessCost(*map(statistics.median, zip(*costs, strict=True)))
            for costs in zip(*rounds, strict=True)
        ]


def _format_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_format_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
