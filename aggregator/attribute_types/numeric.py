"""What `range` and `buckets` attributes have in common: rows conditional on having a value."""

import re
from collections.abc import Sequence
from typing import override

import numpy as np

from client_sdk.privacy.attribute_types.numeric import NumericAttribute

from ..inference.intervals import Booleans, Floats, Side, compute_ratio_interval
from ..inference.projection import clip_interval
from .base import PROPORTION_SPAN, RECORDED, AttributeDecoder
from .categorical import CategoricalDecoder
from .counts import AttributeCounts
from .debiasing import DebiasedSums, SymbolDebiaser
from .estimates import EstimateArrays, estimate_proportions

_POPULATIONS_BY_REDUCER = frozendict(
    last="devices' last values",
    max="devices' highest values",
    sum="devices' totals",
    random="runs, with every device counting equally",
)
# A decimal comma, unless it could also be a thousands separator.
_DECIMAL_COMMA = re.compile(r"(?![-+−]?[1-9]\d{0,2},\d{3}$)[-+−]?\d+,\d+")


class ConditionalEstimator:
    """Estimates means among the devices that had a value, as ratios of two debiased sums."""

    def __init__(
        self, debiaser: SymbolDebiaser, recorded: EstimateArrays, confidence: float
    ) -> None:
        self._debiaser, self._recorded, self.confidence = debiaser, recorded, confidence
        self.denominator = np.where(recorded.unbiased > 1e-12, recorded.unbiased, np.nan)

    def debias_residuals(
        self, rows: Sequence[object], ratios: Floats, *, cumulative: bool = False
    ) -> DebiasedSums:
        """Debias score − ratio·recorded for each row. Its mean is zero at the true ratio.

        With `cumulative`, each row includes the rows before it.
        """

        def get_scores(decoder: AttributeDecoder) -> Floats:
            scores = decoder.build_score_matrix(rows)
            scores = scores.cumsum(axis=0) if cumulative else scores
            return scores - ratios[..., None] * decoder.build_score_matrix([RECORDED])

        return self._debiaser.debias_scores(get_scores, len(rows))

    def estimate_ratios(
        self, rows: Sequence[object], estimate: Floats, unbiased: Floats
    ) -> EstimateArrays:
        """Add standard errors and Fieller intervals to the point estimates of `rows`."""

        def compute_bound(ratios: Floats, side: Side) -> Floats:
            _, sums, model = self.debias_residuals(rows, ratios)
            return model.compute_bound(sums, side, self.confidence)

        _, sums, model = self.debias_residuals(rows, np.nan_to_num(estimate))
        stderr = model.compute_stderr(sums) / self.denominator
        interval = clip_interval(estimate, *compute_ratio_interval(compute_bound, estimate), stderr)
        arrays = self.build_arrays(estimate, *interval, stderr)
        return arrays._replace(unbiased=unbiased, stderr=stderr)

    def build_arrays(
        self, estimate: Floats, low: Floats, high: Floats, noise: Floats
    ) -> EstimateArrays:
        """Combine an estimate with the counts and flags of `recorded`, and no standard error."""
        # The sampling error of this many values, even without randomized response.
        min_noise = 0.5 / np.sqrt(self._recorded.reports * self.denominator.clip(0, 1))
        undefined = np.full_like(estimate, np.nan)
        return self._recorded._replace(
            estimate=estimate,
            unbiased=undefined,
            stderr=undefined,
            low=low,
            high=high,
            noise=np.maximum(noise, min_noise),
        )


class NumericDecoder(CategoricalDecoder):
    """Decodes a number that the device rounded to a grid point or a bucket."""

    attribute: NumericAttribute
    _debiaser_type = SymbolDebiaser

    @override
    def parse_value(self, cell: str) -> object:
        if "," in cell and _DECIMAL_COMMA.fullmatch(cell):
            cell = cell.replace(",", ".")
        try:
            return float(cell.replace("−", "-"))
        except ValueError:
            raise ValueError("must be a plain number, such as 1234.5") from None

    @override
    def get_summary_rows(self) -> Sequence[str]:
        return [*self.quantiles, RECORDED] if self.is_optional else []

    @property
    @override
    def is_device_proportion(self) -> bool:
        return False

    @override
    def describe_row(self, row: object) -> str:
        if row == RECORDED:
            return "share of devices that had a value"
        statistic = "share" if self.is_proportion(row) else row
        text = f"{statistic} of {_POPULATIONS_BY_REDUCER[self.attribute.reducer]}"
        if self.is_optional:
            return f"{text}, among devices that had a value"
        return f"{text}, counting {self.attribute.default:.15g} for a device that recorded nothing"

    @override
    def get_values_per_group(self, row_count: int) -> int:
        return self.attribute.counter_count * len(self.get_rows())

    @override
    def estimate_rows(
        self,
        parts: Sequence[AttributeCounts],
        group_count: int,
        rows: Sequence[object],
        confidence: float,
        clip: bool,
    ) -> EstimateArrays:
        estimate = self._estimate_conditional if self.is_optional else super().estimate_rows
        arrays = estimate(parts, group_count, rows, confidence, clip)
        # Quantiles are already in the attribute's unit.
        spans = [PROPORTION_SPAN if row in self.quantiles else self.get_span(row) for row in rows]
        start, end = np.array(spans).T
        fields = "estimate", "unbiased", "low", "high"
        scaled = {field: start + (end - start) * getattr(arrays, field) for field in fields}
        return arrays._replace(stderr=arrays.stderr * (end - start), **scaled)

    @override
    def find_impossible(
        self, parts: Sequence[AttributeCounts], group_count: int, rows: Sequence[object]
    ) -> Booleans:
        if not self.is_optional:
            return super().find_impossible(parts, group_count, rows)
        # Every row depends on all the counters, so one flag applies to all of them.
        flags = super().find_impossible(parts, group_count, [*self.get_rows(), RECORDED])
        return np.asarray(flags.any(axis=1, keepdims=True))

    def _estimate_conditional(
        self,
        parts: Sequence[AttributeCounts],
        group_count: int,
        rows: Sequence[object],
        confidence: float,
        clip: bool,
    ) -> EstimateArrays:
        debiaser, main_rows = SymbolDebiaser(parts, group_count), self.get_rows()
        debiased = debiaser.debias_rows([RECORDED])
        recorded = estimate_proportions(
            debiased, debiased.sums.mean.clip(0, 1), self.max_report_stddev, confidence, clip
        )
        main = debiaser.debias_rows(main_rows)
        suspect = recorded.suspect | main.find_impossible().any(axis=1, keepdims=True)
        recorded = recorded._replace(suspect=suspect)
        estimator = ConditionalEstimator(debiaser, recorded, confidence)
        unbiased = main.sums.mean / estimator.denominator
        estimate = self._project_ratios(unbiased)
        columns = []
        if indexes := [main_rows.index(row) for row in rows if row in main_rows]:
            selected = [main_rows[index] for index in indexes]
            columns.append(
                estimator.estimate_ratios(selected, estimate[:, indexes], unbiased[:, indexes])
            )
        columns += self._estimate_quantiles(estimator, estimate, rows)
        if RECORDED in rows:
            columns.append(recorded)
        if scored_rows := [row for row in rows if row in self.comparison_rows]:
            ratios = debiaser.debias_rows(scored_rows).sums.mean / estimator.denominator
            columns.append(estimator.estimate_ratios(scored_rows, ratios.clip(0, 1), ratios))
        return EstimateArrays.concatenate(columns, np.hstack)

    def _project_ratios(self, ratios: Floats) -> Floats:
        """Return the feasible values nearest to the main rows' unbiased `ratios`."""
        return ratios.clip(0, 1)

    def _estimate_quantiles(
        self, estimator: ConditionalEstimator, distribution: Floats, rows: Sequence[object]
    ) -> list[EstimateArrays]:
        """Estimate each quantile among `rows`, given the main rows' `distribution` by group."""
        return []
