"""The helper's HTTP routes: DAP's, and one that provisions a task."""

import os
from collections.abc import Iterable

from flask import Flask, Response, request
from prometheus_client import Counter, Histogram

from client_sdk.dap.codec import DecodeError, decode_base64url
from client_sdk.protocol import MAX_REQUEST_BYTES

from ..dap import auth_token, messages
from ..dap.keys import KeySource, list_key_sources, load_keys
from ..dap.problems import PROBLEM_MEDIA_TYPE, DapProblemError
from ..errors import InputError
from ..ingest.metrics import ServerMetrics
from ..web.authentication import AccessToken
from ..web.base_app import MISSING_TOKEN_MESSAGE, ServerContext
from . import aggregation
from .authentication import LeaderAuthenticator, LeaderCredentials
from .key_binding import open_bound_store
from .store import HelperStore
from .tasks import TaskContext, TaskRegistry

_TASK_PATH = "/tasks/<task_id>"
_JOB_PATH = f"{_TASK_PATH}/aggregation_jobs/<job_id>"
_TASK_ID_BYTES, _JOB_ID_BYTES = 32, 16


def create_helper(
    keys: KeySource | Iterable[KeySource], db: str | os.PathLike[str], secrets: str | None = None
) -> Flask:
    """Create the helper as a WSGI application.

    Args:
        keys: Private key files from `twocoins keygen`, newest first. The first start binds each
            key to `db` and needs write access to the key file.
        db: A SQLite file or a postgresql:// URL.
        secrets: The leaders' authentication tokens, as TOKEN or PUBLIC_KEY:TOKEN entries
            separated by commas. Defaults to TWOCOINS_HELPER_TOKEN. Any of them, or
            TWOCOINS_TOKEN, also authorizes /metrics.

    Returns:
        The Flask application.

    Raises:
        InputError: A key or token is invalid, or a key may have served with another database.
        DatabaseUnavailableError: The database cannot be opened.
    """
    key_sources = list_key_sources(keys)
    if not (private_keys := load_keys(key_sources)):
        raise InputError("a helper needs a key; create one with `twocoins keygen`")
    token_list = os.environ.get(auth_token.TOKEN_VARIABLE) if secrets is None else secrets
    authenticator = LeaderAuthenticator(token_list)
    metrics_token = AccessToken(text) if (text := os.environ.get("TWOCOINS_TOKEN")) else None
    store = open_bound_store(db, key_sources)

    def is_authorized(header: str) -> bool:
        if authenticator.find_credentials(header):
            return True
        return bool(metrics_token and metrics_token.authorizes_header(header))

    site = ServerContext(store, is_authorized, max_body_bytes=MAX_REQUEST_BYTES)
    routes = _HelperRoutes(store, authenticator, TaskRegistry(store, private_keys), site.metrics)
    app = site.create_flask_app()
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.get("/hpke_config")(routes.get_hpke_config)
    app.put(_TASK_PATH)(routes.provision_task)
    app.put(_JOB_PATH)(routes.initialize_job)
    app.post(_JOB_PATH)(routes.continue_job)
    app.post(f"{_TASK_PATH}/aggregate_shares")(routes.collect_aggregate_share)
    app.register_error_handler(DapProblemError, routes.handle_problem)
    app.register_error_handler(DecodeError, routes.handle_problem)
    return app


class _HelperRoutes:
    """The view functions and their metrics."""

    def __init__(
        self,
        store: HelperStore,
        authenticator: LeaderAuthenticator,
        tasks: TaskRegistry,
        metrics: ServerMetrics,
    ) -> None:
        self._store, self._authenticator = store, authenticator
        self._tasks, self._metrics = tasks, metrics
        registry = metrics.registry
        self._job_seconds = Histogram(
            "twocoins_helper_job_seconds", "Duration of an aggregation job.", registry=registry
        )
        # Not a histogram: the duration of a collection depends on the noise that it draws.
        self._batch_counter = Counter(
            "twocoins_helper_batches", "Collected batches.", registry=registry
        )
        self._problem_counter = Counter(
            "twocoins_helper_problems",
            "Requests that failed with a DAP error.",
            ["type"],
            registry=registry,
        )

    def get_hpke_config(self) -> Response:
        task_id = request.args.get("task_id")
        key = self._tasks.get_hpke_key(_decode_id(task_id, _TASK_ID_BYTES) if task_id else None)
        headers = {"Cache-Control": "max-age=86400", "Access-Control-Allow-Origin": "*"}
        return Response(
            messages.encode_hpke_config_list([key.config]),
            200,
            headers,
            messages.HPKE_CONFIG_LIST_MEDIA_TYPE,
        )

    def provision_task(self, task_id: str) -> Response:
        is_new = self._tasks.provision_task(
            self._authenticate_leader(),
            _decode_id(task_id, _TASK_ID_BYTES),
            request.get_data(),
            request.headers.get(auth_token.KEY_CHECK_HEADER),
        )
        return Response(status=201 if is_new else 200)

    def initialize_job(self, task_id: str, job_id: str) -> Response:
        context = self._get_context(task_id)
        with self._job_seconds.time():
            body, outcome_counts = aggregation.run_aggregation_job(
                self._store, context, _decode_id(job_id, _JOB_ID_BYTES), request.get_data()
            )
        for outcome, count in outcome_counts.items():
            # The collection label stays empty, because every leader can read the metrics.
            self._metrics.reports.labels("", outcome).inc(count)
        return Response(body, 201, mimetype=messages.JOB_RESP_MEDIA_TYPE)

    def continue_job(self, task_id: str, job_id: str) -> Response:
        context = self._get_context(task_id)
        with self._store.begin_transaction() as tx:
            if not tx.get_job(context.task_number, _decode_id(job_id, _JOB_ID_BYTES)):
                raise DapProblemError(
                    "unrecognizedAggregationJob", "the aggregation job does not exist"
                )
        raise DapProblemError("stepMismatch", "Prio3 has one step, so the job is already finished")

    def collect_aggregate_share(self, task_id: str) -> Response:
        context = self._get_context(task_id)
        body, is_new = aggregation.collect_aggregate_share(self._store, context, request.get_data())
        self._batch_counter.inc(is_new)
        return Response(body, mimetype=messages.AGGREGATE_SHARE_MEDIA_TYPE)

    def handle_problem(self, error: DapProblemError | DecodeError) -> Response:
        problem = (
            error
            if isinstance(error, DapProblemError)
            else DapProblemError("invalidMessage", str(error))
        )
        problem.task_id = (request.view_args or request.args).get("task_id")
        self._problem_counter.labels(problem.code).inc()
        headers = {"WWW-Authenticate": "Bearer"} if problem.status == 401 else {}
        return Response(problem.encode(), problem.status, headers, PROBLEM_MEDIA_TYPE)

    def _authenticate_leader(self) -> LeaderCredentials:
        header = request.headers.get("Authorization", "")
        if credentials := self._authenticator.find_credentials(header):
            return credentials
        raise DapProblemError("unauthorizedRequest", MISSING_TOKEN_MESSAGE, status=401)

    def _get_context(self, task_id: str) -> TaskContext:
        return self._tasks.get_context(
            self._authenticate_leader(),
            _decode_id(task_id, _TASK_ID_BYTES),
            request.headers.get(auth_token.KEY_CHECK_HEADER),
        )


def _decode_id(text: str, expected_size: int) -> bytes:
    if len(decoded := decode_base64url(text)) != expected_size:
        raise DecodeError(f"expected an id of {expected_size} bytes, got {len(decoded)}")
    return decoded
