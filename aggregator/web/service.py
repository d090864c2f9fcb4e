"""The components of a running aggregator, for its Flask views."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flask import Flask, current_app

from client_sdk.collection.schedule import get_utc_date

from ..ingest.uploads import UploadService
from ..query.engine import QueryEngine
from ..storage.catalog import Catalog
from ..storage.store import Store
from .authentication import AccessToken

if TYPE_CHECKING:  # Not `lazy`: dataclass evaluates the annotation, which would import it.
    from ..alerts.dispatcher import AlertDispatcher
    from ..leader.leader import Leader


@dataclass(frozen=True)
class AggregatorContext:
    """The state that all views of one aggregator app share."""

    store: Store
    catalog: Catalog
    token: AccessToken
    uploads: UploadService
    clock: Callable[[], float]
    leader: Leader | None  # None unless a served collection uses DAP.
    alerts: AlertDispatcher | None  # None without a webhook.
    file_names: Mapping[str, str]  # By collection name: the last file served under it, if any.

    def create_query_engine(self, name: str) -> QueryEngine:
        return QueryEngine(self.store, self.catalog, name, get_utc_date(self.clock()))


def get_aggregator(app: Flask = current_app) -> AggregatorContext:
    context: AggregatorContext = app.extensions["twocoins"]
    return context
