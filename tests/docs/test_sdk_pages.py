"""The example tool and the code in the SDK's docs, run on a terminal against a real aggregator."""

import inspect
import re
import sys
from datetime import date
from importlib import import_module

import pytest
from support.common import (
    DAP_SETTINGS,
    MONTHLY,
    PROJECT_ROOT,
    UNREACHABLE_URL,
    FakeClock,
    make_collection,
    read_code_blocks,
    run_serve_command,
    write_toml,
)
from support.tool_process import ToolProcess

from client_sdk import Client, Collection
from client_sdk.embedding import Telemetry
from client_sdk.testing import Capture

EXAMPLE = PROJECT_ROOT / "examples" / "wordcount"
API_MODULES = [
    "client_sdk",
    "client_sdk.embedding",
    "client_sdk.testing",
    "aggregator",
    "simulations",
]


@pytest.fixture
def clock():
    return FakeClock("2020-01-15")


@pytest.fixture(autouse=True)
def _isolate_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.mark.slow
def test_example_prompts_once_and_reports(tmp_path, clock, monkeypatch):
    collection, text = Collection.load(EXAMPLE / "telemetry.toml"), tmp_path / "text"
    wordcount = ToolProcess(EXAMPLE / "wordcount.py", clock)
    text.write_text("to be or not to be")
    clock.set("2026-01-15")
    with run_serve_command(tmp_path, collection) as server:
        monkeypatch.setenv("WORDCOUNT_AGGREGATOR", server.url)
        assert wordcount.run_piped() == "2 words\n"  # In a pipe it neither prompts nor records.
        assert not (tmp_path / "state").exists()
        output = wordcount.run_on_terminal(b"y\n", text, "--top", "1")
        assert "6 words" in output and "Listed the most common words" in output
        clock.set("2026-02-10")
        assert "[y/N]" not in wordcount.run_on_terminal(b"", text)
        rows = server.get(f"/v1/collections/{collection.name}/estimates", by="period,os").json()
    assert {(row["period"], row["os"]) for row in rows["estimates"]} == {("2026-01", sys.platform)}
    assert "spent: ε = 1 of 5" in wordcount.run_piped("--telemetry=off")
    assert "consent was refused" in wordcount.run_piped("--telemetry", "status")


def test_sdk_page_examples(twocoins, tmp_path, monkeypatch, capsys):
    (tmp_path / "acme").mkdir()
    [collection] = read_code_blocks("docs/sdk.md", "toml")
    crashes = make_collection(
        {"crash_site": {"text": True}}, max_events=4, **DAP_SETTINGS, **MONTHLY
    )
    write_toml(tmp_path / "acme" / "crashes.toml", crashes)
    (tmp_path / "acme" / "telemetry.toml").write_text(collection)
    (tmp_path / "acme" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    twocoins.move_to(date(2026, 12, 1))

    namespace = {"__file__": str(tmp_path / "acme" / "app.py"), "__name__": "acme.app"}
    namespace |= {"settings": {}}
    for block in read_code_blocks("docs/sdk.md", "python"):
        source = block.replace("https://t.example.com", UNREACHABLE_URL)
        exec(compile(source, "app.py", "exec"), namespace)
    sys.modules.pop("acme")
    assert namespace["settings"] == {"telemetry": True}
    assert "Exported a document" in capsys.readouterr().out
    assert twocoins.recorded["crash_site"] == "1.3 acme.app:save_document"
    assert namespace["second"].schedule.starts == date(2029, 1, 1)
    namespace["reporter"].close()
    twocoins.clear()
    namespace["test_export_is_recorded"](twocoins)


def test_api_page_lists_every_export_with_its_parameters():
    text = (PROJECT_ROOT / "docs/python-api.md").read_text("utf-8")
    namespace = {}
    for cls in (Capture, Collection, Client, Telemetry):
        namespace |= {name: getattr(cls, name) for name in dir(cls)}
    for module in map(import_module, API_MODULES):
        assert [name for name in module.__all__ if not re.search(rf"`(with )?{name}\b", text)] == []
        namespace |= {name: getattr(module, name) for name in module.__all__}
    calls = re.findall(r"`(\w+)\(([^`\"…]*)\)`", text)
    assert len(calls) > 30
    for name, arguments in calls:
        documented = set(re.findall(r"(?:^|, )\**([a-z_]+)", arguments))
        assert documented <= inspect.signature(namespace[name]).parameters.keys(), name
