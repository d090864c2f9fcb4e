"""The environments in which the SDK stays off: builds, sudo and ephemeral containers."""

import os
import tempfile
from pathlib import Path

import pytest
from support.sdk import MONTHLY_COLLECTION, ONCE_COLLECTION

from client_sdk import Client
from client_sdk.runtime import environment

# This host does not exist. The `container` fixture routes it through the test proxy.
REMOTE_URL = "http://telemetry.invalid"
BUILD_VARIABLES = [
    "TF_BUILD",
    "JENKINS_URL",
    "TEAMCITY_VERSION",
    "CODEBUILD_BUILD_ID",
    "bamboo_planKey",
]


@pytest.mark.parametrize(("value", "on"), [("1", 0), ("TRUE", 0), ("0", 1), ("false", 1), ("", 1)])
@pytest.mark.parametrize("variable", ["CI", "DO_NOT_TRACK"])
def test_opt_out_variable_disables_client(launch_client, monkeypatch, variable, value, on):
    monkeypatch.setenv(variable, value)
    assert launch_client(ONCE_COLLECTION).status()[:2] == (on, None if on else f"{variable} is set")


@pytest.mark.parametrize("variable", BUILD_VARIABLES)
def test_build_variable_disables_client(launch_client, monkeypatch, variable):
    monkeypatch.setenv(variable, "True")
    assert launch_client(ONCE_COLLECTION).status()[:2] == (False, f"{variable} is set")


@pytest.fixture
def container(tmp_path, network, monkeypatch):
    """Simulate a container. The result sets its mount points, keyed by filesystem type."""
    mounts = tmp_path / "mountinfo"
    (tmp_path / ".dockerenv").touch()
    monkeypatch.setattr(environment, "_CONTAINER_FILES", [tmp_path / ".dockerenv"])
    monkeypatch.setattr(environment, "_CONTAINER_VARIABLES", [])
    monkeypatch.setattr(environment, "_SYSTEMD_DIRECTORY", tmp_path / "systemd")
    monkeypatch.setattr(environment, "_MOUNTINFO_PATH", mounts)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "my home" / "state"))
    monkeypatch.setattr(environment, "is_test_run", lambda: False)
    monkeypatch.setenv("http_proxy", network.url)

    def set_mounts(**points):
        escaped = {
            attribute: str(tmp_path / path).replace(" ", r"\040")
            for attribute, path in points.items()
        }
        table = {"overlay": "/", **escaped}
        lines = [
            f"9 8 0:7 / {path} rw shared:1 - {attribute} none rw\n"
            for attribute, path in table.items()
        ]
        mounts.write_text("".join(lines))

    set_mounts()
    return set_mounts


def submit_and_check_enabled(launch_client, **options):
    client = launch_client(ONCE_COLLECTION, **{"url": REMOTE_URL, "state_dir": None} | options)
    client.submit(a=True, b=False, c=False)
    assert client.flush(30)
    return client.status().on


@pytest.mark.parametrize(
    ("mounts", "on"),
    [
        ({}, False),
        ({"ext4": "my"}, False),
        ({"ext4": "my home"}, True),
        ({"ext4": "my home/state/twocoins"}, True),
        ({"ext4": "my home", "tmpfs": "my home/state"}, False),
    ],
)
def test_container_requires_state_on_volume(
    container, launch_client, network, tmp_path, mounts, on
):
    container(**mounts)
    assert (
        submit_and_check_enabled(launch_client)
        == on
        == bool(network.accepted)
        == (tmp_path / "my home").exists()
    )


def test_container_status_names_remedy(container, launch_client, monkeypatch, capsys):
    monkeypatch.setenv("TWOCOINS_DEBUG", "1")
    reason = launch_client(ONCE_COLLECTION, url=REMOTE_URL, state_dir=None).status().reason
    assert "put it on a volume" in reason and reason in capsys.readouterr().err


@pytest.mark.parametrize("because", ["state_dir", "loopback", "no mounts", "no mark", "it booted"])
def test_container_check_exemptions(container, launch_client, network, tmp_path, because):
    options = {"state_dir": {"state_dir": tmp_path}, "loopback": {"url": network.url}}
    if removed_file := {"no mounts": "mountinfo", "no mark": ".dockerenv"}.get(because):
        (tmp_path / removed_file).unlink()
    if because == "it booted":
        (tmp_path / "systemd").mkdir()
    assert submit_and_check_enabled(launch_client, **options.get(because, {})) and network.accepted


def test_capture_ignores_container(container, twocoins):
    Client(ONCE_COLLECTION, REMOTE_URL, consent=True).submit(a=True, b=False, c=False)
    assert twocoins.reports


def test_refusal_in_container_erases_answers(container, launch_client, tmp_path):
    launch_client(MONTHLY_COLLECTION, state_dir=None).record(a=True)
    launch_client(MONTHLY_COLLECTION, url=REMOTE_URL, state_dir=None, consent=False)
    assert os.listdir(tmp_path / "my home/state/twocoins") == ["monthly.sqlite"]


@pytest.mark.parametrize("state_dir", [None, "~/.app"])
def test_sudo_creates_nothing_in_user_home(launch_client, monkeypatch, state_dir):
    with tempfile.TemporaryDirectory() as home:
        if os.geteuid() == 0:
            os.chown(home, 65534, 65534)
        monkeypatch.setattr(os, "geteuid", lambda: 0)
        monkeypatch.setenv("HOME", home)
        monkeypatch.delenv("XDG_STATE_HOME")
        client = launch_client(MONTHLY_COLLECTION, state_dir=state_dir)
        client.record(a=True)
        assert "runs as root" in str(client.status().reason)
        assert not list(Path(home).iterdir())
