"""How the demo is deployed, and how its devices upload, under each trust model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import ClassVar, NamedTuple, override

import requests

from aggregator.errors import InputError
from aggregator.noise.vectorized import get_answer_size
from aggregator.tabular.csv_reader import ProgressCallback
from aggregator.tabular.population import Population
from aggregator.tabular.randomizing import generate_reports
from client_sdk import Collection, protocol, reporting
lazy from aggregator.dap import keys

from ..planning import settings
from ..planning.search import find_most_private
from . import history, release_history
from .processes import DemoError, start_server

HELPER_TOKEN_VARIABLE = "TWOCOINS_HELPER_TOKEN"
_REQUEST_TIMEOUT_SECONDS = 3600
_MAX_TOKENS_PER_REQUEST = 50_000  # Keeps a request under the size limit with the longest labels.
_UPLOAD_THREAD_COUNT, _UPLOADS_PER_CHUNK = 8, 100
_WITHOUT_SCHEDULE = dict.fromkeys(("period", "starts", "ends", "headcount"))


class AggregatorConnection(NamedTuple):
    """An authenticated HTTP session with the demo's aggregator."""

    session: requests.Session
    url: str
    token: str

    def send_request(
        self,
        method: str,
        path: str,
        body: str | bytes | None = None,
        content_type: str = protocol.JSON_LINES_MEDIA_TYPE,
    ) -> requests.Response:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        response = self.session.request(
            method, self.url + path, data=body, headers=headers, timeout=_REQUEST_TIMEOUT_SECONDS
        )
        if not response.ok:
            raise DemoError(
                f"the demo's aggregator returned {response.status_code}: {response.text}"
            )
        return response


class DemoStrategy(ABC):
    """The servers and the bulk upload path of one trust model."""

    default_device_count: ClassVar[int]
    max_device_count: ClassVar[int]
    observed_data: ClassVar[str]  # Names what the aggregator can read.
    history_hint: ClassVar[str] = ""  # What to look for in the synthetic year.

    @abstractmethod
    def remove_schedule(self, collection: Collection) -> Collection:
        """Return a `once` collection with the noise of one of `collection`'s periods."""

    @contextmanager
    def start_dependencies(
        self, collection: Collection, directory: Path, helper_token: str
    ) -> Iterator[tuple[Collection, list[str]]]:
        """Yield the collection to serve, and the paths of the aggregator's private keys."""
        yield collection, []

    @abstractmethod
    def upload_reports(
        self, connection: AggregatorConnection, population: Population, start: int
    ) -> Iterator[int]:
        """Upload and aggregate the devices from index `start`. Yield each index reached."""

    @abstractmethod
    def build_history_collections(self, today: date, served: Collection) -> list[Collection]:
        """Return the collections of the synthetic year, to serve beside `served`."""

    @abstractmethod
    def store_history(
        self, collections: Sequence[Collection], db: Path, progress: ProgressCallback
    ) -> None:
        """Store the synthetic year in the aggregator's database."""

    @abstractmethod
    def describe_upload(self, has_bulk_reports: bool) -> str:
        """Return the end of the sentence that counts the real clients."""


class LocalDemoStrategy(DemoStrategy):
    """One aggregator, which takes many JSON reports in each request."""

    default_device_count, max_device_count = 50_000, 10_000_000
    observed_data = "answers"

    @override
    def remove_schedule(self, collection: Collection) -> Collection:
        return settings.replace_settings(collection, **_WITHOUT_SCHEDULE, budget=None)

    @override
    def upload_reports(
        self, connection: AggregatorConnection, population: Population, start: int
    ) -> Iterator[int]:
        token_count = sum(map(get_answer_size, population.collection.attributes.values()))
        size = min(_MAX_TOKENS_PER_REQUEST // token_count + 1, protocol.MAX_REPORTS_PER_REQUEST)
        for index in range(start, len(population), size):
            body = "\n".join(generate_reports(population, slice(index, index + size)))
            response = connection.send_request("POST", protocol.REPORTS_PATH, body)
            if rejected := response.json()["rejected"]:
                raise DemoError(f"the aggregator rejected a report: {rejected[0]['message']}")
            yield index + size

    @override
    def build_history_collections(self, today: date, served: Collection) -> list[Collection]:
        return [history.build_collection(today, served.name)]

    @override
    def store_history(
        self, collections: Sequence[Collection], db: Path, progress: ProgressCallback
    ) -> None:
        history.replay_uploads(collections[0], db, progress)

    @override
    def describe_upload(self, has_bulk_reports: bool) -> str:
        return ", the rest in bulk." if has_bulk_reports else "."


class DapDemoStrategy(DemoStrategy):
    """A leader and a helper. Each report needs its own proof and request."""

    default_device_count, max_device_count = 1000, 1_000_000
    observed_data = "totals"
    history_hint = (
        f"Release {release_history.BAD_VERSION} of the synthetic tool has a bug. See it on the "
        "Releases page."
    )

    @override
    def remove_schedule(self, collection: Collection) -> Collection:
        if collection.max_events:
            raise InputError(
                "the demo asks each device once, so it can't use a file with `max_events`; "
                "`twocoins demo --helper --keep` shows a year of crash reports"
            )

        def get_noise_variance(candidate: Collection) -> float:
            return candidate.trust_model.aggregate_noise_variance

        once = settings.replace_settings(collection, **_WITHOUT_SCHEDULE)
        variance = get_noise_variance(collection)
        return find_most_private(once, "budget", get_noise_variance, variance) or once

    @override
    @contextmanager
    def start_dependencies(
        self, collection: Collection, directory: Path, helper_token: str
    ) -> Iterator[tuple[Collection, list[str]]]:
        """Replace the collection's keys and helper, so that its real helper is never contacted."""
        leader_key, helper_key = keys.generate_key(), keys.generate_key()
        keys.write_key(leader_key_path := directory / "aggregator.key", leader_key)
        keys.write_key(helper_key_path := directory / "helper.key", helper_key)
        arguments = {"key": str(helper_key_path), "db": str(directory / "helper.db")}
        with start_server("helper", {HELPER_TOKEN_VARIABLE: helper_token}, **arguments) as url:
            helper = {"operator": "the demo", "url": url, "key": helper_key.public}
            helper["noise"] = collection.get_helper().noise
            served = settings.replace_settings(collection, key=leader_key.public, helper=helper)
            yield served, [str(leader_key_path)]

    @override
    def upload_reports(
        self, connection: AggregatorConnection, population: Population, start: int
    ) -> Iterator[int]:
        collection = population.collection

        def upload_report(device: int) -> None:
            codes = {name: int(column[device]) for name, column in population.codes.items()}
            segments = collection.match_segments(population.get_segments(device))
            request = reporting.build_report(collection, codes, 0, segments)
            connection.send_request(
                request.method, request.path, request.body, request.content_type
            )

        # Uploads are concurrent, because each waits for the aggregator's commit.
        with ThreadPoolExecutor(_UPLOAD_THREAD_COUNT) as pool:
            for index in range(start, len(population), _UPLOADS_PER_CHUNK):
                end = min(index + _UPLOADS_PER_CHUNK, len(population))
                list(pool.map(upload_report, range(index, end)))
                yield end
        connection.send_request("POST", f"/v1/collections/{collection.name}/collect")

    @override
    def build_history_collections(self, today: date, served: Collection) -> list[Collection]:
        return release_history.build_collections(today, served)

    @override
    def store_history(
        self, collections: Sequence[Collection], db: Path, progress: ProgressCallback
    ) -> None:
        release_history.store_year(collections, db, progress)

    @override
    def describe_upload(self, has_bulk_reports: bool) -> str:
        return ". It aggregated their shares with a helper, in one batch."


_STRATEGIES: dict[str, DemoStrategy] = {"local": LocalDemoStrategy(), "dap": DapDemoStrategy()}


def get_demo_strategy(collection: Collection) -> DemoStrategy:
    return _STRATEGIES[collection.trust_model.name]
