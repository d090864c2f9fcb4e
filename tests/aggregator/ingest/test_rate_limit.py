"""The limit on reports from one client address."""

import pytest
from support.common import (
    AUTH_HEADERS,
    JSON_LINES_HEADERS,
    FakeClock,
    encode_batch,
    make_collection,
    make_report,
)

from aggregator.errors import InputError
from aggregator.ingest import rate_limit
from aggregator.ingest.rate_limit import RateLimiter
from client_sdk.protocol import REPORTS_PATH

APP = make_collection()
CLIENT, OTHER_CLIENT, PROXY = "192.0.2.1", "192.0.2.2", "10.0.0.1"


def make_forwarded_header(*hops):
    return {"x-forwarded-for": ", ".join(hops)}


def test_rate_limit_returns_429_with_retry_after(make_app):
    clock = FakeClock()
    client = make_app(APP, rate_limit=10, clock=clock).test_client()

    def post_from(count, address=CLIENT, headers=()):
        body, peer = encode_batch(make_report(APP) for _ in range(count)), {"REMOTE_ADDR": address}
        return client.post(
            REPORTS_PATH, data=body, headers=JSON_LINES_HEADERS | dict(headers), environ_base=peer
        )

    assert post_from(10).status_code == 200
    refused = post_from(2)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "720")
    assert post_from(1, headers={"Authorization": "Bearer wrong"}).status_code == 429
    assert (
        post_from(1, OTHER_CLIENT).status_code
        == post_from(50, headers=AUTH_HEADERS).status_code
        == 200
    )
    clock.now += 719
    assert post_from(2).status_code == 429
    clock.now += 1
    assert post_from(2).status_code == 200
    oversized = post_from(11, "192.0.2.3")
    assert oversized.status_code == 413 and "split" in oversized.json["error"]


@pytest.mark.parametrize(
    ("proxies", "first", "second", "shared"),
    [
        (0, (CLIENT, {}), (OTHER_CLIENT, {}), False),
        (
            0,
            (CLIENT, make_forwarded_header("198.51.100.1")),
            (CLIENT, make_forwarded_header("198.51.100.2")),
            True,
        ),
        (0, (CLIENT, {}), (f"::ffff:{CLIENT}", {}), True),
        (0, ("2001:db8::1", {}), ("2001:db8::2", {}), True),
        (0, ("2001:db8::1", {}), ("2001:db8:0:1::1", {}), False),
        (
            0,
            ("127.0.0.1", make_forwarded_header(CLIENT)),
            ("127.0.0.1", {"x-real-ip": OTHER_CLIENT}),
            True,
        ),
        (0, ("::1", {"forwarded": "for=x"}), ("::1", {"forwarded": "for=y"}), True),
        (
            1,
            (PROXY, make_forwarded_header(CLIENT)),
            (PROXY, make_forwarded_header(OTHER_CLIENT)),
            False,
        ),
        (
            1,
            (PROXY, make_forwarded_header("198.51.100.1", CLIENT)),
            (PROXY, make_forwarded_header("claim", CLIENT)),
            True,
        ),
        (
            1,
            (PROXY, make_forwarded_header(f"{CLIENT}:1")),
            (PROXY, make_forwarded_header(f"{CLIENT}:2")),
            True,
        ),
        (
            1,
            (PROXY, make_forwarded_header("[2001:db8::1]:1")),
            (PROXY, make_forwarded_header("2001:db8::2")),
            True,
        ),
        (
            1,
            (PROXY, make_forwarded_header("junk")),
            (PROXY, make_forwarded_header("other junk")),
            True,
        ),
        (
            1,
            (PROXY, make_forwarded_header("127.0.0.1")),
            (PROXY, make_forwarded_header("127.0.0.1")),
            True,
        ),
        (1, (CLIENT, {}), (OTHER_CLIENT, {}), False),
        (
            2,
            (PROXY, make_forwarded_header(CLIENT, PROXY)),
            (PROXY, make_forwarded_header(OTHER_CLIENT, PROXY)),
            False,
        ),
        (
            2,
            (PROXY, make_forwarded_header("a", CLIENT, PROXY)),
            (PROXY, make_forwarded_header(CLIENT, "10.0.0.2")),
            True,
        ),
        (
            2,
            (CLIENT, make_forwarded_header("198.51.100.1")),
            (CLIENT, make_forwarded_header("198.51.100.2")),
            True,
        ),
    ],
)
def test_rate_limiter_selects_bucket_by_client_address(proxies, first, second, shared):
    limiter = RateLimiter(1, proxies, FakeClock())
    assert not limiter.acquire_quota(*first, 1)
    assert bool(limiter.acquire_quota(*second, 1)) is shared


@pytest.mark.parametrize("peer", ["127.0.0.1", "127.0.0.9", "::1", "::ffff:127.0.0.1"])
def test_rate_limiter_exempts_loopback(peer):
    assert RateLimiter(1, 0, FakeClock()).acquire_quota(peer, {}, 1000) == 0


def test_rate_limiter_accepts_zero_and_rejects_negative_limit():
    assert RateLimiter(0, 0, FakeClock()).acquire_quota(CLIENT, {}, 10_000) == 0
    with pytest.raises(InputError, match="negative"):
        RateLimiter(-1, 0, FakeClock())


def test_rate_limiter_evicts_old_addresses(monkeypatch):
    monkeypatch.setattr(rate_limit, "_MAX_ADDRESS_COUNT", 100)
    clock = FakeClock()
    limiter = RateLimiter(10, 1, clock)
    for n in range(5000):
        limiter.acquire_quota(PROXY, make_forwarded_header("x" * 1000, f"2001:db8:{n:x}::1"), 1)
    assert len(limiter._refill_times) == 100 and max(map(len, limiter._refill_times)) == 8
    clock.now += 3601
    limiter.acquire_quota(CLIENT, {}, 1)
    assert len(limiter._refill_times) == 1


def test_rate_limiter_recovers_after_clock_is_set_back():
    clock = FakeClock()
    limiter = RateLimiter(10, 0, clock)
    limiter.acquire_quota(CLIENT, {}, 10)
    clock.now -= 10**7
    clock.now += limiter.acquire_quota(CLIENT, {}, 1)
    assert limiter.acquire_quota(CLIENT, {}, 1) == 0
