"""Functions on the keyword arguments of `record`, before they are validated."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from ..collection.collection import Collection


def expand_iterators(answers: Mapping[str, object]) -> dict[str, object]:
    """Replace each iterator of labels with a list, so that it can be read more than once."""
    expanded = dict(answers)
    for name, value in answers.items():
        if isinstance(value, Iterator):
            expanded[name] = object()  # An iterator that raises becomes an invalid value.
            with suppress(Exception):
                expanded[name] = list(value)
    return expanded


def select_values(collection: Collection, answers: Mapping[str, object]) -> dict[str, object]:
    """Return the answers for which `collection` has an attribute."""
    return {name: value for name, value in answers.items() if name in collection.attributes}
