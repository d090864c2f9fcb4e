"""`twocoins sync`: append a release's commands, flags, version and crash sites to its files."""

import shlex
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import click

from client_sdk import Collection
from client_sdk.collection.collection import VERSION_SEGMENT
from client_sdk.crash_sites import CRASH_SITE_ATTRIBUTE

from ..options import app_options
from ..output import print_wrapped
lazy from ..scaffolding.app_inspection import inspect_app
lazy from ..scaffolding.renewal import find_expiring_paths
lazy from ..scaffolding.synchronization import FileUpdate, plan_updates
lazy from ..scaffolding.typed_module import is_module_current, render_typed_module


@click.command()
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@app_options
@click.option(
    "--package",
    "extra_packages",
    multiple=True,
    metavar="NAME",
    help="Also list this package's crash sites. Repeatable.",
)
@click.option("--check", is_flag=True, help="Change nothing, and exit with 1 if a file is stale.")
@click.option(
    "--types",
    "types_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a Python module with a typed `record`.",
)
def sync(
    files: tuple[Path, ...],
    app_reference: str | None,
    python: str | None,
    app_version: str | None,
    extra_packages: tuple[str, ...],
    check: bool,
    types_path: Path | None,
) -> None:
    """Update collection files from a tool's source.

    It appends new commands and flags, the current version, and that version's crash sites. It
    keeps comments and order, and removes nothing. Pass all the files that the tool ships.
    """
    if not (app_reference or types_path):
        raise click.UsageError("pass --app, --types or both")
    collection_by_path = {path: Collection.load(path) for path in files}
    _warn_if_expiring(collection_by_path)
    updates: list[FileUpdate] = []
    collections = list(collection_by_path.values())
    if app_reference:
        app = inspect_app(app_reference, python, app_version, extra_packages)
        updates, collections = plan_updates(collection_by_path, app)
        _warn_if_version_is_unmapped(collections)
    if types_path and not is_module_current(types_path, source := render_typed_module(collections)):
        updates.append(FileUpdate(types_path, source, ["the current types"]))

    for update in updates:
        if not check:
            update.write()
        for addition in update.additions:
            print_wrapped(f"{update.path}: {'lacks' if check else 'added'} {addition}")
        if update.starts_new_task:
            print_wrapped(
                f"{update.path}: a list outgrows its padding, so this release has a new DAP task, "
                "which needs its own 100 reports a batch. With Janus, provision it."
            )
    if not updates:
        print_wrapped("The files are up to date.")
    elif check:
        raise click.ClickException("the files are stale; run this command without --check")
    elif app_reference:
        print_wrapped("Serve the new files before the release ships.")


def _warn_if_expiring(collections: Mapping[Path, Collection]) -> None:
    for path in find_expiring_paths(collections, datetime.now(UTC).date()):
        print_wrapped(
            f"{path} records nothing after {collections[path].schedule.ends}. To continue it, run "
            f"`twocoins renew {shlex.quote(str(path))}`.",
            err=True,
        )


def _warn_if_version_is_unmapped(collections: Sequence[Collection]) -> None:
    has_crash_sites = any(CRASH_SITE_ATTRIBUTE in item.attributes for item in collections)
    if has_crash_sites and not any(VERSION_SEGMENT in item.segments for item in collections):
        print_wrapped(
            "No file has a `version` segment, so crash sites are listed under the full version. If "
            "the tool ships a file with that segment, pass it too, or no site will match.",
            err=True,
        )
