"""The route behind `twocoins check`. It stores no report and counts no device."""

from collections.abc import Iterator

import msgspec
from flask import Blueprint, Response, request

from client_sdk.collection.task import Task

from ..errors import DatabaseUnavailableError
from ..ingest.responses import UploadResponse
from ..storage.batches import BatchTable
from .base_app import to_flask_response
from .service import get_aggregator

blueprint = Blueprint("connection_test", __name__)


class CheckResult(msgspec.Struct):
    """The outcome of one check. A failure's message names the remedy."""

    name: str
    ok: bool
    message: str


class CheckSummary(msgspec.Struct):
    """Whether this server can store and aggregate the reports of one revision."""

    service: str
    ok: bool
    checks: list[CheckResult]


@blueprint.get("/v1/collections/<name>/check")
def check_revision(name: str) -> Response:
    checks = list(_run_checks(name, request.args.get("revision", "")))
    summary = CheckSummary("twocoins", all(check.ok for check in checks), checks)
    return to_flask_response(UploadResponse(200, msgspec.json.encode(summary)))


def _run_checks(name: str, revision: str) -> Iterator[CheckResult]:
    aggregator = get_aggregator()
    with aggregator.store.begin_transaction() as tx:
        revisions = aggregator.catalog.get_visible_revisions(tx).get(name, {})
    if not revisions:
        message = f"{name[:80]!r} is not served here; add its file to `twocoins serve`"
        yield CheckResult("collection", False, message)
        return
    yield CheckResult("collection", True, f"{name} is served")
    if revision not in revisions:
        message = (
            f"revision {revision[:40]!r} is not served here; restart the server with this file"
        )
        yield CheckResult("revision", False, message)
        return
    yield CheckResult("revision", True, f"revision {revision} is accepted")
    try:
        aggregator.uploads.write_monitor.check_writable()
    except DatabaseUnavailableError:
        yield CheckResult("database", False, "writes fail; the server's log gives the cause")
    for task in revisions[revision].trust_model.tasks:
        yield from _check_task(task)


def _check_task(task: Task) -> Iterator[CheckResult]:
    aggregator = get_aggregator()
    leader = aggregator.leader
    if not (leader and leader.has_collection(task.name) and leader.has_private_key(task)):
        message = f"restart the server with this file, and the --key of {task.leader_key}"
        yield CheckResult("key", False, message)
        return
    yield CheckResult("key", True, "the server has the private key")
    # An anonymous client can neither cause a request to the helper nor read its response.
    if aggregator.token.authorizes_header(request.headers.get("Authorization", "")):
        error, success = leader.check_helper(task), "the helper accepts the task, key and token"
    else:
        with aggregator.store.begin_transaction() as tx:
            status = BatchTable(tx.db).get_helper_status(task.name)
        is_healthy = status.last_response_time and not status.error
        error = "" if is_healthy else "no successful contact; set TWOCOINS_TOKEN to see the cause"
        success = "the helper accepted the server's last request"
    yield CheckResult("helper", not error, error or success)
