"""Runs the demo: starts the servers, has a population report, and reads the estimates back."""

import math
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import requests

from aggregator.attribute_types import get_decoder
from aggregator.errors import InputError
from aggregator.tabular.csv_reader import ProgressCallback
from aggregator.tabular.population import Population
from client_sdk import Collection
from client_sdk.collection.schedule import get_utc_date
lazy from aggregator.web.authentication import AccessToken

from ..planning.margins import validate_device_count
from ..planning.settings import DEFAULT_PRIVACY
from ..population import compute_true_rates, made_up
from .processes import run_child, start_server
from .strategy import HELPER_TOKEN_VARIABLE, AggregatorConnection, get_demo_strategy

type Row = dict[str, Any]

REAL_CLIENT_COUNT = 25
_DATABASE_NAME = "demo.db"
_DEFAULT_COLLECTION_NAME = "acme-editor"
_DEFAULT_ATTRIBUTES = {  # Each one's description and true rate.
    "dark_mode": ("Uses the dark theme", 0.62),
    "auto_save": ("Has auto-save on", 0.41),
    "plugins": ("Has installed a plugin", 0.27),
    "vim_keys": ("Uses Vim key bindings", 0.12),
    "screen_reader": ("Has a screen reader on", 0.03),
}


@dataclass(frozen=True)
class Demo:
    """A running aggregator, and the devices that will report to it."""

    population: Population
    history_collections: list[Collection]  # Empty unless the demo is kept running.
    connection: AggregatorConnection
    directory: Path

    def create_sign_in_url(self) -> str:
        """Return a link to the dashboard that works once, for a limited time."""
        code = AccessToken(self.connection.token).create_sign_in_code(time.time())
        return f"{self.connection.url}/?sign-in={code}"

    def collect_estimates(self, progress: ProgressCallback) -> list[Row]:
        """Have every device report, and return the API's rows with `true` and `noisy` added."""
        population, collection = self.population, self.population.collection
        self._run_clients()
        strategy = get_demo_strategy(collection)
        for index in strategy.upload_reports(self.connection, population, REAL_CLIENT_COUNT):
            progress(min(1, index / len(population)))
        path = f"/v1/collections/{collection.name}/estimates"
        rows = self.connection.send_request("GET", path).json()["estimates"]
        attribute_rows = [row for row in rows if row["attribute"] in collection.attributes]
        return _add_true_values(attribute_rows, population)

    def load_history(self, progress: ProgressCallback) -> None:
        strategy = get_demo_strategy(self.population.collection)
        strategy.store_history(self.history_collections, self.directory / _DATABASE_NAME, progress)

    def _run_clients(self) -> None:
        devices = [
            {
                "state_dir": str(self.directory / f"device-{device}"),
                "segments": self.population.get_segments(device),
                "answers": self.population.get_answers(device),
            }
            for device in range(min(REAL_CLIENT_COUNT, len(self.population)))
        ]
        source = self.population.collection.to_dict()
        run_child("clients", source=source, url=self.connection.url, devices=devices)


@contextmanager
def start_demo(population: Population, *, serve_history: bool = False) -> Iterator[Demo]:
    """Start the servers, to which each device reports once. All files are removed on exit."""
    strategy = get_demo_strategy(population.collection)
    collection = strategy.remove_schedule(population.collection)
    if len(population) < (minimum := collection.trust_model.min_batch_size):
        raise InputError(f"a helper aggregates nothing until {minimum} devices have reported")
    token, helper_token = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="twocoins-demo-")))
        dependencies = strategy.start_dependencies(collection, directory, helper_token)
        collection, key_paths = stack.enter_context(dependencies)
        today = get_utc_date(time.time())
        history = strategy.build_history_collections(today, collection) if serve_history else []
        # The dashboard opens on the first, which is the history only in the default demo.
        is_default = collection.name == _DEFAULT_COLLECTION_NAME
        served = [*history, collection] if is_default else [collection, *history]
        server = start_server(
            "aggregator",
            {"TWOCOINS_TOKEN": token, HELPER_TOKEN_VARIABLE: helper_token},
            collections=[served_collection.to_dict() for served_collection in served],
            db=str(directory / _DATABASE_NAME),
            keys=key_paths,
        )
        url, session = stack.enter_context(server), stack.enter_context(requests.Session())
        session.trust_env = False  # Ignore proxy variables on loopback.
        connection = AggregatorConnection(session, url, token)
        population = replace(population, collection=collection)
        yield Demo(population, history, connection, directory)


def build_default_collection() -> Collection:
    attributes = {name: description for name, (description, _) in _DEFAULT_ATTRIBUTES.items()}
    return Collection.from_dict(
        {
            "name": _DEFAULT_COLLECTION_NAME,
            "epsilon": DEFAULT_PRIVACY.value,
            "attributes": attributes,
        }
    )


def generate_population(collection: Collection, device_count: float | None = None) -> Population:
    strategy = get_demo_strategy(collection)
    if device_count is None:
        device_count = strategy.default_device_count
    if (device_count := validate_device_count(device_count)) > strategy.max_device_count:
        limit = strategy.max_device_count
        raise InputError(f"the demo uploads every report, so --devices must be {limit:,} or less")
    has_default_attributes = collection.attributes.keys() == _DEFAULT_ATTRIBUTES.keys()
    is_default = collection.name == _DEFAULT_COLLECTION_NAME and has_default_attributes
    rates = {name: rate for name, (_, rate) in _DEFAULT_ATTRIBUTES.items()} if is_default else None
    return made_up(collection, device_count, rates=rates)


def _add_true_values(rows: list[Row], population: Population) -> list[Row]:
    for name, attribute in population.collection.attributes.items():
        attribute_rows = [row for row in rows if row["attribute"] == name]
        decoder = get_decoder(attribute)
        (true_positive, false_positive), (low, high) = decoder.positive_probabilities, decoder.span
        true_values = compute_true_rates(population, name, [row["value"] for row in attribute_rows])
        for row, true_value in zip(attribute_rows, true_values, strict=True):
            row["true"], row["noisy"] = true_value if math.isfinite(true_value) else None, None
            # An estimate that is conditional on having a value has no single noisy counterpart.
            if row["reports"] and attribute.default is not None:
                signal = (true_positive - false_positive) * (row["unbiased"] - low)
                row["noisy"] = low + false_positive * (high - low) + signal
    return rows
