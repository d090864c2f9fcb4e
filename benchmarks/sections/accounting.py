"""Checks the DAP budget with Google's accountant, which sees only the noise distributions."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, product
from typing import Any, NamedTuple

from ..context import BenchmarkContext
from ..errors import BenchmarkError
from ..table import ResultRow
from ..workloads import (
    AttributeTables,
    make_any_of_attribute,
    make_choice_attributes,
    make_dap_collection,
    make_text_attribute,
    make_yes_no_attributes,
)


class _Layout(NamedTuple):
    """A revision's attributes, with bounds that are worked out apart from the SDK's."""

    attributes: AttributeTables
    sensitivity: int
    max_ones: int


_ONE = _Layout(make_yes_no_attributes(1), 1, 1)
_SIXTEEN = _Layout(make_yes_no_attributes(16), 16, 16)
_CHOICES = _Layout(make_yes_no_attributes(3) | make_choice_attributes(2, 20), 3 + 2 * 2, 3 + 2)
_LIST = _Layout(make_any_of_attribute(100), 112, 112)  # With "other" and the padding.
_CLIPPED = _Layout(make_any_of_attribute(53, max_labels=8), 2 * 8 + 1, 8 + 1)
_SKETCH = _Layout(make_text_attribute(1), 2 * 4, 4)
_LAYOUTS = (_ONE, _SIXTEEN, _CHOICES, _LIST, _CLIPPED, _SKETCH)

# A history lists the revisions that a device's reports cycle through, each with its noise.
type History = Sequence[tuple[_Layout, str]]

_SINGLE_REVISIONS = [[revision] for revision in product(_LAYOUTS, ("laplace", "gaussian"))]
_MIXED_REVISIONS = [
    list(zip(layouts, cycle(noises)))
    for layouts in ((_ONE, _SIXTEEN), (_CHOICES, _SKETCH, _LIST, _CLIPPED))
    for noises in (["laplace"], ["gaussian"], ["laplace", "gaussian"], ["gaussian", "laplace"])
]
_TWO_YEARS = {"starts": "2027-01-01", "ends": "2028-12-31"}
_WEEKS = {"period": "week", "starts": "2027-01-04", "ends": "2028-01-02"}
# Each schedule's settings, and the number of reports in which two histories can differ.
_ONCE = [({}, 1)]
_REPEATING = [
    ({"period": "quarter", **_TWO_YEARS}, 8),
    ({"period": "month", **_TWO_YEARS}, 24),
    (_WEEKS, 52),
]
# In each window, one history has its event in one report and the other history in another.
_EVENTS = [(_WEEKS | {"max_events": count}, 2 * count) for count in (1, 4)]


def benchmark_accounting(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Report a device's total ε as a fraction of the budget. Fail if it is above 1."""
    for name, schedules, histories in (
        ("once", _ONCE, _SINGLE_REVISIONS),
        ("repeating, one revision", _REPEATING, _SINGLE_REVISIONS),
        ("repeating, revisions and noise mixed", _REPEATING, _MIXED_REVISIONS),
        ("events, one revision", _EVENTS, _SINGLE_REVISIONS),
        ("events, revisions and noise mixed", _EVENTS, _MIXED_REVISIONS),
    ):
        grid = product(context.select_size((0.25, 2, 8, 32), (8,)), schedules, histories)
        cases = [_build_case(budget, *schedule, history) for budget, schedule, history in grid]
        epsilons = context.call_peer("accounting", "accounting.compute_epsilons", cases=cases)
        fractions = [
            epsilon / case["budget"] for epsilon, case in zip(epsilons, cases, strict=True)
        ]
        # A `once` collection can spend the whole budget, and the accountant rounds up.
        if max(fractions) > (1.001 if schedules is _ONCE else 1):
            raise BenchmarkError(
                f"the accountant finds {max(fractions):.4f} of the budget ({name})"
            )
        label = f"Most of the budget that is spent at δ = 10⁻⁹, in {len(cases)} cases: {name}"
        note = f"within it; the median is {statistics.median(fractions):.2f}"
        yield ResultRow(label, peer_value=max(fractions), peer_name="dp-accounting", note=note)


def _build_case(
    budget: float, settings: dict[str, Any], report_count: int, history: History
) -> dict[str, Any]:
    reports = []
    for layout, noise_name in history:
        collection = make_dap_collection(
            layout.attributes, noise=noise_name, budget=budget, **settings
        )
        noise = collection.get_task().noise
        [parameter] = noise.parameters.values()
        entry_count = layout.max_ones if collection.max_events else layout.sensitivity
        reports.append((noise.sampler, float(parameter), entry_count))
    return {"budget": budget, "reports": list(islice(cycle(reports), report_count))}
