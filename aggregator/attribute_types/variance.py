"""Inputs and outputs of a decoder's variance prediction. Values are fractions of the span."""

from typing import Any, NamedTuple


class TrueMoments(NamedTuple):
    """What an estimate's variance depends on in the true values. Fields may be arrays."""

    rate: Any
    spread: Any  # The variance of a truthful answer's score, among devices that have a value.
    other_mass: Any  # The sum of the squared proportions of all other values.
    recorded: float = 1  # The proportion of devices that have a value.


class VarianceTerms(NamedTuple):
    """The terms of an estimate's variance, for n reports that hold the attribute."""

    per_report: Any  # Divide by n.
    per_entry_noise: Any  # Multiply by the variance of the noise in each entry, and divide by n².
    collision: Any = 0  # Independent of n.
