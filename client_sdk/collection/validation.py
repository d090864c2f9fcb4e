"""Validation of a file's keys, names and syntax. No result may depend on the Python version."""

import keyword
import re
from collections.abc import Collection, Iterable

from ..errors import CollectionError
from ..privacy.attribute_types.base import ConfigTable
from ..privacy.labels import is_printable

TOP_LEVEL_KEYS = (
    *("name", "p", "epsilon", "period", "starts", "ends", "budget", "headcount"),
    *("max_events", "app", "key", "helper", "segments", "attributes"),
)
MAX_NAME_LENGTH = 64
MISPLACED_KEY_HINT = "move it above the first [table]"
# No "@": credentials in a URL would identify the device to the server.
_URL = r"(?i:https?)://(\w[\w.-]*|\[[\w:.]+\])(?::([0-9]{1,5}))?(/[^\s?#]*)?"
# A string or a comment; a trailing comma; a bracket or a line break.
_TOML_TOKEN = (
    r'''(?s)"""(?:\\.|.)*?"{3,5}|"(?:\\.|[^"])*"|\'\'\'.*?'{3,5}|'[^']*'|#[^\n]*'''
    r"|,\s*\}|[][{}\n]"
)


def check_keys(table: ConfigTable, known_keys: Collection[str], prefix: str = "") -> None:
    """Reject any key that is not in `known_keys`. `prefix` is the table's dotted path."""
    for key in table:
        if key not in known_keys:
            is_misplaced = prefix and key in TOP_LEVEL_KEYS
            hint = MISPLACED_KEY_HINT if is_misplaced else f"use {format_alternatives(known_keys)}"
            raise CollectionError(f"`{prefix}{key}` is not a known key; {hint}")


def check_names(section: str, names: Iterable[object], reserved: Iterable[str] = ()) -> None:
    """Require names that work as keyword arguments and are unique, ignoring case."""
    used_names = {name.casefold() for name in reserved}
    for name in names:
        key_path = f"`{section}.{name if is_printable(str(name)) else ascii(name)}`"
        if not (isinstance(name, str) and len(name) <= MAX_NAME_LENGTH and _is_identifier(name)):
            raise CollectionError(
                f'{key_path} must be named with up to {MAX_NAME_LENGTH} letters, digits and "_", '
                "and not start with a digit"
            )
        if keyword.iskeyword(name) or name.casefold() in used_names:
            raise CollectionError(f"{key_path} clashes with a Python keyword or a name; rename it")
        used_names.add(name.casefold())


def check_toml_1_0(text: str) -> None:
    """Reject TOML 1.1 syntax, which Python 3.15 parses and users' older versions do not."""
    open_brackets = [""]
    for token in re.findall(_TOML_TOKEN, text):
        escapes = token.replace("\\\\", "") if token[0] == '"' else ""
        if r"\e" in escapes or r"\x" in escapes:
            raise CollectionError(r"Python 3.11 can't read the escapes \e and \x; use \u")
        if token[0] == "," or (token == "\n" and open_brackets[-1] == "{"):
            raise CollectionError(
                "Python 3.11 can't read an inline table with a line break or a trailing comma; "
                "write it as a [table]"
            )
        if token in ("[", "{"):
            open_brackets.append(token)
        elif token in ("]", "}"):
            open_brackets.pop()


def parse_url_host(url: object) -> str | None:
    """Return the lower-case host of an HTTP(S) URL without credentials or query, else None."""
    match = re.fullmatch(_URL, url) if isinstance(url, str) else None
    return match[1].lower() if match and 0 < int(match[2] or 80) < 1 << 16 else None


def format_alternatives(words: Iterable[str]) -> str:
    """Return "a, b or c"."""
    *leading, last = words
    return f"{', '.join(leading)} or {last}"


def _is_identifier(name: str) -> bool:
    if name.isascii():
        return name.isidentifier()
    from unicodedata import ucd_3_2_0  # The one database that is the same in every Python version.

    # Characters newer than Unicode 3.2 count as letters. The status of the katakana middle dots
    # differs between versions, so they are excluded.
    masked = "".join("x" if ucd_3_2_0.category(char) == "Cn" else char for char in name)
    is_valid = is_printable(name) and masked.isidentifier() and not {"・", "･"} & set(name)
    # Python normalizes keyword argument names, so no other form could be recorded.
    return is_valid and ucd_3_2_0.normalize("NFKC", name) == name
