"""A device contributes at most one event per window, and only the ciphertext depends on it."""

import json
import os
import random
import re
import time
from collections import Counter
from contextlib import contextmanager, suppress
from datetime import date
from itertools import product

import pytest
from support.common import DAP_SETTINGS, UNREACHABLE_URL, make_collection
from support.sdk import CRASH_COLLECTION, read_document

from client_sdk import Client, protocol, reporting
from client_sdk.device import state_store
from client_sdk.testing import capture

# Three months in two windows: January and February, then March.
SETTINGS = {"period": "month", "starts": "2020-01-01", "ends": "2020-03-31", "max_events": 2}
EVENTS = make_collection({"a": "A", "b": "B"}, **DAP_SETTINGS, **SETTINGS)
NEXT_REVISION = make_collection({"a": "A", "b": "B", "c": "C"}, **DAP_SETTINGS, **SETTINGS)


class Killed(BaseException):
    """Stands for the death of the process."""


@pytest.fixture
def cleartext_reports(monkeypatch):
    """Make each report a JSON list of the attributes that are true, without noise."""

    def build_report(collection, codes, period, segments):
        true_names = sorted(name for name, code in codes.items() if code)
        return protocol.build_json_request(json.dumps({"period": period, "true": true_names}))

    monkeypatch.setattr(reporting, "build_report", build_report)


@pytest.fixture
def run_app(launch_client, clock, cleartext_reports):
    """Return a function that launches in a month, records, and returns all reports so far."""

    def run_app(month, *calls, consent=True):
        clock.set(f"2020-{month:02}-15")
        client = launch_client(EVENTS, consent)
        for answers in calls:
            client.record(**answers)
        client.close()
        return {report["period"]: report["true"] for report in client.status().waiting}

    return run_app


def test_each_window_reports_its_first_event(run_app):
    run_app(1, {"a": False}, {"a": True}, {"b": True})
    run_app(1, {"b": True})
    run_app(2, {"b": True})
    run_app(3, {"a": True, "b": True})
    assert run_app(4) == {0: ["a"], 1: [], 2: ["a", "b"]}


def test_two_open_periods_report_one_event(run_app):
    run_app(2, {"a": True})
    run_app(1, {"b": True})
    assert run_app(3) == {0: ["b"], 1: []}


@pytest.mark.parametrize("function", ["_commit_document", "_remove_files"])
def test_kill_while_saving_report_keeps_one_event(run_app, monkeypatch, function):
    def kill_process(*arguments):
        raise Killed

    run_app(1, {"a": True})
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(state_store, function, kill_process)
        run_app(2)
    run_app(2, {"b": True})
    assert run_app(3) == {0: ["a"], 1: []}


@pytest.mark.parametrize("ending", [(2, False), (3, True)], ids=["refusal", "end of window"])
def test_mark_is_erased(run_app, app, ending):
    marks = []
    for index, calls in enumerate([[], [{"a": True}]]):
        app.state_dir = app.directory / str(index)
        run_app(1, *calls)
        run_app(2)
        run_app(ending[0], consent=ending[1])
        marks.append(read_document(app.state_dir, EVENTS)["marks"])
    assert marks[0] == marks[1]


def test_status_counts_windows_in_which_device_ran(twocoins, cleartext_reports):
    spent = []
    for month in (1, 2, 3):
        twocoins.move_to(date(2020, month, 1))
        spent.append(Client(EVENTS, UNREACHABLE_URL, consent=True).status().spent)
    assert 0 < spent[0] == spent[1] < spent[2] == pytest.approx(8, abs=0.05)


def explore_histories():
    """Return the reports of every reachable state, each a set of (period, true attributes).

    A launch has any date, either revision, any consent, and one of three recordings. It may be
    killed at its first commit, and it never runs its exit handler.
    """
    actions = [
        *product((1, 2, 3, 4), [EVENTS, NEXT_REVISION], [True], ["", "ac", "ca"], [False]),
        *product((1, 2, 3, 4), [EVENTS], [True, False], [""], [True]),
        (1, EVENTS, False, "", False),
    ]
    pending, visited = [(None, ())], set()
    while pending:
        state = pending.pop()
        for action in actions:
            if (successor := launch_in_state(*state, *action)) not in visited:
                visited.add(successor)
                pending.append(successor)
    return {reports for _, reports in visited}


def launch_in_state(text, reports, month, collection, consent, names, is_killed):
    with capture(date(2020, month, 15)) as host, suppress(Killed):
        store = host._get_store(os.path.abspath("/state/app.sqlite"))
        store._text, open_transaction = text, store.open_transaction

        @contextmanager
        def kill_before_commit(**options):
            with open_transaction(**options) as document:
                yield document
                raise Killed

        if is_killed:
            store.open_transaction = kill_before_commit
        client = Client(collection, UNREACHABLE_URL, consent=consent, state_dir="/state")
        for name in filter(collection.attributes.get, names):  # One event each.
            client.record(**{name: True})
    new_reports = ((report["period"], *report["true"]) for report in host.reports)
    text = store._text and json.dumps(json.loads(store._text), sort_keys=True)
    return text, tuple(sorted([*reports, *new_reports]))


@pytest.mark.slow
def test_lifetime_sensitivity_over_all_histories(cleartext_reports):
    histories = explore_histories()
    for reports in histories:
        assert max(Counter(period for period, *_ in reports).values(), default=0) <= 1
    vectors = {
        frozenset((period, name) for period, *names in reports for name in names)
        for reports in histories
    }
    # Each event here has one 1, so M = 1. The bound 2·M·K is reached, and holds in each window.
    assert max(len(left ^ right) for left in vectors for right in vectors) == 2 * 1 * 2
    for vector in vectors:
        windows = [EVENTS.event_windows.get_window_index(period) for period, _ in vector]
        assert len(windows) == len(set(windows))


@pytest.mark.slow
def test_crash_changes_only_ciphertext(create_telemetry, app, network, clock, monkeypatch, capsys):
    """Two devices get the same launches and random bytes. One crashes in every run."""
    monkeypatch.setenv("TWOCOINS_DEBUG", "1")
    network.fault = 201, {}, b'{"accepted": 1, "duplicates": 0, "rejected": []}'

    def observe_device(directory, error):
        """Return what can be observed, and the true answers of the first run."""
        log, contents, network.received = [], [], []
        monkeypatch.setattr(os, "urandom", random.Random(1).randbytes)
        for month in ("2020-01", "2020-01", "2020-03", "2020-02", "2020-08", "2022-01", "2022-02"):
            clock.set(f"{month}-15")
            telemetry = create_telemetry(CRASH_COLLECTION, state_dir=directory)
            if not log:
                telemetry.set_consent(True)
            with suppress(KeyError), telemetry.run([]):
                telemetry._device.upload_worker.wait_for_uploads(time.monotonic() + 30)
                if error:
                    raise error
            contents.append(files := {path.name: path.read_bytes() for path in directory.iterdir()})
            assert not any(b"secret" in data or b"test_" in data for data in files.values())
            commit_count = files["crashes.sqlite"][24:28]  # From SQLite's header.
            output = re.sub('(?<="encrypted":")[^"]*', get_match_length, capsys.readouterr().err)
            sizes = {name: len(data) for name, data in files.items()}
            log.append((sizes, commit_count, output, telemetry.status(), telemetry.next_due()))
        telemetry.close()
        capsys.readouterr()
        requests = [request._replace(body=len(request.body)) for request in network.received]
        return (log, requests), contents[0]["crashes.sqlite+0"]

    idle_view, idle_answers = observe_device(app.directory / "a", None)
    crash_view, crash_answers = observe_device(app.directory / "b", KeyError("secret"))
    assert idle_view == crash_view and len(idle_view[1]) == 4
    assert idle_answers != crash_answers


def get_match_length(match):
    return str(len(match[0]))
