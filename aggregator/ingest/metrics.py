"""Prometheus metrics of one server process. Every label has a bounded set of values."""

from prometheus_client import CollectorRegistry, Counter, ProcessCollector

from .responses import UploadResponse


class ServerMetrics:
    """A metrics registry, with the counters for report outcomes and refused requests."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.reports = Counter(
            "twocoins_reports",
            "Reports by outcome: accepted, headcount, duplicate or a rejection code.",
            ["collection", "outcome"],
            registry=registry,
        )
        self.refusals = Counter(
            "twocoins_refused_uploads",
            "Upload requests that were refused as a whole, by HTTP status.",
            ["status"],
            registry=registry,
        )
        # Export these series at zero, so that an alert on their rate sees the first increment.
        for status in (408, 413, 429, 503):
            self.refusals.labels(status)

    def count_refusal(self, response: UploadResponse) -> UploadResponse:
        """Count a refused request under its status, and return `response`."""
        self.refusals.labels(response.status).inc()
        return response
