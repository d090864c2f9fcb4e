"""The audit of the contribution bounds for which a DAP task's noise is calibrated.

These bounds hold for every input, so one observation above a bound is a violation. Randomized
response would hide the true vector, so the checks run on a copy of the collection without it.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, override

from client_sdk import Client, Collection
from client_sdk.privacy.attribute_types import Answer, LabelSetAttribute
from client_sdk.testing import capture

from ..planning import settings

_NOISELESS_P = 1 - 1e-15
_CLIPPING_SAMPLE_COUNT = 20
_MAX_PERIOD_COUNT = 3  # Of one window, in which the audited device has events.
_LAUNCHES_PER_PERIOD = 2


class ContributionCheck(NamedTuple):
    """A bound and the highest value observed. The field names are keys of the audit's JSON."""

    part: str
    bound: int
    observed: int


class _ObservedCollection(Collection):
    """Logs the number of ones in each measurement vector that is built under it."""

    def __init__(self, collection: Collection) -> None:
        self.one_counts: list[int] = []
        super().__init__(settings.replace_settings(collection, p=_NOISELESS_P).config)

    @override
    def randomize_codes(self, codes: Mapping[str, int]) -> dict[str, Answer]:
        answers = super().randomize_codes(codes)
        counters = self.get_counter_indexes(answers)
        self.one_counts.append(sum(self.get_task().encode_measurement(counters)))
        return answers


def check_contributions(collection: Collection) -> Iterator[ContributionCheck]:
    """Yield a check for `max_labels` and for `max_events`, if the collection's task has them."""
    for task in collection.trust_model.tasks:
        values = _build_largest_values(collection)
        if any(field.max_labels for field in task.fields):
            observed = _ObservedCollection(collection)
            for _ in range(_CLIPPING_SAMPLE_COUNT):
                observed.randomize(values)
            bound = sum(field.max_ones for field in task.fields)
            yield ContributionCheck("ones in one report", bound, max(observed.one_counts))
        if task.max_events:
            yield ContributionCheck("events in one window", 1, _count_events(collection, values))


def _build_largest_values(collection: Collection) -> dict[str, object]:
    """Return true values whose vector has as many ones as possible."""
    return {
        name: attribute.labels
        if isinstance(attribute, LabelSetAttribute)
        else next(v for v in reversed(attribute.get_example_values()) if v != attribute.default)
        for name, attribute in collection.attributes.items()
    }


def _count_events(collection: Collection, values: Mapping[str, object]) -> int:
    """Return how many events a real device reports, if every launch in a window has one."""
    observed, schedule = _ObservedCollection(collection), collection.schedule
    periods = collection.get_task().windows.get_window_periods(0)[:_MAX_PERIOD_COUNT]
    with capture() as host:
        for period in [*periods, periods.stop]:  # The last launch reports on the last period.
            host.move_to(max(schedule.get_start_date(period), schedule.starts))
            for _ in range(_LAUNCHES_PER_PERIOD):
                host.advance(hours=1)
                client = Client(observed, "http://127.0.0.1", consent=True)
                if period in periods:
                    client.record(**values)
                client.close()
    return sum(map(bool, observed.one_counts))
