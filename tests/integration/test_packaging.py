"""The contents and metadata of both distributions. test_installation.py runs them."""

import tarfile
import tomllib
import zipfile
from contextlib import chdir
from importlib.metadata import distributions
from pathlib import Path

import pytest
from hatchling.build import build_sdist, build_wheel
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.common import PROJECT_ROOT

PACKAGES = ("aggregator", "client_sdk", "simulations", "twocoins")
PLUGIN = Path("pytest_twocoins.py")
SDK_BUILD_FILES = ("LICENSE", "README.md", ".hatch_build.py", "pyproject.toml", PLUGIN)


def install_wheel(source_directory, output_directory):
    with chdir(source_directory):
        wheel_name = build_wheel(str(output_directory))
    with zipfile.ZipFile(output_directory / wheel_name) as archive:
        archive.extractall(output_directory / "site")
    return output_directory / "site"


@pytest.fixture(scope="module")
def full_site(tmp_path_factory):
    return install_wheel(PROJECT_ROOT, tmp_path_factory.mktemp("full"))


@pytest.fixture(scope="module")
def sdk_site(tmp_path_factory):
    """The SDK's wheel, built from its sdist."""
    directory = tmp_path_factory.mktemp("sdk")
    with chdir(PROJECT_ROOT / "client_sdk"):
        sdist_name = build_sdist(str(directory))
    with tarfile.open(directory / sdist_name) as archive:
        archive.extractall(directory)
    return install_wheel(directory / sdist_name.removesuffix(".tar.gz"), directory)


def list_files(root, pattern="**/*"):
    paths = {path.relative_to(root) for path in root.glob(pattern) if path.is_file()}
    return {p for p in paths if p.suffix != ".pyc" and not p.parts[0].endswith(".dist-info")}


def list_source_files(*packages):
    paths = {path for package in packages for path in list_files(PROJECT_ROOT, f"{package}/**/*")}
    return paths - {Path("client_sdk", name) for name in SDK_BUILD_FILES} | {PLUGIN}


def test_full_wheel_contains_every_package(full_site):
    assert list_files(full_site) == list_source_files(*PACKAGES)
    assert list_files(full_site) > {Path(package, "py.typed") for package in PACKAGES}


def test_sdk_wheel_contains_only_sdk_and_plugin(sdk_site):
    assert list_files(sdk_site) == list_source_files("client_sdk")


def test_distributions_have_consistent_metadata(full_site, sdk_site):
    [full], [sdk] = (distributions(path=[str(site)]) for site in (full_site, sdk_site))
    assert (sdk.name, sdk.version) == ("twocoins-sdk", full.version)
    assert [d.metadata["Requires-Python"] for d in (full, sdk)] == [">=3.15", ">=3.11"]
    assert {requirement.partition(";")[0] for requirement in sdk.requires} < set(full.requires)
    for installed in (full, sdk):
        assert [e.value for e in installed.entry_points.select(group="pytest11")] == [PLUGIN.stem]
    assert (PROJECT_ROOT / "client_sdk/LICENSE").read_bytes() == (
        PROJECT_ROOT / "LICENSE"
    ).read_bytes()


def test_lock_file_satisfies_every_requirement():
    settings = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text("utf-8"))
    _, *lines = (PROJECT_ROOT / "requirements-dev.lock").read_text("utf-8").splitlines()
    pins = {canonicalize_name(name): v for name, v in (line.split("==") for line in lines)}
    groups = [settings["project"]["dependencies"], *settings["dependency-groups"].values()]
    groups += settings["project"]["optional-dependencies"].values()
    for entry in (entry for group in groups for entry in group if isinstance(entry, str)):
        requirement = Requirement(entry)
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, entry
