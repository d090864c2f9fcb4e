"""Behaviour under test runners, lazy imports, macOS and Microsoft Store Python."""

import os
import sys

import pytest
from support.sdk import MONTHLY_COLLECTION, ONCE_COLLECTION

from client_sdk.runtime import environment


def test_client_is_off_under_pytest_unless_url_is_loopback(launch_client):
    assert (
        "test runner"
        in launch_client(ONCE_COLLECTION, url="http://telemetry.invalid").status().reason
    )
    assert launch_client(ONCE_COLLECTION).status().on


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
@pytest.mark.parametrize("host_imports", ["", "import requests; requests.Session()"])
def test_lazy_imports_stay_off_upload_thread(app, network, host_imports):
    script = f"""
        import threading
        {host_imports}
        main_thread = threading.get_ident()
        def audit(event, arguments):
            if event == "import" and threading.get_ident() != main_thread:
                print("imported on the upload thread:", arguments[0])
        client = create_client()
        client.record(a=True)
        client.close()
        sys.addaudithook(audit)
        assert create_client(FEBRUARY).flush(30) and sys.get_lazy_imports() == "all"
    """
    app.run_script(MONTHLY_COLLECTION, script, PYTHON_LAZY_IMPORTS="all")
    assert len(network.accepted) == 1


def test_upload_never_queries_system_proxy_settings(launch_client, network, monkeypatch):
    queries = []
    monkeypatch.setattr("requests.utils.getproxies", lambda: queries.append("proxies") or {})
    monkeypatch.setattr("requests.utils.proxy_bypass", lambda host: queries.append("bypass"))
    client = launch_client(ONCE_COLLECTION)
    client.submit(a=True, b=False, c=False)
    assert client.flush(30) and len(network.accepted) == 1
    assert queries == []


def test_store_python_moves_newest_state_out_of_app_data(tmp_path, monkeypatch):
    for minor in (11, 12):
        package = tmp_path / "Local" / "Packages" / f"PythonSoftwareFoundation.Python.3.{minor}_x"
        (directory := package / "LocalCache" / "Local" / "twocoins").mkdir(parents=True)
        for name in ("app.sqlite", "app.sqlite+0", "app.choice", "unrelated.sqlite"):
            (directory / name).write_text(str(minor))
            os.utime(directory / name, (minor, minor))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "Local"))
    monkeypatch.setenv("HOME", str(tmp_path))

    def get_directory(base_prefix):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "win32")
            patch.setattr(sys, "base_prefix", base_prefix)
            return environment.get_state_directory(None, "app")

    assert get_directory(r"C:\Python313") == str(tmp_path / "Local" / "twocoins")
    store_prefix = r"C:\Program Files\WindowsApps\PythonSoftwareFoundation.Python.3.13_x"
    assert get_directory(store_prefix) == str(tmp_path / ".twocoins")
    assert get_directory(r"C:\Python313") == str(tmp_path / ".twocoins")
    moved = {path.name: path.read_text() for path in (tmp_path / ".twocoins").iterdir()}
    assert moved == dict.fromkeys(["app.sqlite", "app.sqlite+0", "app.choice"], "12")
