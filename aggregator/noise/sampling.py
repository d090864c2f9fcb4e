"""Samples the noise that an aggregate noise specification describes. Both servers call it."""

from collections.abc import Callable

from client_sdk.privacy.aggregate_noise import AggregateNoise

from . import gaussian, laplace

# By `AggregateNoise.sampler`. Each takes the sample count and the specification's parameters.
_SAMPLERS: dict[str, Callable[..., list[int]]] = {
    "discrete_laplace": laplace.sample_laplace_vector,
    "discrete_gaussian": gaussian.sample_gaussian_vector,
}


def sample_noise(noise: AggregateNoise, count: int) -> list[int]:
    """Return `count` independent exact samples, from the operating system's random source."""
    return _SAMPLERS[noise.sampler](count, **noise.parameters)
