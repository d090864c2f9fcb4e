"""Benchmarks `init --app` and `sync` on a generated click tool."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..context import TWOCOINS_COMMAND, BenchmarkContext
from ..table import ResultRow
from ..workloads import HELPER_KEY, LEADER_KEY

_FUNCTIONS_PER_MODULE = 50
_COMMAND_TEMPLATE = """
@cli.command()
@click.option("--flag{index}")
def command{index}(flag{index}): ...
"""


def benchmark_app_commands(context: BenchmarkContext) -> Iterator[ResultRow]:
    for command_count, module_count in ((5, 2), context.select_size((300, 400), (20, 10))):
        app_context = replace(context, scratch_directory=context.make_directory())
        _write_package(app_context.scratch_directory / "tool", command_count, module_count)
        app_options = ["--app", "tool.cli:cli", "--python", sys.executable, "--app-version"]
        init = ["init", *app_options, "1.0", "--helper", "--operator", "Example"]
        init += [f"--key={LEADER_KEY.public}", f"--helper-key={HELPER_KEY.public}"]
        init += ["--helper-url", "https://helper.invalid", "--url", "https://aggregator.invalid"]
        sync = ["sync", "tool/telemetry.toml", "tool/crashes.toml", *app_options, "1.1"]
        shape = f"{command_count} commands and {module_count * _FUNCTIONS_PER_MODULE:,} functions"
        for name, arguments in (
            ("`init --app --helper`", init),
            ("`sync` for a new version", sync),
            ("`sync --check`", [*sync, "--check"]),
        ):
            cost = app_context.measure_process([*TWOCOINS_COMMAND, *arguments])
            yield ResultRow(f"{name}, {shape}", cost.seconds, "s")


def _write_package(directory: Path, command_count: int, module_count: int) -> None:
    directory.mkdir()
    (directory / "__init__.py").touch()
    commands = "".join(_COMMAND_TEMPLATE.format(index=index) for index in range(command_count))
    (directory / "cli.py").write_text(f"import click\n@click.group()\ndef cli(): ...\n{commands}")
    functions = (f"def function{n}(x):\n    return x + {n}\n" for n in range(_FUNCTIONS_PER_MODULE))
    source = "".join(functions)
    for index in range(module_count):
        (directory / f"module{index}.py").write_text(source)
