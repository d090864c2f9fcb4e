"""The reduction of a period's values across calls, runs, forks and processes."""

import math
import shutil
from collections import Counter
from datetime import date

import pytest
from support.common import FALSE_FAILURE_RATE, PROJECT_ROOT, UNREACHABLE_URL, make_collection
from support.sdk import NOISELESS_EPSILON, REDUCER_COLLECTION, TWO_YEARS, read_document

from client_sdk import Client
from client_sdk.device.state_store import StateStore
from client_sdk.privacy.attribute_types import Attribute
from client_sdk.testing import capture


def read_reduced_value(app, name):
    return REDUCER_COLLECTION.attributes[name].deserialize_value(
        read_document(app.state_dir, REDUCER_COLLECTION)["open"]["0"]["answers"][name]
    )


def read_total(app):
    return REDUCER_COLLECTION.attributes["total"].finalize_value(read_reduced_value(app, "total"))


def encode_total(number):
    return REDUCER_COLLECTION.attributes["total"].encode_value(number)


def test_reducers_apply_across_runs(launch_client, clock):
    for used, number in [("add", 5), (["list", "unlisted"], 50), ((), 0.5)]:
        client = launch_client(REDUCER_COLLECTION)
        for _ in range(4):
            client.record(used=used, total=number, most=number, took=5, failed=True)
            client.record(total=None, most=None, took=None)
        client.close()
    clock.set("2020-02-15")
    true_values = {
        "used": ["add", "list", "other"],
        "total": 222,
        "most": 50,
        "took": 5,
        "failed": True,
    }
    assert launch_client(REDUCER_COLLECTION).status().waiting[0][
        "answers"
    ] == REDUCER_COLLECTION.randomize(true_values)


@pytest.mark.slow
def test_concurrent_writers_count_each_value_once(app):
    shutil.copytree(PROJECT_ROOT / "client_sdk", app.directory / "vendored")
    script = f"""
        import threading
        sys.path.insert(0, {str(app.directory)!r})
        import vendored
        options = dict(consent=True, state_dir=STATE, clock=lambda: JANUARY)
        def record_values(make):
            for _ in range(3):
                client = make(FILE, URL, **options)
                for _ in range(10):
                    client.record(total=1, took=2)
                client.close()
        print(flush=True); input()
        classes = Client, vendored.Client
        threads = [threading.Thread(target=record_values, args=[cls]) for cls in classes]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    app.run_concurrently(REDUCER_COLLECTION, [script] * 4)
    assert (read_total(app), read_reduced_value(app, "took").sample_count) == (
        encode_total(240),
        240,
    )


def test_values_buffered_at_fork_count_once(app):
    script = """
        client = create_client()
        for _ in range(20):
            client.record(total=1, took=2)
        if not (child := os.fork()):
            client.record(total=100, took=2)
            sys.exit()
        os.waitpid(child, 0)
    """
    app.run_script(REDUCER_COLLECTION, script)
    assert (read_total(app), read_reduced_value(app, "took").sample_count) == (
        encode_total(120),
        21,
    )


def test_pool_workers_save_buffered_values(app):
    script = """
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context
        client = create_client()
        def record_value(_):
            client.record(total=1)
        with ProcessPoolExecutor(2, get_context("fork")) as pool:
            list(pool.map(record_value, range(50)))
    """
    app.run_script(REDUCER_COLLECTION, script)
    assert read_total(app) == encode_total(50)


def test_collected_client_saves_buffered_values(app):
    script = """
        import gc
        for _ in range(3):
            client = create_client()
            for _ in range(20):
                client.record(total=1)
            gc.collect()
    """
    app.run_script(REDUCER_COLLECTION, script)
    assert read_total(app) == encode_total(60)


def test_failed_save_is_retried_once(launch_client, app, monkeypatch):
    client = launch_client(REDUCER_COLLECTION)
    client.record(total=1)
    with monkeypatch.context() as patch:
        patch.setattr(StateStore, "_has_ledger", lambda _: 1 / 0)
        client.record(total=10)
        client.record(total=100)
    client.close()
    assert read_total(app) == encode_total(111)


def test_new_label_is_saved_immediately(launch_client, app):
    labels = [f"label{number}" for number in range(20)]
    collection = make_collection({"used": {"any_of": labels}}, epsilon=1, budget=24, **TWO_YEARS)
    client, attribute = launch_client(collection), collection.attributes["used"]
    for label in labels:
        client.record(used=label)
    saved = attribute.deserialize_value(
        read_document(app.state_dir, collection)["open"]["0"]["answers"]["used"]
    )
    assert saved.value == attribute.encode_value(labels)


@pytest.mark.parametrize("damage", [b"", b"junk", b"\xff" * 900, None])
def test_corrupt_answers_are_reported_as_defaults(launch_client, app, clock, damage):
    """A missing report would reveal that the file was being written."""
    launch_client(REDUCER_COLLECTION).record(used="add")
    file = app.state_dir / "keeping.sqlite+0"
    file.unlink() if damage is None else file.write_bytes(damage)
    clock.set("2020-02-15")
    assert launch_client(REDUCER_COLLECTION).status().waiting[0][
        "answers"
    ] == REDUCER_COLLECTION.randomize({})


def is_uniform(trials):
    """Return whether each of 20 values, 12 from one run and 8 from another, is equally likely."""
    attributes = {"run": {"choices": ["first", "saved", "held"], "keep": "random"}}
    collection, count = (
        make_collection(
            attributes, epsilon=NOISELESS_EPSILON, budget=24 * NOISELESS_EPSILON, **TWO_YEARS
        ),
        Counter(),
    )
    for _ in range(trials):
        with capture(date(2020, 1, 1)) as captured:
            for run in (["first"] * 12, ["saved"] * 5 + ["held"] * 3):
                client = Client(collection, UNREACHABLE_URL, consent=True)
                for value in run:
                    client.record(run=value)
                client.close()
            captured.advance(days=31)
            Client(collection, UNREACHABLE_URL, consent=True)
        count.update(report["answers"]["run"] for report in captured.reports)
    margin = math.sqrt(
        math.log(6 / FALSE_FAILURE_RATE) / 2 / trials
    )  # Hoeffding's bound, for three.
    proportions = {"first": 12 / 20, "saved": 5 / 20, "held": 3 / 20}
    return all(abs(count[value] / trials - share) < margin for value, share in proportions.items())


@pytest.mark.slow
def test_random_reducer_is_uniform():
    assert is_uniform(500)


def test_uniformity_check_detects_lost_sample_counts(monkeypatch):
    def drop_sample_count(value):
        return value._replace(sample_count=min(value.times, 1))

    merge_values = Attribute.merge_values
    monkeypatch.setattr(
        Attribute, "merge_values", lambda k, a, b: merge_values(k, *map(drop_sample_count, (a, b)))
    )
    assert not is_uniform(100)


@pytest.mark.parametrize("value", [None, 5, "no number"])
@pytest.mark.parametrize("keep", ["last", "max", "sum", "random"])
@pytest.mark.filterwarnings("ignore:twocoins")
def test_submit_always_reports_first_call(launch_client, keep, value):
    collection = make_collection(
        {"took": {"buckets": [1, 10], "keep": keep}}, epsilon=NOISELESS_EPSILON
    )
    client = launch_client(collection, consent=None)
    client.submit(took=value)
    client.submit(took=0.5)
    client.set_consent(True)
    [report] = client.status().waiting
    assert report["answers"] == collection.randomize({"took": 5 if value == 5 else None})


def test_forked_child_reports_parent_submission(app):
    collection = make_collection(
        {"took": {"buckets": [1, 10], "keep": "sum"}}, epsilon=NOISELESS_EPSILON
    )
    script = """
        client = Client(FILE, URL, consent=None, state_dir=STATE)
        client.submit(took=5)
        if os.fork():
            os.wait()
        else:
            client.set_consent(True)
            assert client.status().waiting[0]["answers"] == {"took": 1}
    """
    app.run_script(collection, script)


@pytest.mark.parametrize(
    ("function_name", "expected_total"), [("_begin_transaction", 11), ("_save_answers", 1)]
)
def test_interrupted_save_keeps_labels_and_doubles_nothing(
    launch_client, app, monkeypatch, function_name, expected_total
):
    def interrupt(*_):
        raise KeyboardInterrupt

    client = launch_client(REDUCER_COLLECTION)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"client_sdk.device.state_store.{function_name}", interrupt)
        client.record(used="add", total=10)
    client.record(total=1)
    client.close()
    assert read_reduced_value(app, "used").value == REDUCER_COLLECTION.attributes[
        "used"
    ].encode_value("add")
    assert read_total(app) == encode_total(expected_total)


def test_corrupt_answers_file_is_restored_at_launch(launch_client, app):
    launch_client(REDUCER_COLLECTION)
    file = app.state_dir / "keeping.sqlite+0"
    size = file.stat().st_size
    file.write_bytes(b"junk")
    launch_client(REDUCER_COLLECTION)
    assert file.stat().st_size == size


def test_max_labels_clips_whole_quarter_once(launch_client, app, clock, monkeypatch):
    labels = [f"label{number}" for number in range(40)]
    collection = make_collection(
        {"used": {"any_of": labels, "max_labels": 2}},
        epsilon=2,
        budget=16,
        **TWO_YEARS | {"period": "quarter"},
    )
    attribute, codes = collection.attributes["used"], []
    clip_code = attribute.clip_code
    monkeypatch.setattr(attribute, "clip_code", lambda code: codes.append(code) or clip_code(code))
    for month, used in [("01", labels[:8]), ("03", labels[8:9])]:
        clock.set(f"2020-{month}-15")
        client = launch_client(collection)
        for label in used:  # No rate limit delays a new label, so no `close` is needed.
            client.record(used=label)
        stored = read_document(app.state_dir, collection)["open"]["0"]["answers"]["used"]
        assert attribute.deserialize_value(stored).value & attribute.encode_value(used[-1])
    assert str(client.next_due()) == "2020-04-01"
    clock.set("2020-04-01")
    [report] = launch_client(collection).status().waiting
    assert (report["period"], codes) == ("2020-Q1", [attribute.encode_value(labels[:9])])
