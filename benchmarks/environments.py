"""The peers' virtual environments. Each is created on first use, and again if its pins change."""

import shutil
import subprocess
import sys
from pathlib import Path

from .errors import SectionSkippedError

PROJECT_ROOT = Path(__file__).resolve().parent.parent
WORK_DIRECTORY = PROJECT_ROOT / "benchmarks" / ".work"

# Each SDK has its own environment, because sentry-sdk starts more slowly for each library it finds.
REQUIREMENTS = {
    "research": "pure-ldp==1.2.0 multi-freq-ldpy==0.2.5 diffprivlib==0.6.6 opendp==0.17.0 "
    "numpy==2.5.5 scipy==1.18.1 numba==0.68.1 scikit-learn==1.8.0 "
    "statsmodels==0.15.0 xxhash==3.8.2",
    "pandas": "pandas==3.1.2",
    "trasgodp": "trasgodp==2.1.0 numpy==2.0.2",
    "topdown": "inf-tda==0.1 opendp==0.12.1 pandas==3.1.2 numpy==2.6.0",
    "accounting": "dp-accounting==0.7.0",
    "baseline": "flask==3.1.3 gunicorn==27.0.1 sqlite-utils==4.4",
    "sentry": "sentry-sdk==3.1.0",
    "posthog": "posthog==8.23.2",
    "sdk": "requests==2.34.2",
}
# The newest Python for which these environments' dependencies have wheels. Others use ours.
_OLDER_INTERPRETERS = {
    "trasgodp": "python3.12",
    "research": "python3.14",
    "accounting": "python3.14",
}


def prepare_environment(name: str) -> Path:
    """Return the environment's interpreter, installing its requirements if necessary."""
    base = _OLDER_INTERPRETERS.get(name, sys.executable)
    directory = WORK_DIRECTORY / "environments" / name
    interpreter, stamp_path = directory / "bin" / "python", directory / "pins"
    expected_stamp = f"{_OLDER_INTERPRETERS.get(name, sys.version)}\n{REQUIREMENTS[name]}"
    if (
        not (interpreter.exists() and stamp_path.exists())
        or stamp_path.read_text() != expected_stamp
    ):
        if not _is_runnable(base):
            raise SectionSkippedError(f"the `{name}` environment needs {base}")
        print(f"Installing {REQUIREMENTS[name]}", file=sys.stderr)
        subprocess.run([base, "-m", "venv", "--clear", directory], check=True)
        _install_packages(interpreter, *REQUIREMENTS[name].split())
        stamp_path.write_text(expected_stamp)
    if name == "sdk":  # Reinstalled in every run, so that the working tree is measured.
        source_directory = str(PROJECT_ROOT / "client_sdk")
        _install_packages(interpreter, "--force-reinstall", "--no-deps", source_directory)
    return interpreter


def _is_runnable(interpreter: str) -> bool:
    """A version manager's shim can be on PATH for a version that is not active."""
    if not shutil.which(interpreter):
        return False
    return subprocess.run([interpreter, "-V"], capture_output=True).returncode == 0


def _install_packages(interpreter: Path, *arguments: str) -> None:
    options = ["--quiet", "--disable-pip-version-check", "--compile"]
    command = [interpreter, "-m", "pip", "install", *options, *arguments]
    subprocess.run(command, check=True, stdout=sys.stderr)
