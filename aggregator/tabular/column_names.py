"""Matching between a table's column headers and the names of attributes and segments."""

import keyword
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count

from client_sdk import Collection
from client_sdk.collection.validation import MAX_NAME_LENGTH

from ..attribute_types.names import REVISION
from ..errors import InputError

type Descriptions = Mapping[str, str]  # By attribute name.

_MAX_LISTED_COLUMNS = 30
_SEPARATORS = re.compile(r"[\s_-]+")
_NON_WORD_CHARACTERS = re.compile(r"\W+")


def normalize_name(name: object) -> str:
    """Return `name` without differences in letter case or word separators."""
    return _SEPARATORS.sub("_", str(name).strip()).casefold()


def normalize_derived_name(header: object) -> str:
    """Return the normalized attribute name that `randomize` would give a column."""
    return normalize_name(_make_identifier(str(header))) if header != "" else ""


def get_descriptions(collection: Collection | None) -> Descriptions:
    attributes = collection.attributes if collection else {}
    return {name: attribute.description for name, attribute in attributes.items()}


def find_columns(
    names: Iterable[str], header: Sequence[object], descriptions: Descriptions = frozendict()
) -> dict[str, int]:
    """Return the index in `header` of each name that matches a column.

    The first rule that applies decides, and a column matches one name at most. The header is:
    the name; the name after `normalize_name`; the description; a text from which `randomize`
    would derive the name.

    Raises:
        InputError: One rule matches several columns to a name, or a description is ambiguous.
    """
    names = list(dict.fromkeys(names))
    normalized_names = {name: normalize_name(name) for name in names}
    indexes: dict[str, int] = {}

    def apply_rule(keys: Mapping[str, str], get_key: Callable[[object], str], verb: str) -> None:
        unmatched = {name: key for name, key in keys.items() if key and name not in indexes}
        used, candidates = set(indexes.values()), defaultdict(list)
        for index, column in enumerate(header if unmatched else ()):
            if index not in used:
                candidates[get_key(column)].append(index)
        matched_names: dict[str, str] = {}
        for name, key in unmatched.items():
            matches = candidates.get(key, [])
            if len(matches) > 1:
                listed = _list_columns([header[index] for index in matches])
                raise InputError(
                    f"{len(matches)} columns {verb} {name!r} ({listed}); rename or drop one"
                )
            if matches and matched_names.setdefault(key, name) == name:
                indexes[name] = matches[0]
            elif matches and keys is not normalized_names:
                raise InputError(
                    f"column {format_column_name(header[matches[0]])} matches both "
                    f"{matched_names[key]!r} and {name!r}; rename it to one of them"
                )

    apply_rule(dict(zip(names, names, strict=True)), str, "are named")
    apply_rule(normalized_names, normalize_name, "are named")
    description_keys = {name: normalize_name(descriptions.get(name, "")) for name in names}
    apply_rule(description_keys, normalize_name, "match the description of")
    apply_rule(normalized_names, normalize_derived_name, "match")
    return {name: indexes[name] for name in names if name in indexes}


def require_columns(
    names: Iterable[str], matched_names: Container[str], header: Sequence[object]
) -> None:
    """Raise InputError unless every name is in `matched_names`."""
    for name in names:
        if name not in matched_names:
            listed = _list_columns(header) or "none"
            raise InputError(f"there is no column {name!r}; the columns are {listed}")


def find_required_columns(names: Sequence[str], header: Sequence[object]) -> dict[str, int]:
    """Like `find_columns`, but raise InputError for a name that matches no column."""
    indexes = find_columns(names, header)
    require_columns(names, indexes, header)
    return indexes


def find_revision_column(header: Sequence[object]) -> int | None:
    """Return the index of the column that `randomize` adds, if there is one."""
    candidates = [name if normalize_name(name) == REVISION else "" for name in header]
    return find_columns([REVISION], candidates).get(REVISION)


def derive_attribute_names(headers: Iterable[str]) -> dict[str, str]:
    """Return the headers, keyed by distinct valid attribute names."""
    attributes: dict[str, str] = {}
    used_names, seen_headers = {REVISION}, set()
    suffixes: dict[str, Iterator[int]] = {}
    for header in headers:
        if header in seen_headers:
            raise InputError(f"two columns are named {header!r}; rename or drop one")
        seen_headers.add(header)
        identifier = _make_identifier(header)
        stem = identifier[: MAX_NAME_LENGTH - 6]
        numbered = (f"{stem}_{suffix}" for suffix in suffixes.setdefault(stem, count(2)))
        candidates = chain([identifier], numbered)
        name = next(name for name in candidates if normalize_name(name) not in used_names)
        used_names.add(normalize_name(name))
        attributes[name] = header
    return attributes


def format_column_name(name: object) -> str:
    """Truncate a name for an error message, and escape terminal control characters."""
    text = str(name)[:64]
    return text if text.isprintable() else repr(text)


def _list_columns(header: Sequence[object]) -> str:
    return ", ".join(format_column_name(n) for n in header[:_MAX_LISTED_COLUMNS] if n != "")


def _make_identifier(header: str) -> str:
    """Change a header as little as a valid attribute name requires."""
    name = unicodedata.normalize("NFKC", header)
    name = name if name.isidentifier() else _NON_WORD_CHARACTERS.sub("_", name).strip("_")
    name = name if name.isidentifier() else f"_{name}"
    return (f"{name}_" if keyword.iskeyword(name) else name)[:MAX_NAME_LENGTH]
