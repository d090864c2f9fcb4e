"""Renders a simulation's text, table and plots as one self-contained HTML page."""

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path

from .plots import save_figure, simulation_plots
from .trials import summary
from .trials.simulation import Simulation, by_devices

_PAGE_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>twocoins simulation</title><link rel="icon" href="data:,">
<style>body{{font:16px/1.5 system-ui,sans-serif;max-width:46rem;margin:2rem auto;padding:0 1rem}}
img{{width:100%;margin-top:1.5rem}}table{{border-collapse:collapse;width:100%;margin:1rem 0}}
td,th{{padding:.15rem .5rem;text-align:right;border-bottom:1px solid #ddd}}
td:first-child,th:first-child{{text-align:left}}</style>
<h1>twocoins simulation</h1>
{}
</html>
"""


def write_html_report(simulation: Simulation, path: str | Path, seed: int | None = None) -> None:
    body = [
        f"<p>{html.escape(summary.describe_setup(simulation))}</p>",
        *map(_render_table, summary.build_tables(simulation)),
        *(f"<p>{html.escape(text)}</p>" for text in summary.describe_results(simulation)),
    ]
    for name, figure in simulation_plots(simulation, by_devices(simulation, seed)).items():
        save_figure(figure, image := io.BytesIO(), dpi=140)
        data_url = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
        body.append(f'<img alt="{name.replace("-", " ")}" src="{data_url}">')
    Path(path).write_text(_PAGE_TEMPLATE.format("\n".join(body)), "utf-8")


def _render_table(table: summary.TextTable) -> str:
    header, *rows = table
    body = "".join(_render_row("td", row) for row in rows)
    return f"<table>{_render_row('th', header)}{body}</table>"


def _render_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
