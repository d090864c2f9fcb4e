"""Fixtures for the SDK. They also work without tests/conftest.py, and on Python 3.11."""

import os
import sys
import time
from importlib.util import find_spec

import pytest
from hypothesis import settings
from support.common import FakeClock, run_serve_command
from support.sdk import (
    MIXED_COLLECTION,
    MONTHLY_COLLECTION,
    ONCE_COLLECTION,
    WIDE_COLLECTION,
    FaultProxy,
    HostApp,
)

from client_sdk import Client
from client_sdk.delivery import upload_worker
from client_sdk.embedding import Telemetry
from client_sdk.runtime import threads
from client_sdk.runtime.environment import OPT_OUT_VARIABLES

if settings.get_current_profile_name() != "quick":  # tests/conftest.py was not loaded.
    settings.register_profile("sdk", derandomize=True, deadline=None, database=None)
    settings.load_profile("sdk")


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path_factory):
    """Enable the SDK, with temporary state and no proxy."""
    for name in list(os.environ):
        is_sdk_variable = name in OPT_OUT_VARIABLES or name.startswith("TWOCOINS_")
        if is_sdk_variable or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "sdk-state"))


@pytest.fixture(autouse=True)
def _extend_timeouts(monkeypatch):
    """Keep the timer and upload deadlines from firing in the test process on a loaded machine."""
    monkeypatch.setattr(threads, "TICK_SECONDS", 3600)
    monkeypatch.setattr(upload_worker, "FIRST_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(upload_worker, "RETRY_TIMEOUT_SECONDS", 30)


@pytest.fixture(scope="session")
def aggregator(tmp_path_factory):
    """A real aggregator, or None where only the SDK is installed."""
    if not find_spec("aggregator") or sys.version_info < (3, 15):
        yield None
        return
    collections = ONCE_COLLECTION, MONTHLY_COLLECTION, WIDE_COLLECTION, MIXED_COLLECTION
    with run_serve_command(tmp_path_factory.mktemp("aggregator"), *collections) as server:
        yield server


@pytest.fixture
def sdk_aggregator(aggregator):
    return aggregator or pytest.skip("the aggregator is not installed")


@pytest.fixture
def offline_network(aggregator):
    with FaultProxy(aggregator and aggregator.url) as network:
        yield network


@pytest.fixture
def network(offline_network):
    return offline_network.start()


@pytest.fixture
def app(tmp_path, offline_network):
    return HostApp(tmp_path, offline_network.url)


@pytest.fixture
def clock():
    return FakeClock("2020-01-15")


@pytest.fixture
def launch_client(app, clock):
    """Return a function that creates a Client on `app`'s state and waits for its upload."""
    clients = []

    def launch_client(collection, consent=True, url=app.url, **options):
        options = {"state_dir": app.state_dir, "clock": clock} | options
        clients.append(Client(collection, url, consent=consent, **options))
        for client in clients:
            client._device.upload_worker.wait_for_uploads(time.monotonic() + 30)
        return clients[-1]

    yield launch_client
    for client in clients:
        client.close()


@pytest.fixture
def create_telemetry(app, clock):
    """Return a function that closes the previous run and creates a `Telemetry` on real state."""
    instances = []

    def create_telemetry(collection, **options):
        while instances:
            instances.pop().close()
        defaults = {"command": "tool telemetry", "state_dir": app.state_dir, "clock": clock}
        instances.append(Telemetry(collection, app.url, **defaults | options))
        return instances[-1]

    yield create_telemetry
    for instance in instances:
        instance.close()
