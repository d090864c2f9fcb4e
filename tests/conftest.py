import getpass
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest
from hypothesis import HealthCheck, settings
from support.common import DATA_DIRECTORY, TOKEN, FakeClock

from aggregator import create_app
from aggregator.web.base_app import get_server_context
from client_sdk.runtime.environment import OPT_OUT_VARIABLES

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def skip_missing_program(program):
    """Skip the test, or fail it if REQUIRE_PROGRAMS is set."""
    (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(
        f"{program} is not installed"
    )


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """Remove opt-outs, twocoins settings and proxies, and use a temporary state directory."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            is_sdk_setting = name in OPT_OUT_VARIABLES or name.startswith("TWOCOINS_")
            # Without cached bytecode, every subprocess would compile the project again.
            if (
                is_sdk_setting
                or name.lower().endswith("_proxy")
                or name == "PYTHONDONTWRITEBYTECODE"
            ):
                patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def program():
    """A function that returns the path of a program, given its alternative names."""

    def find_program(*names):
        return next(filter(None, map(shutil.which, names)), None) or skip_missing_program(names[0])

    return find_program


@pytest.fixture
def data():
    """The directory of optional public data sets."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("the optional public data is not beside the checkout")
    return DATA_DIRECTORY


class PostgresServer:
    """A PostgreSQL server for the tests, on a Unix socket in its own directory."""

    def __init__(self, bin_directory, directory):
        self.bin_directory, self.directory = bin_directory, directory
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if getpass.getuser() == "root" else None
        if self._user:
            shutil.chown(directory, self._user)
        self._run_program(
            "initdb", "--auth=trust", "--username=tests", "--no-sync", "--encoding=UTF8"
        )

    def start(self):
        # No test cuts the power, and a checkpoint would sync every earlier test's database.
        options = f"-h '' -k {self.directory} -c fsync=off"
        self._run_program("pg_ctl", "start", "--wait", "-o", options, "-l", f"{self.directory}/log")

    def crash(self):
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def new_database(self):
        name, server = (
            f"t{uuid.uuid4().hex}",
            f"postgresql://tests@{quote(self.directory, safe='')}",
        )
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run_program(self, program, *arguments):
        command = [self.bin_directory / program, *arguments, "-D", f"{self.directory}/data"]
        subprocess.run(
            command, check=True, capture_output=True, user=self._user, cwd=self.directory
        )


@pytest.fixture(scope="session")
def postgres(program):
    debian_paths = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), reverse=True)
    bin_directory = Path(program("initdb", *debian_paths)).resolve().parent
    with tempfile.TemporaryDirectory(prefix="twocoins-postgres-") as directory:
        server = PostgresServer(bin_directory, directory)
        server.start()
        yield server
        server.crash()


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """An empty database on each backend."""
    if request.param == "sqlite":
        return str(tmp_path / "twocoins.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def make_app(tmp_path):
    """An app factory. The defaults are SQLite, and a clock after every test period."""
    apps = []

    def create_test_app(*collections, db=None, clock=None, **options):
        db = db or tmp_path / "twocoins.db"
        apps.append(
            create_app(collections, db, TOKEN, clock=clock or FakeClock("2030-01-01"), **options)
        )
        return apps[-1]

    yield create_test_app
    for app in apps:
        get_server_context(app).exit_stack.close()
