"""A report carries the segment values of the device's last launch in the period."""

import pytest
from support.common import make_collection
from support.sdk import NOISELESS_EPSILON, TWO_YEARS

ATTRIBUTES = {"failed": {"keep": "random"}, "used_export": "Exported"}


def make_release(*versions):
    segments = {"version": list(versions)}
    return make_collection(
        ATTRIBUTES,
        epsilon=NOISELESS_EPSILON,
        budget=24 * NOISELESS_EPSILON,
        segments=segments,
        **TWO_YEARS,
    )


OLD_RELEASE, NEW_RELEASE = make_release("1.0"), make_release("1.0", "1.1")


def get_january_report(launch_client, clock):
    clock.set("2020-02-15")
    [report] = launch_client(NEW_RELEASE, segments={"version": "1.0"}).status().waiting
    return report


def test_upgrade_restarts_samples_and_keeps_other_attributes(launch_client, clock):
    client = launch_client(OLD_RELEASE, segments={"version": "1.0"})
    for _ in range(1000):
        client.record(failed=False, used_export=True)
    client.close()
    launch_client(NEW_RELEASE, segments={"version": "1.1"}).record(failed=True)
    report = get_january_report(launch_client, clock)
    assert (report["revision"], report["segments"]) == (OLD_RELEASE.revision, {"version": "1.1"})
    assert report["answers"] == {"failed": 1, "used_export": 1}


def test_process_of_earlier_launch_changes_neither_segments_nor_samples(launch_client, clock):
    daemon = launch_client(OLD_RELEASE, segments={"version": "1.0"})
    launch_client(NEW_RELEASE, segments={"version": "1.1"}).record(failed=False)
    clock.set("2020-01-20")
    daemon.flush()
    for _ in range(1000):
        daemon.record(failed=True, used_export=True)
    daemon.close()
    report = get_january_report(launch_client, clock)
    assert report["segments"] == {"version": "1.1"}
    assert report["answers"] == {"failed": 0, "used_export": 1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["1.1.3", "1.1rc1"])
def test_version_matches_listed_release(launch_client, version):
    client = launch_client(NEW_RELEASE, segments={"version": version})
    assert client.preview()["segments"] == {"version": "1.1"}


def test_unlisted_version_warns(launch_client):
    with pytest.warns(UserWarning, match="version '1.10' matches no value"):
        launch_client(NEW_RELEASE, segments={"version": "1.10"})


def test_stored_consent_passed_to_set_consent_covers_no_new_segment(launch_client):
    launch_client(
        make_collection(
            ATTRIBUTES, epsilon=NOISELESS_EPSILON, budget=24 * NOISELESS_EPSILON, **TWO_YEARS
        )
    )
    client = launch_client(NEW_RELEASE, consent=None, segments={"version": "1.1"})
    client.set_consent(True)
    assert client.preview()["segments"] == {"version": "other"}
