"""The `resolve` command."""

import json

import click

from ..options import EXISTING_FILE, load_collection


@click.command()
@click.argument("file", type=EXISTING_FILE)
def resolve(file: str) -> None:
    """Print a collection's mechanism parameters as JSON, for another SDK.

    Each threshold is a string of digits, since JavaScript would round a 64-bit number.
    """
    collection = load_collection(file)
    resolved = collection.to_canonical_dict()
    groups = [group | {"threshold": str(group["threshold"])} for group in resolved["groups"]]
    document = {"revision": collection.revision, "resolved": resolved | {"groups": groups}}
    click.echo(json.dumps(document, indent=2, sort_keys=True))
