"""Formats a simulation as paragraphs and tables, for the terminal and the HTML report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from aggregator.formatting import format_count

from ..attribute_models import get_attribute_model
from ..planning.settings import get_privacy_setting
from ..planning.strategy import get_planning_strategy
from .accuracy import METRICS
from .simulation import Simulation
from .strategy import get_trial_strategy

type TextTable = list[list[str]]  # The first row is the header.

_MIN_STABLE_TRIAL_COUNT = 50


def _build_setting_table(simulation: Simulation) -> TextTable:
    heading = get_trial_strategy(simulation.population.collection).report_epsilon_heading
    rows = [
        [
            str(get_privacy_setting(result.collection)),
            f"{result.collection.epsilon:.3g}",
            *format_metrics(result.to_dict(), METRICS),
        ]
        for result in simulation.results
    ]
    return [["setting", heading, *METRICS], *rows]


def _build_attribute_table(simulation: Simulation) -> TextTable:
    result = simulation.featured
    rows = [
        [row["attribute"], *format_metrics(row, METRICS)] for row in result.get_attribute_rows()
    ]
    return [[f"at {get_privacy_setting(result.collection)}", *METRICS], *rows]


def _build_detection_table(simulation: Simulation) -> TextTable:
    rows = [
        [
            f"{row['attribute']} at budget = {row['budget']:g}",
            *(f"{row[key]:,}" for key in ("candidates", "detectable_count")),
            *(f"{row[key]:.1%}" for key in ("named", "false_names")),
        ]
        for row in simulation.detection
    ]
    return [["text", "candidates", "reported by", "named", "another named"], *rows]


def build_tables(simulation: Simulation) -> list[TextTable]:
    """Return the setting table, and each further table that adds to it."""
    tables = [_build_setting_table(simulation)]
    if len(simulation.population.collection.groups) > 1:
        tables.append(_build_attribute_table(simulation))
    return [*tables, _build_detection_table(simulation)] if simulation.detection else tables


def format_metrics(row: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    digits = max(4, 1 - math.floor(math.log10(max(row["error"] or 1, 1e-9))))
    specs = {"coverage": ".1%", "bias": f"+z.{digits}f", "gain": ".2f"}
    return ["-" if row[k] is None else format(row[k], specs.get(k, f".{digits}f")) for k in keys]


def describe_setup(simulation: Simulation) -> str:
    devices = format_count(simulation.devices, "device")
    if simulation.against == "own":
        setup = f"The same {devices} report in every trial. Errors are against their own rates."
    else:
        source = "a synthetic population" if simulation.is_synthetic else "the file"
        setup = (
            f"Each trial samples {devices} from {source}. "
            "Errors are against the population's rates."
        )
    strategy = get_trial_strategy(simulation.featured.collection)
    return f"{setup} {strategy.describe_aggregation(simulation.devices)}".rstrip()


def describe_results(simulation: Simulation) -> list[str]:
    attributes, margin = simulation.population.collection.attributes.values(), simulation.margin
    has_range = any(get_attribute_model(attribute).has_range_unit for attribute in attributes)
    paragraphs = [
        "Lower ε is more private. Error is the root mean square, bias the mean error, coverage how "
        "often a 95% interval held the truth, and margin the widest half-width. 0.01 is one "
        f"percentage point{', or 1% of a range' if has_range else ''}."
    ]
    if simulation.detection:
        paragraphs.append(
            "The last table tests the plan's detection limit: when that many devices report one "
            "text in a batch, it should be named 90% of the time, and another candidate about 5%."
        )
    if max(result.theory for result in simulation.results) > 0.5:
        paragraphs.append("Where the error nears 0.5 there are too few answers to learn anything.")
    for name, distribution, *_ in (item.estimand for item in simulation.featured.attributes):
        model = get_attribute_model(distribution.decoder.attribute)
        if bias := model.compute_clipping_bias(distribution):
            paragraphs.append(
                f"Errors of {name} are against shares after clipping. In this "
                f"population `max_labels` lowers a label's share by up to {bias:.4f}."
            )
    rows = simulation.featured.get_attribute_rows()
    if unstable := [row for row in rows if row["trials"] < _MIN_STABLE_TRIAL_COUNT]:
        names = ", ".join(row["attribute"] for row in unstable[:5])
        trials = format_count(min(row["trials"] for row in unstable), "trial")
        paragraphs.append(
            f"The figures for {names} are approximate: they come from as few as {trials}. For "
            "stable ones, give --trials 200."
        )
    if simulation.best:
        lines = get_planning_strategy(simulation.best.collection).format_settings()
        setting = lines.replace("\n", " with ")
        paragraphs.append(f"The most private setting that met a margin of {margin:g}: {setting}")
    elif margin:
        paragraphs.append(
            f"No setting met a margin of {margin:g}; the nearest was "
            f"{min(result.margin for result in simulation.results):.3g}. To see what would, run "
            f"`twocoins plan --devices {simulation.devices} --margin {margin:g}` with your "
            "attributes."
        )
    return paragraphs
