"""Options that select the collection for `plan`, `simulate`, `audit`, `attack` and `demo`."""

from dataclasses import replace

import click

from client_sdk import Collection
lazy from aggregator.storage.candidates import inline_candidates_files
lazy from aggregator.tabular.population import Population
lazy from aggregator.tabular.privacy_parameters import Privacy
lazy from simulations.planning import settings
lazy from simulations.planning.strategy import get_planning_strategy

from ..options import load_collection, read_population, read_privacy

helper_option = click.option(
    "--helper",
    is_flag=True,
    help="With a helper server: --epsilon is then the whole budget, and --p defaults to 0.9.",
)


def resolve_collection_options(
    p: float | None,
    epsilon: float | None,
    collection_path: str | None,
    use_helper: bool,
    attribute_count: int | None = None,
    default: Privacy | None = None,
) -> Collection:
    """Return the file's collection, or `default`'s, or yes/no attributes, at the given privacy.

    Only DAP mode accepts more than one of `p`, `epsilon` and `collection_path`.
    """
    loaded = load_collection(collection_path) if collection_path else None
    source = loaded or default or settings.DEFAULT_PRIVACY
    collection = settings.resolve_collection(source, attribute_count)
    if use_helper or collection.helper:
        return settings.with_helper(collection, epsilon, p)
    privacy = read_privacy(p, epsilon, collection_path, default)
    if isinstance(privacy, Collection):
        return collection
    return get_planning_strategy(collection).apply_setting(privacy)


def read_csv_population(
    csv_path: str,
    columns: tuple[str, ...],
    p: float | None,
    epsilon: float | None,
    collection_path: str | None,
    use_helper: bool,
) -> Population:
    """Read a CSV of true answers. Without a collection file, its columns are the attributes."""
    if collection_path:
        collection = resolve_collection_options(p, epsilon, collection_path, use_helper)
        return read_population(csv_path, inline_candidates_files(collection), columns)
    if not use_helper:
        privacy = read_privacy(p, epsilon, None, settings.DEFAULT_PRIVACY)
        return read_population(csv_path, privacy, columns)
    population = read_population(csv_path, settings.DEFAULT_PRIVACY, columns)
    return replace(population, collection=settings.with_helper(population.collection, epsilon, p))
