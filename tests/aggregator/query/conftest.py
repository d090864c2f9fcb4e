"""Fixtures for query tests."""

import pytest
from support.common import AUTH_HEADERS, JSON_LINES_HEADERS, encode_batch


@pytest.fixture
def make_reader():
    """Return a factory that uploads messages to an app and returns a client for its read API."""

    def create_reader(app, messages=()):
        client, messages = app.test_client(), list(messages)
        for start in range(0, len(messages), 10_000):
            body = encode_batch(messages[start : start + 10_000])
            assert (
                client.post("/v1/reports", data=body, headers=JSON_LINES_HEADERS).json["rejected"]
                == []
            )
        [name] = [
            c["name"]
            for c in client.get("/v1/collections", headers=AUTH_HEADERS).json["collections"]
        ]
        return lambda route, **query: (
            client.get(
                f"/v1/collections/{name}/{route}", query_string=query, headers=AUTH_HEADERS
            ).json
        )

    return create_reader
