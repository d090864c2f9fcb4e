"""The leader's HTTP client for its helper. Every request is idempotent."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import requests

from client_sdk.collection.task import Task
from client_sdk.dap.codec import ByteReader, DecodeError, decode_base64url, encode_base64url
from client_sdk.dap.messages import HpkeCiphertext, HpkeConfig
from client_sdk.dap.version import PROBLEM_TYPE_PREFIX
from client_sdk.protocol import JSON_MEDIA_TYPE

from ..dap import auth_token, messages
from ..dap.messages import (
    AggregateShareReq,
    AggregationJobInitReq,
    PrepareError,
    PrepareInit,
    PrepareResp,
)
from ..http_session import DeadlineSession

CONNECT_TIMEOUT_SECONDS = 10
# Deadlines for a whole request. A job and an aggregate share make the helper compute.
REQUEST_TIMEOUT_SECONDS, AGGREGATION_TIMEOUT_SECONDS = 15, 120
# Delays between attempts, for a dropped connection. A longer outage is left to the next round.
RETRY_DELAYS_SECONDS = (0.1, 0.5)
_MAX_RESPONSE_BYTES = 1 << 20
_MAX_HPKE_CONFIG_COUNT = 256
_HPKE_ERRORS = (PrepareError.HPKE_UNKNOWN_CONFIG_ID, PrepareError.HPKE_DECRYPT_ERROR)


class HelperUnavailableError(Exception):
    """No request to this helper can succeed now. The message is for the operator."""


class HelperRefusedError(Exception):
    """One task or batch is blocked, but others may not be. The message is for the operator."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class HelperEndpoint(NamedTuple):
    """A helper's URL, with the session and the authentication token to use for it."""

    session: DeadlineSession
    url: str
    token: str


class HelperClient:
    """Sends one task's requests. Failures raise HelperUnavailableError or HelperRefusedError."""

    def __init__(self, endpoint: HelperEndpoint, task: Task, verify_key: bytes) -> None:
        self._endpoint, self._task = endpoint, task
        self._task_path = f"tasks/{encode_base64url(task.id)}"
        self._key_check = auth_token.compute_key_check(verify_key)

    def provision_task(self) -> bool:
        """Provision the task, and verify that the server is a helper that accepts our token.

        Returns:
            Whether the helper lists `helper.key`. If not, call `verify_helper_key`.
        """
        description = json.dumps(self._task.description).encode()
        try:
            response = self._request("PUT", self._task_path, bytes, description)
        except HelperRefusedError as error:
            if error.status not in (404, 405):
                raise
            # Another implementation, such as Janus, whose operator provisions each task.
            is_key_listed = self.is_key_listed()
            self._verify_token()
            return is_key_listed
        if response:
            raise HelperRefusedError(self._describe_wrong_server("unexpected response body"))
        return self.is_key_listed()

    def is_key_listed(self) -> bool:
        """Return whether the helper's HPKE configurations for the task include `helper.key`."""
        response = self._request(
            "GET", f"hpke_config?task_id={encode_base64url(self._task.id)}", bytes
        )
        try:
            configs = _decode_hpke_configs(response)
        except DecodeError:
            raise HelperRefusedError(
                self._describe_wrong_server("invalid HpkeConfigList")
            ) from None
        return HpkeConfig.decode(decode_base64url(self._task.helper_key)) in configs

    def verify_helper_key(self, synthetic_report: PrepareInit) -> None:
        """Verify that the helper can decrypt a report, in a batch that is never collected.

        Janus with global HPKE keys lists only those, but still decrypts with a task's own key.
        """
        [(_, result)] = self.run_job(
            os.urandom(16), AggregationJobInitReq(os.urandom(32), [synthetic_report])
        )
        if result in _HPKE_ERRORS:
            raise HelperRefusedError(
                f"The server at {self._endpoint.url} does not have `helper.key`."
            )

    def run_job(self, job_id: bytes, request: AggregationJobInitReq) -> list[PrepareResp]:
        responses = self._request(
            "PUT",
            f"{self._task_path}/aggregation_jobs/{encode_base64url(job_id)}",
            messages.decode_aggregation_job_resp,
            request.encode(),
            messages.JOB_INIT_REQ_MEDIA_TYPE,
            AGGREGATION_TIMEOUT_SECONDS,
        )
        sent_ids = [prepare_init.header.id for prepare_init in request.prepare_inits]
        if [response.report_id for response in responses] != sent_ids:
            raise HelperRefusedError(
                "Helper's AggregationJobResp lists other reports than the request."
            )
        return responses

    def get_aggregate_share(self, request: AggregateShareReq) -> HpkeCiphertext:
        return self._request(
            "POST",
            f"{self._task_path}/aggregate_shares",
            messages.decode_aggregate_share,
            request.encode(),
            messages.AGGREGATE_SHARE_REQ_MEDIA_TYPE,
            AGGREGATION_TIMEOUT_SECONDS,
        )

    def _verify_token(self) -> None:
        """Send an empty job, since DAP has no authenticated request without an effect."""
        path = f"{self._task_path}/aggregation_jobs/{encode_base64url(bytes(16))}"
        try:
            self._request("PUT", path, bytes, b"", messages.JOB_INIT_REQ_MEDIA_TYPE)
        except HelperRefusedError as error:
            if error.code != "invalidMessage":  # It parsed the body, so it accepted the token.
                raise
        else:
            raise HelperRefusedError(
                self._describe_wrong_server("it accepted an empty aggregation job")
            )

    def _describe_wrong_server(self, reason: str) -> str:
        return f"No helper is at {self._endpoint.url} ({reason}); check `helper.url`."

    def _request[T](
        self,
        method: str,
        path: str,
        decode: Callable[[bytes], T],
        body: bytes = b"",
        content_type: str = JSON_MEDIA_TYPE,
        timeout_seconds: float | None = None,
    ) -> T:
        timeout_seconds = timeout_seconds or REQUEST_TIMEOUT_SECONDS
        try:
            return decode(
                self._send_with_retries(method, path, body, content_type, timeout_seconds)
            )
        except TimeoutError:
            url = self._endpoint.url
            raise HelperUnavailableError(
                f"The helper at {url} timed out after {timeout_seconds:g} s."
            ) from None
        except DecodeError as error:
            raise HelperRefusedError(f"Helper returned a malformed response: {error}.") from None

    def _send_with_retries(
        self, method: str, path: str, body: bytes, content_type: str, timeout_seconds: float
    ) -> bytes:
        for delay_seconds in RETRY_DELAYS_SECONDS:
            with suppress(HelperUnavailableError):
                return self._send(method, path, body, content_type, timeout_seconds)
            time.sleep(delay_seconds)
        return self._send(method, path, body, content_type, timeout_seconds)

    def _send(
        self, method: str, path: str, body: bytes, content_type: str, timeout_seconds: float
    ) -> bytes:
        session, url, _ = self._endpoint
        try:
            with (
                session.enforce_deadline(timeout_seconds),
                session.request(
                    method,
                    f"{url}/{path}",
                    data=body,
                    headers={
                        auth_token.KEY_CHECK_HEADER: self._key_check,
                        "Content-Type": content_type,
                    },
                    auth=self._add_authorization,  # A .netrc would override a plain header.
                    timeout=(CONNECT_TIMEOUT_SECONDS, timeout_seconds),
                    allow_redirects=False,
                    stream=True,
                ) as response,
            ):
                content = b""
                for chunk in response.iter_content(1 << 16):
                    content += chunk
                    if len(content) > _MAX_RESPONSE_BYTES:
                        raise HelperUnavailableError(f"The response from {url} is too long.")
        except requests.RequestException as error:
            raise HelperUnavailableError(
                f"The helper at {url} does not answer ({type(error).__name__})."
            ) from None
        if response.status_code not in (200, 201):
            raise self._convert_error_response(response.status_code, content)
        return content

    def _add_authorization(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._endpoint.token}"
        return request

    def _convert_error_response(
        self, status: int, body: bytes
    ) -> HelperUnavailableError | HelperRefusedError:
        try:
            problem = json.loads(body)
            code = str(problem.get("type", "")).removeprefix(PROBLEM_TYPE_PREFIX)
            detail = str(problem.get("detail") or problem.get("title") or problem.get("error", ""))
        except ValueError, AttributeError, RecursionError:
            code = detail = ""
        if status == 401:
            return HelperUnavailableError(
                f"The helper does not accept the token in {auth_token.TOKEN_VARIABLE}."
            )
        if code == "unrecognizedTask":
            task_id = encode_base64url(self._task.id)
            return HelperRefusedError(
                f"The helper does not have task {task_id}; its operator must add it."
            )
        if not code and (status == 404 or 300 <= status < 400):
            return HelperRefusedError(self._describe_wrong_server(f"HTTP {status}"), status)
        # The helper's text is untrusted, and goes into a log and onto a page.
        text = "".join(filter(str.isprintable, f"{code} {detail}"[:300])).strip(" .")
        message = f"The helper answers with HTTP {status}" + (f": {text}." if text else ".")
        return (
            HelperUnavailableError(message)
            if status == 429 or status >= 500
            else HelperRefusedError(message, status, code)
        )


def _decode_hpke_configs(data: bytes) -> list[HpkeConfig]:
    with ByteReader(data) as reader:
        return [
            HpkeConfig(
                item.read_uint(1),
                item.read_uint(2),
                item.read_uint(2),
                item.read_uint(2),
                item.read_opaque(2),
            )
            for item in reader.iter_items(2, _MAX_HPKE_CONFIG_COUNT)
        ]
