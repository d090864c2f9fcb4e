"""Runs that are not yet in the ledger, one file each. Writing one needs no lock.

A run is spooled if the ledger is locked at exit, and as a checkpoint while a tool is running.
The next step of any process replays and deletes it. No true answer affects a file's size.
"""

import json
import os
from contextlib import suppress

from ..typing_shim import Any, TypedDict

_MAX_FILE_COUNT = 256


class SpooledRun(TypedDict):
    """One launch and its packed true answers."""

    period: int
    url: str
    collection: dict[str, Any]
    segments: dict[str, str]
    answers: dict[str, str]
    is_checkpoint: bool  # Its launch is already in the ledger.


class RunSpool:
    """The files `NAME.sqlite-run-ID`. A run's id is its file's path."""

    def __init__(self, ledger_path: str) -> None:
        self._prefix = f"{ledger_path}-run-"

    def add_run(self, run: SpooledRun, now: float) -> str | None:
        """Write `run`, and return its id, or None if it could not be written."""
        path = f"{self._prefix}{now:020.6f}-{os.urandom(4).hex()}"
        with suppress(OSError):
            if len(self._list_paths()) < _MAX_FILE_COUNT:
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                    file.write(json.dumps(run))
                return path
        return None

    def remove_run(self, run_id: str) -> bool:
        """Delete a run. Of all processes that try, only one gets True."""
        with suppress(OSError):
            os.remove(run_id)
            return True
        return False

    def pop_runs(self) -> list[SpooledRun]:
        """Delete and return all runs, oldest first. Deleting first means none is counted twice."""
        runs = []
        for path in self._list_paths():
            run = None
            with suppress(OSError, ValueError), open(path) as file:
                run = json.load(file)
            if self.remove_run(path) and run:
                runs.append(run)
        return runs

    def _list_paths(self) -> list[str]:
        directory = os.path.dirname(self._prefix)
        paths = (os.path.join(directory, name) for name in os.listdir(directory))
        return sorted(path for path in paths if path.startswith(self._prefix))
