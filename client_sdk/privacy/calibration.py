"""Selects mechanisms for a file's `epsilon` or `p`. No true value reaches this module.

These choices affect only accuracy: a mechanism's privacy loss is its own `max_likelihood_ratio`.
"""

from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context
from fractions import Fraction

from .labels import OTHER
from .mechanisms import (
    BinaryRandomizedResponse,
    PrivSet,
    RowwiseSelection,
    SubsetSelection,
    compute_intersection_probability,
)
from .secure_random import UINT64_RANGE

MAX_SHARED_BITS = 64
MAX_GRID_SIZE = 256
PADDING_MULTIPLE = 16


class EpsilonCalibration:
    """Creates the most accurate mechanisms whose privacy loss is `epsilon`."""

    def __init__(self, epsilon: Fraction) -> None:
        # A tight lower bound on e^ε. Unlike math.exp, it is the same on every platform.
        context = Context(prec=60, rounding=ROUND_FLOOR, traps=[])
        power = context.exp(context.divide(epsilon.numerator, epsilon.denominator))
        self.likelihood_ratio = Fraction(context.next_minus(power))

    def create_binary_mechanism(self, bit_count: int) -> BinaryRandomizedResponse:
        """Return shared randomized response on the best number k of `bit_count` bits."""
        numerator, denominator = (self.likelihood_ratio - 1).as_integer_ratio()

        def compute_precision(k: int) -> int:
            # k·p²/(4−p²) with p = numerator/total. Integers are faster than fractions at start-up.
            total = numerator + (denominator << k)
            return (k * numerator**2 << 256) // (4 * total**2 - numerator**2)

        k = max(range(1, min(bit_count, MAX_SHARED_BITS) + 1), key=compute_precision)
        return BinaryRandomizedResponse(self._compute_truth_probability(2**k), k, shared=True)

    def create_subset_mechanism(self, domain_size: int, subset_size: int = 1) -> SubsetSelection:
        p = self._compute_truth_probability(Fraction(domain_size, subset_size))
        return SubsetSelection(p, domain_size, subset_size)

    def create_frequency_mechanism(self, domain_size: int) -> SubsetSelection:
        """Return the best mechanism for a histogram. Its subset size is near d/(e^ε + 1)."""
        size = int(domain_size / (self.likelihood_ratio + 1))
        if not size:
            return self.create_subset_mechanism(domain_size)
        candidates = [self.create_subset_mechanism(domain_size, n) for n in (size, size + 1)]
        return min(candidates, key=_compute_squared_error)

    def select_privset(self, label_count: int, max_labels: int) -> PrivSet | None:
        """Return the best PrivSet for a clipped set, unless binary randomized response is better.

        Variances are compared for sets that are half as large as `max_labels` allows.
        """
        from bisect import bisect_left  # Deferred: only `max_labels` in local mode needs it.

        bit_count, set_size = label_count + 1, max_labels + 1  # Both include `truncated`.
        domain_size = bit_count + set_size
        proportion = Fraction(min(max_labels, label_count), 2 * label_count)

        def create_privset(subset_size: int) -> PrivSet:
            gain = 1 / compute_intersection_probability(domain_size, set_size, subset_size)
            p = self._compute_truth_probability(gain)
            return PrivSet(p, domain_size, set_size, subset_size)

        def compute_variance(subset_size: int) -> Fraction:
            return _compute_variance(
                proportion, *create_privset(subset_size).inclusion_probabilities
            )

        # The variance has one minimum, below a subset size of domain_size / set_size.
        size = 1 + bisect_left(
            range(1, domain_size // set_size),
            True,
            key=lambda size: compute_variance(size + 1) >= compute_variance(size),
        )
        binary = self.create_binary_mechanism(bit_count)
        p = Fraction(binary.threshold, UINT64_RANGE)
        binary_variance = _compute_variance(proportion, (1 + p) / 2, (1 - p) / 2)
        is_better = compute_variance(size) < binary_variance * bit_count / binary.k
        return create_privset(size) if is_better else None

    def select_grid_size(self) -> int:
        """Return the number of grid points that minimizes the variance of a mean."""
        compute_variance = self._compute_mean_variance
        size = 2
        while size < MAX_GRID_SIZE and compute_variance(size + 1) < compute_variance(size):
            size += 1
        return size

    def arrange_labels(self, labels: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the labels in code order, and the padding labels that follow them."""
        return sorted(labels), []

    def _compute_truth_probability(self, gain: Fraction | int) -> Fraction:
        """`gain` is an output's probability under a truthful draw over that under a random one."""
        return (self.likelihood_ratio - 1) / (self.likelihood_ratio - 1 + gain)

    def _compute_mean_variance(self, grid_size: int) -> Fraction:
        """Return one debiased answer's variance, plus a constant, for uniform values in [0, 1]."""
        p = self._compute_truth_probability(grid_size)
        truthful_variance = Fraction(1, 12) + Fraction(1, 6 * (grid_size - 1) ** 2)
        noise_variance = Fraction(grid_size + 1, 12 * (grid_size - 1))
        return (p * truthful_variance + (1 - p) * noise_variance) / p**2


class ProbabilityCalibration:
    """Creates mechanisms that randomize every answer independently, with truth probability `p`.

    Types other than yes/no occur only in DAP mode. There a list keeps its order and is padded, so
    that a release can append labels without changing the task.
    """

    def __init__(self, p: Fraction) -> None:
        self._p = p

    def create_binary_mechanism(self, bit_count: int) -> BinaryRandomizedResponse:
        return BinaryRandomizedResponse(self._p, bit_count, shared=False)

    def create_subset_mechanism(self, domain_size: int) -> SubsetSelection:
        return SubsetSelection(self._p, domain_size)

    create_frequency_mechanism = create_subset_mechanism

    def create_rowwise_mechanism(self, domain_size: int, row_count: int) -> RowwiseSelection:
        return RowwiseSelection(self._p, domain_size, row_count)

    def select_privset(self, label_count: int, max_labels: int) -> None:
        """Every label is reported, so there is no subset to select."""

    def select_grid_size(self) -> int:
        return 2

    def arrange_labels(self, labels: Sequence[str]) -> tuple[list[str], list[str]]:
        ordered = [OTHER, *(label for label in labels if label != OTHER)]
        padding_codes = range(len(ordered), len(ordered) + -len(ordered) % PADDING_MULTIPLE)
        return ordered, [f" unused {code}" for code in padding_codes]  # No label starts with " ".


Calibration = EpsilonCalibration | ProbabilityCalibration


def _compute_variance(
    proportion: Fraction, true_positive: Fraction, false_positive: Fraction
) -> Fraction:
    """Return the variance of one debiased answer about a label of frequency `proportion`."""
    gap = true_positive - false_positive
    positive = false_positive + proportion * gap
    return positive * (1 - positive) / gap**2


def _compute_squared_error(mechanism: SubsetSelection) -> Fraction:
    """Return the variance of one debiased report, summed over the symbols."""
    true_positive, false_positive = mechanism.inclusion_probabilities
    variance = true_positive * (1 - true_positive)
    variance += (mechanism.domain_size - 1) * false_positive * (1 - false_positive)
    return variance / (true_positive - false_positive) ** 2
