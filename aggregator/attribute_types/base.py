"""The interface between an attribute type and the rest of the server."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np

from client_sdk.privacy.attribute_types import Attribute

from ..inference.intervals import Booleans, Floats, Integers
from .blocks import estimate_in_blocks
from .counts import AttributeCounts
from .debiasing import CounterDebiaser, Debiaser
from .estimates import EstimateArrays, Request, estimate_proportions
from .variance import TrueMoments, VarianceTerms

type Ints = Any  # An int or an integer array: the same arithmetic serves one device and many.
type Span = tuple[float, float]
type Shape = Literal["rate", "mean", "choice", "labels", "histogram", "text"]
type RowSets = Sequence[Sequence[object]]

PROPORTION_SPAN: Span = (0.0, 1.0)
RECORDED = "recorded"  # The row for the proportion of devices that had a value.


class AttributeDecoder(ABC):
    """Parses one attribute's CSV cells, defines its rows, and estimates them from counts.

    The defaults suit a type whose rows are proportions of all devices, each with one counter.
    """

    shape: Shape  # How it is presented. Only a histogram's rows have an order.
    span = PROPORTION_SPAN  # The range of the main rows' estimates.
    is_exclusive = False  # The main rows' estimates add up to 1.
    is_optional = False  # The last counter means "no value", and the main rows exclude it.
    is_publishable = True
    requires_candidates = False
    lists_detected_first = False
    hash_count = 1  # Each hash function has its own range of counters.
    quantiles: Mapping[str, float] = frozendict()  # The rank of each quantile row.
    edges: Sequence[float] = ()  # The boundaries between a histogram's main rows.
    comparison_rows: Sequence[str] = ()  # In a comparison, these follow the summary rows.
    headline_row: bool | str | None = None  # The row that says whether the attribute rose.
    _debiaser_type: ClassVar[type[Debiaser]] = CounterDebiaser

    def __init__(self, attribute: Attribute) -> None:
        self.attribute = attribute

    # CSV cells

    def parse_value(self, cell: str) -> object:
        """Return the true value in a CSV cell, or raise ValueError."""
        return cell

    def is_listed(self, value: Any) -> bool:
        """Return False if all or part of a parsed `value` would be counted as `other`."""
        return True

    def parse_answer(self, cell: str) -> object:
        """Return the randomized answer in a CSV cell."""
        try:
            number = float(cell)
        except ValueError:
            return cell
        return int(number) if number.is_integer() else cell

    # Rows and their descriptions

    @abstractmethod
    def get_rows(self, candidates: Sequence[str] | None = None) -> Sequence[object]:
        """Return the `value` of each main row."""

    def get_summary_rows(self) -> Sequence[str]:
        """Return the `value` of each row that follows the main rows."""
        return []

    def get_span(self, row: object) -> Span:
        """Return the range of a row's estimate."""
        return PROPORTION_SPAN if self.is_proportion(row) else self.span

    def is_proportion(self, row: object) -> bool:
        """Return whether `row` is a proportion, rather than in the attribute's own unit."""
        return True

    def describe_row(self, row: object) -> str:
        """Return what a row estimates, as a caption."""
        if self.attribute.reducer == "random":
            return "share of runs, with every device counting equally"
        if self.attribute.reducer == "last":
            return "share of devices, by their last value"
        return "share of devices for which it is true"

    def describe_segment(self, segment: str, value: str | None = None) -> str:
        """Return what an estimate covers within one `value` of `segment`, or within each."""
        target = f"each {segment}" if value is None else value
        if self.attribute.reducer == "random":
            return f"runs on {target}"
        return f"devices that ended the period on {target}"

    @property
    def meaning(self) -> str:
        """The caption of the main rows."""
        return self.describe_row(None)

    @property
    def is_device_proportion(self) -> bool:
        """Whether the rows are proportions of devices, and so need no caption."""
        return self.attribute.reducer == self.attribute.supported_reducers[0]

    @property
    def spare_label_count(self) -> int | None:
        """How many more labels fit in the padding, or None if the type has no labels."""
        return None

    # Counters

    @abstractmethod
    def get_counter_scores(self, row: object, hashes: Ints) -> tuple[Ints, Sequence[float] | float]:
        """Return a row's counters under the hash functions `hashes`, and their scores in [0, 1].

        There are no counters if this revision does not list the row.
        """

    def get_score_vector(self, row: object) -> tuple[Integers, Floats]:
        """Return `get_counter_scores` under the first hash function, as parallel arrays."""
        counters, scores = self.get_counter_scores(row, np.zeros(1, np.uint64))
        return np.asarray(counters, np.int64), np.broadcast_to(scores, len(counters))

    def build_score_matrix(self, rows: Sequence[object]) -> Floats:
        """Return the scores by [row, counter]."""
        matrix = np.zeros((len(rows), self.attribute.counter_count))
        for index, row in enumerate(rows):
            counters, scores = self.get_counter_scores(row, 0)
            matrix[index, counters] = scores
        return matrix

    @property
    @abstractmethod
    def counters_per_question(self) -> int:
        """How many adjacent counters belong to one question."""

    @property
    @abstractmethod
    def counters_per_answer(self) -> int:
        """How many of a question's counters one answer increments."""

    @property
    @abstractmethod
    def counter_probabilities(self) -> tuple[float, float]:
        """The probability that an answer increments its true counter, and any given other one."""

    @property
    def positive_probabilities(self) -> tuple[float, float]:
        """A report's expected score if a main row is true of the device, and if it is false."""
        return self.counter_probabilities

    # Decoding

    def decode_aggregate(
        self,
        totals: Integers,
        report_counts: Sequence[tuple[AttributeDecoder, Integers]],
        noise_variance: float,
    ) -> tuple[Floats, Floats]:
        """Convert DAP aggregates to counts.

        Args:
            totals: This attribute's entries, by [batch, entry].
            report_counts: Each revision's decoder, with its number of reports in each batch.
            noise_variance: The variance of the noise in each of `totals`.

        Returns:
            The counts and the variances of their noise, both by [batch, counter].
        """
        raise NotImplementedError(f"{type(self).__name__} is only for local mode")

    def debias_scores(self, scores: Floats) -> Floats:
        """Given `scores` by [..., counter], return each count's term in an unbiased total score."""
        true_positive, false_positive = self.counter_probabilities
        by_question = scores.reshape(*scores.shape[:-1], -1, self.counters_per_question)
        bias = false_positive * by_question.sum(axis=-1, keepdims=True) / self.counters_per_answer
        debiased = (by_question - bias) / (true_positive - false_positive)
        return np.asarray(debiased.reshape(scores.shape))

    def compute_ratio_scores(self, row_sets: RowSets) -> tuple[Floats, Floats]:
        """Return each count's terms in the numerator and denominator of each set's proportion.

        This is for counts whose total is itself noisy. Both arrays are by [counter, set].
        """
        numerator = np.array([self.build_score_matrix(rows).sum(axis=0) for rows in row_sets])
        denominator = self._build_denominator_scores(row_sets, numerator)
        return self.debias_scores(numerator).T, self.debias_scores(denominator).T

    @abstractmethod
    def _build_denominator_scores(self, row_sets: RowSets, numerator: Floats) -> Floats:
        """Mark, by [set, counter], the true values among which each set is a proportion."""

    def estimate_groups(self, parts: Sequence[AttributeCounts], request: Request) -> EstimateArrays:
        """Pool the subgroups of `parts`, and estimate the requested rows in each group."""
        return estimate_in_blocks(self, parts, request)

    def estimate_rows(
        self,
        parts: Sequence[AttributeCounts],
        group_count: int,
        rows: Sequence[object],
        confidence: float,
        clip: bool,
    ) -> EstimateArrays:
        """Estimate `rows`, a subsequence of the main and summary rows, in each group.

        Without `clip`, intervals may extend beyond the span.
        """
        debiased = self._debiaser_type(parts, group_count).debias_rows(rows)
        estimate = debiased.sums.mean.clip(0, 1)
        return estimate_proportions(debiased, estimate, self.max_report_stddev, confidence, clip)

    def find_impossible(
        self, parts: Sequence[AttributeCounts], group_count: int, rows: Sequence[object]
    ) -> Booleans:
        """Flag, by [group, row], counts that honest devices give with probability under 1e-9."""
        return self._debiaser_type(parts, group_count).debias_rows(rows).find_impossible()

    def bound_quantiles(
        self, compute_interval: Callable[[RowSets], tuple[Floats, Floats]]
    ) -> dict[str, tuple[Floats, Floats]]:
        """Return each quantile row's bounds, given intervals on proportions by [group, set]."""
        return {}

    def get_stacking_key(self, rows: Sequence[object]) -> Hashable:
        """Attributes with equal keys are estimated together, in one pass."""
        return str(self.attribute.compatibility_spec), *rows

    def get_values_per_group(self, row_count: int) -> int:
        """Return the size of the largest array that estimating `row_count` rows needs per group."""
        return self.attribute.counter_count

    # Candidate search

    def bind_candidates(self, candidates: Sequence[str] | None) -> Self:
        """Return a decoder whose rows are `candidates`, if its type needs any."""
        return self

    def select_top_rows(
        self, parts: Sequence[AttributeCounts], request: Request, top_k: int, approximate: bool
    ) -> Sequence[object]:
        """Narrow a list of candidates to the `top_k` most frequent. Other types keep every row."""
        return request.rows

    def select_monitored_rows(self, unbiased: Floats) -> Integers:
        """Return the indexes of the rows to check for poisoning in each period separately."""
        return np.arange(unbiased.shape[1])

    # Variance and simulation

    @property
    def max_report_stddev(self) -> float:
        """The standard deviation of one report at the worst-case rate, relative to the span."""
        low, high = sorted(self.positive_probabilities)
        score = min(max(0.5, low), high)
        return math.sqrt(score * (1 - score)) / (high - low)

    def predict_variance(self, truth: TrueMoments) -> VarianceTerms:
        """Return the terms of the variance of a main row's estimate."""
        true_positive, false_positive = self.positive_probabilities
        gap = true_positive - false_positive
        score = false_positive + gap * truth.rate
        return VarianceTerms(score * (1 - score) / gap**2, 1 / gap**2)

    def get_example_values(self) -> Sequence[object]:
        """Return synthetic true values, for simulations."""
        return self.attribute.get_example_values()

    def choose_candidates(self, common_values: Iterable[object], limit: int) -> list[str]:
        """Return the candidates that a simulation should estimate, if the type needs any."""
        return []

    def score_codes(self, row: object, code: Ints) -> Ints:
        """Return the score in [0, 1] of each true `code`, for a main row or `recorded`."""
        return code == self.attribute.encode_value(row)

    def compute_true_value(self, row: object, codes: Ints, device_counts: Ints) -> float:
        """Return a row's estimand, given distinct `codes` and the number of devices with each.

        It is NaN for a row that is conditional on having a value, if no device has one.
        """
        total = device_counts.sum()
        if self.is_optional and row != RECORDED:
            total = self.score_codes(RECORDED, codes) @ device_counts
        low, high = self.get_span(row)
        mean = float(self.score_codes(row, codes) @ device_counts / total) if total else math.nan
        return low + (high - low) * mean
