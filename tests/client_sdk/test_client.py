"""The public calls of `Client`, on real state files."""

import json
import stat
import warnings
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from support.common import UNREACHABLE_URL, make_collection
from support.sdk import (
    BOOLEAN_ATTRIBUTES,
    MIXED_COLLECTION,
    MONTHLY_COLLECTION,
    NOISELESS_EPSILON,
    ONCE_COLLECTION,
    TWO_YEARS,
    read_document,
    wait_until,
)

from client_sdk import Client, CollectionError
from client_sdk.device import state_store

ALL_TRUE, ALL_FALSE = dict.fromkeys("abc", True), dict.fromkeys("abc", False)


def get_queued_reports(month, launch_client, clock, collection=MONTHLY_COLLECTION, **options):
    """Return the reports that are queued after an offline launch in `month`."""
    clock.set(f"{month}-15")
    return launch_client(collection, **options).status().waiting


@pytest.mark.parametrize(
    ("change", "error", "expected_message"),
    [
        ({"url": "t.example.com"}, ValueError, "url must"),
        ({"url": "https://me:secret@127.0.0.1"}, ValueError, "credentials"),
        ({"url": "https://127.0.0.1/?device=1"}, ValueError, "query"),
        ({"url": "https://127.0.0.1:port"}, ValueError, "url must"),
        ({"url": "https://127.0.0.1:99999"}, ValueError, "65535"),
        ({"url": "https://127.0.0.1:0"}, ValueError, "65535"),
        ({"url": None}, ValueError, "url must"),
        ({"consent": "yes"}, TypeError, "consent must"),
        ({"consent": 1}, TypeError, "consent must"),
        ({"segments": {"os": "linux"}}, ValueError, "not under"),
        ({"segments": "linux"}, TypeError, "segments must"),
        ({"clock": 5}, TypeError, "clock must"),
        ({"state_dir": 5}, TypeError, "PathLike"),
        ({"collection": {"name": "app"}}, TypeError, "collection must"),
        ({"collection": "missing.toml"}, FileNotFoundError, "missing.toml"),
        ({"collection": __file__}, CollectionError, "not valid TOML"),
    ],
)
def test_constructor_rejects_invalid_argument_when_off(change, error, expected_message):
    with pytest.raises(error, match=expected_message):
        Client(**{"collection": ONCE_COLLECTION, "url": UNREACHABLE_URL, "consent": None} | change)


@pytest.mark.parametrize("suffix", ["/", "/v1/reports", "/v1/reports/"])
def test_url_may_include_reports_path(launch_client, network, suffix):
    client = launch_client(ONCE_COLLECTION, url=network.url + suffix)
    client.submit(**ALL_TRUE)
    assert client.flush(30)
    assert network.received[0].target == "/v1/reports"


def test_buffered_calls_apply_after_consent(launch_client, app, clock):
    once, monthly = (
        launch_client(ONCE_COLLECTION, consent=None),
        launch_client(MONTHLY_COLLECTION, consent=None),
    )
    once.submit(**ALL_TRUE)
    once.submit(**ALL_FALSE)
    monthly.record(b=True)
    assert once.status() == (False, "consent has not been asked", 0, NOISELESS_EPSILON, [], None)
    assert not app.state_dir.exists()
    once.set_consent(True)
    monthly.set_consent(True)
    assert once.consent is True
    assert once.status().waiting[0]["answers"] == ALL_TRUE
    assert get_queued_reports("2020-02", launch_client, clock)[0]["answers"] == ALL_FALSE | {"b": 1}


def test_refusal_drops_buffered_and_later_calls(launch_client):
    client = launch_client(ONCE_COLLECTION, consent=None)
    client.submit(**ALL_TRUE)
    client.set_consent(False)
    client.submit(**ALL_TRUE)
    client.set_consent(True)
    assert client.status() == (True, None, 0, NOISELESS_EPSILON, [], None)


@pytest.mark.parametrize("opted_out", ["", "1"])
def test_refusal_erases_data_and_keeps_ledger(launch_client, clock, monkeypatch, opted_out):
    launch_client(MONTHLY_COLLECTION)
    assert get_queued_reports("2020-02", launch_client, clock)
    launch_client(MONTHLY_COLLECTION).record(a=True)
    with monkeypatch.context() as patch:
        patch.setenv("DO_NOT_TRACK", opted_out)
        assert launch_client(MONTHLY_COLLECTION, consent=False).status()[2:5] == (
            NOISELESS_EPSILON,
            23 * NOISELESS_EPSILON,
            [],
        )
    launch_client(MONTHLY_COLLECTION).record(b=True)
    assert get_queued_reports("2020-03", launch_client, clock) == []
    assert [item["period"] for item in get_queued_reports("2020-04", launch_client, clock)] == [
        "2020-03"
    ]


def test_refusal_cancels_rest_of_active_upload(launch_client, offline_network, clock):
    for month in ("2020-01", "2020-02", "2020-03"):
        get_queued_reports(month, launch_client, clock)
    client = launch_client(MONTHLY_COLLECTION)
    offline_network.start().fault = "held"
    client.flush(0)
    wait_until(lambda: offline_network.received)
    client.set_consent(False)
    client.set_consent(True)
    offline_network.recover()
    assert client.flush(30)
    assert len(offline_network.received) == 1


def test_erased_once_report_is_not_rebuilt(launch_client):
    client = launch_client(ONCE_COLLECTION)
    client.submit(**ALL_TRUE)
    client.set_consent(False)
    client.set_consent(True)
    client.submit(**ALL_TRUE)
    assert client.status()[2:5] == (NOISELESS_EPSILON, 0, [])


def test_deleted_state_does_not_repeat_submission(launch_client, app):
    client = launch_client(ONCE_COLLECTION)
    client.submit(**ALL_TRUE)
    client.flush(30)
    (app.state_dir / "once.sqlite").unlink()
    assert client.flush(30)
    assert client.status().spent == 0


def test_closed_client_ignores_calls(launch_client, clock):
    client = launch_client(MONTHLY_COLLECTION)
    client.close()
    client.set_consent(True)
    client.record(a=True)
    assert client.status().reason == "closed"
    assert get_queued_reports("2020-02", launch_client, clock)[0]["answers"] == ALL_FALSE


def test_reducers_apply_across_clients(launch_client, clock):
    one, other = launch_client(MIXED_COLLECTION), launch_client(MIXED_COLLECTION)
    one.record(a=True, theme="dark")
    other.record(a=False, theme="light")
    one.record(a=False, theme="dark")
    [report] = get_queued_reports("2020-02", launch_client, clock, MIXED_COLLECTION)
    assert [report["answers"][name] for name in ("a", "b", "theme")] == [1, 0, "dark"]


def test_record_after_period_end_belongs_to_next_period(launch_client, clock):
    client = launch_client(MONTHLY_COLLECTION)
    clock.set("2020-02-01")
    client.record(a=True)
    client.close()
    reports = get_queued_reports("2020-03", launch_client, clock)
    assert [(r["period"], r["answers"]["a"]) for r in reports] == [("2020-01", 0), ("2020-02", 1)]


def test_record_loop_rate_limits_disk_writes(launch_client, monkeypatch):
    client, transactions, transaction = (
        launch_client(MIXED_COLLECTION),
        [],
        state_store.StateStore.open_transaction,
    )
    monkeypatch.setattr(
        state_store.StateStore,
        "open_transaction",
        lambda file: transactions.append(1) or transaction(file),
    )
    for _ in range(1000):
        client.record(a=True, b=False)
    assert len(transactions) == 1
    for number in range(1000):
        client.record(rating=number / 100, theme="dark")
    assert len(transactions) == 6


def test_report_uses_revision_that_opened_period(launch_client, clock):
    settings = {
        "name": "monthly",
        "epsilon": NOISELESS_EPSILON,
        "budget": 24 * NOISELESS_EPSILON,
        **TWO_YEARS,
    }
    upgraded = make_collection("bcd", **settings)
    launch_client(MONTHLY_COLLECTION).record(a=True)
    launch_client(upgraded).record(b=True, d=True)
    get_queued_reports("2020-02", launch_client, clock, upgraded)
    first, second = get_queued_reports("2020-03", launch_client, clock, upgraded)
    assert (first["revision"], first["answers"]) == (
        MONTHLY_COLLECTION.revision,
        ALL_TRUE | {"c": 0},
    )
    assert (second["revision"], list(second["answers"])) == (upgraded.revision, list("bcd"))


@pytest.mark.parametrize(
    ("collection", "change"),
    [
        (ONCE_COLLECTION, {"epsilon": 1}),
        (ONCE_COLLECTION, {"attributes": {"a": "A"}}),
        (MONTHLY_COLLECTION, {"epsilon": 1}),
        (MONTHLY_COLLECTION, {"budget": 1000}),
        (MONTHLY_COLLECTION, {"period": "week"}),
        (MONTHLY_COLLECTION, {"starts": "2019-01-01"}),
        (MONTHLY_COLLECTION, {"ends": "2030-01-01"}),
    ],
)
def test_incompatible_release_is_disabled(launch_client, app, clock, collection, change):
    earlier = launch_client(collection)
    (earlier.record if collection.schedule.repeats else earlier.submit)(**ALL_TRUE)
    launch_client(collection).close()
    earlier.close()
    file = app.state_dir / f"{collection.name}.sqlite"
    before = file.read_bytes()
    clock.set("2020-02-15")
    with pytest.warns(UserWarning, match=f"different settings .{next(iter(change))}.") as caught:
        client = launch_client(make_collection(**collection.to_dict() | change))
        client.flush()
    [warning] = caught
    assert f"delete {file} and run `twocoins forget {collection.name}`" in str(warning.message)
    assert not client.status().on
    assert file.read_bytes() == before


def test_unlisted_segments_become_other(launch_client):
    collection = make_collection(
        BOOLEAN_ATTRIBUTES, segments={"os": ["linux"], "plan": ["free"], "lang": ["en"]}
    )
    client = launch_client(collection, segments={"os": "linux", "plan": "alice's own"})
    client.submit(**ALL_TRUE)
    expected = {"lang": "other", "os": "linux", "plan": "other"}
    assert client.status().waiting[0]["segments"] == client.preview()["segments"] == expected


def test_segments_and_choices_ignore_case(launch_client):
    attributes = {"theme": {"choices": ["light", "dark"]}}
    collection = make_collection(attributes, epsilon=NOISELESS_EPSILON, segments={"os": ["linux"]})
    client = launch_client(collection, segments={"os": "Linux"})
    client.submit(theme="Dark")
    [report] = client.status().waiting
    assert (report["segments"], report["answers"]) == ({"os": "linux"}, {"theme": "dark"})


def test_preview_is_valid_report_without_side_effects(launch_client, app, sdk_aggregator):
    client = launch_client(MIXED_COLLECTION, consent=None)
    client.record(a=True)
    previews = [client.preview() for _ in range(40)]
    assert {item["answers"]["a"] for item in previews} == {0, 1}  # Fails once in 2**39 runs.
    assert sdk_aggregator.post_reports(previews).json()["accepted"] == 40
    assert not app.state_dir.exists()


@pytest.mark.parametrize("consent", [True, False, None])
@pytest.mark.parametrize(
    ("collection", "call", "expected_message"),
    [
        (ONCE_COLLECTION, lambda c: c.submit(**ALL_TRUE, typo=True), "`typo` is not an attribute"),
        (ONCE_COLLECTION, lambda c: c.submit(a=True, b=True), "`c` is missing"),
        (ONCE_COLLECTION, lambda c: c.record(a=True), "call submit"),
        (MONTHLY_COLLECTION, lambda c: c.submit(**ALL_TRUE), "call record"),
        (MONTHLY_COLLECTION, lambda c: c.record(a="false"), "`a` must be True or False"),
        (MONTHLY_COLLECTION, lambda c: c.record(self=True), "`self` is not an attribute"),
        (MONTHLY_COLLECTION, lambda c: c.set_consent("no"), "set_consent takes"),
        (MONTHLY_COLLECTION, lambda c: c.flush("soon"), "flush takes"),
    ],
)
def test_misuse_warns_once_at_caller_line(
    launch_client, collection, call, expected_message, consent
):
    client = launch_client(collection, consent=consent)
    with pytest.warns(UserWarning, match=expected_message) as caught:
        call(client)
        call(client)
    assert [item.filename for item in caught] == [__file__]


def test_misuse_does_not_raise_under_error_filter(launch_client):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        client = launch_client(ONCE_COLLECTION)
        client.submit(a="false", b=True)
    assert client.status().waiting[0]["answers"] == ALL_FALSE | {"b": 1}


class RaisingValue:
    def _raise_error(self, *_):
        raise RuntimeError("secret")

    __eq__ = __ne__ = __hash__ = __float__ = __bool__ = __repr__ = __str__ = _raise_error


NAN, INFINITY = float("nan"), float("inf")
INVALID_VALUES = [None, NAN, Decimal("sNaN"), b"secret", ["secret"], RaisingValue(), 1j]


@pytest.mark.parametrize("name", ["a", "theme", "rating", "site"])
def test_invalid_value_warning_omits_value(launch_client, app, name):
    client = launch_client(MIXED_COLLECTION)
    before = read_document(app.state_dir, MIXED_COLLECTION)
    for value in [
        *INVALID_VALUES,
        *(["secret"] if name in ("a", "rating") else [INFINITY, 5, True]),
    ]:
        with pytest.warns(UserWarning, match=f"`{name}`") as caught:
            launch_client(MIXED_COLLECTION).record(**{name: value})
        assert "secret" not in str(caught[0].message)
    assert read_document(app.state_dir, MIXED_COLLECTION) == before
    assert client.status().on


@pytest.mark.filterwarnings("error")
def test_record_accepts_numpy_scalars_and_rejects_arrays(launch_client, clock):
    numpy = pytest.importorskip("numpy")
    launch_client(MONTHLY_COLLECTION).record(a=numpy.True_)
    with pytest.warns(UserWarning, match="`b` must be True or False"):
        launch_client(MONTHLY_COLLECTION).record(b=numpy.zeros(3))
    assert get_queued_reports("2020-02", launch_client, clock)[0]["answers"] == ALL_FALSE | {"a": 1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rating", "is_maximum"),
    [(INFINITY, 1), (-INFINITY, 0), (10**400, 1), (Decimal(11), 1)],
    ids=range(4),
)
def test_extreme_values_are_clipped_or_truncated(
    launch_client, app, network, clock, rating, is_maximum
):
    huge = "\ud800\0ﷺ" * 3_000_000
    launch_client(MIXED_COLLECTION).record(rating=rating, site=huge, theme=huge, a=True)
    assert sum(file.stat().st_size for file in app.state_dir.iterdir()) <= 16_384
    assert not get_queued_reports("2020-02", launch_client, clock, MIXED_COLLECTION)
    noisy = network.accepted[0]["answers"]
    last = MIXED_COLLECTION.attributes["rating"].mechanism.domain_size - 1
    assert (noisy["a"], noisy["theme"], noisy["rating"]) == (1, "other", is_maximum * last)


def test_default_state_directory_is_private(launch_client, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    launch_client(MONTHLY_COLLECTION, state_dir=None)
    paths = [tmp_path / "twocoins", *(tmp_path / "twocoins").iterdir()]
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in paths}
    assert modes == {"twocoins": 0o700, "monthly.sqlite": 0o600, "monthly.sqlite+0": 0o600}


def test_debug_logs_state_reports_and_uploads(launch_client, network, monkeypatch, capsys):
    monkeypatch.setenv("TWOCOINS_DEBUG", "1")
    client = launch_client(ONCE_COLLECTION)
    client.submit(**ALL_TRUE)
    assert client.flush(30)
    assert capsys.readouterr() == (
        "",
        "twocoins: once is on\n"
        f"twocoins: queued {network.received[0].body}\n"
        f"twocoins: upload to {network.url}: acknowledged\n",
    )
    assert json.loads(network.received[0].body) == network.accepted[0]


def test_debug_logs_idle_reason(launch_client, app, offline_network, monkeypatch, capsys):
    def get_debug_line(collection):
        capsys.readouterr()
        launch_client(collection).close()
        return capsys.readouterr().err.splitlines()[1]

    monkeypatch.setenv("TWOCOINS_DEBUG", "1")
    client = launch_client(ONCE_COLLECTION)
    client.submit(**ALL_TRUE)
    client.flush(30)
    assert "is queued for retry (last error: ConnectionError" in get_debug_line(ONCE_COLLECTION)
    offline_network.recover()
    assert client.flush(30)
    assert f"already made its one report; to try again, delete {app.state_dir}" in get_debug_line(
        ONCE_COLLECTION
    )
    assert "a month is reported after it ends" in get_debug_line(MONTHLY_COLLECTION)


@pytest.mark.parametrize("sampled_index", range(4))
def test_next_due_bounds_report_date(twocoins, monkeypatch, sampled_index):
    monkeypatch.setattr(
        "client_sdk.device.budget_ledger.sample_uniform_int", lambda limit: sampled_index
    )
    twocoins.move_to(date(2020, 2, 10))
    client = Client(
        make_collection(epsilon=1, budget=6, **TWO_YEARS), UNREACHABLE_URL, consent=True
    )
    # January has passed. Until the next window starts, any of its months may be sampled.
    assert client.next_due() == date(2020, [6, 3, 4, 5][sampled_index], 1)
    for _ in range(110):
        due, report_count = client.next_due(), len(twocoins.reports)
        twocoins.advance(days=7)
        today = datetime.fromtimestamp(twocoins.get_time(), UTC).date()
        assert len(twocoins.reports) == report_count or due <= today
    assert len(twocoins.reports) == 5 + bool(sampled_index) and client.next_due() is None
