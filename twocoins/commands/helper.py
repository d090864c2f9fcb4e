"""The `helper` command."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from aggregator.errors import InputError
lazy from aggregator.helper.web import create_helper
lazy from aggregator.web import server

from ..options import EXISTING_FILE


def _make_option[F: Callable[..., Any]](flag: str, name: str, **options: Any) -> Callable[[F], F]:
    """Make an option that reads TWOCOINS_HELPER_*, since an aggregator may share the host."""
    variable = "TWOCOINS_HELPER_" + flag.lstrip("-").upper()
    return click.option(flag, name, envvar=variable, show_envvar=True, show_default=True, **options)


def add_key_option[F: Callable[..., Any]](command: F) -> F:
    help = "The helper's private key, from `keygen`. Repeatable, newest first."
    return _make_option(
        "--key", "keys", type=EXISTING_FILE, multiple=True, required=True, help=help
    )(command)


@click.command()
@add_key_option
@_make_option(
    "--db", "db", help="A SQLite file, or a postgresql:// URL. [default: helper.db, beside the key]"
)
@_make_option("--host", "host", default="127.0.0.1", help="The address to listen on.")
@_make_option(
    "--port", "port", default=8471, type=click.IntRange(0, 65535), help="0 selects a free port."
)
def helper(keys: tuple[str, ...], db: str | None, host: str, port: int) -> None:
    """Run a helper: the second server, for other people's aggregators.

    TWOCOINS_HELPER_TOKEN is the token that you share with an aggregator's operator. For
    several, list PUBLIC_KEY:TOKEN entries, separated by commas.
    """
    # Logs provisioned tasks and collected batches, never a report or an address.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("twocoins.helper").setLevel(logging.INFO)
    with server.create_listener(host, port) as listener:
        app = create_helper(keys, db or _get_default_database(keys))
        click.echo(f"Helping at {server.get_listener_url(listener)}")
        server.run_server(app, listener)


def _get_default_database(keys: tuple[str, ...]) -> Path:
    """Return the database beside the keys, which is independent of the working directory."""
    directory, *other_directories = {Path(key).absolute().parent for key in keys}
    if other_directories:
        raise InputError("the keys are in several directories; pass the database as --db")
    return directory / "helper.db"
