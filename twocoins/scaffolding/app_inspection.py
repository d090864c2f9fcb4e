"""Reads an app's commands, flags and version, by running `probe.py` in the app's interpreter."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import client_sdk
from aggregator.errors import InputError
from client_sdk.embedding.arguments import TELEMETRY_COMMAND

PROBE_TIMEOUT_SECONDS = 120
_PROBE_PATH = Path(__file__).with_name("probe.py")
_RELEASE_PATTERN = re.compile(r"v?([0-9]+(?:\.[0-9]+)*)")
_PYTHON_HINT = "pass --python with the interpreter of an environment where the app is installed"


@dataclass(frozen=True)
class AppDescription:
    """An app's command-line interface, with labels spelled as the SDK records them."""

    module: str
    name: str  # The attribute of `module` that --app names.
    is_command: bool  # Whether that is a click or typer command, and not a function or a parser.
    uses_argparse: bool
    program: str  # What users type.
    distribution: str | None
    version: str | None
    version_module: str | None  # The module that defines `__version__`.
    module_path: Path
    source_paths: tuple[Path, ...]  # Top-level packages and modules, that of `module` first.
    commands: tuple[str, ...]
    flags: tuple[str, ...]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_package(self) -> bool:
        return self.source_paths[0].is_dir()

    @property
    def package_directory(self) -> Path:
        """The directory for the collection files: the package's, or the single module's."""
        return self.source_paths[0] if self.is_package else self.module_path.parent


def inspect_app(
    reference: str, python: str | None, version: str | None, extra_packages: Sequence[str] = ()
) -> AppDescription:
    """Import the app that `reference` names as MODULE:NAME, in a subprocess.

    Args:
        reference: The value of --app.
        python: The app's interpreter, or None to search for it.
        version: Overrides the version that the app declares.
        extra_packages: The app's top-level packages besides that of MODULE.

    Raises:
        InputError: The app can't be imported, or has no supported parser.
    """
    if not (match := re.fullmatch(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)", reference)):
        raise InputError(f"--app must be MODULE:NAME, such as notes.cli:main, not {reference!r}")
    module, name = match.groups()
    interpreter = find_interpreter(python)
    result = _run_probe(interpreter, module, name, extra_packages)
    if "error" in result:
        hint = f"; {_PYTHON_HINT}" if result.get("is_import_error") else ""
        raise InputError(f"cannot load {reference} with {interpreter}: {result['error']}{hint}")
    module_path = Path(result["module_path"])
    project = _read_project_table(module_path)
    project_version = project.get("version")  # An editable install's metadata may be stale.
    return AppDescription(
        module=module,
        name=name,
        is_command=result["is_command"],
        uses_argparse=result["uses_argparse"],
        program=result["program"],
        distribution=result.get("distribution") or project.get("name"),
        version=version or (str(project_version) if project_version else result["version"]),
        version_module=result["version_module"],
        module_path=module_path,
        source_paths=tuple(map(Path, result["source_paths"])),
        commands=tuple(path for path in result["commands"] if path.split()[0] != TELEMETRY_COMMAND),
        flags=tuple(sorted(set(result["flags"]) - {f"--{TELEMETRY_COMMAND}"})),
    )


def derive_version_label(version: str, previous_label: str = "1.0") -> str:
    """Return `version` with as many release numbers as `previous_label`: "1.3" for "1.3.2rc1"."""
    release, previous_release = map(_RELEASE_PATTERN.match, (version, previous_label))
    if not release:
        return version
    number_count = previous_release[1].count(".") + 1 if previous_release else 2
    return ".".join(release[1].split(".")[:number_count])


def find_interpreter(python: str | None) -> str:
    """Return `python`, else the interpreter of ./.venv, the active environment or twocoins."""
    if python:
        if path := shutil.which(python):
            return path
        raise InputError(f"--python {python} is not an executable file")
    for prefix in filter(None, (".venv", *map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))):
        directories = [os.path.join(prefix, name) for name in ("bin", "Scripts", "")]
        if path := shutil.which("python", path=os.pathsep.join(directories)):
            return path
    return sys.executable


def is_project_source(path: Path) -> bool:
    """Return whether `path` is in the working directory's project, and not an installed copy."""
    resolved_path = path.resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(resolved_path.parts)
    return resolved_path.is_relative_to(Path.cwd().resolve()) and not is_installed


def _run_probe(interpreter: str, module: str, name: str, extra_packages: Sequence[str]) -> Any:
    with tempfile.TemporaryDirectory(prefix="twocoins-") as directory:
        output_path = Path(directory, "app.json")
        arguments = [module, name, client_sdk.__path__[0], str(output_path)]
        try:
            process = subprocess.run(
                [interpreter, _PROBE_PATH, *arguments, *extra_packages],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=os.environ | {"DO_NOT_TRACK": "1"},  # The app may already embed the SDK.
                timeout=PROBE_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return {"error": f"it did not load within {PROBE_TIMEOUT_SECONDS} s"}
        if output_path.exists():
            return json.loads(output_path.read_bytes())
    last_line = process.stderr.strip().rpartition("\n")[2]
    return {"error": f"the interpreter exited with status {process.returncode} {last_line}".strip()}


def _read_project_table(module_path: Path) -> dict[str, Any]:
    """Return `[project]` from the nearest pyproject.toml, unless the app is an installed copy."""
    if not is_project_source(module_path):
        return {}
    for directory in module_path.resolve().parents:
        if is_project_source(directory) and (path := directory / "pyproject.toml").is_file():
            try:
                return dict(tomllib.loads(path.read_text("utf-8-sig")).get("project", {}))
            except ValueError as error:
                raise InputError(f"{path}: this is not valid TOML: {error}") from None
    return {}
