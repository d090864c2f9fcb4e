"""The leader's routes other than uploads: its HPKE configuration, and `collect`."""

import msgspec
from flask import Blueprint, Response, request

from client_sdk.dap.codec import decode_base64url
from client_sdk.dap.messages import DAP_PATH_PREFIX, HpkeConfig

from ..dap.messages import HPKE_CONFIG_LIST_MEDIA_TYPE, encode_hpke_config_list
from ..dap.problems import PROBLEM_MEDIA_TYPE, DapProblemError
from ..errors import InputError
from ..ingest.responses import RETRY_AFTER_SECONDS, UploadResponse
from ..storage.batches import AggregationProgress, BatchTable
from .base_app import require_token, to_flask_response
from .service import get_aggregator
from .upload_views import CORS_HEADERS
lazy from ..leader.uploads import index_revisions_by_task  # It imports the ciphers, which is slow.

blueprint = Blueprint("leader", __name__)


class Collected(msgspec.Struct):
    """The aggregation state of a collection's accepted uploads, in total and by period."""

    counted: int
    waiting: int
    late: int
    rejected: int
    batches: int
    periods: list[AggregationProgress]

    @classmethod
    def from_periods(cls, periods: list[AggregationProgress]) -> Collected:
        count_fields = cls.__struct_fields__[:-1]
        totals = {name: sum(getattr(period, name) for period in periods) for name in count_fields}
        return cls(**totals, periods=periods)


@blueprint.get("/hpke_config")
@blueprint.get(DAP_PATH_PREFIX + "/<path:prefix>/hpke_config")
def get_hpke_config(prefix: str = "") -> Response:
    """Serve third-party DAP clients. The SDK reads the key from its collection file."""
    aggregator = get_aggregator()
    with aggregator.store.begin_transaction() as tx:
        catalog = aggregator.catalog.get_visible_revisions(tx)
    requested_revision = prefix.partition("/")[0]
    keys = {
        collection.get_task().leader_key
        for task_id, revisions in index_revisions_by_task(catalog).items()
        if request.args.get("task_id", task_id) == task_id
        for revision, collection in revisions.items()
        if requested_revision in ("", revision)
    }
    if len(keys) == 1:
        body = encode_hpke_config_list([HpkeConfig.decode(decode_base64url(keys.pop()))])
        headers = CORS_HEADERS | {"Cache-Control": "max-age=86400"}
        return Response(body, 200, headers, HPKE_CONFIG_LIST_MEDIA_TYPE)
    if keys:
        problem = DapProblemError("missingTaskID", "the tasks have several keys; add ?task_id=")
    else:
        problem = DapProblemError("unrecognizedTask", "no registered revision has this task")
    return Response(problem.encode(), problem.status, CORS_HEADERS, PROBLEM_MEDIA_TYPE)


@blueprint.post("/v1/collections/<name>/collect")
def collect_batches(name: str) -> Response:
    require_token()
    aggregator = get_aggregator()
    leader = aggregator.leader
    if not (leader and leader.has_collection(name)):
        with aggregator.store.begin_transaction() as tx:
            aggregator.catalog.get_revisions(tx, name)  # Raises if the name is unknown.
        raise InputError(f"{name} is not served here with a helper, so it has no batches to close")
    if error_message := leader.collect_batches(name):
        return to_flask_response(UploadResponse.from_error(502, error_message, RETRY_AFTER_SECONDS))
    if aggregator.alerts:
        aggregator.alerts.wake()
    with aggregator.store.begin_transaction() as tx:
        summary = Collected.from_periods(BatchTable(tx.db).get_progress(name))
    return to_flask_response(UploadResponse(200, msgspec.json.encode(summary)))
