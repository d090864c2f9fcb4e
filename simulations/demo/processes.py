"""Starts and stops the demo's subprocesses."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_CHILD_COMMAND = [sys.executable, "-P", "-m", f"{__package__}.child"]
# Only the variables that Python needs to start are inherited. The demo's devices are synthetic, so
# an opt-out must not disable them; nor may a proxy or a real aggregator's settings apply.
_INHERITED_PREFIXES = (
    "PATH",
    "PYTHON",
    "LD_",
    "DYLD_",
    "HOME",
    "APPDATA",
    "SYSTEMROOT",
    "TMP",
    "TEMP",
)


class DemoError(OSError):
    """A subprocess or request of the demo failed."""


def run_child(role: str, **arguments: object) -> None:
    result = subprocess.run(
        [*_CHILD_COMMAND, role],
        input=json.dumps(arguments),
        capture_output=True,
        text=True,
        env=_build_environment({}),
    )
    if result.returncode:
        raise DemoError(result.stderr.strip().rpartition("\n")[2])


@contextmanager
def start_server(role: str, variables: Mapping[str, str], **arguments: object) -> Iterator[str]:
    """Start a server on a free loopback port, and yield its URL."""
    with subprocess.Popen(
        [*_CHILD_COMMAND, role],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=_build_environment(variables),
        start_new_session=True,  # Ctrl-C reaches only the parent, which then stops the server.
    ) as process:
        assert process.stdin and process.stdout
        try:
            print(json.dumps(arguments), file=process.stdin, flush=True)
            if not (url := process.stdout.readline().strip()):
                raise DemoError(f"the demo's {role} did not start")
            yield url
        finally:
            process.terminate()  # Before the pipes close, which would make it log an error.


def _build_environment(variables: Mapping[str, str]) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if k.startswith(_INHERITED_PREFIXES)}
    return {**inherited, **variables, "no_proxy": "127.0.0.1"}
