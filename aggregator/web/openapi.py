"""The OpenAPI document. Its schemas are generated from the routes' request and response types."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import msgspec

from client_sdk import protocol
from client_sdk.dap.messages import DAP_PATH_PREFIX, REPORT_MEDIA_TYPE

from ..dap.messages import HPKE_CONFIG_LIST_MEDIA_TYPE
from ..dap.problems import PROBLEM_MEDIA_TYPE
from ..estimation.rows import ComparisonColumns, Crosstab, DevicesColumns, EstimateColumns
from ..ingest.json_reports import Message
from ..query.parameters import SORT_COLUMNS
from .api_schemas import CollectionSummary, ErrorResponse, ProblemDetails, UploadSummary
from .connection_test import CheckSummary
from .leader_routes import Collected

type Json = dict[str, Any]


# These also have the `by` columns.
_GROUPED_TYPES = EstimateColumns, ComparisonColumns, DevicesColumns
_SCHEMA_TYPES = (
    ErrorResponse,
    ProblemDetails,
    Message,
    UploadSummary,
    CollectionSummary,
    Crosstab,
    Collected,
    CheckSummary,
    *_GROUPED_TYPES,
)
# The published names of the schemas whose classes have more specific names.
_SCHEMA_NAMES = frozendict(
    ErrorResponse="Error",
    ProblemDetails="Problem",
    LineRejection="Rejection",
    UploadSummary="Reply",
    RevisionSummary="Revision",
    CollectionSummary="Collection",
)
_REF_TEMPLATE = "#/components/schemas/{name}"
_STRING = {"type": "string"}
_QUERY_PARAMETERS = {
    "by": "Split by these, separated by commas: period, revision or a segment.",
    "from": "The first period, included.",
    "to": "The last period, included.",
    "versus_from": "The first period of the other range.",
    "versus_to": "The last period of the other range.",
    "filters": "A segment, `period` or `revision`, with a value to keep, as in os=linux. Repeat "
    "one to keep several values. `candidates.NAME` gives the candidates of one text. "
    "In a comparison, `versus.SEGMENT` gives the baseline's value, as in versus.os=mac.",
    "attributes": "Only these attributes and segments, separated by commas.",
    "candidates": "Texts to estimate instead of the file's: comma-separated, quoted as in CSV.",
    "sort-by": "Order each list by this column, lowest first.",
    "confidence": "The confidence level of the intervals.",
    "format": "The response's format.",
    "revision": "The revision that the app's file has.",
    "task_id": "The task's id, in base64url.",
}
_PARAMETER_SCHEMAS: dict[str, Json] = {
    "filters": {"type": "object", "additionalProperties": _STRING},
    "confidence": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1, "default": 0.95},
    "sort-by": {"enum": list(SORT_COLUMNS)},
    "format": {"enum": ["json", "csv"], "default": "json"},
}
_PATH_PARAMETERS = {
    "name": "The collection's name.",
    "task": "The task's id, in base64url.",
    "prefix": "The revision, then /SEGMENT=VALUE for each segment.",
}
_ERROR_DESCRIPTIONS = {
    400: "The request is invalid or incomplete.",
    401: "The token is missing or wrong.",
    404: "No collection has that name.",
    408: "The body took too long to arrive.",
    411: "This WSGI server needs a Content-Length.",
    413: "Too large.",
    429: "This address has sent too many reports.",
    502: "The helper is unavailable, or rejected the request.",
    503: "The server is overloaded, or its database is unavailable.",
}
_UPLOAD_ERRORS = 400, 408, 411, 413, 429


@cache
def build_document() -> Json:
    """Return the OpenAPI 3.1 document. Callers must not modify it."""
    paths = {
        **_build_upload_paths(),
        **_build_dap_paths(),
        **_build_read_paths(),
        **_build_service_paths(),
    }
    for path, item in paths.items():
        if names := [name for name in _PATH_PARAMETERS if f"{{{name}}}" in path]:
            item["parameters"] = [
                _build_parameter(name, "path", _PATH_PARAMETERS[name]) for name in names
            ]
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "twocoins aggregator",
            "version": "1",
            "description": "Takes randomized reports and gives debiased estimates. "
            "docs/protocol.md and docs/api.md describe it in prose.",
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": _build_schemas(),
        },
    }


def _build_upload_paths() -> Json:
    lines = _STRING | {"description": "A Message on each line; 10,000 and 16 MiB at most."}
    responses = {
        200: _build_response(
            "Committed. At least one was accepted or was a duplicate.", _build_ref(UploadSummary)
        ),
        422: _build_response("Every one was rejected.", _build_ref(UploadSummary)),
    }
    summary = "Send a report or a headcount, or a batch. A token lifts the rate limit."
    upload = _build_operation("upload", summary, responses, _UPLOAD_ERRORS)
    upload["security"] = [{}, {"token": []}]
    content = _build_content(
        {protocol.JSON_MEDIA_TYPE: _build_ref(Message), protocol.JSON_LINES_MEDIA_TYPE: lines}
    )
    return {
        protocol.REPORTS_PATH: {"post": upload | {"requestBody": {"required": True, **content}}}
    }


def _build_dap_paths() -> Json:
    rejected = _build_response(
        "Rejected.", _build_ref(ErrorResponse), {PROBLEM_MEDIA_TYPE: _build_ref(ProblemDetails)}
    )
    paths = {}
    for prefix, suffix in (("", ""), (DAP_PATH_PREFIX + "/{prefix}", "WithPrefix")):
        responses = {
            200: _build_response("DAP's HpkeConfigList.", None, {HPKE_CONFIG_LIST_MEDIA_TYPE: {}}),
            400: rejected,
        }
        summary = "With a helper: the aggregator's public key"
        key = _build_operation(
            f"hpkeConfig{suffix}", summary, responses, (), ["task_id"], public=True
        )
        responses = {
            201: _build_response("Committed, or a duplicate.", _build_ref(UploadSummary)),
            400: rejected,
        }
        summary = "With a helper: send a report, as in DAP draft 09"
        upload = _build_operation(
            f"uploadShares{suffix}", summary, responses, _UPLOAD_ERRORS, public=True
        )
        upload["requestBody"] = {"required": True, **_build_content({REPORT_MEDIA_TYPE: {}})}
        paths[prefix + "/hpke_config"] = {"get": key}
        paths[prefix + "/tasks/{task}/reports"] = {"put": upload}
    return paths


def _build_read_paths() -> Json:
    def build_read_path(name: str, summary: str, schema: Json, *parameters: str) -> Json:
        responses = {200: _build_response(summary, schema, {"text/csv": _STRING})}
        names = [*parameters, "from", "to", "filters", "confidence", "format"]
        return {"get": _build_operation(name, summary, responses, (400, 401, 404), names)}

    root, split = "/v1/collections/{name}/", ("by", "attributes", "candidates")
    list_responses = {
        200: _build_response(
            "In order of name.", _build_list_schema("collections", CollectionSummary)
        )
    }
    collect_responses = {
        200: _build_response("Every batch that could close was aggregated.", _build_ref(Collected))
    }
    return {
        "/v1/collections": {
            "get": _build_operation(
                "collections", "Collections and their revisions", list_responses, [401]
            )
        },
        root + "estimates": build_read_path(
            "estimates",
            "Proportions, means and quantiles, with intervals",
            _build_list_schema("estimates", EstimateColumns),
            *(*split, "sort-by"),
        ),
        root + "devices": build_read_path(
            "devices",
            "Device counts by period",
            _build_list_schema("devices", DevicesColumns),
            "by",
        ),
        root + "compare": build_read_path(
            "compare",
            "One range of periods, or one value of a segment, minus another",
            _build_list_schema("comparisons", ComparisonColumns),
            *(*split, "versus_from", "versus_to"),
        ),
        root + "crosstab": build_read_path(
            "crosstab",
            "Joint and conditional rates of two yes/no `attributes`",
            _build_ref(Crosstab),
            "attributes",
        ),
        root + "check": {
            "get": _build_operation(
                "check",
                "Whether a `revision`'s reports can be stored and aggregated. With the token, the "
                "helper is contacted.",
                {200: _build_response("The outcome of each check.", _build_ref(CheckSummary))},
                parameters=["revision"],
                public=True,
            )
        },
        root + "collect": {
            "post": _build_operation(
                "collect",
                "With a helper: close batches now",
                collect_responses,
                (400, 401, 404, 502),
            )
        },
    }


def _build_service_paths() -> Json:
    metrics = {200: _build_response("In Prometheus's text format.", None, {"text/plain": _STRING})}
    health_responses = {
        200: _build_response("It is.", _build_object_schema(status={"const": "ok"}))
    }
    document_responses = {200: _build_response("OpenAPI 3.1.", {"type": "object"})}
    return {
        "/metrics": {"get": _build_operation("metrics", "This process's metrics", metrics, [401])},
        "/healthz": {
            "get": _build_operation(
                "health", "Whether the database is usable", health_responses, public=True
            )
        },
        "/openapi.json": {
            "get": _build_operation("openapi", "This document", document_responses, public=True)
        },
    }


def _build_schemas() -> Json:
    _, schemas = msgspec.json.schema_components(_SCHEMA_TYPES, ref_template=_REF_TEMPLATE)
    for schema in schemas.values():
        schema["additionalProperties"] = False
    for struct in _GROUPED_TYPES:
        schemas[struct.__name__]["additionalProperties"] = _STRING
    text = msgspec.json.encode(schemas).decode()
    text = re.sub("|".join(_SCHEMA_NAMES), lambda match: _SCHEMA_NAMES[match[0]], text)
    return msgspec.json.decode(text, type=dict[str, Any])


def _build_operation(
    name: str,
    summary: str,
    responses: Mapping[int, Json],
    errors: Sequence[int] = (),
    parameters: Sequence[str] = (),
    *,
    public: bool = False,
) -> Json:
    responses = {status: _build_error_response(status) for status in (*errors, 503)} | dict(
        responses
    )
    operation = {
        "operationId": name,
        "summary": summary,
        "parameters": [
            _build_parameter(key, "query", _QUERY_PARAMETERS[key]) for key in parameters
        ],
        "responses": {str(status): responses[status] for status in sorted(responses)},
    }
    return operation | {"security": []} if public else operation


def _build_parameter(name: str, location: str, description: str) -> Json:
    parameter = {"name": name, "in": location, "required": location == "path"}
    return parameter | {"description": description, "schema": _PARAMETER_SCHEMAS.get(name, _STRING)}


def _build_error_response(status: int) -> Json:
    response = _build_response(_ERROR_DESCRIPTIONS[status], _build_ref(ErrorResponse))
    if status in (429, 502, 503):
        seconds = {"type": "integer", "minimum": 1}
        retry_after = {"description": "Seconds to wait.", "required": True, "schema": seconds}
        response["headers"] = {"Retry-After": retry_after}
    return response


def _build_response(
    description: str, schema: Json | None, other_content: Mapping[str, Json] | None = None
) -> Json:
    as_json = {protocol.JSON_MEDIA_TYPE: schema} if schema else {}
    return {"description": description, **_build_content({**as_json, **(other_content or {})})}


def _build_content(schemas: Mapping[str, Json]) -> Json:
    return {"content": {media_type: {"schema": schema} for media_type, schema in schemas.items()}}


def _build_ref(struct: type) -> Json:
    return {"$ref": _REF_TEMPLATE.format(name=_SCHEMA_NAMES.get(struct.__name__, struct.__name__))}


def _build_list_schema(key: str, struct: type) -> Json:
    return _build_object_schema(**{key: {"type": "array", "items": _build_ref(struct)}})


def _build_object_schema(**properties: Json) -> Json:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
