"""Cards, charts and number formats for the dashboard and the public site. It has no HTTP code."""

import re
from pathlib import Path

from jinja2 import Environment
from markupsafe import Markup

from client_sdk.collection.consent_text import compute_max_posterior, format_max_posterior

from ..formatting import format_count
from . import charts
from .cards import TOP_ROW_COUNT, Card, create_card
from .display_estimate import DisplayEstimate
from .number_formats import COUNT_FORMAT

__all__ = [
    "STATIC_DIRECTORY",
    "TEMPLATE_DIRECTORY",
    "TOP_ROW_COUNT",
    "Card",
    "DisplayEstimate",
    "configure_environment",
    "create_card",
]

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
STATIC_DIRECTORY = Path(__file__).with_name("static")

_BREAK_POSITION = re.compile(r"(?<=\w[_./:])(?=[^\W\d])")
_MAX_UNBROKEN_WORD_LENGTH = 18
_MAX_UNBROKEN_FLAG_LENGTH = 24


def configure_environment(environment: Environment) -> None:
    """Add the settings, filters and globals that the templates in TEMPLATE_DIRECTORY require."""
    environment.autoescape = environment.trim_blocks = environment.lstrip_blocks = True
    environment.globals.update(charts=charts, TOP_ROW_COUNT=TOP_ROW_COUNT)
    environment.filters.update(
        format_integer=COUNT_FORMAT.format_value,
        format_count=format_count,
        add_breaks=_add_breaks,
        describe_posterior=lambda epsilon: format_max_posterior(compute_max_posterior(epsilon)),
    )


def _add_breaks(text: object) -> Markup:
    """Escape `text`, and let long names such as a_long/name.py wrap between their components."""
    return Markup(" ").join(map(_add_word_breaks, str(text).split(" ")))


def _add_word_breaks(word: str) -> Markup:
    if word.startswith("-") and len(word) <= _MAX_UNBROKEN_FLAG_LENGTH:
        # Browsers would otherwise break a command-line flag after its dashes.
        return Markup('<span class="nowrap">{}</span>').format(word)
    is_long = len(word) > _MAX_UNBROKEN_WORD_LENGTH
    return Markup("<wbr>").join(_BREAK_POSITION.split(word) if is_long else [word])
