"""Conversion between (ε, δ) and the ρ of zero-concentrated differential privacy (zCDP).

Losses in ρ add exactly. The arithmetic is decimal, so that every platform gets the same result,
and is rounded toward more privacy. docs/privacy.md has the proof.
"""

from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import lru_cache

DELTA = Decimal("1e-9")
DECIMAL_CONTEXT = Context(prec=40)
ROUNDING_MARGIN = Fraction(1, 10**20)  # Far above the relative error of that arithmetic.


@lru_cache(maxsize=256)
def convert_epsilon_to_rho(epsilon: Fraction) -> Fraction:
    """Return the largest ρ that implies (ε, DELTA)-DP, by Canonne, Kamath and Steinke (2020)."""
    with localcontext(DECIMAL_CONTEXT):
        limit = to_decimal(epsilon)
        rho = _maximize_over_orders(lambda order: (limit - _compute_conversion_term(order)) / order)
    return Fraction(rho) * (1 - ROUNDING_MARGIN)


def convert_rho_to_epsilon(rho: Fraction) -> float:
    """Return the smallest ε for which ρ-zCDP implies (ε, DELTA)-DP."""
    with localcontext(DECIMAL_CONTEXT):
        loss = to_decimal(rho)
        epsilon = -_maximize_over_orders(
            lambda order: -order * loss - _compute_conversion_term(order)
        )
    return max(0.0, float(epsilon))


def _compute_conversion_term(order: Decimal) -> Decimal:
    """Return the term c in ε = order·ρ + c, which holds at every Rényi order above 1."""
    return (1 - 1 / order).ln() - (DELTA * order).ln() / (order - 1)


def _maximize_over_orders(bound: Callable[[Decimal], Decimal]) -> Decimal:
    """Maximize by ternary search. Every order gives a valid bound, so an error only adds noise."""
    low, high = Decimal(-6), Decimal(20)  # Bounds on ln(order − 1).
    for _ in range(40):
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        if bound(1 + left.exp()) < bound(1 + right.exp()):
            low = left
        else:
            high = right
    return bound(1 + low.exp())


def to_decimal(number: Fraction) -> Decimal:
    """Convert a fraction, rounding by the current decimal context."""
    return Decimal(number.numerator) / number.denominator
