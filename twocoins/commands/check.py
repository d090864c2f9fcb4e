"""`twocoins check`: test that a running aggregator accepts a collection file's reports."""

import os

import click
lazy import requests

from aggregator.errors import InputError
from client_sdk import Collection
from client_sdk.collection.validation import parse_url_host
from client_sdk.protocol import REPORTS_PATH
lazy from aggregator.web.connection_test import CheckResult

from ..options import EXISTING_FILE
from ..output import print_wrapped

TIMEOUT_SECONDS = 60  # The aggregator may be waiting for its helper.


@click.command()
@click.argument("files", nargs=-1, required=True, type=EXISTING_FILE)
@click.option("--url", required=True, help="The aggregator's URL, as the app passes it to the SDK.")
def check(files: tuple[str, ...], url: str) -> None:
    """Test the URL, the served revision and the helper.

    It sends no report and counts no device, and exits with 1 if a check fails. With the token in
    TWOCOINS_TOKEN, the aggregator contacts its helper now and quotes any error.
    """
    if not parse_url_host(url):
        raise InputError("--url must be like https://t.example.com, with no credentials or query")
    base_url = url.rstrip("/").removesuffix(REPORTS_PATH)
    failure_count = 0
    for collection in [Collection.load(path) for path in files]:
        results = _fetch_results(base_url, collection)
        click.echo(f"{collection.name} at {base_url}")
        for result in results:
            # The text comes from the network, and could contain terminal escapes.
            line = f"{result.name}: {result.message}"
            status = "ok" if result.ok else "FAILED"
            print_wrapped(f"  {status:<6} {line if line.isprintable() else ascii(line)}")
        failure_count += sum(not result.ok for result in results)
    if failure_count:
        raise click.ClickException(f"{failure_count} of the checks failed")


def _fetch_results(base_url: str, collection: Collection) -> list[CheckResult]:
    token = os.environ.get("TWOCOINS_TOKEN")
    try:
        response = requests.get(
            f"{base_url}/v1/collections/{collection.name}/check",
            {"revision": collection.revision},
            headers={"Authorization": f"Bearer {token}"} if token else {},
            allow_redirects=False,  # Like the SDK.
            timeout=TIMEOUT_SECONDS,
        )
    except requests.RequestException as error:
        raise InputError(f"cannot reach {base_url}: {_get_root_cause(error)}") from None
    if response.is_redirect:
        raise InputError(
            f"{base_url} redirects to {response.headers['Location']!r}, and devices do not follow "
            "redirects; use the final URL"
        )
    try:
        match response.json():
            case {"service": "twocoins", "checks": [_, *_] as checks}:
                return [
                    CheckResult(str(item["name"]), item["ok"] is True, str(item["message"]))
                    for item in checks
                ]
    except ValueError, KeyError, TypeError:
        pass
    raise InputError(
        f"{base_url} returned status {response.status_code} and no check results; point the URL "
        "at `twocoins serve` 0.3 or later, and have any proxy forward every path under /v1"
    )


def _get_root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
