"""`twocoins init`: write new collection files."""

import os
import shlex
import tomllib
from collections.abc import Mapping
from datetime import UTC, date, datetime
from pathlib import Path

import click

from aggregator.errors import InputError
from client_sdk import Collection
from client_sdk.collection.helper_config import parse_public_key
from client_sdk.collection.schedule import ONCE, PERIOD_UNITS
lazy from aggregator.dap.keys import generate_key, read_key_file
lazy from client_sdk.collection.composition import compute_joint_epsilon

from ..options import app_options
from ..output import print_wrapped
lazy from ..scaffolding import collection_template as templates
lazy from ..scaffolding.app_inspection import AppDescription, inspect_app, is_project_source
lazy from ..scaffolding.collection_template import DapSettings
lazy from ..scaffolding.instructions import PLACEHOLDER_URL, format_embedding_steps
lazy from ..scaffolding.synchronization import plan_candidate_updates

DEFAULT_REPORT_EPSILON = 2.0
DEFAULT_DAP_BUDGET = 8.0
DEFAULT_FILE_NAME = "telemetry.toml"


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), required=False)
@app_options
@click.option("--url", help="With --app: your aggregator's URL, for the lines to embed.")
@click.option(
    "--period",
    type=click.Choice(PERIOD_UNITS),
    help="How often devices report.  [default: once, or with --app month]",
)
@click.option("--epsilon", type=float, help="A report's ε [2], or with a helper the budget [8].")
@click.option("--helper", is_flag=True, help="For a small app: two servers add the noise.")
@click.option("--janus", is_flag=True, help="The helper is a Janus server. Implies --helper.")
@click.option("--key", metavar="KEY", help="Your aggregator's key file, or its public key.")
@click.option("--operator", metavar="NAME", help="Who runs the helper, as users will be told.")
@click.option("--helper-url", metavar="URL", help="The helper's URL.")
@click.option("--helper-key", metavar="KEY", help="The helper's public key, or a file with it.")
def init(
    file: Path | None,
    app_reference: str | None,
    python: str | None,
    app_version: str | None,
    url: str | None,
    period: str | None,
    epsilon: float | None,
    helper: bool,
    janus: bool,
    key: str | None,
    operator: str | None,
    helper_url: str | None,
    helper_key: str | None,
) -> None:
    """Write a commented collection file.

    With --app it lists a tool's commands, flags and version, and prints the lines to embed. With
    --app and --helper it also writes a collection for crashes.

    FILE defaults to telemetry.toml, with --app in the tool's package. An existing file is never
    replaced.
    """
    if app_reference and period == ONCE:
        raise click.UsageError("--app records runs, so it needs a --period other than once")
    settings = DapSettings(
        _resolve_public_key(key),
        operator or "",
        helper_url or "",
        _resolve_public_key(helper_key),
        janus,
    )
    dap_settings = settings if helper or any(settings) else None
    if epsilon is None:
        epsilon = DEFAULT_DAP_BUDGET if dap_settings else DEFAULT_REPORT_EPSILON
    app = inspect_app(app_reference, python, app_version) if app_reference else None
    path = file or _get_default_path(app)
    period = period or ("month" if app else ONCE)
    today = datetime.now(UTC).date()
    texts = _render_files(path, epsilon, period, today, dap_settings, app)
    collections = {text_path: _parse_draft(text) for text_path, text in texts.items()}
    _write_new_files(texts)
    if app:
        _list_crash_sites(collections, app)
    if len(collections) > 1:
        joint_epsilon = compute_joint_epsilon(list(collections.values()))
        print_wrapped(f"Each has a budget of {epsilon:g}; their joint ε is {joint_epsilon:.3g}.")
    if dap_settings and (missing_keys := dap_settings.list_missing_keys()):
        key_list = ", ".join(f"`{missing_key}`" for missing_key in missing_keys)
        print_wrapped(f"Fill in {key_list}. `twocoins keygen FILE` generates a server's key.")
    if app:
        app_arguments = ["--app", str(app_reference), *(["--python", python] if python else [])]
        key_path = key if key and Path(key).is_file() else "KEY_FILE"
        url = url or PLACEHOLDER_URL
        click.echo(format_embedding_steps(app, collections, url, app_arguments, key_path))
    else:
        print_wrapped(f"Edit the attributes, then run `twocoins explain {shlex.quote(str(path))}`.")


def _get_default_path(app: AppDescription | None) -> Path:
    if app and is_project_source(app.package_directory):
        return Path(os.path.relpath(app.package_directory / DEFAULT_FILE_NAME))
    return Path(DEFAULT_FILE_NAME)


def _render_files(
    path: Path,
    epsilon: float,
    period: str,
    today: date,
    dap_settings: DapSettings | None,
    app: AppDescription | None,
) -> dict[Path, str]:
    """Return the text of each collection file."""
    project_name = app.program if app else path.resolve().parent.name
    name = templates.generate_collection_name(project_name)
    schedule = templates.create_schedule(period, today)
    texts = {path: templates.render_usage_collection(name, epsilon, schedule, dap_settings, app)}
    if app and dap_settings:
        # telemetry.toml gives crashes.toml, and telemetry-2029.toml gives crashes-2029.toml.
        suffix = path.name.removeprefix("telemetry")
        crash_path = path.with_name(
            f"crashes-{suffix}" if suffix == path.name else f"crashes{suffix}"
        )
        crash_name = templates.generate_collection_name(f"{project_name}-crashes")
        texts[crash_path] = templates.render_crash_collection(
            crash_name, epsilon, today, dap_settings, app
        )
    return texts


def _parse_draft(text: str) -> Collection:
    """Validate a new file, with a placeholder for each helper setting that is still empty."""
    source = tomllib.loads(text)
    if helper_table := source.get("helper"):
        source["key"] = source["key"] or generate_key().public
        helper_table["key"] = helper_table["key"] or generate_key().public
        helper_table["url"] = helper_table["url"] or PLACEHOLDER_URL
        helper_table["operator"] = helper_table["operator"] or "operator"
    return Collection.from_dict(source)


def _write_new_files(texts: Mapping[Path, str]) -> None:
    for path in texts:
        if path.exists():
            raise click.ClickException(f"{path} already exists; name another file")
    for path, text in texts.items():
        with path.open("x", encoding="utf-8") as output_file:
            output_file.write(text)
        source = tomllib.loads(text)
        end_note = f", until {source['ends']}" if "ends" in source else ""
        print_wrapped(f"Wrote {path}, for a collection named {source['name']}{end_note}.")


def _list_crash_sites(collections: Mapping[Path, Collection], app: AppDescription) -> None:
    for update in plan_candidate_updates(collections, app):
        update.write()
        print_wrapped(f"Wrote {update.path}, with {update.additions[0]}.")


def _resolve_public_key(key_or_path: str | None) -> str:
    """Return the public key that an option names, so that no private key is ever written."""
    if not key_or_path:
        return ""
    path = Path(key_or_path)
    if not path.is_file():
        return parse_public_key("--key or --helper-key", key_or_path)
    try:
        return read_key_file(key_or_path).public
    except InputError:  # A helper's operator sends only the public key.
        return parse_public_key(key_or_path, path.read_text("ascii", "replace").strip())
