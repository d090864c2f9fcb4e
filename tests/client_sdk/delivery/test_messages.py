"""Headcounts and DAP reports."""

import json
from datetime import date

import pytest
from support.common import UNREACHABLE_URL, make_collection
from support.sdk import BOOLEAN_ATTRIBUTES, DAY, TWO_YEARS

from client_sdk import Client, protocol
from client_sdk.dap.version import PROBLEM_TYPE_PREFIX

make_dap_collection = pytest.importorskip("support.dap").make_dap_collection
SEGMENTS = {"segments": {"os": ["linux"]}}
DAP_COLLECTION = make_dap_collection(BOOLEAN_ATTRIBUTES, name="helped", **TWO_YEARS, **SEGMENTS)
HEAVY_MODULES = {"pyhpke", "Crypto", "cryptography", "requests", "hashlib"}


def test_headcount_is_sent_once_per_sampled_period(twocoins):
    collection = make_collection(epsilon=1, budget=6, headcount=True, **TWO_YEARS, **SEGMENTS)
    for month in range(26):
        twocoins.move_to(date(2020 + month // 12, month % 12 + 1, 5))
        before = len(twocoins.headcounts)
        for _ in range(2):
            Client(collection, UNREACHABLE_URL, consent=True, segments={"os": "linux"}).close()
        label = collection.schedule.format_period(month)
        assert [item["period"] for item in twocoins.headcounts[before:]] in ([], [label])
    assert len(twocoins.reports) == 6
    for headcount, report in zip(twocoins.headcounts, twocoins.reports, strict=True):
        assert headcount.pop("id") != report.pop("id")
        assert headcount.pop("headcount") and report.pop("answers") and headcount == report
    assert Client(collection, UNREACHABLE_URL, consent=True).status().spent == 6


@pytest.mark.parametrize("consent", [True, False, None])
def test_dap_client_raises_without_libraries(app, consent):
    script = f"""
        from client_sdk import CollectionError
        sys.modules["pyhpke"] = None
        try:
            create_client(consent={consent})
            print("no error")
        except CollectionError as error:
            assert "[helper]" in str(error)
    """
    app.run_script(DAP_COLLECTION, script)
    assert not app.state_dir.exists()


def test_dap_libraries_load_on_demand_on_calling_thread(app, network):
    network.fault = (201, {}, json.dumps(protocol.build_response(1, 0, [])[1]).encode())
    script = f"""
        import threading
        create_client().record(a=True)
        assert not {HEAVY_MODULES} & set(sys.modules), {HEAVY_MODULES} & set(sys.modules)
        def audit(event, arguments):
            if event == "import" and threading.get_ident() != threading.main_thread().ident:
                print("imported in the background:", arguments[0])
        sys.addaudithook(audit)
        assert create_client(FEBRUARY).flush(30)
    """
    app.run_script(DAP_COLLECTION, script)
    assert len(network.received) == 1


def test_fork_during_dap_library_import(app, network):
    network.fault = (500, {}, b"")
    script = """
        from client_sdk.runtime import threads
        threads.TICK_SECONDS, now = 0.01, JANUARY
        create_client(lambda: now)
        now = FEBRUARY
        while "pyhpke" not in sys.modules:
            time.sleep(0.001)
        if not (child := os.fork()):
            import pyhpke, Crypto.Hash
            os._exit(not pyhpke.CipherSuite)
        assert os.waitpid(child, 0)[1] == 0
    """
    app.run_script(DAP_COLLECTION, script)


def test_dap_report_is_retried_until_permanent_error(launch_client, network, clock):
    def make_problem_response(code):
        return 400, {}, json.dumps({"type": PROBLEM_TYPE_PREFIX + code, "detail": "why"}).encode()

    launch_client(DAP_COLLECTION, segments={"os": "linux"}).record(a=True)
    for fault in [(200, {}, b""), (201, {}, b""), make_problem_response("outdatedConfig")]:
        network.fault = fault
        clock.now += 17 * DAY if not network.received else DAY
        status = launch_client(DAP_COLLECTION).status()
        [waiting] = status.waiting
    assert "os=linux" in waiting["path"] and waiting["encrypted"]
    assert 0 < status.spent < DAP_COLLECTION.budget == pytest.approx(status.spent + status.left)
    network.fault = make_problem_response("reportRejected")
    assert launch_client(DAP_COLLECTION).flush(30)
    assert len(network.received) == 4 and len(network.get_bodies()) == 1
    assert {item.target for item in network.received} == {waiting["path"]}


def test_capture_and_preview_in_dap_mode(twocoins):
    twocoins.move_to(date(2020, 1, 1))
    client = Client(DAP_COLLECTION, UNREACHABLE_URL, consent=True)
    client.record(a=True)
    twocoins.advance(days=31)
    assert twocoins.recorded == {"a": True}
    assert [list(report) for report in twocoins.reports] == [["path", "encrypted"]]
    assert "answers" not in client.preview() and list(client.preview()["encrypted"]) == list("abc")


def test_dap_preview_hides_padding(twocoins):
    collection = make_dap_collection(
        {"used": {"any_of": ["add"]}, "last": {"choices": ["add"]}}, p=0.01
    )
    client = Client(collection, UNREACHABLE_URL, consent=None)
    for preview in (client.preview()["encrypted"] for _ in range(20)):
        assert [part[:-2] for part in preview["used"].split("|")] == ["other", "add"]
        assert preview["last"] in ("add", "other", "(none of them)")
