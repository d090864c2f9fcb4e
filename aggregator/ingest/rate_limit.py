"""Upload rate limiting by client address. Addresses are held only in this module's memory."""

import ipaddress
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping

from ..errors import InputError

DEFAULT_RATE_LIMIT = 1000
_SECONDS_PER_HOUR = 3600
_MAX_ADDRESS_COUNT = 100_000
_FORWARDING_HEADERS = frozenset({"x-forwarded-for", "forwarded", "x-real-ip"})

# A pseudo-header for the request's HTTP version. A client cannot send this header name.
HTTP_VERSION_KEY = ":version"
# Proxy misconfigurations, by the outcome code under which they are stored.
PROXY_WARNINGS = frozendict(
    proxy_silent="Uploads came without the addresses that proxies should add, so devices share "
    "one rate limit. Have each proxy append to X-Forwarded-For, and set --trusted-proxies to the "
    "number of proxies.",
    proxy_untrusted="Uploads came through a proxy, so devices share its rate limit. Set "
    "--trusted-proxies to the number of proxies.",
    proxy_shared="The rate-limited address appears to belong to a proxy, so all devices share one "
    "rate limit. If there is a load balancer or CDN, count it in --trusted-proxies, and have each "
    "proxy append to X-Forwarded-For rather than replace it.",
)


class RateLimiter:
    """A token bucket for each address, which holds `reports_per_hour` and refills in an hour."""

    def __init__(
        self,
        reports_per_hour: int,
        trusted_proxies: int,
        clock: Callable[[], float],
        is_exempt: Callable[[str], bool] = lambda authorization_header: False,
    ) -> None:
        if reports_per_hour < 0 or trusted_proxies < 0:
            raise InputError(
                f"rate_limit ({reports_per_hour}) and trusted_proxies ({trusted_proxies}) must "
                "not be negative"
            )
        self.reports_per_hour = reports_per_hour
        self._proxy_count = trusted_proxies
        self._clock, self._is_exempt = clock, is_exempt
        self._lock = threading.Lock()
        # The time at which each bucket is full again, least recently used first.
        self._refill_times: OrderedDict[bytes, float] = OrderedDict()

    def acquire_quota(
        self,
        peer_address: str,
        headers: Mapping[str, str],
        report_count: int,
        on_proxy_warning: Callable[[str], object] = lambda code: None,
    ) -> int:
        """Consume quota for `report_count` reports and return 0, or return the retry delay.

        The delay is in seconds. `on_proxy_warning` receives a key of PROXY_WARNINGS if the
        request indicates that misconfiguration.
        """
        # By default nginx adds no forwarding header, but it proxies over HTTP/1.0.
        is_proxied = (
            self._proxy_count
            or not _FORWARDING_HEADERS.isdisjoint(headers)
            or headers.get(HTTP_VERSION_KEY) == "1.0"
        )
        if not self.reports_per_hour or (not is_proxied and _is_loopback(peer_address)):
            return 0
        if self._is_exempt(headers.get("authorization", "")):
            return 0
        # Each proxy appends its peer's address. Earlier entries are under the client's control.
        forwarded_for = headers.get("x-forwarded-for")
        hops = forwarded_for.rsplit(",", self._proxy_count) if forwarded_for else []
        hops.append(peer_address)
        has_enough_hops = len(hops) > self._proxy_count
        client_hop = hops[-1 - self._proxy_count].strip() if has_enough_hops else peer_address
        address = _parse_address(client_hop)
        # One subscriber has a whole IPv6 /64. All unparsable addresses share one bucket.
        delay = self._consume_tokens(address.packed[:8] if address else b"", report_count)
        if is_proxied:
            is_private = not address or address.is_private
            has_extra_hops = len(hops) > self._proxy_count + 1
            if not has_enough_hops:
                on_proxy_warning("proxy_silent")
            elif not self._proxy_count and (is_private or delay):
                on_proxy_warning("proxy_untrusted" if forwarded_for else "proxy_silent")
            elif (is_private and has_extra_hops) or (delay and (is_private or has_extra_hops)):
                on_proxy_warning("proxy_shared")
        return delay

    def _consume_tokens(self, bucket_key: bytes, report_count: int) -> int:
        with self._lock:
            now, refill_times = self._clock(), self._refill_times
            refill_time = max(refill_times.get(bucket_key, now), now)
            if refill_time > now + _SECONDS_PER_HOUR:  # The clock was set back.
                refill_time = refill_times[bucket_key] = now + _SECONDS_PER_HOUR
            refill_time += report_count * _SECONDS_PER_HOUR / self.reports_per_hour
            if (deficit_seconds := refill_time - now - _SECONDS_PER_HOUR) > 1e-3:
                return min(math.ceil(deficit_seconds), _SECONDS_PER_HOUR)
            refill_times[bucket_key] = refill_time
            refill_times.move_to_end(bucket_key)
            # A full bucket is equivalent to a missing one, so it is evicted too.
            while len(refill_times) > _MAX_ADDRESS_COUNT or next(iter(refill_times.values())) < now:
                refill_times.popitem(last=False)
        return 0


def _is_loopback(peer_address: str) -> bool:
    if peer_address == "127.0.0.1":  # Skips parsing in the common case.
        return True
    address = _parse_address(peer_address)
    return address is not None and address.is_loopback


def _parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    if text.startswith("[") or text.count(":") == 1:  # Some proxies append the port.
        text = text.rpartition("]" if "]" in text else ":")[0].lstrip("[")
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
