"""Nothing observable except a report's randomized answers depends on the true answers.

The tests are exact: two devices get the same random bytes and the same events, and differ only in
what they record. Equality for every seed implies equal distributions.
"""

import json
import os
import random
import re
from contextlib import contextmanager
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import UNREACHABLE_URL, make_collection
from support.sdk import BOOLEAN_ATTRIBUTES, MIXED_ATTRIBUTES, REDUCER_ATTRIBUTES, TWO_YEARS

from client_sdk import Client
from client_sdk.privacy import mechanisms
from client_sdk.privacy.attribute_types import Attribute
from client_sdk.protocol import UploadOutcome
from client_sdk.testing import Capture

ATTRIBUTES = MIXED_ATTRIBUTES | BOOLEAN_ATTRIBUTES | REDUCER_ATTRIBUTES
PACED_COLLECTION = make_collection(ATTRIBUTES, epsilon=2, budget=24, **TWO_YEARS)
HEADCOUNT_COLLECTION = make_collection(
    ATTRIBUTES, epsilon=2, budget=24, headcount=True, **TWO_YEARS
)
TRUE_ANSWERS = {
    "a": True,
    "b": True,
    "c": True,
    "theme": "dark",
    "rating": 7,
    "site": "example.org",
}
TRUE_ANSWERS |= {"used": ["add", "drop"], "total": 3, "most": 9, "took": 0.5, "failed": True}


class Observer(Capture):
    """Logs all externally observable events. Its disk and network can fail."""

    def __init__(self):
        super().__init__()
        self.log, self.disk_full, self.offline = [], False, False

    def _get_store(self, path):
        store, observer = super()._get_store(path), self

        class FaultyStore:
            read_document, remove_answers, spool = (
                store.read_document,
                store.remove_answers,
                store.spool,
            )

            @contextmanager
            def open_transaction(self, **options):
                with store.open_transaction(**options) as document:
                    before = json.dumps(document)
                    yield document
                    if observer.disk_full and json.dumps(document) != before:
                        raise OSError("the disk is full")

        return FaultyStore()

    def _send_message(self, url, message, connected, deadline):
        self.log_debug(f"POST {url} {message.body.decode()}")
        return (
            UploadOutcome(False, "offline", is_from_aggregator=False)
            if self.offline
            else UploadOutcome(True)
        )

    def is_debugging(self):
        return True

    def log_debug(self, message):
        def mask_answers(answers):  # The attribute names stay visible.
            return re.sub(r':("[^"]*"|\d+)', "", answers[0])

        self.log.append((self.get_time(), re.sub(r'(?<="answers":)\{.*?\}', mask_answers, message)))

    def set_timer_enabled(self, device, busy):
        self.log_debug(f"timer {busy}")
        super().set_timer_enabled(device, busy)


def isolate_reducer_randomness(patch):
    """Reservoir sampling must not consume the random bytes that the two devices share."""
    merge_values = Attribute.merge_values

    def merge_in_isolation(*arguments):
        shared, os.urandom = os.urandom, random.randbytes
        try:
            return merge_values(*arguments)
        finally:
            os.urandom = shared

    patch.setattr(Attribute, "merge_values", merge_in_isolation)


def observe_device(events, seed, record_answers, collection=PACED_COLLECTION):
    """Return the observable log. `record_answers(client)` runs at each "use" event."""
    with pytest.MonkeyPatch.context() as patch, Observer() as observer:
        patch.setattr(os, "urandom", random.Random(seed).randbytes)
        isolate_reducer_randomness(patch)
        observer.move_to(date(2020, 1, 1))
        client = Client(collection, UNREACHABLE_URL, consent=True)
        for event, value in events:
            match event:
                case "use":
                    record_answers(client)
                case "launch":
                    client.close()
                    client = Client(collection, UNREACHABLE_URL, consent=client.consent)
                case "wait":
                    observer.advance(hours=value)
                case "jump":  # The clock moves without a timer tick.
                    observer._now += value * 3600
                case "consent":
                    client.set_consent(value)
                case "flush":
                    observer.log_debug(f"flushed {client.flush()}")
                case _:
                    setattr(observer, event, value)
            status = client.status()
            observer.log_debug(f"{status._replace(waiting=len(status.waiting))}")
        return observer.log


HOURS = [0.001, 0.1, 24, 500, 750, 750, -750]
EVENTS = [
    *[("use", None), ("launch", None)] * 4,
    ("flush", None),
    *[(attribute, hours) for attribute in ("wait", "jump") for hours in HOURS],
    *[("consent", value) for value in (True, True, True, False, None)],
    *[(fault, value) for fault in ("disk_full", "offline") for value in (True, False, False)],
]


def generate_histories(count):
    return [(random.Random(seed).choices(EVENTS, k=120), seed) for seed in range(count)]


@pytest.mark.slow
def test_answers_do_not_affect_observable_events():
    posts = 0
    for events, seed in generate_histories(60):
        collection = HEADCOUNT_COLLECTION if seed % 3 == 0 else PACED_COLLECTION
        idle = observe_device(events, seed, lambda client: None, collection)
        assert (
            observe_device(events, seed, lambda client: client.record(**TRUE_ANSWERS), collection)
            == idle
        )
        posts += sum(message.startswith("POST") for _, message in idle)
    assert posts > 100


def test_noninterference_check_detects_conditional_flush():
    def record_and_flush(client):
        client.record(a=True)
        client.flush()

    def get_requests(*arguments):
        return [item for item in observe_device(*arguments) if item[1].startswith("POST")]

    assert any(
        get_requests(*events, record_and_flush) != get_requests(*events, lambda _: None)
        for events in generate_histories(60)
    )


@given(st.integers(0, 2**32), st.integers(0, 2**32))
def test_debug_log_hides_sampled_period(one, other):
    events = [("use", None), ("launch", None), ("wait", 24), ("flush", None), ("consent", False)]
    views = [
        observe_device(events, seed, lambda c: c.record(**TRUE_ANSWERS)) for seed in (one, other)
    ]
    assert views[0] == views[1]


@pytest.mark.parametrize("attributes", [1, 200], ids=["one page", "many pages"])
@pytest.mark.parametrize("ending", ["sealed", "erased"])
def test_state_files_retain_no_answer(
    launch_client, clock, tmp_path, monkeypatch, attributes, ending
):
    """With forced noise and the same seed, an active and an idle device leave equal files."""
    attributes = ATTRIBUTES | {f"a{number}": "Something" for number in range(attributes)}
    collection = make_collection(attributes, epsilon=16, budget=16 * 24, **TWO_YEARS)
    monkeypatch.setattr(
        mechanisms, "sample_uint64s", lambda count: [mechanisms.UINT64_RANGE - 1] * count
    )
    monkeypatch.setattr(
        "client_sdk.device.state_machine.UploadWorker.start_upload", lambda *_: None
    )
    isolate_reducer_randomness(monkeypatch)
    final_files, sizes = [], set()
    for answers in ({}, TRUE_ANSWERS | {"a0": True}):
        monkeypatch.setattr(os, "urandom", random.Random(1).randbytes)
        directory = tmp_path / f"device-{len(answers)}"
        clock.set("2020-01-15")
        client = launch_client(collection, state_dir=directory)
        for name, value in [*answers.items()] * 20:
            client.record(**{name: value})
            sizes.add(
                tuple(sorted((item.name, item.stat().st_size) for item in directory.iterdir()))
            )
        sizes.add(tuple(sorted((item.name, item.stat().st_size) for item in directory.iterdir())))
        clock.set("2020-02-15")
        client.close() if ending == "sealed" else client.set_consent(False)
        final_files.append({file.name: file.read_bytes() for file in directory.iterdir()})
    assert final_files[0] == final_files[1]
    assert len(sizes) == 1


def test_unsampled_period_writes_no_answers(launch_client, app, monkeypatch):
    monkeypatch.setattr(
        "client_sdk.device.budget_ledger.sample_uniform_int", lambda limit: limit - 1
    )
    client = launch_client(PACED_COLLECTION)
    before = (app.state_dir / "app.sqlite").read_bytes()
    client.record(**TRUE_ANSWERS)
    client.close()
    assert [file.read_bytes() for file in app.state_dir.iterdir()] == [before]
