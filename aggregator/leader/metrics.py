"""The leader's Prometheus metrics."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge


class LeaderMetrics:
    """Metrics of aggregation, each labelled with the collection's name."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._reports = Counter(
            "twocoins_checked_reports",
            "DAP reports, by whether they were aggregated or why they were rejected.",
            ["collection", "outcome"],
            registry=registry,
        )
        self._seed_mismatches = Counter(
            "twocoins_seed_mismatches",
            "Reports that the helper accepted despite a joint randomness seed mismatch.",
            ["collection"],
            registry=registry,
        )
        self._blocked = Gauge(
            "twocoins_counting_held_up",
            "1 while the helper is unavailable, or anything else blocks aggregation.",
            ["collection"],
            registry=registry,
        )

    def count_reports(self, name: str, counts_by_outcome: Mapping[str, int]) -> None:
        for outcome, count in counts_by_outcome.items():
            self._reports.labels(name, outcome).inc(count)

    def count_seed_mismatches(self, name: str, count: int) -> None:
        self._seed_mismatches.labels(name).inc(count)

    def set_blocked(self, name: str, is_blocked: bool) -> None:
        self._blocked.labels(name).set(is_blocked)
