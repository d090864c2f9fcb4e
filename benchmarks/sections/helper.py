"""DAP mode: the device's cost, and our helper against Janus."""

import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import batched, product

from aggregator.dap import auth_token
from aggregator.dap.messages import AggregationJobInitReq, PrepareError, PrepareInit
from aggregator.dap.preparation import prepare_as_leader
from aggregator.helper.janus import format_tasks_yaml
from aggregator.http_session import DeadlineSession
from aggregator.leader.helper_client import HelperClient, HelperEndpoint
from aggregator.noise.sampling import sample_noise
from client_sdk import reporting
from client_sdk.collection.task import Task

from .. import janus, servers
from ..context import BenchmarkContext, run_command
from ..errors import BenchmarkError, SectionSkippedError
from ..measure import SampleMean, measure_seconds
from ..servers import bind_unreachable_url
from ..table import RATE_UNIT, ResultRow
from ..workloads import (
    ATTRIBUTES_BY_LENGTH,
    HELPER_KEY,
    HELPER_TOKEN,
    LEADER_KEY,
    generate_dap_reports,
    make_any_of_attribute,
    make_choice_attributes,
    make_collection,
    make_dap_collection,
    make_yes_no_attributes,
)

_JOB_SIZE_BY_LENGTH = {16: 500, 256: 500, 1024: 226}  # As the leader sizes its jobs.
_STARTUP_SCRIPT = """import os, sys, time
start_time = time.perf_counter()
from client_sdk import Client
client = Client(sys.argv[2], sys.argv[1], consent=True, state_dir=sys.argv[3])
print(time.perf_counter() - start_time, flush=True)
assert client.status().on, client.status().reason
os._exit(0)
"""


def benchmark_report_building(context: BenchmarkContext) -> Iterator[ResultRow]:
    lists = {f"list{n}": {"any_of": [f"label{i}" for i in range(15)]} for n in range(64)}
    for description, attributes, limit in (
        ("yes/no answers", ATTRIBUTES_BY_LENGTH[16], None),
        ("yes/no answers", ATTRIBUTES_BY_LENGTH[256], 0.005),
        ("`max_labels = 8`", make_any_of_attribute(53, max_labels=8), None),
        ("`max_labels = 64`", make_any_of_attribute(1000, max_labels=64), None),
        ("a sketch", ATTRIBUTES_BY_LENGTH[1024], 0.025),
        ("lists and choices", lists | make_choice_attributes(64, 15), None),
    ):
        collection = make_dap_collection(attributes)
        codes, _ = collection.encode_values({})
        build_report = partial(reporting.build_report, collection, codes, 0, {})
        length, size = collection.get_task().length, len(build_report().body)
        label = f"Build a DAP report of {length:,} entries, {size:,} bytes: {description}"
        duration = measure_seconds(build_report, call_count=context.select_size(10, 2))
        yield ResultRow(label, duration, "s", limit, "the limit", limit and 1)

    collections = (
        make_dap_collection(make_yes_no_attributes(16)),
        make_collection(make_yes_no_attributes(16), p=0.9),
    )
    with bind_unreachable_url() as url:
        script = [sys.executable, "-c", _STARTUP_SCRIPT, url]
        apps = [
            [*script, context.write_collection(collection), context.make_directory()]
            for collection in collections
        ]
        # Interleaved. The first round creates the state and is discarded.
        _, *rounds = (
            [float(run_command(app)) for app in apps] for _ in range(context.select_size(42, 4))
        )
    ours, local_mode = map(SampleMean.from_samples, zip(*rounds, strict=True))
    label = "SDK import and construction with a helper, nothing due"
    yield ResultRow(label, ours, "s", local_mode, "ours without", 1, within_error=True)


def benchmark_helper(context: BenchmarkContext) -> Iterator[ResultRow]:
    tasks = [
        make_dap_collection(attributes).get_task() for attributes in ATTRIBUTES_BY_LENGTH.values()
    ]
    with ExitStack() as stack:
        urls = [
            stack.enter_context(
                servers.run_helper(context, stack.enter_context(servers.run_postgres()))
            )
        ]
        try:
            janus.find_janus_program()
        except SectionSkippedError as reason:
            note = f"no peer: {reason}"
        else:
            tasks_yaml = "".join(
                format_tasks_yaml(task, [HELPER_KEY], HELPER_TOKEN) for task in tasks
            )
            db, note = stack.enter_context(servers.run_postgres()), ""
            urls.append(
                stack.enter_context(janus.run_janus(context.make_directory(), db, tasks_yaml))
            )
        cases = [(task, 1, "a job at a time", 2) for task in tasks]
        for task, concurrency, description, target in [
            *cases,
            (tasks[0], 2, "two jobs at a time", None),
        ]:
            jobs = _make_jobs(task, concurrency * context.select_size(12, 3))
            ours, peer = [*_measure_rates(task, urls, jobs, concurrency), None][:2]
            label = f"The helper aggregates {task.length:,} entries, PostgreSQL, {description}"
            yield ResultRow(label, ours, RATE_UNIT, peer, "Janus", target, note=note)


def benchmark_noise(context: BenchmarkContext) -> Iterator[ResultRow]:
    months = {"period": "month", "starts": "2027-01-01", "ends": "2028-12-31"}
    for noise, length in product(("laplace", "gaussian"), (16, 1024)):
        task = make_dap_collection(ATTRIBUTES_BY_LENGTH[length], noise=noise, **months).get_task()
        duration = measure_seconds(partial(sample_noise, task.noise, length), 9)
        yield ResultRow(f"Sample {length:,} entries of {task.noise.describe()}", duration, "s")


def _make_jobs(task: Task, job_count: int) -> list[AggregationJobInitReq]:
    verify_key, jobs = auth_token.derive_verify_key(HELPER_TOKEN, task.id), []
    for _ in range(job_count):
        reports = generate_dap_reports(task, _JOB_SIZE_BY_LENGTH[task.length])
        states = prepare_as_leader(task, LEADER_KEY, verify_key, reports)
        prepare_inits = [
            PrepareInit(report.header, report.helper_share, state.message)
            for report, state in zip(reports, states, strict=True)
        ]
        jobs.append(AggregationJobInitReq(bytes(32), prepare_inits))
    return jobs


def _measure_rates(
    task: Task, urls: Sequence[str], jobs: Sequence[AggregationJobInitReq], concurrency: int
) -> list[float]:
    """Return each helper's median reports per second. They alternate, after one warm-up round."""
    clients_by_url = {url: [_connect_client(task, url) for _ in range(concurrency)] for url in urls}
    rates_by_url = {url: [] for url in urls}
    with ThreadPoolExecutor(concurrency) as pool:
        for round_jobs in batched(jobs, concurrency, strict=True):
            for url, clients in clients_by_url.items():
                start_time = time.perf_counter()
                report_count = sum(pool.map(_run_job, clients, round_jobs))
                rates_by_url[url].append(report_count / (time.perf_counter() - start_time))
    return [statistics.median(rates[1:]) for rates in rates_by_url.values()]


def _connect_client(task: Task, url: str) -> HelperClient:
    session, verify_key = DeadlineSession(), auth_token.derive_verify_key(HELPER_TOKEN, task.id)
    session.trust_env = False
    client = HelperClient(HelperEndpoint(session, url, HELPER_TOKEN), task, verify_key)
    client.provision_task()
    return client


def _run_job(client: HelperClient, job: AggregationJobInitReq) -> int:
    responses = client.run_job(os.urandom(16), job)
    if any(isinstance(response.outcome, PrepareError) for response in responses):
        raise BenchmarkError("the helper rejected a valid report")
    return len(responses)
