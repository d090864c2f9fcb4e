"""DAP tasks: the measurement layout, and everything else that the two servers must agree on.

A task's id is the hash of its description, and its noise is a function of that description. A
helper can therefore trust a description from the leader: reports are encrypted under the task id,
so they do not decrypt under any other.
"""

from __future__ import annotations

# From Python 3.15, a start-up does not load the noise, which only its description needs.
__lazy_modules__ = [
    __name__.replace("collection.task", f"privacy.{module}")
    for module in ("accounting", "aggregate_noise")
]

import json
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cached_property
from itertools import accumulate

from ..dap.version import DAP_DRAFT
from ..errors import CollectionError
from ..privacy.accounting import convert_epsilon_to_rho, convert_rho_to_epsilon
from ..privacy.aggregate_noise import AggregateNoise, DiscreteGaussianNoise, DiscreteLaplaceNoise
from ..typing_shim import Any
from .helper_config import GAUSSIAN_NOISE, parse_public_key
from .schedule import Schedule, parse_event_windows, parse_schedule
from .validation import check_keys
from .vector_field import VectorField

MAX_VECTOR_LENGTH = 2048
MIN_BATCH_SIZE = 100
MIN_BUDGET, MAX_BUDGET = Fraction(1, 1000), 1000
MAX_PERIOD_TASK_COUNT = 2000

_FORMAT_1 = {"draft": DAP_DRAFT}
_FORMAT_2 = {"format": 2, "dap_draft": DAP_DRAFT}
_REQUIRED_KEYS = ("terms", "key", "helper_key", "layout")
_EXTENSION_KEYS = ("period", "noise")  # Allowed only in format 2.
_SETTING_KEYS = (
    *("name", "p", "period", "starts", "ends"),
    *("budget", "max_events", "headcount", "operator"),
)
_EACH_PERIOD = "*"
TASK_PER_PERIOD = {"period": _EACH_PERIOD}  # The extension that makes a task a template.


class Task:
    """A DAP task, parsed from an untrusted JSON description.

    A device contributes once per window, and a batch holds one window. A window is one period,
    except in an event collection.

    With `task_per_period`, a collection's task is a template: it gives the layout and the noise,
    but accepts no report. `get_period_task` returns the tasks that are sent to a server.

    Raises:
        CollectionError: The description is invalid or has a key that this version does not know.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.description = description
        _check_format(description)
        match description:
            case {"terms": {"name": str(name), "budget": str(budget)} as terms, "layout": [*items]}:
                check_keys(terms, _SETTING_KEYS, "terms.")
                self.name = name
                self.schedule, self.budget = parse_schedule(terms), _parse_budget(budget)
                self.fields = [VectorField.from_json(item) for item in items]
            case _:
                raise CollectionError("a task needs `terms`, with a name and budget, and `layout`")
        self.max_events: int | None = terms.get("max_events")
        has_events = "max_events" in terms
        self.windows = parse_event_windows(terms, self.schedule) if has_events else self.schedule
        self.leader_key = parse_public_key("key", description.get("key"))
        self.helper_key = parse_public_key("helper.key", description.get("helper_key"))
        self.is_template = description.get("period") == _EACH_PERIOD
        self._accepted_windows = _parse_accepted_windows(description, self.windows)
        self.length = sum(field.length for field in self.fields)
        if not 0 < self.length <= MAX_VECTOR_LENGTH:
            raise CollectionError(
                f"`attributes` make {self.length:,} entries, and a helper takes 1 to "
                f"{MAX_VECTOR_LENGTH:,}; shorten the lists"
            )
        self.chunk_length = _compute_chunk_length(self.length)
        # The maximum number of entries in which two histories differ within one window. Two
        # events can be in different reports, so each counts with all its ones.
        self.sensitivity = sum(
            2 * field.max_ones if has_events else field.sensitivity for field in self.fields
        )

    @cached_property
    def id(self) -> bytes:
        from hashlib import sha256  # Deferred: a start-up with no report due does not need it.

        text = json.dumps(self.description, sort_keys=True, separators=(",", ":"))
        return sha256(b"twocoins task " + text.encode()).digest()

    @cached_property
    def noise(self) -> AggregateNoise:
        """The noise that each server adds to each entry of an aggregate share."""
        if self.is_pure:
            return DiscreteLaplaceNoise.calibrate_pure(self.budget, self.sensitivity)
        return self._calibrate_zcdp_noise()

    @cached_property
    def is_pure(self) -> bool:
        """Whether the noise is pure-DP Laplace, which a `once` task uses if it is smaller."""
        if self.schedule.repeats:
            return False
        pure_noise = DiscreteLaplaceNoise.calibrate_pure(self.budget, self.sensitivity)
        return pure_noise.variance < self._calibrate_zcdp_noise().variance

    @property
    def spans_windows(self) -> bool:
        """Whether the task accepts reports of several windows, which a batch must not mix."""
        return len(self._accepted_windows) > 1

    @cached_property
    def counter_indexes(self) -> list[int]:
        """The counter of each vector entry."""
        offsets = accumulate((field.counter_count for field in self.fields), initial=0)
        return [
            offset + index
            for field, offset in zip(self.fields, offsets, strict=False)
            for index in field.counter_indexes
        ]

    def get_period_task(self, period: int) -> Task:
        """Return the task that carries the reports of `period`: this one, unless a template."""
        if not self.is_template:
            return self
        first_period = self.windows.get_window_periods(self.windows.get_window_index(period))[0]
        return Task({**self.description, "period": self.schedule.format_period(first_period)})

    def list_period_tasks(self) -> list[Task]:
        """Return each distinct result of `get_period_task`, in period order."""
        windows = range(self.windows.window_count if self.is_template else 1)
        return [self.get_period_task(self.windows.get_window_periods(w)[0]) for w in windows]

    def get_report_window(self, timestamp: int) -> int | None:
        """Return the window of a report's `time`, or None if the task does not accept it."""
        if (period := self.schedule.get_period_at(timestamp)) is None:
            return None
        window = self.windows.get_window_index(period)
        return window if window in self._accepted_windows else None

    def compute_privacy_loss(self, window_count: int) -> float:
        """Return the ε of a device's reports in that many windows, if either server is honest."""
        if not 0 < window_count < self.windows.window_count:
            return float(self.budget) if window_count else 0.0
        return convert_rho_to_epsilon(self.compute_rho(window_count))

    def compute_rho(self, window_count: int) -> Fraction:
        """Return the zCDP loss of that many windows. It does not apply if `is_pure`."""
        fraction = min(Fraction(window_count, self.windows.window_count), Fraction(1))
        return convert_epsilon_to_rho(self.budget) * fraction

    def encode_measurement(self, counters: Iterable[int]) -> list[int]:
        """Return the measurement vector of a report that increments `counters`."""
        incremented = set(counters)
        return [int(counter in incremented) for counter in self.counter_indexes]

    def _calibrate_zcdp_noise(self) -> AggregateNoise:
        noise_class = DiscreteGaussianNoise if "noise" in self.description else DiscreteLaplaceNoise
        return noise_class.calibrate(self.budget, self.sensitivity, self.windows.window_count)


def describe_task(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return `content` with its format header: format 1, unless it uses a feature that 0.2.0 lacks.

    A 0.2.0 helper ignores unknown keys but requires `draft`. Format 2 omits that key, so such a
    helper rejects the task instead of serving it under the wrong rules.
    """
    terms = content["terms"]
    needs_format_2 = (
        any(key in content for key in _EXTENSION_KEYS)
        or "max_events" in terms
        or terms["period"] == "quarter"
        or any(len(item) > 3 for item in content["layout"])
    )
    return {**(_FORMAT_2 if needs_format_2 else _FORMAT_1), **content}


def _check_format(description: object) -> None:
    if isinstance(description, Mapping):
        for header, extension_keys in ((_FORMAT_1, ()), (_FORMAT_2, _EXTENSION_KEYS)):
            # Compared by repr, because 9.0 equals 9 but hashes to another task id.
            if all(repr(description.get(key)) == repr(value) for key, value in header.items()):
                check_keys(description, (*header, *_REQUIRED_KEYS, *extension_keys))
                if description.get("noise", GAUSSIAN_NOISE) != GAUSSIAN_NOISE:
                    raise CollectionError(f'a task\'s `noise` must be "{GAUSSIAN_NOISE}" or absent')
                return
    raise CollectionError(f"not a task description in a known format for DAP draft {DAP_DRAFT}")


def _parse_accepted_windows(description: Mapping[str, Any], windows: Schedule) -> range:
    """Return the windows whose reports the task accepts. `period` names a window's first period."""
    if "period" not in description:
        return range(windows.window_count)
    if windows.window_count > MAX_PERIOD_TASK_COUNT:
        raise CollectionError(
            f"`helper.task_per_period` makes {windows.window_count:,} tasks, and the limit is "
            f"{MAX_PERIOD_TASK_COUNT:,}; use a longer `period` or an earlier `ends`"
        )
    if description["period"] == _EACH_PERIOD:
        return range(0)
    try:
        period = windows.parse_period(str(description["period"]))
    except ValueError as error:
        raise CollectionError(f"the task's `period` is invalid: {error}") from None
    if period not in range(windows.period_count):
        raise CollectionError("the task's `period` is not between `starts` and `ends`")
    window = windows.get_window_index(period)
    if period != windows.get_window_periods(window)[0]:
        raise CollectionError("the task's `period` is not the first of its window")
    return range(window, window + 1)


def _compute_chunk_length(length: int) -> int:
    """Return the Prio3 chunk length with the shortest proof. The best call counts are 2^k − 1."""
    chunk_by_point_count = {1 << k: -(-length // ((1 << k) - 1)) for k in range(1, 8)}
    return min((chunk + count, chunk) for count, chunk in chunk_by_point_count.items())[1]


def _parse_budget(text: str) -> Fraction:
    # Fraction(text) would also accept "1e999999999", which takes unbounded time.
    numerator, _, denominator = text[:80].partition("/")
    if numerator.isdecimal() and (denominator or "1").isdecimal() and int(denominator or 1):
        budget = Fraction(int(numerator), int(denominator or 1))
        if MIN_BUDGET <= budget <= MAX_BUDGET:
            return budget
    raise CollectionError(f"`budget` must be a number from {float(MIN_BUDGET)} to {MAX_BUDGET}")
