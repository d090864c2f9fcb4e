"""The Flask application factory, which wires the aggregator's components together."""

import os
import time
from collections.abc import Callable, Iterable

from flask import Flask
from werkzeug.middleware.proxy_fix import ProxyFix

from client_sdk import Collection

from .ingest.json_reports import create_json_route
from .ingest.metrics import ServerMetrics
from .ingest.rate_limit import DEFAULT_RATE_LIMIT, RateLimiter
from .ingest.uploads import UploadService
from .storage.candidates import inline_candidates_files
from .storage.catalog import Catalog
from .storage.store import Store
from .web import api, connection_test, dashboard, leader_routes
from .web.authentication import AccessToken
from .web.base_app import ServerContext
from .web.service import AggregatorContext
from .web.upload_views import register_upload_views

# Lazy, because the HTTP client and the ciphers would slow every start that needs neither.
lazy from .alerts.dispatcher import AlertDispatcher
lazy from .alerts.webhook import Webhook
lazy from .dap.keys import KeySource
lazy from .leader.leader import Leader, LeaderSecrets

type CollectionInput = Collection | str | os.PathLike[str]


def create_app(
    collections: CollectionInput | Iterable[CollectionInput],
    db: str | os.PathLike[str] = "twocoins.db",
    token: str | None = None,
    *,
    keys: KeySource | Iterable[KeySource] = (),
    helper_token: str | None = None,
    webhook_url: str | None = None,
    rate_limit: int = DEFAULT_RATE_LIMIT,
    trusted_proxies: int = 0,
    clock: Callable[[], float] = time.time,
) -> Flask:
    """Create the aggregator: upload endpoints, the JSON API and the dashboard.

    Args:
        collections: One or more Collection objects or paths of collection files.
        db: The path of a SQLite file, which is created if missing, or a postgresql:// URL.
        token: The bearer token for every read. Defaults to TWOCOINS_TOKEN.
        keys: The private keys, or paths of key files, of the collections that have a helper.
        helper_token: The helper's authentication token. Defaults to TWOCOINS_HELPER_TOKEN.
        webhook_url: Receives alerts as JSON. Defaults to TWOCOINS_WEBHOOK_URL, if that is set.
        rate_limit: Reports per hour from one address. 0 disables the limit.
        trusted_proxies: The number of proxies that append to X-Forwarded-For.
        clock: Returns the current Unix time in seconds.

    Returns:
        A Flask app that any WSGI server can run.

    Raises:
        CollectionError: A collection file is invalid.
        ValueError: A token, key or setting is missing or invalid, or a collection is
            incompatible with the stored reports.
        OSError: A file cannot be read, or the database is unavailable.
    """
    if isinstance(collections, Collection | str | os.PathLike):
        collections = [collections]
    served, file_names = [], {}
    for source in collections:
        collection = source if isinstance(source, Collection) else Collection.load(source)
        if not isinstance(source, Collection):
            file_names[collection.name] = os.path.basename(source)
        served.append(inline_candidates_files(collection))
    access_token = AccessToken(os.environ.get("TWOCOINS_TOKEN") if token is None else token)
    # Validate the credentials before the database is created.
    dap_collections = [collection for collection in served if collection.trust_model.tasks]
    credentials = (
        LeaderSecrets.load(dap_collections, keys, helper_token) if dap_collections else None
    )
    webhook_url = webhook_url or os.environ.get("TWOCOINS_WEBHOOK_URL")
    webhook = Webhook(webhook_url) if webhook_url else None
    store, catalog, metrics = Store(db), Catalog(served), ServerMetrics()
    catalog.register_collections(store)
    rate_limiter = RateLimiter(rate_limit, trusted_proxies, clock, access_token.authorizes_header)
    leader = Leader(store, catalog, credentials, metrics, clock) if credentials else None
    routes = [create_json_route(), leader.upload_route] if leader else [create_json_route()]
    uploads = UploadService(store, catalog, routes, rate_limiter, metrics, clock)
    context = ServerContext(store, access_token.authorizes_header, metrics, uploads=uploads)
    context.exit_stack.callback(uploads.close)
    alerts = AlertDispatcher(store, catalog, webhook, metrics.registry, clock) if webhook else None
    for worker in filter(None, [leader, alerts]):
        context.startup_callbacks.append(worker.start)
        context.exit_stack.callback(worker.stop)

    app = context.create_flask_app()
    app.extensions["twocoins"] = AggregatorContext(
        store, catalog, access_token, uploads, clock, leader, alerts, file_names
    )
    register_upload_views(app, uploads)
    app.register_blueprint(api.public_blueprint)
    app.register_blueprint(api.read_blueprint)
    app.register_blueprint(leader_routes.blueprint)
    app.register_blueprint(connection_test.blueprint)
    dashboard.register_dashboard(app)
    if trusted_proxies:  # Only for X-Forwarded-Prefix: RateLimiter reads X-Forwarded-For itself.
        app.wsgi_app = ProxyFix(app.wsgi_app, x_for=0, x_proto=0, x_prefix=1)  # type: ignore[method-assign]
    return app
