"""Drives the system's Firefox over WebDriver BiDi, with the subset of Playwright's Page we use.

Playwright needs its own patched build, or BiDi commands that Firefox ESR lacks.
"""

import json
import subprocess
from contextlib import contextmanager
from itertools import count
from urllib.parse import urlsplit

from websockets.sync.client import connect

from support.common import UNREACHABLE_URL
from support.servers import TIMEOUT_SECONDS, wait_until

# The remote agent turns off updates and telemetry. Any other background request goes to a proxy
# that refuses it. Loopback is never proxied.
_PREFERENCES = {
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 1,
    "network.proxy.allow_bypass": False,
    "network.proxy.failover_direct": False,
    **{f"network.proxy.{scheme}": "127.0.0.1" for scheme in ("http", "ssl")},
    **{f"network.proxy.{s}_port": urlsplit(UNREACHABLE_URL).port for s in ("http", "ssl")},
}
_KEY_CODES = {"Tab": "\ue004", "Enter": "\ue006", "Escape": "\ue00c"}


class BidiSession:
    def __init__(self, websocket):
        self._websocket, self._ids = websocket, count()

    def send_command(self, method, **parameters):
        message = {"id": next(self._ids), "method": method, "params": parameters}
        self._websocket.send(json.dumps(message))
        response = json.loads(self._websocket.recv(TIMEOUT_SECONDS))
        if response["type"] == "error":
            raise RuntimeError(f"{method}: {response['message']}")
        return response["result"]


class FirefoxPage:
    """A tab with its own cookies. It is its own `keyboard` and `mouse`."""

    def __init__(self, session, download_directory):
        self._send = session.send_command
        self.keyboard = self.mouse = self
        self._user_context = self._send("browser.createUserContext")["userContext"]
        behavior = {"type": "allowed", "destinationFolder": str(download_directory)}
        self._send("browser.setDownloadBehavior", downloadBehavior=behavior)
        tab = self._send("browsingContext.create", type="tab", userContext=self._user_context)
        self._context = tab["context"]

    def close(self):
        self._send("browser.removeUserContext", userContext=self._user_context)

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def set_viewport_size(self, size):
        self._send("browsingContext.setViewport", context=self._context, viewport=size)

    def evaluate(self, expression):
        """Return the value of a JavaScript expression or, if it is a function, of its call."""
        source = f"JSON.stringify((v => typeof v == 'function' ? v() : v)({expression}) ?? null)"
        target = {"context": self._context}
        response = self._send(
            "script.evaluate", expression=source, target=target, awaitPromise=False
        )
        if response["type"] == "exception":
            raise RuntimeError(response["exceptionDetails"]["text"])
        return json.loads(response["result"]["value"])

    def press(self, key):
        actions = [{"type": kind, "value": _KEY_CODES[key]} for kind in ("keyDown", "keyUp")]
        self._perform_actions("key", actions)

    def click(self, x, y):
        actions = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._perform_actions("pointer", [{"type": "pointerMove", "x": x, "y": y}, *actions])

    def _perform_actions(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._send("input.performActions", context=self._context, actions=[source])


@contextmanager
def run_firefox(executable, profile_directory):
    """Yield a session with a headless Firefox, on the port that it reports in its profile."""
    lines = [f"user_pref({json.dumps(k)}, {json.dumps(v)});" for k, v in _PREFERENCES.items()]
    (profile_directory / "user.js").write_text("\n".join(lines))
    command = [executable, "--headless", "--no-remote", "--remote-debugging-port=0"]
    with subprocess.Popen([*command, "--profile", profile_directory]) as process:
        try:
            path = profile_directory / "WebDriverBiDiServer.json"
            port = json.loads(wait_until(lambda: path.exists() and path.read_text()))["ws_port"]
            with connect(f"ws://127.0.0.1:{port}/session", proxy=None) as websocket:
                session = BidiSession(websocket)
                session.send_command("session.new", capabilities={})
                yield session
        finally:
            process.terminate()
