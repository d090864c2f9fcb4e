"""Describes the hardware and software versions of a run."""

import os
import platform
import re
import sqlite3
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from .context import BenchmarkContext, run_command
from .environments import PROJECT_ROOT, REQUIREMENTS
from .errors import BenchmarkError, SectionSkippedError
from .servers import find_postgres_directory

_PACKAGES = ("twocoins", "numpy", "scipy", "flask", "uvicorn", "msgspec", "sqlite-utils")


def describe_machine(context: BenchmarkContext) -> str:
    versions = [f"{name} {version(name)}" for name in _PACKAGES]
    with suppress(BenchmarkError, OSError):
        commit = run_command(["git", "describe", "--always", "--dirty"], cwd=PROJECT_ROOT)
        versions[0] += f" ({commit.strip()})"
    versions += [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}"]
    with suppress(SectionSkippedError):
        initdb_version = run_command([find_postgres_directory() / "initdb", "-V"])
        versions.append("PostgreSQL " + initdb_version.split()[2])
    cpu_models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = f"{len(os.sched_getaffinity(0))} cores of {(cpu_models or [platform.machine()])[0]}"
    lines = [
        f"Hardware: {processor}, {memory_gib:.0f} GiB, {platform.system()} {platform.machine()}",
        f"Ours: {', '.join(versions)}",
        *(
            f"Environment `{name}`: {', '.join(REQUIREMENTS[name].split()).replace('==', ' ')}"
            for name in context.interpreters
        ),
    ]
    if context.is_quick:
        lines.append("Quick mode: the sizes are too small for these results to be quoted")
    return "\n".join(f"- {line}." for line in lines)
