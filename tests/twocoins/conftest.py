import textwrap

import pytest
from click.testing import CliRunner

from twocoins.cli import cli


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    """A function that runs the command line in this process, in a temporary directory."""
    monkeypatch.chdir(tmp_path)
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):  # They would select an app's interpreter.
        monkeypatch.delenv(variable, raising=False)
    return lambda *arguments, **options: CliRunner().invoke(
        cli, list(map(str, arguments)), **options
    )


@pytest.fixture
def write_app(tmp_path):
    """A function that writes the package `notes`, given the source of `notes.cli`."""

    def write_package(source, version="1.3.2"):
        package = tmp_path / "notes"
        package.mkdir(exist_ok=True)
        (package / "__init__.py").write_text(f'__version__ = "{version}"\n')
        (package / "cli.py").write_text(textwrap.dedent(source))
        return package

    with pytest.MonkeyPatch.context() as patch:
        # Cached bytecode would hide a rewrite of the same size within one second.
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        yield write_package
