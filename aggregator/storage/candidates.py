"""Reads `candidates_file`. Its texts are stored with the revision, so queries need no file."""

import os
from pathlib import Path

from client_sdk import Collection
from client_sdk.privacy.attribute_types import BaseTextAttribute
from client_sdk.privacy.attribute_types.text import MAX_CANDIDATE_COUNT

from ..errors import InputError


def read_candidates_file(path: str | os.PathLike[str]) -> list[str]:
    """Return the distinct non-empty lines of a UTF-8 file, without surrounding whitespace."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except FileNotFoundError:
        raise InputError(
            f"the `candidates_file` {path} does not exist; create it with `twocoins sync`, "
            "and deploy it with the collection file"
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"the `candidates_file` {path} is not UTF-8; save it as that") from None
    return list(dict.fromkeys(filter(None, map(str.strip, text.split("\n")))))


def inline_candidates_files(collection: Collection) -> Collection:
    """Return the same revision, with each `candidates_file` appended to its `candidates`."""
    source, replacements = collection.to_dict(), {}
    for name, attribute in collection.attributes.items():
        if isinstance(attribute, BaseTextAttribute) and (path := attribute.candidates_file):
            candidates = list(dict.fromkeys([*attribute.candidates, *read_candidates_file(path)]))
            if len(candidates) > MAX_CANDIDATE_COUNT:
                raise InputError(
                    f"{path} makes {len(candidates):,} candidates, and the limit is "
                    f"{MAX_CANDIDATE_COUNT:,}; remove those of old releases"
                )
            replacements[name] = source["attributes"][name] | {"candidates": candidates}
            del replacements[name]["candidates_file"]
    if not replacements:
        return collection
    return Collection.from_dict(source | {"attributes": source["attributes"] | replacements})
