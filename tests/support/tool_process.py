"""Runs a command-line tool in a subprocess, on a simulated clock."""

import os
import pty
import subprocess
import sys

# Runs the tool at a given time, sampling the first month of each window.
LAUNCHER = """
import runpy, sys, time, client_sdk.device.budget_ledger
from client_sdk.delivery import upload_worker
now, sys.argv = float(sys.argv[1]), sys.argv[2:]
time.time, client_sdk.device.budget_ledger.sample_uniform_int = lambda: now, lambda limit: 0
upload_worker.FIRST_TIMEOUT_SECONDS = 30  # For a loaded machine.
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class ToolProcess:
    def __init__(self, script, clock):
        self.script, self.clock = script, clock

    def _run_script(self, arguments, **streams):
        command = [sys.executable, "-c", LAUNCHER, str(self.clock.now), self.script, *arguments]
        return subprocess.run(command, encoding="utf-8", timeout=60, **streams)

    def run_piped(self, *arguments):
        result = self._run_script(arguments, input="one two", capture_output=True)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def run_on_terminal(self, typed, *arguments):
        master, slave = pty.openpty()
        with open(master, "r+b", buffering=0) as terminal, open(slave, "r+b", buffering=0):
            command = [sys.executable, "-c", LAUNCHER, str(self.clock.now), self.script, *arguments]
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
            output = b""
            with subprocess.Popen(
                command, env=os.environ | {"TERM": "xterm", "DEBIAN_FRONTEND": ""}, **streams
            ) as process:
                while typed and b"[y/N]" not in output:
                    output += terminal.read(10_000)
                terminal.write(typed)
            assert process.returncode == 0
            os.write(slave, b"<end>")
            while not output.endswith(b"<end>"):
                output += terminal.read(10_000)
        return output.decode().replace("\r", "")
