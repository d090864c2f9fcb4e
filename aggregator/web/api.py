"""The read API's routes."""

from collections.abc import Mapping, Sequence

import msgspec
from flask import Blueprint, Response, request

from client_sdk import Collection
from client_sdk.protocol import JSON_MEDIA_TYPE

from ..errors import InputError
from ..estimation.notes import describe_meaning
from ..estimation.rows import (
    ComparisonRow,
    DeviceCountRow,
    EstimateRow,
    build_json_rows,
    transpose_rows,
)
from ..query.csv_export import format_csv, format_csv_columns
from ..query.parameters import Query
from . import openapi
from .api_schemas import CollectionSummary, RevisionSummary
from .base_app import require_token
from .service import get_aggregator

public_blueprint = Blueprint("public", __name__)
read_blueprint = Blueprint("reads", __name__)
read_blueprint.before_request(require_token)


@public_blueprint.get("/openapi.json")
def get_openapi_document() -> Response:
    return _make_json_response(openapi.build_document())


@read_blueprint.get("/v1/collections")
def list_collections() -> Response:
    aggregator = get_aggregator()
    with aggregator.store.begin_transaction() as tx:
        revisions = aggregator.catalog.get_visible_revisions(tx)
        report_counts = tx.count_reports_by_revision()
    summaries = [
        _summarize_collection([*revisions[name].values()], report_counts)
        for name in sorted(revisions)
    ]
    return _make_json_response({"collections": summaries})


@read_blueprint.get("/v1/collections/<name>/estimates")
def get_estimates(name: str) -> Response:
    query, engine = _parse_query(), get_aggregator().create_query_engine(name)
    by = engine.get_group_columns(query)
    return _make_table_response(
        "estimates", transpose_rows(engine.estimate_rows(query), EstimateRow, by)
    )


@read_blueprint.get("/v1/collections/<name>/devices")
def get_devices(name: str) -> Response:
    query = _parse_query()
    rows = get_aggregator().create_query_engine(name).count_devices(query)
    by = [name for name in query.by if name != "period"]
    return _make_table_response("devices", transpose_rows(rows, DeviceCountRow, by))


@read_blueprint.get("/v1/collections/<name>/compare")
def get_comparisons(name: str) -> Response:
    query = _parse_query(allow_versus=True)
    rows = get_aggregator().create_query_engine(name).compare_rows(query)
    return _make_table_response("comparisons", transpose_rows(rows, ComparisonRow, query.by))


@read_blueprint.get("/v1/collections/<name>/crosstab")
def get_crosstab(name: str) -> Response:
    crosstab = get_aggregator().create_query_engine(name).get_api_crosstab(_parse_query())
    if _parse_format() == "csv":
        return Response(format_csv(crosstab["joint"]), mimetype="text/csv")
    return _make_json_response(crosstab)


def _summarize_collection(
    revisions: Sequence[Collection], report_counts: Mapping[str, int]
) -> CollectionSummary:
    current = revisions[-1]
    summaries = [
        RevisionSummary(
            c.revision, report_counts.get(c.revision, 0), c.to_dict(), c.to_canonical_dict()
        )
        for c in revisions
    ]
    return CollectionSummary(
        name=current.name,
        period=current.schedule.unit,
        epsilon=current.epsilon,
        budget=current.budget,
        revision=current.revision,
        reports=sum(summary.reports for summary in summaries),
        meanings={name: describe_meaning(current, a) for name, a in current.attributes.items()},
        revisions=summaries,
    )


def _parse_format() -> str:
    output_format = request.args.get("format") or "json"
    if output_format not in ("json", "csv"):
        raise InputError("`format` must be json or csv")
    return output_format


def _parse_query(*, allow_versus: bool = False) -> Query:
    if not request.query_string.isascii():
        raise InputError("the query must be percent-encoded")
    _parse_format()  # Reject an invalid format before running the query.
    query = Query.parse({key: values for key, values in request.args.lists() if key != "format"})
    if query.has_baseline and not allow_versus:
        raise InputError("`versus_from`, `versus_to` and `versus.SEGMENT` are only for /compare")
    return query


def _make_table_response(key: str, columns: Mapping[str, Sequence[object]]) -> Response:
    if _parse_format() == "csv":
        return Response(format_csv_columns(columns), mimetype="text/csv")
    return _make_json_response({key: build_json_rows(columns)})


def _make_json_response(body: object) -> Response:
    return Response(msgspec.json.encode(body), mimetype=JSON_MEDIA_TYPE)
