"""The consent prompt, on a real pseudo-terminal."""

import os
import pty
import select
import sys
import threading
from contextlib import ExitStack

import pytest
from support.sdk import MONTHLY_COLLECTION

from client_sdk.embedding import Telemetry

END_MARKER = b"<end>"


class Terminal:
    """Runs a tool on a pseudo-terminal. `type_text` queues input; `run_tool` replies to prompts."""

    def __init__(self, master, streams, telemetry):
        self._master, self._streams, self._telemetry = master, streams, telemetry
        self.output = b""

    def type_text(self, text):
        os.write(self._master, text)
        self._read_until(text.replace(b"\n", b"\r\n"))  # The echo shows that the input is queued.

    def read_input(self):
        return os.read(self._streams["stdin"].fileno(), 100)

    def run_tool(self, *replies, arguments=()):
        """Return the consent that applies during the run."""
        user = threading.Thread(target=self._send_replies, args=[replies], daemon=True)
        user.start()
        with pytest.MonkeyPatch.context() as patch:
            for name, stream in self._streams.items():
                patch.setattr(sys, name, stream)
            with self._telemetry.run(arguments):
                pass
        user.join(30)
        os.write(
            self._streams["stdout"].fileno(), END_MARKER
        )  # A terminal delivers asynchronously.
        self._read_until(END_MARKER)
        self.output = self.output.removesuffix(END_MARKER)
        return self._telemetry.consent

    def _send_replies(self, replies):
        for index, reply in enumerate(replies):
            while self.output.count(b"[y/N]") <= index:
                self.output += os.read(self._master, 10_000)
            os.write(self._master, reply)

    def _read_until(self, suffix):
        while not self.output.endswith(suffix):
            assert select.select([self._master], [], [], 30)[0], self.output
            self.output += os.read(self._master, 10_000)


@pytest.fixture
def terminal(app, clock, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("DEBIAN_FRONTEND", raising=False)
    monkeypatch.setattr("client_sdk.embedding.prompt.TIMEOUT_SECONDS", 30)
    options = {"command": "tool telemetry", "state_dir": app.state_dir, "clock": clock}
    master, slave = pty.openpty()
    with ExitStack() as stack:
        streams = {
            name: stack.enter_context(open(slave, mode, encoding="utf-8", closefd=False))
            for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]
        }
        telemetry = Telemetry(MONTHLY_COLLECTION, app.url, **options)
        yield Terminal(master, streams, telemetry)
        telemetry.close()
    os.close(slave)
    os.close(master)


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([b"on\n"], True),
        ([b"explain\n", b"y\n"], True),
        ([b"\n"], False),
        ([b"ls -l\n"], None),
        ([b"\x04"], None),
    ],
)
def test_prompt_stores_only_clear_answer(terminal, app, replies, expected):
    assert terminal.run_tool(*replies) is expected
    assert app.state_dir.exists() is (expected is not None)


@pytest.mark.parametrize("typed", [b"y\n", b"y\nls\n", b"y"])
def test_prompt_leaves_type_ahead_to_tool(terminal, typed):
    terminal.type_text(typed)
    assert terminal.run_tool() is None
    assert b"[y/N]" not in terminal.output
    assert terminal.read_input() == typed[:2]


def test_unattended_terminal_is_prompted_once_a_week(terminal, clock, monkeypatch):
    monkeypatch.setattr("client_sdk.embedding.prompt.TIMEOUT_SECONDS", 0.05)
    for day, prompt_count in [(15, 1), (15, 1), (21, 1), (22, 2)]:
        clock.set(f"2020-01-{day}")
        assert terminal.run_tool() is None
        assert terminal.output.count(b"[y/N]") == prompt_count


@pytest.mark.parametrize("variable", ["TERM=dumb", "DEBIAN_FRONTEND=noninteractive"])
def test_prompt_skips_noninteractive_terminal(terminal, monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    terminal.run_tool()
    assert terminal.output == b""


@pytest.mark.parametrize("line", ["--help", "add -h", "--version", "help add"])
def test_prompt_skips_help_and_version(terminal, line):
    terminal.run_tool(arguments=line.split())
    assert terminal.output == b""


def test_prompt_skips_unwritable_state_directory(terminal, app):
    app.state_dir.write_text("a file in place of the directory")
    terminal.run_tool()
    assert terminal.output == b""
