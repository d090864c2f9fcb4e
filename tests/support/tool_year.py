"""Simulates a year of a command-line tool: real Clients on real files, in parallel processes.

Each month has a release with a new version and a new command, and users join and leave. For a
larger run, in tests/: python -m support.tool_year DEVICE_COUNT COLLECTION_FILE
"""

import math
import os
import random
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from functools import cache
from multiprocessing import get_context
from typing import NamedTuple

from client_sdk import Client, Collection
from client_sdk.device.state_store import StateStore
from client_sdk.testing import Capture
from support.common import UNREACHABLE_URL

MONTH_COUNT, PROCESS_COUNT = 12, 2
RAM_DISK = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class SimulatedRun(NamedTuple):
    command: str
    seconds: float
    failed: bool


class SimulatedMonth(NamedTuple):
    release: int
    runs: list[SimulatedRun]


@cache
def make_release(file, number):
    collection = Collection.load(file).to_dict()
    collection["segments"] = {"version": [f"1.{n}" for n in range(number + 1)]}
    collection["attributes"]["commands"]["any_of"] += [f"new-{n}" for n in range(1, number + 1)]
    return Collection.from_dict(collection)


def get_commands(file, number):
    return make_release(file, number).attributes["commands"].labels


def simulate_history(file, device):
    """Return runs by month. Heavy users stay longer, upgrade sooner, run longer and fail less."""
    rng, months = random.Random(device), {}
    is_heavy_user = rng.random() < 0.4
    month = installed = rng.choice([0, rng.randrange(MONTH_COUNT)])
    while month <= MONTH_COUNT:
        if rng.random() < (0.7 if is_heavy_user else 0.3):
            installed = min(month, MONTH_COUNT - 1)
        listed = get_commands(file, installed)[:-1]
        favorites = [*listed[:3], listed[0], listed[-1]]
        months[month] = SimulatedMonth(
            installed,
            [
                SimulatedRun(
                    rng.choice(favorites),
                    rng.lognormvariate(-0.3 if is_heavy_user else -1.2, 1.2),
                    rng.random() < (0.1 if is_heavy_user else 0.3),
                )
                for _ in range(rng.randint(2, 4) if is_heavy_user else rng.randint(1, 2))
            ],
        )
        if rng.random() < (0.1 if is_heavy_user else 0.4):
            break
        month += rng.choice([1, 1, 2])
    return months


class DiskCapture(Capture):
    def _get_store(self, path):
        return StateStore(path)


def run_month(file, directory, month, devices, process):
    """Execute one process's part of a month's runs, concurrently with the other processes."""
    with DiskCapture() as captured:
        starts = make_release(file, 0).schedule.starts
        captured.move_to(date(starts.year + month // 12, month % 12 + 1, 15))
        for device, (number, runs) in devices:
            for run in runs[process::PROCESS_COUNT]:
                client = Client(
                    make_release(file, number),
                    UNREACHABLE_URL,
                    consent=True,
                    segments={"version": f"1.{number}"},
                    state_dir=f"{directory}/{device}",
                )
                client.record(commands=run.command, seconds=run.seconds, failed=run.failed)
                client.close()
    return captured.headcounts + captured.reports


def collect_messages(file, histories):
    sent = []
    with (
        tempfile.TemporaryDirectory(dir=RAM_DISK) as directory,
        ProcessPoolExecutor(PROCESS_COUNT, get_context("spawn")) as pool,
    ):
        for month in range(MONTH_COUNT + 1):
            active = [
                (device, item[month]) for device, item in enumerate(histories) if month in item
            ]
            jobs = [
                pool.submit(run_month, file, directory, month, active, n)
                for n in range(PROCESS_COUNT)
            ]
            sent += [message for job in jobs for message in job.result()]
    return sent


def compute_true_values(file, histories):
    """Key by (period or None, attribute, value). Only devices that return can report."""
    schedule, active, reporting = (
        make_release(file, 0).schedule,
        defaultdict(list),
        defaultdict(list),
    )
    for item in histories:
        for month in item.keys() - {MONTH_COUNT}:
            for period in (None, schedule.format_period(month)):
                active[period].append(item[month])
                reporting[period] += [item[month]] if month < max(item) else []
    true_values = {}
    for period, months in reporting.items():
        true_values[period, "devices", "active"] = len(active[period])
        for n in range(MONTH_COUNT):
            installed = [item.release == n for item in active[period]]
            true_values[period, "version", f"1.{n}"] = sum(installed) / len(installed)
        for label in get_commands(file, MONTH_COUNT - 1):
            # Among the devices whose release has the command.
            eligible = [item for item in months if label in get_commands(file, item.release)]
            used = [any(run.command == label for run in item.runs) for item in eligible]
            true_values[period, "commands", label] = sum(used) / max(1, len(eligible))
        # Every device counts equally, however many runs it had.
        runs = [(run, 1 / len(item.runs) / len(months)) for item in months for run in item.runs]
        true_values[period, "failed", True] = sum(weight for run, weight in runs if run.failed)
        cumulative_weight = 0
        for run, weight in sorted(runs, key=lambda pair: pair[0].seconds):
            cumulative_weight += weight
            for name in ("p50", "p95"):
                if cumulative_weight >= int(name[1:]) / 100:
                    true_values.setdefault((period, "seconds", name), run.seconds)
    return true_values


def compare_estimates(file, devices, make_app, confidence):
    """Return (key, low, true value, high) for each estimate."""
    from support.common import AUTH_HEADERS, JSON_LINES_HEADERS, encode_batch

    histories = [simulate_history(file, device) for device in range(devices)]
    sent, true_values = collect_messages(file, histories), compute_true_values(file, histories)
    for number in range(MONTH_COUNT):
        http_client = make_app(make_release(file, number)).test_client()
    for first in range(0, len(sent), 1000):
        reply = http_client.post(
            "/v1/reports", data=encode_batch(sent[first : first + 1000]), headers=JSON_LINES_HEADERS
        )
        assert not reply.json["rejected"], reply.json

    def get_json(route, **query):
        path = f"/v1/collections/{make_release(file, 0).name}/{route}"
        return http_client.get(
            path, query_string={"confidence": confidence, **query}, headers=AUTH_HEADERS
        ).json

    intervals = {}
    for row in get_json("estimates")["estimates"] + get_json("estimates", by="period")["estimates"]:
        if row["estimate"] is not None:
            intervals[row.get("period"), row["attribute"], row["value"]] = row["low"], row["high"]
    for row in get_json("devices")["devices"]:
        intervals[row["period"], "devices", "active"] = row["active_low"], row["active_high"]
    return [
        (
            key,
            -math.inf if low is None else low,
            true_values[key],
            math.inf if high is None else high,
        )
        for key, (low, high) in intervals.items()
        if key in true_values
    ]


def main(devices, file):
    from aggregator import create_app
    from support.common import TOKEN, FakeClock

    with tempfile.TemporaryDirectory() as directory:

        def make_app(collection):
            return create_app(
                [collection], f"{directory}/db", TOKEN, clock=FakeClock("2100-01-01"), rate_limit=0
            )

        comparisons = compare_estimates(file, devices, make_app, 0.95)
    covered = defaultdict(list)
    for (period, attribute, value), low, true, high in comparisons:
        covered[attribute].append(low <= true <= high)
        if period is None and true:
            print(f"{attribute:10}{value!s:14}{true:8.3f} in {low:.3f} to {high:.3f}")
    for attribute, item in covered.items():
        print(f"{attribute}: {sum(item)} of {len(item)} intervals at 95% cover the true value")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
