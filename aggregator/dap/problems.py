"""DAP's error types and their encoding as problem documents (RFC 9457)."""

import json
from typing import Literal

from client_sdk.dap.version import PROBLEM_TYPE_PREFIX

PROBLEM_MEDIA_TYPE = "application/problem+json"

ProblemType = Literal[
    "batchInvalid",
    "batchMismatch",
    "invalidBatchSize",
    "invalidMessage",
    "missingTaskID",
    "outdatedConfig",
    "reportRejected",
    "reportTooEarly",
    "stepMismatch",
    "unauthorizedRequest",
    "unrecognizedAggregationJob",
    "unrecognizedTask",
]


class DapProblemError(Exception):
    """A request fails with a DAP error. `task_id` is the base64url task id, if known."""

    def __init__(
        self, code: ProblemType, detail: str, task_id: str | None = None, status: int = 400
    ) -> None:
        super().__init__(detail)
        self.code, self.detail, self.task_id, self.status = code, detail, task_id, status

    def encode(self) -> bytes:
        document = {
            "type": PROBLEM_TYPE_PREFIX + self.code,
            "status": self.status,
            "detail": self.detail,
        }
        if self.task_id:
            document["taskid"] = self.task_id
        return json.dumps(document).encode()
