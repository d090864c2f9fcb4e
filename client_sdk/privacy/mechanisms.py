"""The local randomizers, with integer parameters and an exact privacy loss.

Each compares a uniform 64-bit integer with `threshold`: below it the output is truthful, and
otherwise uniformly random. docs/privacy.md has the proofs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction

from ..errors import CollectionError
from .secure_random import UINT64_RANGE, sample_subset, sample_uint64s

MAX_MAGNITUDE = 1e15


def is_number(value: object) -> bool:
    """Whether a value from a collection file is a number of a supported magnitude."""
    return (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and abs(value) <= MAX_MAGNITUDE
    )


def to_exact_fraction(number: float) -> Fraction:
    """Return the shortest decimal that rounds to `number`, so that 0.6 is exactly 3/5."""
    return Fraction(repr(float(number)))


class Mechanism(ABC):
    """A randomizer that is truthful with probability `p`, rounded down to a multiple of 2⁻⁶⁴."""

    domain_size = 2  # The number of symbols that an input can be.
    subset_size = 1  # The number of symbols in an output.

    def __init__(self, p: Fraction) -> None:
        if (1 - p) * UINT64_RANGE < 1:
            raise CollectionError("would get no noise at all; lower `p` or `epsilon`")
        self.threshold = int(p * UINT64_RANGE)  # Rounding down can only lower the privacy loss.
        if self.threshold < 1:
            raise CollectionError("would be pure noise; raise `p` or `epsilon`")
        self.p = self.threshold / UINT64_RANGE

    @property
    def truth_odds(self) -> Fraction:
        """Exactly p / (1 − p)."""
        return Fraction(self.threshold, UINT64_RANGE - self.threshold)

    @property
    @abstractmethod
    def max_likelihood_ratio(self) -> Fraction:
        """Exactly e^ε."""

    @abstractmethod
    def to_canonical_dict(self) -> dict[str, object]:
        """Return the parameters that the revision hashes."""

    @property
    def epsilon(self) -> float:
        ratio = self.max_likelihood_ratio
        if ratio < 2:
            return math.log1p(ratio - 1)
        return math.log(ratio.numerator) - math.log(ratio.denominator)  # It may overflow a float.


class BinaryRandomizedResponse(Mechanism):
    """Warner's randomized response on k bits. If `shared`, one draw decides for all of them."""

    def __init__(self, p: Fraction, k: int, *, shared: bool) -> None:
        super().__init__(p)
        self.k = k
        self.shared = shared

    @property
    def max_likelihood_ratio(self) -> Fraction:
        if self.shared:
            return 1 + self.truth_odds * (1 << self.k)
        return (1 + self.truth_odds * 2) ** self.k

    def to_canonical_dict(self) -> dict[str, object]:
        name = "shared-coin" if self.shared else "warner"
        return {"mechanism": name, "k": self.k, "threshold": self.threshold}

    def randomize(self, true_bits: Sequence[int]) -> list[int]:
        k, threshold = self.k, self.threshold
        samples = sample_uint64s(k + 1 if self.shared else 2 * k)
        selectors = [samples[k]] * k if self.shared else samples[k:]
        return [
            true_bit if selector < threshold else noise & 1
            for true_bit, selector, noise in zip(true_bits, selectors, samples[:k], strict=True)
        ]


class SubsetSelection(Mechanism):
    """Outputs a random subset that contains the true symbol, or else any subset of that size.

    With a subset size of 1, this is k-ary randomized response.
    """

    def __init__(self, p: Fraction, domain_size: int, subset_size: int = 1) -> None:
        super().__init__(p)
        self.domain_size = domain_size
        self.subset_size = subset_size

    @property
    def max_likelihood_ratio(self) -> Fraction:
        return 1 + self.truth_odds * Fraction(self.domain_size, self.subset_size)

    @property
    def inclusion_probabilities(self) -> tuple[Fraction, Fraction]:
        """The true-positive and false-positive probability of a symbol."""
        p = Fraction(self.threshold, UINT64_RANGE)
        from_noise = (1 - p) * Fraction(self.subset_size, self.domain_size)
        from_truth = p * Fraction(self.subset_size - 1, self.domain_size - 1)
        return p + from_noise, from_truth + from_noise

    def to_canonical_dict(self) -> dict[str, object]:
        sizes = {"symbols": self.domain_size, "size": self.subset_size}
        return {"mechanism": "blur", **sizes, "threshold": self.threshold}

    def randomize(self, true_symbol: int) -> list[int]:
        # Both subsets are always sampled and sorted, so neither timing nor order reveals which
        # one is returned.
        others = sample_subset(self.subset_size - 1, self.domain_size - 1)
        truthful = sorted([true_symbol, *(other + (other >= true_symbol) for other in others)])
        noise = list(sample_subset(self.subset_size, self.domain_size))
        return truthful if sample_uint64s(1)[0] < self.threshold else noise


class RowwiseSelection(SubsetSelection):
    """Independent k-ary randomized response on each of `row_count` symbols."""

    def __init__(self, p: Fraction, domain_size: int, row_count: int) -> None:
        super().__init__(p, domain_size)
        self.row_count = row_count

    @property
    def max_likelihood_ratio(self) -> Fraction:
        return super().max_likelihood_ratio ** self.row_count

    def to_canonical_dict(self) -> dict[str, object]:
        sizes = {"symbols": self.domain_size, "rows": self.row_count}
        return {"mechanism": "sketch", **sizes, "threshold": self.threshold}

    def randomize_rows(self, true_symbols: Sequence[int]) -> list[int]:
        return [self.randomize(symbol)[0] for symbol in true_symbols]


class PrivSet(Mechanism):
    """Outputs a random subset that intersects the true set, or else any subset of that size.

    Every true set has exactly `set_size` items. By Wang et al. (2018).
    """

    def __init__(self, p: Fraction, domain_size: int, set_size: int, subset_size: int) -> None:
        super().__init__(p)
        self.domain_size, self.set_size, self.subset_size = domain_size, set_size, subset_size

    @property
    def max_likelihood_ratio(self) -> Fraction:
        sizes = self.domain_size, self.set_size, self.subset_size
        return 1 + self.truth_odds / compute_intersection_probability(*sizes)

    @property
    def inclusion_probabilities(self) -> tuple[Fraction, Fraction]:
        """The probability that the output has an item: one in the true set, and one outside it."""
        domain_size, set_size, subset_size = self.domain_size, self.set_size, self.subset_size
        p, uniform = Fraction(self.threshold, UINT64_RANGE), Fraction(subset_size, domain_size)
        boost = p / compute_intersection_probability(domain_size, set_size, subset_size)
        # An output with an item from outside the set intersects it only through its other items.
        via_others = compute_intersection_probability(domain_size - 1, set_size, subset_size - 1)
        return uniform * (1 - p + boost), uniform * (1 - p + boost * via_others)

    def to_canonical_dict(self) -> dict[str, object]:
        sizes = {"symbols": self.domain_size, "set_size": self.set_size, "size": self.subset_size}
        return {"mechanism": "privset", **sizes, "threshold": self.threshold}

    def randomize(self, true_mask: int) -> Sequence[int]:
        """Return the output's sorted items. `true_mask` has exactly `set_size` bits set."""
        # Both subsets are always sampled. The number of rejections depends only on the sizes.
        truthful: Sequence[int] = ()
        while not sum(true_mask >> item & 1 for item in truthful):
            truthful = sample_subset(self.subset_size, self.domain_size)
        noise = sample_subset(self.subset_size, self.domain_size)
        return truthful if sample_uint64s(1)[0] < self.threshold else noise


def compute_intersection_probability(domain_size: int, set_size: int, subset_size: int) -> Fraction:
    """Return the probability that a uniform subset of `subset_size` intersects a given set."""
    smaller, larger = sorted((set_size, subset_size))  # The formula is symmetric in the two.
    return 1 - Fraction(math.comb(domain_size - larger, smaller), math.comb(domain_size, smaller))
