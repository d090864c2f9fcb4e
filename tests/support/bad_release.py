"""Simulates a tool whose release 1.3 crashes, and measures the days until the site is named.

In tests/, `python -m support.bad_release median TRIALS FRACTION…` takes medians over runs whose
batches are synthetic, and `unlisted` in place of `median` does so for a site that is not listed.
`python -m support.bad_release real` is a run with real Clients and servers.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from datetime import date, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aggregator import create_app
from aggregator.query.alert_rules import find_new_crash_sites, find_unlisted_crashes
from aggregator.query.engine import QueryEngine
from aggregator.query.releases import list_crash_sites
from aggregator.storage.catalog import Catalog
from aggregator.storage.store import Store
from aggregator.web import server
from aggregator.web.service import get_aggregator
from client_sdk import Client
from simulations.demo.synthetic_batches import store_batch
from support.common import TOKEN, UNREACHABLE_URL, FakeClock, ServerProcess, write_toml
from support.dap import HELPER_TOKEN, LEADER_KEY, run_helper
from support.sketches import SITES, make_event_collection
from support.tool_year import RAM_DISK

START_DATE = date(2026, 1, 5)  # A Monday.
RARE_SITE, FREQUENT_SITE = SITES[3], SITES[8]
UNLISTED_SITE = "1.3 app.module:unlisted"
MAX_DAYS_AFTER_RELEASE = 84


class Scenario(NamedTuple):
    """A tool's users. An affected device crashes at every launch on 1.3."""

    affected_fractions: dict[str, float]  # By crash site. No device has two.
    release_day: int
    regular_count: int = 1800
    launch_probability: float = 0.1  # Of a regular user, on each day.
    one_time_users_per_day: int = 40  # 1,200 a month. They never return, so they never report.
    mean_upgrade_days: float = 20

    def generate_launches(self, rng):
        """Yield each day's launches, as a dict from device to its crash site or None."""
        fractions = [*self.affected_fractions.values(), 1 - sum(self.affected_fractions.values())]
        sites = np.array([*self.affected_fractions, None])
        day_count = self.release_day + MAX_DAYS_AFTER_RELEASE
        device_count = self.regular_count + day_count * self.one_time_users_per_day
        device_sites = rng.choice(sites, device_count, p=fractions)
        upgrade_days = self.release_day + rng.exponential(self.mean_upgrade_days, device_count)
        for day in range(day_count):
            first_new = self.regular_count + day * self.one_time_users_per_day
            devices = [
                *np.flatnonzero(rng.random(self.regular_count) < self.launch_probability).tolist(),
                *range(first_new, first_new + self.one_time_users_per_day),
            ]
            yield {d: device_sites[d] if day >= upgrade_days[d] else None for d in devices}


def make_crash_collection(helper_url=UNREACHABLE_URL):
    """Return a weekly collection for one year, with the settings that `init --helper` writes."""
    ends = START_DATE + timedelta(weeks=52, days=-1)
    return make_event_collection(SITES, url=helper_url, starts=START_DATE, ends=ends)


def run_with_synthetic_batches(scenario, collection, rng):
    """Return the days from the release until each site is named, and until its alert is due.

    Devices and batching are modeled here. Noise, storage, decoding and alert rules are real.
    """
    attribute, windows = collection.attributes["crash_site"], collection.event_windows
    open_periods, marked, waiting = {}, set(), defaultdict(list)
    named_days, alert_days = {}, {}
    with tempfile.TemporaryDirectory(dir=RAM_DISK) as directory:
        store, catalog = Store(f"{directory}/db"), Catalog([collection])
        catalog.register_collections(store)
        for day, launches in enumerate(scenario.generate_launches(rng)):
            today, (week, weekday) = START_DATE + timedelta(day), divmod(day, 7)
            for window in [w for w in waiting if weekday == 0 and len(waiting[w]) >= 100]:
                codes = {"crash_site": np.array(waiting.pop(window))}
                period = min(week - 2, windows.get_window_periods(window)[-1])
                store_batch(store, collection, codes, period, today, rng)
            if weekday == 0 and day > scenario.release_day:
                engine = QueryEngine(store, catalog, collection.name, today)
                for days, find_sites in (
                    (named_days, list_crash_sites),
                    (alert_days, find_new_crash_sites),
                ):
                    for crash_site in find_sites(engine):
                        days.setdefault(crash_site.row.value, day - scenario.release_day)
                if find_unlisted_crashes(engine):
                    alert_days.setdefault(UNLISTED_SITE, day - scenario.release_day)
                reported_sites = {*named_days, UNLISTED_SITE} & alert_days.keys()
                if scenario.affected_fractions.keys() <= reported_sites:
                    break
            for device, site in launches.items():
                period, code = open_periods.get(device, (week, attribute.default_code))
                if period < week:
                    waiting[windows.get_window_index(period)].append(code)
                    code = attribute.default_code
                if site and (mark := (device, windows.get_window_index(week))) not in marked:
                    marked.add(mark)
                    code = attribute.encode_value(site)
                open_periods[device] = week, code
    return named_days, alert_days


class SteppedAggregator(ServerProcess):
    """An aggregator process whose clock moves, and whose workers run, only on `advance_to`."""

    def __init__(self, collection_path, db, webhook_url, today):
        command = [sys.executable, "-m", __spec__.name, "serve"]
        command += map(str, [collection_path, db, webhook_url, today])
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[1],
        )
        super().__init__(process, process.stdout.readline().strip())

    def advance_to(self, today):
        print(today, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"

    def kill(self):
        self.process.kill()
        self.process.communicate()


def serve_stepped(collection_path, db, webhook_url, today):
    clock = FakeClock(today)
    secrets = {"keys": [LEADER_KEY], "helper_token": HELPER_TOKEN}
    app = create_app(
        collection_path, db, TOKEN, webhook_url=webhook_url, rate_limit=0, clock=clock, **secrets
    )
    workers = get_aggregator(app).leader, get_aggregator(app).alerts
    for worker in workers:
        worker.stop()

    def run_rounds():
        for line in sys.stdin:
            clock.set(line.strip())
            succeeded = all(worker.run_round() for worker in workers)
            print("done" if succeeded else "blocked", flush=True)

    listener = server.create_listener("127.0.0.1", 0)
    print(server.get_listener_url(listener), flush=True)
    threading.Thread(target=run_rounds, daemon=True).start()
    server.run_server(app, listener)


@contextmanager
def run_webhook_receiver():
    """Yield a URL, and the list of the JSON documents that have been posted to it."""
    documents = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            documents.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{receiver.server_port}", documents
        finally:
            receiver.shutdown()


def run_with_real_servers(daily_launches, sites, directory):
    """Run real Clients and both servers, until a week after every one of `sites` has an alert.

    The aggregator is killed and restarted every Tuesday, the day after a batch closes.

    Returns:
        The day on which the API first named each site, and each (day, alert) that was posted.
    """
    named_days, alerts, last_day = {}, [], math.inf
    with ExitStack() as stack:
        collection = make_crash_collection(stack.enter_context(run_helper(directory)).url)
        webhook_url, documents = stack.enter_context(run_webhook_receiver())
        arguments = (
            write_toml(directory / "crashes.toml", collection),
            directory / "db",
            webhook_url,
        )
        aggregator = SteppedAggregator(*arguments, START_DATE)
        stack.callback(lambda: aggregator.kill())
        for day, launches in enumerate(daily_launches):
            today = START_DATE + timedelta(day)
            if today.isoweekday() == 2:
                aggregator.kill()
                aggregator = SteppedAggregator(*arguments, today)
            aggregator.advance_to(today)
            alerts += [(day, document) for document in documents[len(alerts) :]]
            if today.isoweekday() == 1:
                response = aggregator.get(f"/v1/collections/{collection.name}/estimates")
                for row in response.json()["estimates"]:
                    if row["detected"]:
                        named_days.setdefault(row["value"], day)
            if set(sites) <= {document.get("value") for document in documents}:
                last_day = min(last_day, day + 7)
            if day >= last_day:
                break
            for device, site in launches.items():
                state_directory = directory / "devices" / str(device)
                launch_tool(collection, aggregator.url, state_directory, today, site)
    return named_days, alerts


def launch_tool(collection, url, state_directory, today, crash_site):
    clock = FakeClock(f"{today}T12:00")
    client = Client(collection, url, consent=True, state_dir=state_directory, clock=clock)
    if crash_site:
        client.record(crash_site=crash_site)
    assert client.flush(60), client.status().last_error
    client.close()


def print_medians(trial_count, *fractions, site=RARE_SITE):
    collection, rng = make_crash_collection(), np.random.default_rng(0)
    for fraction in map(float, fractions):
        results = []
        for release_day in rng.integers(
            14, 364 - MAX_DAYS_AFTER_RELEASE, int(trial_count)
        ).tolist():
            scenario = Scenario({site: fraction}, release_day)
            results.append(run_with_synthetic_batches(scenario, collection, rng))
        for outcome, runs in zip(("named", "alert"), zip(*results, strict=True), strict=True):
            days = sorted(run.get(site, math.inf) for run in runs)
            print(
                f"{fraction:.0%} affected, {outcome}: median {statistics.median(days)} days, "
                f"90th percentile {days[len(days) * 9 // 10]}; another site in "
                f"{sum(bool(run.keys() - {site}) for run in runs)} of {len(runs)} runs"
            )


def print_real_run():
    scenario = Scenario({RARE_SITE: 0.06, FREQUENT_SITE: 0.25}, release_day=10)
    launches = scenario.generate_launches(np.random.default_rng(0))
    with tempfile.TemporaryDirectory(dir=RAM_DISK) as directory:
        named_days, alerts = run_with_real_servers(
            launches, scenario.affected_fractions, Path(directory)
        )
    for site, day in named_days.items():
        fraction = scenario.affected_fractions.get(site, 0)
        print(f"{site}, {fraction:.0%} affected: named after {day - scenario.release_day} days")
    for day, alert in alerts:
        print(f"Alert after {day - scenario.release_day} days: {alert['text']}")


if __name__ == "__main__":
    commands = {"median": print_medians, "real": print_real_run, "serve": serve_stepped}
    commands["unlisted"] = partial(print_medians, site=UNLISTED_SITE)
    commands[sys.argv[1]](*sys.argv[2:])
