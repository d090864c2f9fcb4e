"""The discrete Laplace distribution: P(n) is proportional to exp(−|n| / scale) for integers n.

The sampler is that of Canonne, Kamath and Steinke (2020). It is exact: it uses no floating point.
"""

from fractions import Fraction
from random import Random, SystemRandom

SECURE_RANDOM = SystemRandom()


def sample_laplace_vector(count: int, scale: Fraction) -> list[int]:
    return [sample_laplace(scale) for _ in range(count)]


def sample_laplace(scale: Fraction, random: Random = SECURE_RANDOM) -> int:
    numerator, denominator = scale.as_integer_ratio()
    while True:
        remainder = random.randrange(numerator)
        if not _sample_bernoulli_exp_unit(remainder, numerator, random):
            continue
        quotient = 0
        while _sample_bernoulli_exp_unit(1, 1, random):
            quotient += 1
        magnitude = (quotient * numerator + remainder) // denominator
        is_negative = random.getrandbits(1)
        if magnitude or not is_negative:  # Reject −0, which would double the probability of 0.
            return -magnitude if is_negative else magnitude


def sample_bernoulli_exp(exponent: Fraction, random: Random) -> bool:
    """Return True with probability exp(−exponent), for any exponent of at least 0."""
    quotient, remainder = divmod(exponent.numerator, exponent.denominator)
    factors = (_sample_bernoulli_exp_unit(1, 1, random) for _ in range(quotient))
    return all(factors) and _sample_bernoulli_exp_unit(remainder, exponent.denominator, random)


def _sample_bernoulli_exp_unit(numerator: int, denominator: int, random: Random) -> bool:
    """Return True with probability exp(−numerator/denominator). The ratio must be at most 1."""
    trial_count = 1
    while random.randrange(denominator * trial_count) < numerator:
        trial_count += 1
    return trial_count % 2 == 1
