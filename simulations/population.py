"""Synthetic populations, and the true rates of any population."""

from collections.abc import Mapping, Sequence

import numpy as np

from aggregator.tabular.population import Population
from client_sdk import Collection

from .attribute_models import AnswerDistribution, get_attribute_model
from .attribute_models.base import compute_zipf_probabilities
from .planning.settings import get_yes_no_names


def compute_true_rates(
    population: Population, attribute_name: str, rows: Sequence[object]
) -> list[float]:
    return AnswerDistribution.from_population(population, attribute_name).compute_true_values(rows)


def made_up(
    collection: Collection,
    devices: int,
    seed: int | None = None,
    rates: Mapping[str, float] | None = None,
) -> Population:
    """Generate a synthetic population whose attributes are independent.

    Args:
        collection: Gives the attributes and segments.
        devices: The size of the population.
        seed: Makes the result reproducible.
        rates: True rates of yes/no attributes. The defaults are evenly spaced from 0.05 to 0.6,
            or 0.25 for a single attribute.

    Returns:
        The population, for `simulate`.
    """
    rng, yes_no_names = np.random.default_rng(seed), get_yes_no_names(collection)
    names = [name for name in collection.attributes if name in yes_no_names]  # In file order.
    default_rates = np.linspace(0.05, 0.6, len(names)).tolist() if len(names) > 1 else [0.25]
    rates = {**dict(zip(names, default_rates, strict=False)), **(rates or {})}
    codes, values = {}, {}
    for name, attribute in collection.attributes.items():
        examples, probabilities = (
            ([False, True], [1 - rates[name], rates[name]])
            if name in rates
            else get_attribute_model(attribute).generate_values(rng)
        )
        example_codes = list(map(attribute.encode_value, examples))
        values[name] = dict(zip(example_codes, examples, strict=True))
        domain = np.array(example_codes, np.min_scalar_type(max(example_codes)))
        codes[name] = rng.choice(domain, devices, p=probabilities)
    segments = {
        name: rng.choice(
            np.array(labels, object), devices, p=compute_zipf_probabilities(len(labels))
        )
        for name, labels in collection.segments.items()
    }
    return Population(collection, codes, values, segments)
