"""Computes what a release adds to its collection files. Nothing is removed or reordered."""

import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Array

from aggregator.errors import InputError
from aggregator.publish.atomic_files import replace_atomically
from aggregator.storage.candidates import read_candidates_file
from client_sdk import Collection, CollectionError
from client_sdk.collection.collection import VERSION_SEGMENT
from client_sdk.crash_sites import CRASH_SITE_ATTRIBUTE, resolve_version
from client_sdk.privacy.attribute_types.text import MAX_CANDIDATE_COUNT
from client_sdk.privacy.labels import ERROR_ATTRIBUTE, NO_ERROR, OTHER

from .app_inspection import AppDescription, derive_version_label
from .crash_sites import collect_crash_sites


@dataclass(frozen=True)
class FileUpdate:
    """The new content of a file, and a description of each addition."""

    path: Path
    content: str
    additions: Sequence[str]
    starts_new_task: bool = False

    def write(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(self.path.resolve()) as file:  # Keeps a symbolic link.
            file.write(self.content.encode())


def plan_updates(
    collections: Mapping[Path, Collection], app: AppDescription
) -> tuple[list[FileUpdate], list[Collection]]:
    """Return the files that lack something from `app`, and the collections after the update.

    Raises:
        CollectionError: The additions would exceed a limit.
        InputError: A file has a `version` segment, and the app has no version.
    """
    updates, updated_collections = [], dict(collections)
    for path, collection in collections.items():
        if missing_labels := dict(_find_missing_labels(collection, app)):
            update, updated_collections[path] = _append_labels(path, collection, missing_labels)
            updates.append(update)
    updates += plan_candidate_updates(updated_collections, app)
    return updates, list(updated_collections.values())


def plan_candidate_updates(
    collections: Mapping[Path, Collection], app: AppDescription
) -> list[FileUpdate]:
    """Return an update for each `candidates_file` that lacks a crash site of this version."""
    paths = dict.fromkeys(
        Path(os.path.relpath(path.parent / definition["candidates_file"]))
        for path, collection in collections.items()
        if "candidates_file" in (definition := _get_definition(collection, CRASH_SITE_ATTRIBUTE))
    )
    if not paths:
        return []
    version = resolve_version(collections.values(), app.version)
    sites = collect_crash_sites(app.source_paths, version)
    if any(VERSION_SEGMENT in collection.segments for collection in collections.values()):
        # A release that ships without `sync` is not in the list, so its version is `other`.
        sites += [OTHER + site.removeprefix(version) for site in sites if version != OTHER]
    return [update for path in paths if (update := _append_candidates(path, sites, version))]


def _get_definition(collection: Collection, attribute: str) -> Mapping[str, Any]:
    definition = collection.to_dict()["attributes"].get(attribute)
    return definition if isinstance(definition, dict) else {}


def _find_missing_labels(
    collection: Collection, app: AppDescription
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Yield the key path of each incomplete list, and the labels to append to it."""
    if not collection.schedule.repeats:  # Its attributes are immutable, and it records no runs.
        return
    for name, labels in (
        ("commands", app.commands),
        ("command", app.commands),
        ("flags", app.flags),
    ):
        definition = _get_definition(collection, name)
        for key in definition.keys() & {"any_of", "choices"}:
            listed_labels = {OTHER, *definition[key]}
            if missing_labels := [label for label in labels if label not in listed_labels]:
                yield ("attributes", name, key), missing_labels
    # Without this label, "no exception" and "an unlisted exception" are both "other".
    is_choice = "choices" in _get_definition(collection, ERROR_ATTRIBUTE)
    if is_choice and collection.attributes[ERROR_ATTRIBUTE].default == OTHER:
        yield ("attributes", ERROR_ATTRIBUTE, "choices"), [NO_ERROR]
    if versions := collection.segments.get(VERSION_SEGMENT):
        if not app.version:
            raise InputError(f"cannot find the version of {app.package}; pass --app-version")
        if collection.match_segment_value(VERSION_SEGMENT, app.version) == OTHER:
            latest_label = versions[-2]  # The last one is "other".
            yield ("segments", VERSION_SEGMENT), [derive_version_label(app.version, latest_label)]


def _append_labels(
    path: Path, collection: Collection, missing_labels: Mapping[tuple[str, ...], Sequence[str]]
) -> tuple[FileUpdate, Collection]:
    original_text = path.read_bytes().decode()
    text = original_text.removeprefix("\ufeff").replace("\r\n", "\n")
    document, additions = tomlkit.parse(text), []
    for key_path, labels in missing_labels.items():
        array: Any = document
        for key in key_path:
            array = array[key]
        _extend_array(array, labels)
        additions.append(f"{key_path[1]} {', '.join(map(repr, labels))}")
    text = document.as_string()
    try:
        updated = Collection.from_dict(tomllib.loads(text))
    except CollectionError as error:
        raise CollectionError(f"{path}: with the app's new labels, {error}") from None
    byte_order_mark = "\ufeff" if original_text.startswith("\ufeff") else ""
    content = byte_order_mark + text.replace("\n", _get_line_ending(original_text))
    task_ids = [[task.id for task in item.trust_model.tasks] for item in (collection, updated)]
    return FileUpdate(path, content, additions, task_ids[0] != task_ids[1]), updated


def _extend_array(array: Array, labels: Sequence[str]) -> None:
    """Append `labels`, each on a new line if the array's closing bracket is on its own."""
    *lines, last_line = array.as_string().split("\n")
    if last_line.strip() != "]":
        array.extend(labels)
        return
    # Not `append`, which omits a comma if a comment line follows an item that has none.
    indent = lines[-1].removesuffix(lines[-1].lstrip())
    for label in labels:
        array.add_line(label, indent=indent)


def _append_candidates(path: Path, sites: Sequence[str], version: str) -> FileUpdate | None:
    listed_sites = set(read_candidates_file(path)) if path.exists() else set()
    if not (missing_sites := [site for site in sites if site not in listed_sites]):
        return None
    if len(listed_sites) + len(missing_sites) > MAX_CANDIDATE_COUNT:
        raise InputError(
            f"{path} would have over {MAX_CANDIDATE_COUNT:,} lines; delete those of versions that "
            "are no longer in use"
        )
    text = path.read_bytes().decode() if path.exists() else ""
    line_ending = _get_line_ending(text)
    if text and not text.endswith("\n"):
        text += line_ending
    text += "".join(site + line_ending for site in missing_sites)
    return FileUpdate(
        path, text, [f"the crash sites of version {version} ({len(missing_sites):,})"]
    )


def _get_line_ending(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"
