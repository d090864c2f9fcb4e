"""Writes the site. It has no timestamp, token or server address, so its bytes are reproducible."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, Template
from msgspec import json

from client_sdk import Collection
from client_sdk.collection.consent_text import get_opening_sentences, get_privacy_paragraphs
from client_sdk.privacy.accounting import DELTA

from .. import presentation
from ..estimation.rows import build_json_rows
from ..presentation.privacy_losses import list_privacy_losses
from ..query.csv_export import format_csv, format_csv_columns
from .atomic_files import remove_temporary_files, replace_atomically
from .overview import PublicOverview
from .proportions import CONFIDENCE
from .table_rows import build_columns, get_columns
from .tables import PeriodTable

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


class PrivacyStatement(NamedTuple):
    """The privacy loss that the site discloses."""

    epsilon_by_period: Mapping[str, float]  # Of the published periods.
    total_epsilon: float  # It includes the withdrawn periods.
    withdrawn_periods: Sequence[str]


def prepare_directory(output_directory: Path) -> None:
    """Create `output_directory`, and remove a killed run's temporary files from it."""
    output_directory.mkdir(parents=True, exist_ok=True)
    remove_temporary_files(output_directory)


def write_site(
    output_directory: Path,
    revisions: Sequence[Collection],
    statement: PrivacyStatement,
    tables: Iterable[PeriodTable],
) -> bool:
    """Write the site, and return whether its page shows an estimate of any attribute."""
    overview = PublicOverview(revisions)
    segments = list(
        dict.fromkeys(name for revision in revisions[::-1] for name in revision.segments)
    )
    metadata = {
        "collection": overview.collection.name,
        "epsilon": statement.total_epsilon,
        "delta": float(DELTA),
        "confidence": CONFIDENCE,
        "periods": statement.epsilon_by_period,
        "withdrawn": statement.withdrawn_periods,
    }
    with (
        replace_atomically(output_directory / "tables.csv") as csv_file,
        replace_atomically(output_directory / "tables.json") as json_file,
    ):
        csv_file.write(format_csv([], get_columns(segments)).encode())
        # Stream one period at a time, so that a long history need not fit in memory.
        json_file.write(json.encode(metadata)[:-1] + b',"rows":[')
        for index, table in enumerate(tables):
            columns = build_columns(table, segments)
            rows = build_json_rows(columns)
            csv_file.write(format_csv_columns(columns, header=False).encode())
            json_file.write((b"," if index else b"") + json.encode(rows)[1:-1])
            overview.add_table(table)
        json_file.write(b"]}\n")
        for asset in presentation.STATIC_DIRECTORY.iterdir():
            with replace_atomically(output_directory / asset.name) as file:
                file.write(asset.read_bytes())
        # Replace the page before the tables: after a kill, it must not understate their ε.
        cards = overview.build_cards()
        with replace_atomically(output_directory / "index.html") as file:
            file.write(_render_page(overview, cards, statement).encode())
    estimates = (e for card in cards if not card.is_segment for e in card.estimates)
    return any(not estimate.suppression_reason for estimate in estimates)


@cache
def _load_template() -> Template:
    loader = FileSystemLoader([_TEMPLATE_DIRECTORY, presentation.TEMPLATE_DIRECTORY])
    environment = Environment(loader=loader)
    presentation.configure_environment(environment)
    environment.globals["get_asset_url"] = str  # Assets are in the page's own directory.
    return environment.get_template("index.html")


def _render_page(
    overview: PublicOverview, cards: Sequence[presentation.Card], statement: PrivacyStatement
) -> str:
    collection = overview.collection
    return _load_template().render(
        collection=collection,
        schedule=collection.schedule,
        confidence=CONFIDENCE,
        overview=overview,
        all_cards=cards,
        statement=statement,
        opening_sentences=get_opening_sentences([collection]),
        privacy_losses=list_privacy_losses(collection),
        consent_paragraphs=get_privacy_paragraphs(collection),
    )
