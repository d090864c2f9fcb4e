"""`twocoins serve`: run the aggregator."""

import os
import secrets
import time

import click

from aggregator.ingest.rate_limit import DEFAULT_RATE_LIMIT
lazy from aggregator import create_app
lazy from aggregator.web.authentication import AccessToken
lazy from aggregator.web.server import create_listener, get_listener_url, run_server

from ..options import EXISTING_FILE, db_option, environment_option


@click.command()
@click.argument("files", nargs=-1, required=True, type=EXISTING_FILE, envvar="TWOCOINS_FILES")
@db_option
@environment_option("--host", "127.0.0.1", "The address to listen on.")
@environment_option("--port", 8470, "0 selects a free port.", type=click.IntRange(0, 65535))
@environment_option(
    "--rate-limit",
    DEFAULT_RATE_LIMIT,
    "Reports per hour from one address. 0 disables the limit.",
    type=click.IntRange(0),
)
@environment_option(
    "--trusted-proxies", 0, "How many proxies append to X-Forwarded-For.", type=click.IntRange(0)
)
@click.option(
    "--key",
    "keys",
    multiple=True,
    type=EXISTING_FILE,
    envvar="TWOCOINS_KEY",
    show_envvar=True,
    help="With a helper: this server's private key. Repeat it for earlier releases' keys.",
)
def serve(
    files: tuple[str, ...],
    keys: tuple[str, ...],
    db: str,
    host: str,
    port: int,
    rate_limit: int,
    trusted_proxies: int,
) -> None:
    """Run the aggregator for these collection files.

    Reading results needs the token in TWOCOINS_TOKEN. If that is not set, a token is generated and
    printed, with a dashboard link that signs in once within 15 minutes. A file with a helper needs
    the helper's authentication token in TWOCOINS_HELPER_TOKEN. Alerts are posted to
    TWOCOINS_WEBHOOK_URL, if that is set.
    """
    configured_token = os.environ.get("TWOCOINS_TOKEN")
    token = configured_token or secrets.token_urlsafe(24)
    with create_listener(host, port) as listener:
        app = create_app(
            files, db, token, keys=keys, rate_limit=rate_limit, trusted_proxies=trusted_proxies
        )
        url = get_listener_url(listener)
        click.echo(f"Taking reports at {url}")
        if configured_token:
            click.echo(f"Dashboard: {url}/")
        else:
            sign_in_code = AccessToken(token).create_sign_in_code(time.time())
            click.echo(f"Dashboard: {url}/?sign-in={sign_in_code}")
            click.echo(f"Token: {token}")
        run_server(app, listener)
