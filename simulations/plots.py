"""Matplotlib figures of simulations and attacks. This module computes no results."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from aggregator.errors import InputError

from .planning.settings import get_privacy_setting
from .privacy_audit.attacks import Attack
from .trials.accuracy import SettingResult
from .trials.simulation import DEFAULT_SWEEPS, Simulation
from .trials.strategy import get_trial_strategy

# The Okabe–Ito palette, with a distinct marker for each color.
_COLORS, _MARKERS = ("#0072B2", "#D55E00", "#009E73"), "os^"
_MAX_ROW_COUNT = 24
_DESIGN_LABELS = {
    "fresh": "fresh noise at every launch",
    "memoized": "one noisy answer, reused",
    "paced": "paced, as in twocoins",
    "colluding": "both servers collude",
    "isolated": "a dishonest aggregator alone",
    "exact": "exact counts",
    "laplace": "counts with Laplace noise",
    "randomized": "counts of randomized answers",
}


def simulation_plots(
    simulation: Simulation, sizes: Mapping[int, SettingResult]
) -> dict[str, Figure]:
    """Plot a simulation.

    Args:
        simulation: A result of `simulate`.
        sizes: The result of `by_devices` for it.

    Returns:
        The figures "error-by-privacy", "error-by-devices" and "true-and-estimated".
    """
    return {
        "error-by-privacy": _plot_error_by_privacy(simulation),
        "error-by-devices": _plot_error_by_devices(simulation, sizes),
        "true-and-estimated": _plot_first_trial(simulation),
    }


def attack_plot(attack: Attack) -> Figure:
    """Plot an attack.

    Args:
        attack: A result of `averaging`, `reconstruction` or `poisoning`.

    Returns:
        A matplotlib figure.
    """
    plotters = {
        "averaging": _plot_averaging,
        "reconstruction": _plot_reconstruction,
        "poisoning": _plot_poisoning,
    }
    return plotters[attack.name](attack)


def validate_plot_path(path: str | Path) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot's name must end in .png, .svg or .pdf")


def save_figure(figure: Figure, target: str | Path | io.BytesIO, dpi: int = 100) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A label may use a script that the font lacks.
        figure.savefig(target, dpi=dpi)


def _create_figure(height: float = 3.8) -> Figure:
    return Figure((7.2, height), layout="constrained")


def _style_axes(axes: Axes, title: str, x_label: str, y_label: str, log_axes: str = "") -> Axes:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    for name in log_axes:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        axis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=20))
        axis.set_major_formatter(lambda value, _: f"{value:,.10g}")
        axis.set_minor_formatter(NullFormatter())
    return axes


def _add_legend(figure: Figure, column_count: int = 2) -> Figure:
    figure.legend(loc="outside lower center", ncols=column_count, frameon=False)
    return figure


def _draw_percentages(axes: Axes, style: int, x: Any, y: Any, label: str, line: str = "-") -> None:
    percentages = 100 * np.array(y, float)
    axes.plot(x, percentages, color=_COLORS[style], marker=_MARKERS[style], ls=line, label=label)


def _draw_errors(
    axes: Axes, style: int, x: Any, results: Sequence[SettingResult], prefix: str
) -> None:
    _draw_percentages(axes, style, x, [r.error for r in results], f"{prefix}measured", "none")
    predicted = [100 * result.theory for result in results]
    axes.plot(x, predicted, color=_COLORS[style], linewidth=1, label=f"{prefix}theory")


def _format_featured_setting(simulation: Simulation) -> str:
    return str(get_privacy_setting(simulation.featured.collection))


def _plot_error_by_privacy(simulation: Simulation) -> Figure:
    baseline = "their own" if simulation.against == "own" else "the population's"
    title = f"Error against privacy: {simulation.devices:,} devices, against {baseline} rates"
    subject = get_trial_strategy(simulation.population.collection).nominal_epsilon_subject
    x_label, figure = f"ε of {subject} (lower is more private)", _create_figure()
    axes = _style_axes(figure.subplots(), title, x_label, "RMS error (percentage points)", "xy")
    for style, key in ((0, "epsilon"), (0, "budget"), (1, "p")):
        results = [r for r in simulation.results if get_privacy_setting(r.collection).key == key]
        if results:
            _draw_errors(axes, style, [r.epsilon for r in results], results, f"set by {key}: ")
        for result in results if key == "p" else ():
            if result.collection.p in DEFAULT_SWEEPS["p"]:  # Other labels would overlap.
                text, point = f"p = {result.collection.p:g}", (result.epsilon, 100 * result.theory)
                axes.annotate(text, point, (5, 5), textcoords="offset points", fontsize=8)
    if best := simulation.best:
        label = f"meets the margin: {_format_featured_setting(simulation)}"
        axes.axvline(best.epsilon, color="black", ls=":", label=label)
    axes.margins(x=0.1, y=0.1)
    axes.legend(fontsize=9)
    return figure


def _plot_error_by_devices(simulation: Simulation, sizes: Mapping[int, SettingResult]) -> Figure:
    setting, figure = _format_featured_setting(simulation), _create_figure()
    title = f"Error against devices: {setting}, against the population's rates"
    axes = _style_axes(figure.subplots(), title, "devices", "percentage points", "xy")
    abbreviate = EngFormatter(sep="").format_eng
    axes.xaxis.set(
        major_locator=LogLocator(), major_formatter=lambda n, _: abbreviate(n).replace("G", "bn")
    )
    results = list(sizes.values())
    _draw_percentages(axes, 1, list(sizes), [r.margin for r in results], "widest 95% margin")
    _draw_errors(axes, 0, list(sizes), results, "RMS error: ")
    if simulation.margin:
        axes.axhline(100 * simulation.margin, color="black", ls=":", label="target margin")
    axes.legend(fontsize=9)
    return figure


def _plot_first_trial(simulation: Simulation) -> Figure:
    """Plot true and estimated values for the most common rows of each attribute."""
    attributes = simulation.featured.attributes[:_MAX_ROW_COUNT]
    labels, values = [], []
    for estimand, errors, lows, highs, _ in attributes:
        name, truth = estimand.name, estimand.true_values
        for index in np.argsort(-truth, kind="stable")[: _MAX_ROW_COUNT // len(attributes)]:
            row, estimate = estimand.rows[index], truth[index] + errors[0, index]
            labels.append((name if row is True else f"{name}: {row}")[:32])
            values.append((truth[index], estimate, lows[0, index], highs[0, index]))
    true, estimated, low, high = 100 * np.array(values).T
    figure, positions = _create_figure(1.7 + 0.22 * len(labels)), np.arange(len(labels))
    title = f"True and estimated: one trial at {_format_featured_setting(simulation)}"
    x_label = "% of devices (for a mean, % of its range)"
    axes = _style_axes(figure.subplots(), title, x_label, "attribute")
    axes.barh(positions, true, 0.6, color="#c8c8c8", label="true")
    axes.hlines(positions, low, high, color=_COLORS[0], label="95% interval")
    axes.plot(estimated.clip(0, 100), positions, "o", color=_COLORS[0], ms=4, label="estimated")
    axes.set_yticks(positions, labels, parse_math=False, fontsize=9)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    return _add_legend(figure, 3)


def _draw_accuracy(
    axes: Axes, attack: Attack, rows: Sequence[Mapping[str, Any]], x_key: str
) -> None:
    x = [row[x_key] for row in rows]
    for style, design in enumerate(attack.facts["designs"]):
        _draw_percentages(axes, style, x, [row[design] for row in rows], _DESIGN_LABELS[design])
    limits = [100 * row["limit"] for row in rows]
    axes.plot(x, limits, color="black", ls=":", label="the budget's upper bound")
    axes.set_xticks(x)
    axes.tick_params(which="minor", bottom=False)
    axes.set_ylim(45, 103)


def _plot_averaging(attack: Attack) -> Figure:
    *answer_rows, change_row = attack.rows
    figure, designs = _create_figure(), attack.facts["designs"]
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    _style_axes(left, "Guessing the answer", "launches observed", "correct guesses (%)", "x")
    _draw_accuracy(left, attack, answer_rows, "launches")
    _style_axes(right, "Guessing when it changed", "design", "correct guesses (%)")
    heights = [100 * change_row[design] for design in designs]
    right.bar_label(right.bar(designs, heights, color=_COLORS[: len(designs)]), fmt="%.0f%%")
    right.axhline(100 * change_row["limit"], color="black", ls=":")
    right.set_ylim(0, 110)
    return _add_legend(figure)


def _plot_reconstruction(attack: Attack) -> Figure:
    title = "Reconstructing {people} people's answers, ε = {epsilon:.3g}".format(**attack.facts)
    figure = _create_figure()
    axes = _style_axes(figure.subplots(), title, "counts published", "answers recovered (%)", "x")
    _draw_accuracy(axes, attack, attack.rows, "counts")
    return _add_legend(figure)


def _plot_poisoning(attack: Attack) -> Figure:
    rows = sorted(attack.rows, key=lambda row: -row["shift"])[:_MAX_ROW_COUNT]
    is_sweep = len({row["value"] for row in rows}) > 1
    labels = [f"p = {row['value']:g}" if is_sweep else row["attribute"][:32] for row in rows]
    title = f"Shift of an estimate when {100 * attack.facts['share']:g}% of devices are malicious"
    figure, y_label = _create_figure(2 + 0.3 * len(rows)), "setting" if is_sweep else "attribute"
    axes = _style_axes(figure.subplots(), title, "shift (percentage points)", y_label)
    shifts = [100 * row["shift"] for row in rows]
    bars = axes.barh(labels, shifts, 0.6, color=_COLORS[0], label="with randomized answers")
    axes.bar_label(bars, fmt="%.2f", padding=3)
    noiseless_shifts = [100 * row["without_noise"] for row in rows]
    axes.barh(labels, noiseless_shifts, 0.25, color="#E69F00", label="with no noise")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    return _add_legend(figure)
