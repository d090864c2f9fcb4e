"""What a later release may change under the consent and settings of an earlier one."""

import pytest
from support.common import make_collection
from support.sdk import BOOLEAN_ATTRIBUTES, MONTHLY_COLLECTION, NOISELESS_EPSILON, TWO_YEARS

from client_sdk.runtime import threads

SEGMENT_VALUES = {"os": "linux", "plan": "free"}
ALL_FALSE = dict.fromkeys("abc", False)


def launch_with_segments(launch_client, names, consent=True, **settings):
    collection = make_collection(
        BOOLEAN_ATTRIBUTES,
        epsilon=NOISELESS_EPSILON,
        segments={n: [SEGMENT_VALUES[n]] for n in names},
        **settings,
    )
    return launch_client(
        collection, consent, segments={name: SEGMENT_VALUES[name] for name in names}
    )


@pytest.mark.parametrize("initial_segments", [[], ["os"]])
def test_segment_added_after_consent_is_other(launch_client, initial_segments):
    launch_with_segments(launch_client, initial_segments)
    client = launch_with_segments(launch_client, SEGMENT_VALUES)
    client.set_consent(True)
    client.submit(**ALL_FALSE)
    expected = {
        name: SEGMENT_VALUES[name] if name in initial_segments else "other"
        for name in SEGMENT_VALUES
    }
    assert client.status().waiting[0]["segments"] == client.preview()["segments"] == expected


@pytest.mark.parametrize("intermediate_consent", [None, False])
def test_renewed_consent_covers_new_segment(launch_client, clock, intermediate_consent):
    settings = {"budget": 24 * NOISELESS_EPSILON, **TWO_YEARS}
    launch_with_segments(launch_client, ["os"], **settings)
    client = launch_with_segments(launch_client, SEGMENT_VALUES, intermediate_consent, **settings)
    assert client.preview()["segments"] == SEGMENT_VALUES
    client.set_consent(True, renew=True)
    for month in ("02", "03"):
        clock.set(f"2020-{month}-15")
        client = launch_with_segments(launch_client, SEGMENT_VALUES, **settings)
    assert client.status().waiting[-1]["segments"] == SEGMENT_VALUES


def test_refusal_stops_other_process(launch_client, app, network, clock):
    daemon = launch_client(MONTHLY_COLLECTION)
    app.run_script(MONTHLY_COLLECTION, "create_client(consent=False)")
    for month in ("02", "03"):
        clock.set(f"2020-{month}-15")
        daemon.record(a=True)
        daemon.flush(30)
    assert daemon.consent is False and not network.received and not threads.get_registered_devices()


def make_release(labels, **extra_attributes):
    attributes = {"used": {"any_of": labels}, "last": {"choices": labels}} | extra_attributes
    return make_collection(
        attributes, epsilon=2 * NOISELESS_EPSILON, budget=48 * NOISELESS_EPSILON, **TWO_YEARS
    )


OLD_RELEASE, NEW_RELEASE = make_release(["drop", "list"]), make_release(["add", "drop", "list"])


@pytest.mark.parametrize(
    ("period_collection", "later_release", "value", "used", "last"),
    [
        (OLD_RELEASE, NEW_RELEASE, "drop", ["list", "drop"], "drop"),
        (OLD_RELEASE, NEW_RELEASE, "add", ["list", "other"], "other"),
        (NEW_RELEASE, OLD_RELEASE, "drop", ["list", "drop"], "drop"),
        (NEW_RELEASE, OLD_RELEASE, "add", ["list", "other"], "other"),
    ],
)
def test_values_convert_between_revisions(
    launch_client, clock, period_collection, later_release, value, used, last
):
    launch_client(period_collection).record(used="list", last="list")
    launch_client(later_release).record(used=value, last=value)
    clock.set("2020-02-15")
    [report] = launch_client(later_release).status().waiting
    assert report["revision"] == period_collection.revision
    assert report["answers"] == period_collection.randomize({"used": used, "last": last})


def test_incompatible_release_spends_nothing(launch_client, clock):
    launch_client(NEW_RELEASE).close()
    clock.set("2020-02-15")
    retired = make_collection({"x": "X", "y": {"text": True}}, epsilon=60, budget=1440, **TWO_YEARS)
    launch_client(retired).close()
    clock.set("2020-03-15")
    with pytest.warns(UserWarning, match="attribute last, attribute used"):
        assert not launch_client(make_release(["drop", "show"])).status().on
    clock.set("2020-04-15")
    assert [item["period"] for item in launch_client(OLD_RELEASE).status().waiting] == [
        "2020-01",
        "2020-02",
    ]
