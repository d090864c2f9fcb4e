"""Command-line integration: stored consent, a prompt, a subcommand and per-run attributes."""

from .run import Run
from .telemetry import Telemetry

__all__ = ["Run", "Telemetry"]
