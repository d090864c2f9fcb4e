"""Result rows and their Markdown table."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from .measure import SampleMean

type Measurement = float | SampleMean

RATE_UNIT = "reports/s"  # The only unit in which a higher value is better.
_HEADER = ("Path", "Ours", "Peer", "Ratio", "Target", "Result")
_UNIT_SCALES = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")),
    "B": ((1e6, "MB"), (1e3, "kB"), (1, "B")),
}
_TOLERANCE_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class ResultRow:
    """One measurement, optionally compared with a peer's."""

    label: str
    value: Measurement | None = None
    unit: str = ""
    peer_value: Measurement | None = None
    peer_name: str = ""
    target: float | None = None  # The minimum acceptable ratio.
    within_error: bool = False  # Whether the target tolerates sampling error.
    note: str = ""  # Shown if there is no verdict.

    @property
    def ratio(self) -> SampleMean | None:
        """The factor by which twocoins is faster, smaller or more accurate than the peer."""
        if self.value is None or self.peer_value is None:
            return None
        ours, peer = _to_sample_mean(self.value), _to_sample_mean(self.peer_value)
        ratio = ours.value / peer.value if self.unit == RATE_UNIT else peer.value / ours.value
        relative_error = math.hypot(ours.stderr / ours.value, peer.stderr / peer.value)
        return SampleMean(ratio, ratio * relative_error)

    @property
    def verdict(self) -> str:
        ratio = self.ratio
        if self.target is None or ratio is None:
            return self.note
        tolerance = _TOLERANCE_STANDARD_ERRORS * ratio.stderr * self.within_error
        return "met" if ratio.value + tolerance >= self.target else "**missed**"

    def format_line(self) -> str:
        peer = _format_measurement(self.peer_value, self.unit)
        target = f"{_format_significant(self.target, 2)}×" if self.target else ""
        cells = (
            self.label,
            _format_measurement(self.value, self.unit),
            f"{peer}, {self.peer_name}" if peer and self.peer_name else peer,
            _format_measurement(self.ratio, "×").replace(" ×", "×"),
            target + " within error" * self.within_error,
            self.verdict,
        )
        return _format_cells(cells)


def make_limit_row(label: str, value: float, limit: float, unit: str = "s") -> ResultRow:
    return ResultRow(label, value, unit, limit, "the limit", 1)


def format_markdown(rows: Iterable[ResultRow]) -> str:
    separator = "|---" * len(_HEADER) + "|"
    return "\n".join([_format_cells(_HEADER), separator, *(row.format_line() for row in rows)])


def _format_cells(cells: Iterable[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def _to_sample_mean(measurement: Measurement) -> SampleMean:
    return measurement if isinstance(measurement, SampleMean) else SampleMean(measurement, 0)


def _format_measurement(measurement: Measurement | None, unit: str) -> str:
    if measurement is None:
        return ""
    value, stderr = _to_sample_mean(measurement)
    scales = _UNIT_SCALES.get(unit, ((1, unit),))
    factor, symbol = next((scale for scale in scales if value >= scale[0]), scales[-1])
    error = f" ± {_format_significant(100 * stderr / value, 1)}%" if stderr else ""
    return f"{_format_significant(value / factor, 3)} {symbol}".strip() + error


def _format_significant(value: float, digit_count: int) -> str:
    rounded = float(f"{value:.{digit_count}g}")
    return f"{rounded:,.0f}" if rounded >= 1000 else f"{rounded:g}"
