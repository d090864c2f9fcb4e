"""DAP test support: keys, collections, a helper process and a scriptable leader."""

import math
import os
import subprocess
import sys
from calendar import timegm
from contextlib import contextmanager

import numpy as np
import requests
from scipy.stats import chi2

from aggregator.dap import auth_token, keys, messages
from aggregator.dap.messages import AggregateShareReq, AggregationJobInitReq, PrepareInit
from client_sdk.collection.trust_model import dap_report
from client_sdk.dap.codec import encode_base64url
from client_sdk.dap.hpke import HpkePrivateKey
from client_sdk.dap.messages import LEADER, build_input_share_binding, decode_plaintext_input_share
from client_sdk.dap.version import PROBLEM_TYPE_PREFIX
from client_sdk.vdaf import field128, prio3
from client_sdk.vdaf.prio3 import Prio3
from support.common import FALSE_FAILURE_RATE, UNREACHABLE_URL, ServerProcess, make_collection

HELPER_TOKEN = "shared-authentication-token"
LEADER_KEY = HpkePrivateKey(1, bytes(range(32)))
HELPER_KEY = HpkePrivateKey(2, bytes(range(32, 64)))
# 52 weeks in 4 windows of 13, in the past by the system clock.
EVENTS = {"period": "week", "starts": "2024-01-01", "ends": "2024-12-29", "max_events": 4}
SKETCH = {"site": {"text": True}}
CLIPPED_LIST = {"used": {"any_of": [f"label{index}" for index in range(200)], "max_labels": 3}}


def make_dap_collection(
    attributes=4, url=UNREACHABLE_URL, helper_key=HELPER_KEY, helper_options=(), **settings
):
    helper = {"operator": "Example", "url": url, "key": helper_key.public, **dict(helper_options)}
    return make_collection(
        attributes, **{"budget": 8, "key": LEADER_KEY.public, **settings}, helper=helper
    )


def write_key_file(directory, key):
    path = directory / f"{key.config.id}.key"
    if not path.exists():
        keys.write_key(path, key)
    return path


@contextmanager
def run_helper(
    directory, db=None, port=0, secrets=HELPER_TOKEN, command=("-m", "twocoins"), **options
):
    """Run `twocoins helper` on loopback, appending its log to helper.log in `directory`."""
    command = [sys.executable, *command, "helper", "--key", write_key_file(directory, HELPER_KEY)]
    command += ["--port", str(port), *(["--db", db] if db else [])]
    environment = os.environ | {auth_token.TOKEN_VARIABLE: secrets}
    with (
        open(directory / "helper.log", "a") as log_file,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log_file, text=True, env=environment, **options
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line.startswith("Helping at "), (directory / "helper.log").read_text()
            yield ServerProcess(process, line.split()[-1])
        finally:
            process.terminate()


class HelperResponseError(Exception):
    """An error response. The message starts with the status and type, as in "400 batchMismatch"."""


class ScriptedLeader:
    """A leader that sends any request, valid or not, to `helper`: a URL or a Flask app."""

    def __init__(self, helper, collection, token=HELPER_TOKEN, key=LEADER_KEY, task=None):
        self.helper, self.task, self.token, self.key = helper, task or collection.task, token, key
        self.path = f"/tasks/{encode_base64url(self.task.id)}"
        self.vdaf = Prio3(self.task.length, self.task.chunk_length)
        self.verify_key = auth_token.derive_verify_key(token, self.task.id)
        self.headers = {"Authorization": f"Bearer {token}"}
        self.prepare_states = {}  # By report id.
        self.output_shares = {}  # The leader's, by batch id and report id.

    def send_request(self, method, path, body=None, content_type=None, **options):
        """Return the status and body, or raise HelperResponseError."""
        headers = self.headers | ({"Content-Type": content_type} if content_type else {})
        if isinstance(self.helper, str):
            url = self.helper + path
            response = requests.request(
                method, url, data=body, headers=headers, timeout=60, **options
            )
            content, parse_json = response.content, response.json
        else:
            client = self.helper.test_client()
            response = client.open(path, method=method, data=body, headers=headers, **options)
            content, parse_json = response.data, response.get_json
        if response.status_code >= 400:
            problem = parse_json()
            detail = problem.get("detail") or problem.get("error")
            name = problem.get("type", "").removeprefix(PROBLEM_TYPE_PREFIX)
            raise HelperResponseError(f"{response.status_code} {name}: {detail}")
        return response.status_code, content

    def provision_task(self, description=None):
        return self.send_request("PUT", self.path, json=description or self.task.description)[0]

    def make_reports(self, count, vector=None, period=0):
        schedule, vector = self.task.schedule, vector or [0] * self.task.length
        timestamp = timegm(schedule.get_start_date(period).timetuple()) if schedule.repeats else 0
        return [dap_report.shard_and_encrypt(self.task, vector, timestamp) for _ in range(count)]

    def make_prepare_init(self, report, task=None):
        header, task = report.header, task or self.task
        plaintext = self.key.decrypt(
            report.leader_share, build_input_share_binding(task.id, header, LEADER)
        )
        self.prepare_states[header.id] = state = self.vdaf.leader_init(
            self.verify_key, header.id, header.public_share, decode_plaintext_input_share(plaintext)
        )
        return PrepareInit(header, report.helper_share, state.message)

    def put_job(self, body, job_id=None):
        path = f"{self.path}/aggregation_jobs/{encode_base64url(job_id or os.urandom(16))}"
        status, response = self.send_request("PUT", path, body, messages.JOB_INIT_REQ_MEDIA_TYPE)
        assert status in (200, 201)  # The draft specifies 201; Janus returns 200.
        return response

    def run_job(self, batch_id, reports, job_id=None):
        """Return "accepted" or the rejection reason for each report or PrepareInit."""
        prepare_inits = [
            item if isinstance(item, PrepareInit) else self.make_prepare_init(item)
            for item in reports
        ]
        responses = messages.decode_aggregation_job_resp(
            self.put_job(AggregationJobInitReq(batch_id, prepare_inits).encode(), job_id)
        )
        assert [item.report_id for item in responses] == [item.header.id for item in prepare_inits]
        output_shares = self.output_shares.setdefault(batch_id, {})
        for report_id, outcome in responses:
            if isinstance(outcome, bytes):
                output_shares[report_id] = self.vdaf.leader_finish(
                    self.prepare_states[report_id], outcome
                )
        return [
            "accepted" if isinstance(outcome, bytes) else outcome.name.lower()
            for _, outcome in responses
        ]

    def request_aggregate_share(self, batch_id, **changes):
        """Return the response body. `changes` overrides fields of the request."""
        report_ids = self.output_shares.get(batch_id, {})
        body = (
            AggregateShareReq(batch_id, len(report_ids), messages.compute_checksum(report_ids))
            ._replace(**changes)
            .encode()
        )
        path = f"{self.path}/aggregate_shares"
        return self.send_request("POST", path, body, messages.AGGREGATE_SHARE_REQ_MEDIA_TYPE)[1]

    def collect_aggregate(self, batch_id):
        """Return the batch's aggregate result with the helper's noise only."""
        binding = messages.build_aggregate_share_binding(self.task.id, batch_id)
        share = field128.decode_vector(
            self.key.decrypt(
                messages.decode_aggregate_share(self.request_aggregate_share(batch_id)), binding
            )
        )
        return [
            field128.to_signed_int(n)
            for n in field128.sum_vectors([share, *self.output_shares[batch_id].values()])
        ]


def has_laplace_scale(noise, scale, server_count=1):
    """Test by mean magnitude whether each value sums `server_count` Laplace samples of `scale`.

    The false-failure rate is at most 1e-6.
    """
    support = np.arange(-60 * math.ceil(scale), 60 * math.ceil(scale) + 1)
    pmf = np.exp(-abs(support) / float(scale))
    probabilities = pmf if server_count == 1 else np.convolve(pmf, pmf, "same")
    probabilities /= probabilities.sum()
    # Chernoff bound on the observed mean, minimized over a grid of exponents.
    slopes = np.linspace(-0.5, 0.5, 101) / float(scale)
    moments = np.log(np.exp(np.outer(slopes, abs(support))) @ probabilities)
    log_probability = len(noise) * (moments - slopes * np.abs(noise).mean()).min()
    return bool(log_probability > math.log(FALSE_FAILURE_RATE / 2))


def has_gaussian_variance(noise, variance):
    """Test by sum of squares, for a variance above 2. The false-failure rate is about 1e-7."""
    low, high = chi2.interval(1 - FALSE_FAILURE_RATE / 10, len(noise))
    return bool(low < np.square(noise).sum() / float(variance) < high)


def forge_joint_rand_shares(vdaf, nonce):
    """Shard a vector of ones with a forged joint randomness part for the helper.

    The draft's helper accepts them, and its leader does not. The chunks must have no padding.
    """
    honest = vdaf.shard([1] * vdaf.length, nonce)
    public = honest.public[:16] + bytes(16)
    helper_share, helper_proof, _ = vdaf._expand_helper_share(honest.helper, nonce)
    leader_share = field128.subtract_vectors([1] * vdaf.length, helper_share)
    # Zero seeds make the right wires zero, and so the gadget, for any left wires.
    proof = field128.encode_vector(field128.subtract_vectors([0] * len(helper_proof), helper_proof))
    return prio3.ShardedMeasurement(
        public, field128.encode_vector(leader_share) + proof + honest.leader[-16:], honest.helper
    )
