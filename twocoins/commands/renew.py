"""`twocoins renew`: write the successor of a collection file."""

import tomllib
from datetime import UTC, datetime
from pathlib import Path

import click

from aggregator.errors import InputError
from client_sdk import Collection

from ..output import print_wrapped
lazy from ..scaffolding.renewal import render_successor


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def renew(file: Path) -> None:
    """Write the file that continues a collection after it ends.

    It is a copy beside FILE, with a new name, and therefore a new budget. It starts the day after
    FILE's `ends`, and has as many periods. An existing file is never replaced.
    """
    collection = Collection.load(file)
    if not collection.schedule.repeats:
        raise InputError(f"{file} has no repeating `period`, so it does not end")
    path, text = render_successor(file, collection, datetime.now(UTC).date())
    successor = Collection.from_dict(tomllib.loads(text))
    with path.open("x", encoding="utf-8") as output_file:
        output_file.write(text)
    print_wrapped(
        f"Wrote {path}, for a collection named {successor.name}, from {successor.schedule.starts} "
        f"to {successor.schedule.ends}. Ship, serve and `sync` it beside {file.name}."
    )
