"""Closed label lists: `choices`, `any_of` labels and segment values."""

import re
from collections import Counter
from collections.abc import Sequence

from ..errors import CollectionError

OTHER = "other"
# The attribute that holds a run's exception class, and its label for "no exception".
ERROR_ATTRIBUTE, NO_ERROR = "error", "none"
MAX_LABEL_LENGTH = 100

# Control, separator, format and private-use characters. They are listed explicitly, because
# `str.isprintable` depends on the interpreter's Unicode version.
_NON_PRINTABLE = (
    "[\0-\x1f\x7f-\xa0\xad\u0600-\u0605\u061c\u06dd\u070f\u0890\u0891\u08e2\u1680\u180e"
    "\u2000-\u200f\u2028-\u202f\u205f-\u206f\u3000\ud800-\uf8ff\ufeff\ufff9-\ufffb\ufffe\uffff"
    "\U000110bd\U000110cd\U00013430-\U0001343f\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    "\U000e0000-\U000e007f\U000f0000-\U0010ffff]"
)


def is_printable(text: str) -> bool:
    return text.isprintable() if text.isascii() else not re.search(_NON_PRINTABLE, text)


def parse_label_list(labels: object) -> tuple[str, ...]:
    """Validate a list from a collection file, and return it with "other" last."""
    if not isinstance(labels, list | tuple) or not labels:
        raise CollectionError('must be a list of strings, such as ["light", "dark"]')
    seen = set()
    for label in labels:
        if not isinstance(label, str):
            raise CollectionError(f"contains {label!r}, which is not a string; put it in quotes")
        has_valid_length = 0 < len(label) <= MAX_LABEL_LENGTH
        if not (has_valid_length and is_printable(label) and label == label.strip()):
            raise CollectionError(
                f"contains {label[:MAX_LABEL_LENGTH]!r}; use 1 to {MAX_LABEL_LENGTH} printable "
                "characters with no space at either end"
            )
        if label in seen:
            raise CollectionError(f"contains {label!r} twice; remove one")
        seen.add(label)
    if seen == {OTHER}:
        raise CollectionError(f'needs an entry besides "{OTHER}"')
    return (*(label for label in labels if label != OTHER), OTHER)


class LabelMatcher:
    """Maps a string to a listed label, ignoring case where that is unambiguous."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._exact = {label: label for label in labels}
        folded_counts = Counter(label.casefold() for label in labels)
        self._folded = {
            label.casefold(): label
            for label in labels
            # Command-line flags are case-sensitive: -V is not -v.
            if folded_counts[label.casefold()] == 1 and not label.startswith("-")
        }

    def match_label(self, text: str) -> str:
        """Return the label that `text` matches, or "other"."""
        return self._exact.get(text) or self._folded.get(text.casefold(), OTHER)

    def match_version(self, version: str) -> str:
        """Return the longest label that is `version` or a release prefix of it, or "other".

        "1.1" matches "1.1.3", "1.1rc1" and "v1.1+local", but not "1.10".
        """
        if (label := self.match_label(version)) != OTHER:
            return label
        for text in (version, version.removeprefix("v")):
            # One more character than any label, so that a truncated number never matches.
            numbers = re.finditer("[0-9]+", text[: MAX_LABEL_LENGTH + 1])
            for length in (len(text), *reversed([number.end() for number in numbers])):
                if (label := self.match_label(text[:length])) != OTHER:
                    return label
        return OTHER
