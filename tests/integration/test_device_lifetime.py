"""Real Clients over simulated years, compared with a model of what each could report."""

import math
import random
from collections import Counter, defaultdict
from datetime import date, timedelta

import pytest
from support.common import (
    AUTH_HEADERS,
    FALSE_FAILURE_RATE,
    JSON_LINES_HEADERS,
    UNREACHABLE_URL,
    encode_batch,
    make_collection,
)
from support.sdk import NOISELESS_EPSILON, TWO_YEARS

from client_sdk import Client, protocol
from client_sdk.device import budget_ledger
from client_sdk.device.state_store import StateStore
from client_sdk.testing import Capture, capture

START_DATE = date(2020, 1, 1)
COMPARISON_FAILURE_RATE = FALSE_FAILURE_RATE / 200  # A run makes fewer than 200 comparisons.


class DeviceModel:
    """A device that samples every period and does not randomize."""

    def __init__(self):
        self.opened, self.open, self.delivered = set(), {}, {}

    def record_launch(self, collection, day, consent, answers):
        month = day.isoformat()[:7]
        if consent is False:
            self.open.clear()
        if consent:
            if "2020-01" <= month <= "2021-12" and month not in self.opened:
                self.opened.add(month)
                self.open[month] = dict.fromkeys(collection.attributes, 0)
            for name in answers.keys() & self.open.get(month, {}).keys():
                self.open[month][name] |= answers[name]
            for ended_month in [item for item in self.open if item < month]:
                self.delivered[ended_month] = self.open.pop(ended_month)


def simulate_device(seed, old, new, state_dir=None):
    """Heavy users answer yes more often, so incorrect pacing would bias the estimates."""
    rng, model = random.Random(seed), DeviceModel()
    is_heavy_user = rng.random() < 0.3
    day = START_DATE + timedelta(rng.choice([-20, 0, rng.randrange(600)]))
    upgrade = START_DATE + timedelta(rng.randrange(200, 500))
    with capture() as captured:
        while day < date(2022, 3, 1):
            clock_date = day + timedelta(rng.choices([0, -70, 70, 5000], [90, 5, 4, 1])[0])
            consent = rng.choices([True, False, None], [92, 5, 3])[0]
            collection = old if day < upgrade else new
            rates = {"kept": 0.7 if is_heavy_user else 0.1, "retired": 0.3, "added": 0.5}
            answers = {name: rng.random() < rates[name] for name in collection.attributes}
            captured.move_to(clock_date)
            client = Client(collection, UNREACHABLE_URL, consent=consent, state_dir=state_dir)
            client.record(**answers)
            client.close()
            model.record_launch(collection, clock_date, consent, answers)
            day += timedelta(rng.randint(10, 30) if is_heavy_user else rng.randint(30, 150))
        status = client.status()
    periods = [collection.schedule.parse_period(report["period"]) for report in captured.reports]
    assert len({collection.schedule.get_window_index(period) for period in periods}) == len(periods)
    assert status.spent == len(periods) * collection.epsilon <= collection.budget
    return captured.reports, model.delivered


def make_releases(epsilon, reports):
    settings = {"epsilon": epsilon, "budget": epsilon * reports, **TWO_YEARS}
    return make_collection(["kept", "retired"], **settings), make_collection(
        ["kept", "added"], **settings
    )


@pytest.mark.parametrize("reports", [24, 7])
@pytest.mark.slow
def test_noiseless_reports_match_model_on_disk(monkeypatch, tmp_path, reports):
    monkeypatch.setattr(Capture, "_get_store", lambda _, path: StateStore(path))
    for seed in range(12):
        sent, true_values = simulate_device(
            seed, *make_releases(NOISELESS_EPSILON, reports), tmp_path / str(seed)
        )
        answers = {report["period"]: report["answers"] for report in sent}
        assert all(true_values[period] == answers[period] for period in answers)
        assert reports < 24 or answers == true_values


def find_wrong_estimates(make_app, devices):
    """Return the estimates that contradict the true values, and the number compared."""
    old, new = make_releases(4, 7)  # Windows of three and four months.
    reports, true_values = [], defaultdict(list)
    for seed in range(devices):
        sent, delivered = simulate_device(seed, old, new)
        reports += sent
        for period, answers in delivered.items():
            for name, answer in answers.items():
                true_values[period, name].append(answer)
                true_values[None, name].append(answer)
    make_app(old)
    http_client = make_app(new).test_client()
    reply = http_client.post(
        protocol.REPORTS_PATH, data=encode_batch(reports), headers=JSON_LINES_HEADERS
    )
    assert reply.json["accepted"] == len(reports)

    rows, wrong_rows = [], []
    for by in ("", "&by=period"):
        path = f"/v1/collections/app/estimates?confidence={1 - COMPARISON_FAILURE_RATE}{by}"
        rows += http_client.get(path, headers=AUTH_HEADERS).json["estimates"]
    for row in rows:
        answers = true_values[row.get("period"), row["attribute"]]
        # Bernstein's bound: a device-period adds its weight, 4 at most, or nothing.
        log = math.log(2 / COMPARISON_FAILURE_RATE)
        margin = math.sqrt(2 * 3 * len(answers) * log) + 2 * log
        if abs((row["devices"] or 0) - len(answers)) > margin or (
            row["reports"] and not row["low"] <= sum(answers) / len(answers) <= row["high"]
        ):
            wrong_rows.append(row)
    return wrong_rows, len(rows)


@pytest.mark.slow
def test_estimates_match_model(make_app):
    wrong_rows, compared = find_wrong_estimates(make_app, 2500)
    assert (wrong_rows, compared) == ([], 3 * 25)


@pytest.mark.slow
def test_estimate_check_detects_eager_reporting(make_app, monkeypatch):
    activate = budget_ledger.BudgetLedger.activate_period

    def activate_eagerly(self, period, *where):
        window = self._collection.schedule.get_window_index(period)
        self._document["drawn"].setdefault(str(window), period)
        return activate(self, period, *where)

    monkeypatch.setattr(budget_ledger.BudgetLedger, "activate_period", activate_eagerly)
    assert find_wrong_estimates(make_app, 200)[0]


def test_late_install_has_same_sampling_probability():
    collection, count, trials = make_collection(epsilon=1, budget=6, **TWO_YEARS), Counter(), 1000
    for _ in range(trials):
        with capture(date(2020, 4, 1)) as captured:  # The last month of a four-month window.
            client = Client(collection, UNREACHABLE_URL, consent=True)
            captured.advance(days=30)
            client.close()
        count.update(report["period"] for report in captured.reports)
    assert list(count) == ["2020-04"]
    margin = math.sqrt(math.log(2 / FALSE_FAILURE_RATE) / 2 / trials)  # Hoeffding's bound.
    assert count["2020-04"] / trials == pytest.approx(1 / 4, abs=margin)


@pytest.mark.parametrize(("epsilon", "budget", "reports"), [(0.5, 5.0, 10), (0.2, 0.6, 3)])
def test_budget_is_spent_exactly(epsilon, budget, reports):
    collection = make_collection(epsilon=epsilon, budget=budget, **TWO_YEARS)
    with capture() as captured:
        client = Client(collection, UNREACHABLE_URL, consent=True)
        for _ in range(3):  # The clock goes back to the start, twice.
            captured.move_to(START_DATE)
            for _ in range(40):
                client.record(dark_mode=True)
                captured.advance(days=20)
            assert len(captured.reports) == reports
            assert client.status()[2:4] == (budget, 0)
