"""One request to the webhook, and the text that it carries."""

import logging
import socket
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.common import UNREACHABLE_URL

from aggregator.alerts import webhook
from aggregator.alerts.messages import quote_text
from aggregator.alerts.webhook import Webhook, WebhookError
from aggregator.errors import InputError


def test_url_appears_in_no_log_record_or_error(receiver, caplog):
    caplog.set_level(logging.DEBUG)
    Webhook(receiver.url).post_json("{}")
    secret, receiver.status = receiver.url.rpartition("/")[2], 404
    for url in receiver.url, f"{UNREACHABLE_URL}/{secret}", secret, f"ftp://127.0.0.1/{secret}":
        with pytest.raises((WebhookError, InputError)) as error:
            Webhook(url).post_json("{}")
        assert secret not in "".join(traceback.format_exception(error.value)) + caplog.text


@pytest.mark.slow
def test_trickling_receiver_times_out(monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 0.5)

    def trickle_response():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nX: ")
            for _ in range(1200):
                time.sleep(0.05)
                connection.sendall(b"x")
            return "finished"

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        response = pool.submit(trickle_response)
        with pytest.raises(WebhookError, match="Timeout"):
            Webhook(f"http://127.0.0.1:{listener.getsockname()[1]}").post_json("{}")
        assert response.result() != "finished"


def test_quoted_text_is_one_bounded_code_span_without_mentions():
    quoted = quote_text("`*a*`\n<!here> <@1> @all &lt; \u202e" + "x" * 1000)
    assert quoted[0] == quoted[-1] == "`" and len(quoted) < 310
    assert "*a*" in quoted and not set("`\n<>@&\u202e") & set(quoted[1:-1])
