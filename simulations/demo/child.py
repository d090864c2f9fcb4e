"""The entry point of the demo's subprocesses.

The first argument is a role. The role's keyword arguments arrive as JSON on standard input.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from client_sdk import Client, Collection
lazy from aggregator.app import create_app
lazy from aggregator.helper.web import create_helper
lazy from aggregator.web import server

_FLUSH_TIMEOUT_SECONDS = 30


def run_aggregator(collections: list[dict[str, Any]], db: str, keys: list[str]) -> None:
    # All of the demo's devices share one address, so the rate limit is off.
    _serve_app(create_app(map(Collection.from_dict, collections), db, keys=keys, rate_limit=0))


def run_helper(key: str, db: str) -> None:
    _serve_app(create_helper(key, db, os.environ["TWOCOINS_HELPER_TOKEN"]))


def run_clients(source: dict[str, Any], url: str, devices: list[dict[str, Any]]) -> None:
    collection = Collection.from_dict(source)
    for device in devices:
        client = Client(
            collection,
            url,
            consent=True,
            segments=device["segments"],
            state_dir=device["state_dir"],
        )
        client.submit(**device["answers"])
        is_delivered, status = client.flush(_FLUSH_TIMEOUT_SECONDS), client.status()
        client.close()
        if not is_delivered:
            sys.exit(f"a Client could not report: {status.reason or status.last_error}")


def _serve_app(app: Any) -> None:
    listener = server.create_listener("127.0.0.1", 0)
    print(server.get_listener_url(listener), flush=True)
    threading.Thread(target=_terminate_with_parent, daemon=True).start()
    server.run_server(app, listener)


def _terminate_with_parent() -> None:
    """Wait for end of file on standard input, which arrives even if the parent is killed."""
    os.read(0, 1)
    signal.raise_signal(signal.SIGTERM)


_ROLES: dict[str, Callable[..., None]] = {
    "aggregator": run_aggregator,
    "helper": run_helper,
    "clients": run_clients,
}

if __name__ == "__main__":
    _ROLES[sys.argv[1]](**json.loads(input()))
